"""Poses for a scan that has none. A frame that cannot be placed with confidence is left out, and reported."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby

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

# A frame becomes a key frame when the nearest one is this far away, or shares less than this with it.
KEYFRAME_VIEW_DISTANCE, MIN_KEYFRAME_OVERLAP = 0.14, 0.6
MAX_KEYFRAMES = 1500  # 230 MB.
MAX_TESTED_KEYFRAMES = 2
SUFFICIENT_AGREEMENT = 0.7  # With this agreement no other guess is tried.
MIN_TRACKED_FRACTION = 0.25  # A share of the frames.
MAX_LISTED_RANGES = 5
MAX_PREDICTION_ERROR_PERIODS = 0.15  # How far from its predicted place a view of a repeating pattern may be.

# A key frame, and a camera's pose in it.
RelativePose = tuple[int, np.ndarray]

# The poses of the frames that could be placed, and any warnings.
TrackingResult = tuple[dict[int, np.ndarray], list[BuildWarning]]


def ensure_poses(scan: Scan, depth: float) -> Scan:
    """Return the scan with tracked poses, or its own: adjusted for a rig, or mended where they jump.

    `depth` is its typical depth.
    """
    poses = scan.poses
    if poses is None:
        return track_scan(scan, depth)
    return adjust_rig(scan, depth) if scan.has_few_views else repair_pose_jumps(scan, poses, depth)


def track_scan(scan: Scan, depth: float, passive: Collection[int] = ()) -> Scan:
    return apply_tracking(scan, track_camera(scan, depth, passive))


def track_camera(scan: Scan, depth: float, passive: Collection[int] = ()) -> TrackingResult:
    """The frames in `passive` never place others."""
    model, places, warnings = KeyframeMap(scan, depth), dict[int, RelativePose](), []
    recent: list[RelativePose] = []

    def pyramid_at(index: int) -> Pyramid:
        return build_pyramid(make_frame_thumbnail(scan[index], TRACKING_SIDE_PX))

    active = sorted(set(range(len(scan))) - set(passive))
    for index, pyramid in zip(
        active, track(prefetch_map(pyramid_at, active), "Tracking the camera", len(active)), strict=True
    ):
        anchor = _locate(model, index, pyramid, recent)
        if len(model.keys) < MAX_KEYFRAMES and (
            anchor is None or _needs_keyframe(anchor, model, scan, index, depth)
        ):
            places[index] = model.add(index, pyramid, anchor), np.eye(4)
        elif anchor is not None:
            places[index] = anchor[0], anchor[1].target_from_source
        else:
            continue
        # A frame that fits nothing may be a spoiled one, so the last that did fit stays a guess.
        recent = [*recent[-1:], places[index]] if anchor else [places[index], *recent[-1:]]
    model.close_loops()
    if (factor := model.estimate_focal_factor()) != 1:
        which = "longer" if factor > 1 else "shorter"
        warnings.append(
            BuildWarning(
                "calibration",
                f"The frames agree better with a {which} focal length than is given. Check --intrinsics.",
            )
        )

    # What was lost on the way may fit the finished model, coming from either side.
    main = Counter(model.keys[key].submap for key, _ in places.values()).most_common(1)[0][0]
    places = {index: place for index, place in places.items() if model.keys[place[0]].submap == main}
    for step in (1, -1):
        for index in range(len(scan))[::step]:
            before = [places[other] for other in (index - 2 * step, index - step) if other in places]
            wanted = index not in places and (index - step in places or (index in passive and step < 0))
            if wanted and (anchor := _locate(model, index, pyramid_at(index), before, main)):
                places[index] = anchor[0], anchor[1].target_from_source
    return {index: model.keys[key].pose @ pose for index, (key, pose) in places.items()}, warnings


def _locate(
    model: KeyframeMap, index: int, pyramid: Pyramid, recent: list[RelativePose], piece: int | None = None
) -> tuple[int, IcpResult] | None:
    """The key frame that a frame fits best. `recent` are the places of the frames before it."""
    if (period := measure_period(pyramid[0])) is not None:
        return _locate_on_pattern(model, pyramid, recent, period)
    found = []
    for key, guess in _predict_poses(model, recent):
        if fit := model.align_to_keyframe(pyramid, key, guess):
            found.append((key, fit))
            if fit.agreement.in_both > SUFFICIENT_AGREEMENT:
                return key, fit
    if not found:
        keys = [number for number, key in enumerate(model.keys) if piece in (None, key.submap)]
        found = list(model.relocalize(index, pyramid, keys))
    return max(found, key=lambda pair: float(pair[1].agreement.score), default=None)


def _locate_on_pattern(
    model: KeyframeMap, pyramid: Pyramid, recent: list[RelativePose], period: float
) -> tuple[int, IcpResult] | None:
    """Place a view of a repeating pattern only where the camera's steady motion predicts it."""
    if len(recent) < 2 or len({model.keys[key].submap for key, _ in recent}) > 1:
        return None
    key, guess = next(_predict_poses(model, recent))
    fit = model.align_to_keyframe(pyramid, key, guess)
    if fit is None:
        return None
    middle = pyramid[0].points.mean(axis=1)
    surprise = transform_points(fit.target_from_source, middle) - transform_points(guess, middle)
    return (key, fit) if np.linalg.norm(surprise) < MAX_PREDICTION_ERROR_PERIODS * period else None


def _predict_poses(model: KeyframeMap, recent: list[RelativePose]) -> Iterator[RelativePose]:
    """That the camera moved on as before, then that it stood still."""
    poses = [(model.keys[key].submap, model.keys[key].pose @ pose) for key, pose in recent]
    guesses = poses[-1:]
    if len(poses) == 2 and poses[0][0] == poses[1][0]:
        guesses.insert(0, (poses[1][0], poses[1][1] @ np.linalg.solve(poses[0][1], poses[1][1])))
    elif len(poses) == 2:
        guesses = poses
    for rank in range(MAX_TESTED_KEYFRAMES):
        for piece, pose in guesses:
            for key in model.find_nearest(pose, piece)[rank : rank + 1]:
                yield key, np.linalg.solve(model.keys[key].pose, pose)


def _needs_keyframe(
    anchor: tuple[int, IcpResult], model: KeyframeMap, scan: Scan, index: int, depth: float
) -> bool:
    key, fit = anchor
    adds_color = scan.stored[index].images.color and not scan.stored[model.keys[key].index].images.color
    gap = view_distances(np.eye(4), fit.target_from_source, depth)
    return bool(
        adds_color
        or gap > KEYFRAME_VIEW_DISTANCE
        or (fit.agreement.overlap < MIN_KEYFRAME_OVERLAP and gap > KEYFRAME_VIEW_DISTANCE / 3)
    )


def apply_tracking(scan: Scan, found: TrackingResult) -> Scan:
    """The frames that were placed, in the world of the first."""
    poses, scan = found[0], scan.with_warnings(*found[1])
    lost = [index for index in range(len(scan)) if index not in poses]
    advice = "Move the camera slowly, with some texture or shape always in view."
    if len(poses) < max(MIN_TRACKED_FRACTION * len(scan), min(len(scan), 2)):
        raise InputError(
            f"{scan.path} has no poses, and only {len(poses)} of its {len(scan)} frames could be tracked. "
            f"{advice} If you did, check --intrinsics."
        )
    first = np.linalg.inv(poses[min(poses)])
    result = replace(
        scan.with_frame_poses({index: first @ pose for index, pose in poses.items()}), tracked=True
    )
    if not lost:
        return result
    runs = [
        [index for _, index in run] for _, run in groupby(enumerate(lost), lambda pair: pair[1] - pair[0])
    ]
    names = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    listed = ", ".join(names[:MAX_LISTED_RANGES]) + (", ..." if len(names) > MAX_LISTED_RANGES else "")
    return result.with_warnings(
        BuildWarning(
            "tracking_lost",
            f"The track was lost in {len(lost)} of {len(scan)} frames ({listed}), "
            f"which are left out. {advice}",
        )
    )
