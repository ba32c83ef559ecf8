"""Track the camera of a scan that has no poses. Frames that cannot be placed are left out and reported."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.progress import track
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.pyramid import make_frame_thumbnail
from reconstruct.scans.scan import Scan
from reconstruct.tracking.icp_odometry import IcpResult, Pyramid, build_pyramid
from reconstruct.tracking.keyframe_map import TRACKING_SIDE_PX, KeyframeMap
from reconstruct.tracking.multiview_icp import adjust_rig
from reconstruct.tracking.periodicity import measure_period
from reconstruct.tracking.pose_jumps import repair_pose_jumps
from reconstruct.tracking.twists import view_distances

# A frame becomes a keyframe when the nearest one is farther than this, or overlaps it too little.
KEYFRAME_VIEW_DISTANCE = 0.14
MIN_KEYFRAME_OVERLAP = 0.6
MAX_KEYFRAMES = 1500  # This many keyframes take 230 MB.
MAX_TESTED_KEYFRAMES = 2
SUFFICIENT_AGREEMENT = 0.7  # With this agreement, no other initial guess is tried.
MIN_TRACKED_FRACTION = 0.25
MAX_LISTED_RANGES = 5
MAX_PREDICTION_ERROR_PERIODS = 0.15  # How far a fit may differ from the prediction, in periods of a pattern.

RelativePose = tuple[int, np.ndarray]  # A keyframe's number, and `keyframe_from_camera`.

TrackingResult = tuple[dict[int, np.ndarray], list[BuildWarning]]  # Poses by frame index, and warnings.


def ensure_poses(scan: Scan, depth: float) -> Scan:
    """Track a scan that has no poses. Otherwise, refine a camera rig's poses or repair pose jumps."""
    if (poses := scan.poses) is None:
        return track_scan(scan, depth)
    return adjust_rig(scan, depth) if scan.has_few_views else repair_pose_jumps(scan, poses, depth)


def track_scan(scan: Scan, depth: float, passive: Collection[int] = ()) -> Scan:
    return apply_tracking(scan, track_camera(scan, depth, passive))


def track_camera(scan: Scan, depth: float, passive: Collection[int] = ()) -> TrackingResult:
    """Estimate frame poses by keyframe tracking with loop closure. `passive` frames are never keyframes."""
    keyframes = KeyframeMap(scan, depth)
    poses: dict[int, RelativePose] = {}
    recent: list[RelativePose] = []

    def pyramid_at(index: int) -> Pyramid:
        return build_pyramid(make_frame_thumbnail(scan[index], TRACKING_SIDE_PX))

    active = sorted(set(range(len(scan))) - set(passive))
    pyramids = track(prefetch_map(pyramid_at, active), "Tracking the camera", len(active))
    for index, pyramid in zip(active, pyramids, strict=True):
        anchor = _locate(keyframes, index, pyramid, recent)
        is_new = anchor is None or _needs_keyframe(anchor, keyframes, scan, index, depth)
        if is_new and len(keyframes.keys) < MAX_KEYFRAMES:
            poses[index] = keyframes.add(index, pyramid, anchor), np.eye(4)
        elif anchor is not None:
            poses[index] = anchor[0], anchor[1].target_from_source
        else:
            continue
        # A frame that fits nothing may be corrupt, so the last good pose remains an initial guess.
        recent = [*recent[-1:], poses[index]] if anchor else [poses[index], *recent[-1:]]
    keyframes.close_loops()
    warnings = []
    if (factor := keyframes.estimate_focal_factor()) != 1:
        direction = "longer" if factor > 1 else "shorter"
        text = f"The frames agree better with a {direction} focal length than is given. Check --intrinsics."
        warnings.append(BuildWarning("calibration", text))

    # Lost frames may fit the finished map, so they are retried in a forward and a backward pass.
    main_submap = Counter(keyframes.keys[key].submap for key, _ in poses.values()).most_common(1)[0][0]
    poses = {index: place for index, place in poses.items() if keyframes.keys[place[0]].submap == main_submap}
    for step in (1, -1):
        for index in range(len(scan))[::step]:
            before = [poses[other] for other in (index - 2 * step, index - step) if other in poses]
            wanted = index not in poses and (index - step in poses or (index in passive and step < 0))
            if wanted and (anchor := _locate(keyframes, index, pyramid_at(index), before, main_submap)):
                poses[index] = anchor[0], anchor[1].target_from_source
    return {index: keyframes.keys[key].pose @ pose for index, (key, pose) in poses.items()}, warnings


def _locate(
    keyframes: KeyframeMap, index: int, pyramid: Pyramid, recent: list[RelativePose], submap: int = -1
) -> tuple[int, IcpResult] | None:
    """Localize a frame from the `recent` poses or by relocalization. Return (keyframe, ICP fit) or None."""
    if (period := measure_period(pyramid[0])) is not None:
        return _locate_on_pattern(keyframes, pyramid, recent, period)
    candidates = []
    for key, guess in _predict_poses(keyframes, recent):
        if fit := keyframes.align_to_keyframe(pyramid, key, guess):
            candidates.append((key, fit))
            if fit.agreement.in_both > SUFFICIENT_AGREEMENT:
                return key, fit
    if not candidates:
        keys = [number for number, key in enumerate(keyframes.keys) if submap in (-1, key.submap)]
        candidates = list(keyframes.relocalize(index, pyramid, keys))
    return max(candidates, key=lambda pair: float(pair[1].agreement.score), default=None)


def _locate_on_pattern(
    keyframes: KeyframeMap, pyramid: Pyramid, recent: list[RelativePose], period: float
) -> tuple[int, IcpResult] | None:
    """Align a view of a repeating pattern, but accept only a pose near the constant-velocity prediction."""
    if len(recent) < 2 or len({keyframes.keys[key].submap for key, _ in recent}) > 1:
        return None
    key, guess = next(_predict_poses(keyframes, recent))
    fit = keyframes.align_to_keyframe(pyramid, key, guess)
    if fit is None:
        return None
    center = pyramid[0].points.mean(axis=1)
    error = transform_points(fit.target_from_source, center) - transform_points(guess, center)
    return (key, fit) if np.linalg.norm(error) < MAX_PREDICTION_ERROR_PERIODS * period else None


def _predict_poses(keyframes: KeyframeMap, recent: list[RelativePose]) -> Iterator[RelativePose]:
    """Yield initial guesses for ICP: first from a constant-velocity model, then from a stationary camera."""
    poses = [(keyframes.keys[key].submap, keyframes.keys[key].pose @ pose) for key, pose in recent]
    guesses = poses[-1:]
    if len(poses) == 2 and poses[0][0] == poses[1][0]:
        guesses.insert(0, (poses[1][0], poses[1][1] @ np.linalg.solve(poses[0][1], poses[1][1])))
    elif len(poses) == 2:
        guesses = poses
    for rank in range(MAX_TESTED_KEYFRAMES):
        for submap, pose in guesses:
            for key in keyframes.find_nearest(pose, submap)[rank : rank + 1]:
                yield key, np.linalg.solve(keyframes.keys[key].pose, pose)


def _needs_keyframe(
    anchor: tuple[int, IcpResult], keyframes: KeyframeMap, scan: Scan, index: int, depth: float
) -> bool:
    key, fit = anchor
    adds_color = scan.stored[index].images.color and not scan.stored[keyframes.keys[key].index].images.color
    distance = view_distances(np.eye(4), fit.target_from_source, depth)
    loses_overlap = fit.agreement.overlap < MIN_KEYFRAME_OVERLAP and distance > KEYFRAME_VIEW_DISTANCE / 3
    return bool(adds_color or distance > KEYFRAME_VIEW_DISTANCE or loses_overlap)


def apply_tracking(scan: Scan, tracking: TrackingResult) -> Scan:
    """Return a scan of the tracked frames, posed relative to the first. Refuse it if too few were tracked."""
    poses, warnings = tracking
    lost = [index for index in range(len(scan)) if index not in poses]
    advice = "Move the camera slowly, with some texture or shape always in view."
    if len(poses) < max(MIN_TRACKED_FRACTION * len(scan), min(len(scan), 2)):
        raise InputError(
            f"{scan.path} has no poses, and only {len(poses)} of its {len(scan)} frames could be tracked. "
            f"{advice} If you did, check --intrinsics."
        )
    first = np.linalg.inv(poses[min(poses)])
    scan = scan.with_warnings(*warnings)
    result = replace(scan.with_frame_poses({i: first @ pose for i, pose in poses.items()}), tracked=True)
    if not lost:
        return result
    runs = np.split(lost, np.flatnonzero(np.diff(lost) > 1) + 1)
    names = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    listed = ", ".join(names[:MAX_LISTED_RANGES]) + (", ..." if len(names) > MAX_LISTED_RANGES else "")
    text = f"The track was lost in {len(lost)} of {len(scan)} frames ({listed}), which are left out."
    return result.with_warnings(BuildWarning("tracking_lost", f"{text} {advice}"))
