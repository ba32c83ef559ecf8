"""Prepare a scan's frames for a build: register color, find poses, select keyframes, load and refine them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.transforms import make_pose
from reconstruct.runtime.progress import console, track
from reconstruct.runtime.stage_cache import NO_CACHE, StageCache
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans import validation
from reconstruct.scans.images import FrameImages
from reconstruct.scans.keyframes import select_keyframes
from reconstruct.scans.scan import MAX_FEW_VIEWS, Scan
from reconstruct.scans.views import make_depth_view, make_reference_view, transform_views
from reconstruct.tracking.color_registration.correction import Registration
from reconstruct.tracking.color_registration.register import RegisteredScan, register_color
from reconstruct.tracking.refinement import ViewRefiner
from reconstruct.tracking.tracker import apply_tracking, ensure_poses, track_camera


@dataclass(frozen=True)
class FrameSet:
    """The frames that a build holds in memory."""

    training: list[DepthView]  # Some may lack color.
    held_out: list[DepthView]  # They are refined like the training frames, which they join later.
    references: list[DepthView]  # The held-out frames as measured, at their poses as given.
    requested: list[DepthView | None]  # The frames asked for by name, with None for any that was dropped.
    # Training photos that show something moving. Only splat training uses them, with that part masked.
    occluded: Sequence[DepthView] = ()

    def transform(self, new_from_old: np.ndarray) -> "FrameSet":
        groups = (self.training, self.held_out, self.references)
        requested = [view and transform_views([view], new_from_old)[0] for view in self.requested]
        training, held_out, references = (transform_views(group, new_from_old) for group in groups)
        return FrameSet(
            training, held_out, references, requested, transform_views(self.occluded, new_from_old)
        )


@dataclass(frozen=True)
class PreparedScan:
    frames: FrameSet
    streamed: Iterator[DepthView]  # Further depth frames, which are read lazily.
    local_from_scan: np.ndarray  # The views' world frame has its origin at the first camera.
    typical_depth: float
    mismatch: float  # The depth error between training frames, as a fraction of depth.
    scan: Scan  # The scan with its poses and all warnings so far.
    registration: Registration | None = None  # None if the stated color calibration was kept.


def prepare_frames(
    scan: Scan,
    longest_side: int,
    *,
    hold_out: bool = False,
    stages: StageCache = NO_CACHE,
    requested: Sequence[FrameImages] = (),
) -> PreparedScan:
    """Register the scan's color to its depth, pose its frames, and load and refine those that a build uses.

    Photos are reduced to `longest_side` pixels. With `hold_out`, held-out frames influence nothing; without
    it, a scan with few photos holds none out. `requested` frames, such as those with masks, are loaded even
    if they are not keyframes. A scan that has no color, or that cannot be tracked, raises `InputError`.
    """
    if len(scan.color_frames) <= MAX_FEW_VIEWS and not hold_out:
        scan = scan.without_held_out_frames()
    validation.check_buildable(scan)
    stats = validation.measure_depth_stats(scan.drop_frames(scan.held_out))
    depth = stats.median
    if scan.poses is None:
        scan, registration = _track_and_register(scan, depth, hold_out, stages)
    else:
        scan, registration = register_color(scan, depth)
        scan = ensure_poses(scan, depth)
    validation.check_buildable(scan)
    given = scan.poses
    assert given is not None
    local_from_scan = make_pose(None, -given[0, :3, 3])  # A scan's origin may be too far away for float32.
    poses = local_from_scan @ given
    selection = select_keyframes(scan, poses, depth)

    def read(index: int) -> DepthView:
        frame = scan.load_without_color(index) if index in selection.blurred else scan[index]
        is_keyframe = index in selection.training  # Only these give close-ups.
        return make_depth_view(frame, poses[index], depth, longest_side, keep_full_photo=is_keyframe)

    training = list(track(prefetch_map(read, selection.training), "Reading frames", len(selection.training)))
    refiner = ViewRefiner(training, depth, keep_all=scan.has_few_views)
    del training  # The refined views have photos of their own.
    views = refiner.views
    refined = np.array([view.world_from_camera for view in views])
    mismatch = validation.measure_depth_mismatch(
        lambda n: (views[n].depth, views[n].intrinsics), refined, depth
    )
    scan = scan.with_warnings(*refiner.warnings, *validation.describe_scan_problems(stats, poses, mismatch))
    for warning in scan.warnings:  # Print them early, since the user may want to stop the build.
        console.print(f"Check the scan: {warning}")
    if selection.blurred:
        console.print(f"Blurred photos left out: {len(selection.blurred)}. Their depth is used.")
    references = [make_reference_view(scan[index], poses[index]) for index in selection.held_out]
    held_out = [view for index in selection.held_out if (view := refiner.refine_view(read(index)))]

    def read_requested(images: FrameImages) -> DepthView | None:
        for index, frame in enumerate(scan.stored):
            if frame.images == images:
                return refiner.refine_view(make_depth_view(scan[index], poses[index], depth, longest_side))
        return None

    frames = FrameSet(views, held_out, references, [read_requested(images) for images in requested])

    def stream_views() -> Iterator[DepthView]:
        # Together they weigh no more than the keyframes, so fusion's thresholds mean the same in any scan.
        weight = np.float32(min(len(views) / len(selection.streamed), 1))
        loaded = prefetch_map(read, selection.streamed)
        for view in track(loaded, "Fusing further frames", len(selection.streamed)):
            if aligned := refiner.refine_view(view, links=1):
                yield replace(aligned, confidence=weight * aligned.confidence, color=None)

    further = stream_views() if selection.streamed else iter(())
    return PreparedScan(frames, further, local_from_scan, depth, mismatch or 0.0, scan, registration)


def _track_and_register(scan: Scan, depth: float, hold_out: bool, stages: StageCache) -> RegisteredScan:
    """Register color roughly, track, then register again, since estimating a time lag needs poses."""
    rough = register_color(scan, depth)
    passive = scan.held_out if hold_out else ()
    poses, warnings = stages.run("track", partial(track_camera, rough.scan, depth, passive))
    depth_poses = {}
    for index, pose in poses.items():
        recalibration = rough.scan.stored[index].recalibration
        depth_poses[index] = pose if recalibration is None else pose @ recalibration.color_from_depth
    fine = register_color(apply_tracking(scan, (depth_poses, warnings)), depth)
    if fine.registration is not None:
        return fine
    return RegisteredScan(apply_tracking(rough.scan, (poses, warnings)), rough.registration)
