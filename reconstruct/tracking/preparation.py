"""From a scan to the frames that a build works from: posed, chosen, loaded, and agreeing with each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.transforms import rigid
from reconstruct.runtime.prefetch import ahead
from reconstruct.runtime.progress import console, track
from reconstruct.runtime.stage_cache import NOT_KEPT, StageCache
from reconstruct.scans.images import Images
from reconstruct.scans.keyframes import choose_frames
from reconstruct.scans.scan import MAX_FEW_VIEWS, Scan
from reconstruct.scans.validation import check_buildable, depth_figures, depth_mismatch, doubts
from reconstruct.scans.views import moved, reference_of, view_of
from reconstruct.tracking.refinement import Refinement
from reconstruct.tracking.registration.correction import Registration
from reconstruct.tracking.registration.register import Registered, register_color
from reconstruct.tracking.tracker import follow, on_track, with_poses


@dataclass(frozen=True)
class Frames:
    """What is held in memory."""

    training: list[DepthView]  # Some may lack colour.
    held_out: list[DepthView]  # Prepared like those for training, to join them later.
    references: list[DepthView]  # The held-out frames as measured, at their poses as given.
    requested: list[
        DepthView | None
    ]  # Those that `prepare` was asked for, with None for any that was left out.

    def transform(self, new_from_old: np.ndarray) -> "Frames":
        groups = (self.training, self.held_out, self.references)
        requested = [view and moved([view], new_from_old)[0] for view in self.requested]
        training, held_out, references = (moved(group, new_from_old) for group in groups)
        return Frames(training, held_out, references, requested)


@dataclass(frozen=True)
class Prepared:
    frames: Frames
    streamed: Iterator[DepthView]  # Depth of further frames, read as it is asked for.
    local_from_scan: np.ndarray  # The views are in a frame of their own, near the first camera.
    typical_depth: float
    mismatch: float  # Between the training frames' depths, as a share of depth.
    scan: Scan  # With poses, and every warning so far.
    registration: Registration | None = None  # None if the stated color calibration was kept.


def prepare(
    scan: Scan,
    longest_side: int,
    *,
    hold_out: bool = False,
    stages: StageCache = NOT_KEPT,
    requested: Sequence[Images] = (),
) -> Prepared:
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
    figures = depth_figures(scan.drop_frames(scan.held_out))
    depth = figures.median
    if scan.poses is None:
        scan, registration = _track_and_register(scan, depth, hold_out, stages)
    else:
        scan, registration = register_color(scan, depth)
        scan = with_poses(scan, depth)
    check_buildable(scan)
    given = scan.poses
    assert given is not None
    local_from_scan = rigid(None, -given[0, :3, 3])  # A scan's origin may be too far away for float32.
    poses = local_from_scan @ given
    choice = choose_frames(scan, poses, depth)

    def read(index: int) -> DepthView:
        frame = scan.load_without_color(index) if index in choice.blurred else scan[index]
        return view_of(frame, poses[index], depth, longest_side)

    training = list(track(ahead(read, choice.training), "Reading frames", len(choice.training)))
    refinement = Refinement(training, depth, keep_all=scan.has_few_views)
    del training  # The refined views have photos of their own.
    views = refinement.views
    mismatch = depth_mismatch(lambda n: (views[n].depth, views[n].intrinsics), _poses_of(views), depth)
    scan = scan.with_warnings(*refinement.warnings, *doubts(figures, poses, mismatch))
    for warning in scan.warnings:  # Now, since they may be a reason not to wait for the rest.
        console.print(f"Check the scan: {warning}")
    if choice.blurred:
        console.print(f"Blurred photos left out: {len(choice.blurred)}. Their depth is used.")
    references = [reference_of(scan[index], poses[index]) for index in choice.held_out]
    held_out = [view for index in choice.held_out if (view := refinement.refine_view(read(index)))]

    def read_requested(images: Images) -> DepthView | None:
        index = next((index for index, frame in enumerate(scan.stored) if frame.images == images), None)
        return (
            None
            if index is None
            else refinement.refine_view(view_of(scan[index], poses[index], depth, longest_side))
        )

    frames = Frames(views, held_out, references, [read_requested(images) for images in requested])

    def streamed() -> Iterator[DepthView]:
        # Together they weigh no more than the key frames, so fusion's thresholds mean the same in any scan.
        weight = np.float32(min(len(views) / len(choice.streamed), 1))
        for view in track(ahead(read, choice.streamed), "Fusing further frames", len(choice.streamed)):
            if aligned := refinement.refine_view(view, links=1):
                yield replace(aligned, confidence=weight * aligned.confidence, color=None)

    further = streamed() if choice.streamed else iter(())
    return Prepared(frames, further, local_from_scan, depth, mismatch or 0.0, scan, registration)


def _track_and_register(scan: Scan, depth: float, hold_out: bool, stages: StageCache) -> Registered:
    """Tracking needs color that is roughly registered, and a time lag shows only once there are poses."""
    rough = register_color(scan, depth)
    passive = scan.held_out if hold_out else ()
    poses, warnings = stages.run("track", partial(follow, rough.scan, depth, passive))
    depth_poses = {}
    for index, pose in poses.items():
        found = rough.scan.stored[index].recalibration
        depth_poses[index] = pose if found is None else pose @ found.color_from_depth
    fine = register_color(on_track(scan, (depth_poses, warnings)), depth)
    if fine.registration is not None:
        return fine
    return Registered(on_track(rough.scan, (poses, warnings)), rough.registration)


def _poses_of(views: list[DepthView]) -> np.ndarray:
    return np.array([view.world_from_camera for view in views])
