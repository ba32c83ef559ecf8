"""From a scan to the frames that a build works from: posed, chosen, loaded, and agreeing with each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.transforms import make_pose
from reconstruct.runtime.progress import console, track
from reconstruct.runtime.stage_cache import NO_CACHE, StageCache
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.images import FrameImages
from reconstruct.scans.keyframes import select_keyframes
from reconstruct.scans.scan import MAX_FEW_VIEWS, Scan
from reconstruct.scans.validation import (
    check_buildable,
    list_quality_warnings,
    measure_depth_mismatch,
    measure_depth_stats,
)
from reconstruct.scans.views import make_depth_view, make_reference_view, transform_views
from reconstruct.tracking.color_registration.correction import Registration
from reconstruct.tracking.color_registration.register import RegisteredScan, register_color
from reconstruct.tracking.refinement import ViewRefiner
from reconstruct.tracking.tracker import apply_tracking, ensure_poses, track_camera


@dataclass(frozen=True)
class FrameSet:
    """What is held in memory."""

    training: list[DepthView]  # Some may lack colour.
    held_out: list[DepthView]  # Prepared like those for training, to join them later.
    references: list[DepthView]  # The held-out frames as measured, at their poses as given.
    requested: list[
        DepthView | None
    ]  # Those that `prepare_frames` was asked for, with None for any that was left out.

    def transform(self, new_from_old: np.ndarray) -> "FrameSet":
        groups = (self.training, self.held_out, self.references)
        requested = [view and transform_views([view], new_from_old)[0] for view in self.requested]
        training, held_out, references = (transform_views(group, new_from_old) for group in groups)
        return FrameSet(training, held_out, references, requested)


@dataclass(frozen=True)
class PreparedScan:
    frames: FrameSet
    streamed: Iterator[DepthView]  # Depth of further frames, read as it is asked for.
    local_from_scan: np.ndarray  # The views are in a frame of their own, near the first camera.
    typical_depth: float
    mismatch: float  # Between the training frames' depths, as a share of depth.
    scan: Scan  # With poses, and every warning so far.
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

    Args:
        scan: The scan as it was read.
        longest_side: Photos are reduced to at most this many pixels.
        hold_out: Whether held-out frames must have no influence. Otherwise a scan with few photos has none.
        stages: Where the result of tracking is kept.
        requested: Frames that are wanted whether or not they become keyframes, such as those with masks.

    Raises:
        InputError: If the scan has no color, or has no poses and cannot be tracked.
    """
    if len(scan.color_frames) <= MAX_FEW_VIEWS and not hold_out:
        scan = scan.without_held_out_frames()
    check_buildable(scan)
    figures = measure_depth_stats(scan.drop_frames(scan.held_out))
    depth = figures.median
    if scan.poses is None:
        scan, registration = _track_and_register(scan, depth, hold_out, stages)
    else:
        scan, registration = register_color(scan, depth)
        scan = ensure_poses(scan, depth)
    check_buildable(scan)
    given = scan.poses
    assert given is not None
    local_from_scan = make_pose(None, -given[0, :3, 3])  # A scan's origin may be too far away for float32.
    poses = local_from_scan @ given
    choice = select_keyframes(scan, poses, depth)

    def read(index: int) -> DepthView:
        frame = scan.load_without_color(index) if index in choice.blurred else scan[index]
        return make_depth_view(frame, poses[index], depth, longest_side)

    training = list(track(prefetch_map(read, choice.training), "Reading frames", len(choice.training)))
    refinement = ViewRefiner(training, depth, keep_all=scan.has_few_views)
    del training  # The refined views have photos of their own.
    views = refinement.views
    mismatch = measure_depth_mismatch(
        lambda n: (views[n].depth, views[n].intrinsics), _stack_poses(views), depth
    )
    scan = scan.with_warnings(*refinement.warnings, *list_quality_warnings(figures, poses, mismatch))
    for warning in scan.warnings:  # Now, since they may be a reason not to wait for the rest.
        console.print(f"Check the scan: {warning}")
    if choice.blurred:
        console.print(f"Blurred photos left out: {len(choice.blurred)}. Their depth is used.")
    references = [make_reference_view(scan[index], poses[index]) for index in choice.held_out]
    held_out = [view for index in choice.held_out if (view := refinement.refine_view(read(index)))]

    def read_requested(images: FrameImages) -> DepthView | None:
        index = next((index for index, frame in enumerate(scan.stored) if frame.images == images), None)
        return (
            None
            if index is None
            else refinement.refine_view(make_depth_view(scan[index], poses[index], depth, longest_side))
        )

    frames = FrameSet(views, held_out, references, [read_requested(images) for images in requested])

    def streamed() -> Iterator[DepthView]:
        # Together they weigh no more than the key frames, so fusion's thresholds mean the same in any scan.
        weight = np.float32(min(len(views) / len(choice.streamed), 1))
        for view in track(prefetch_map(read, choice.streamed), "Fusing further frames", len(choice.streamed)):
            if aligned := refinement.refine_view(view, links=1):
                yield replace(aligned, confidence=weight * aligned.confidence, color=None)

    further = streamed() if choice.streamed else iter(())
    return PreparedScan(frames, further, local_from_scan, depth, mismatch or 0.0, scan, registration)


def _track_and_register(scan: Scan, depth: float, hold_out: bool, stages: StageCache) -> RegisteredScan:
    """Tracking needs color that is roughly registered, and a time lag shows only once there are poses."""
    rough = register_color(scan, depth)
    passive = scan.held_out if hold_out else ()
    poses, warnings = stages.run("track", partial(track_camera, rough.scan, depth, passive))
    depth_poses = {}
    for index, pose in poses.items():
        found = rough.scan.stored[index].recalibration
        depth_poses[index] = pose if found is None else pose @ found.color_from_depth
    fine = register_color(apply_tracking(scan, (depth_poses, warnings)), depth)
    if fine.registration is not None:
        return fine
    return RegisteredScan(apply_tracking(rough.scan, (poses, warnings)), rough.registration)


def _stack_poses(views: list[DepthView]) -> np.ndarray:
    return np.array([view.world_from_camera for view in views])
