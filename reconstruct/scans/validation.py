"""Whether a scan can be built, and whether it is worth building."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert, transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.conventions import SCORING_POINTS, SCORING_SIDE_PX
from reconstruct.scans.limits import MAX_PATH_EXTENT_M, PLAUSIBLE_MEDIAN_DEPTH_M
from reconstruct.scans.pyramid import PyramidLevel, make_frame_thumbnail, measure_agreement
from reconstruct.scans.scan import Scan

SAMPLED_FRAMES = 24
MISMATCH_WIDTH_PX = 160  # Depth is thinned to about this width.

MIN_DEPTH_COVERAGE = 0.15  # A close RealSense scan with a third of its pixels builds well.
MIN_TRAVEL_RATIO = 0.1  # The camera path's extent, as a share of the median depth.

# Frames are compared once the camera has moved by this share of the median depth, or turned by as many
# radians. Consecutive video frames agree whatever the poses mean.
MIN_MISMATCH_BASELINE = 0.1
MIN_MISMATCH_OVERLAP = 0.1
# The upper quartile of the mismatch, as a share of depth: the median is fooled by a table that a wrong
# pose carries onto itself. Three real scans gave 0.006 to 0.024.
MAX_DEPTH_MISMATCH = 0.05
# Between cameras that face this far apart, much of what one sees is only hidden from the other.
WIDE_BASELINE_RAD = np.radians(35)
MIN_VISIBLE_SHARE = 0.3

DepthAndIntrinsics = tuple[np.ndarray, np.ndarray]  # An image and its intrinsics.


class DepthStats(NamedTuple):
    near: float  # The 5th percentile, in metres.
    median: float
    far: float  # The 95th.
    coverage: float  # The share of pixels that have depth.


def check_buildable(scan: Scan) -> None:
    """Refuse a scan that reads well but that a build cannot use."""
    if not set(scan.color_frames) - set(scan.held_out):
        raise InputError(
            f"{scan.path} has no colour image that goes with a depth image. Export it again with colour."
        )


def sample_indices(count: int, most: int = SAMPLED_FRAMES) -> list[int]:
    """Indices spread evenly from the first to the last."""
    return np.unique(np.linspace(0, count - 1, most).round().astype(int)).tolist()


def measure_depth_stats(scan: Scan, frames: int = SAMPLED_FRAMES) -> DepthStats:
    depths = [scan.load_without_color(index).depth for index in sample_indices(len(scan), frames)]
    known = np.concatenate([depth[depth > 0] for depth in depths])
    if not len(known):
        raise InputError(f"No depth in {scan.path} falls in the colour camera's view. Check its calibration.")
    near, median, far = np.percentile(known[:: len(known) // 500_000 + 1], (5, 50, 95)).tolist()
    return DepthStats(near, median, far, len(known) / sum(depth.size for depth in depths))


def measure_path_extent(poses: np.ndarray) -> float:
    """The diagonal of the box around the camera's path."""
    return float(np.linalg.norm(np.ptp(poses[:, :3, 3], axis=0)))


def measure_depth_mismatch(
    depth_of: Callable[[int], DepthAndIntrinsics], poses: np.ndarray, median: float
) -> float | None:
    """Between neighbouring frames, as a share of depth. None if none overlap."""
    pairs = ((index, _find_neighbor(poses, index, median)) for index in sample_indices(len(poses)))
    each = (
        _measure_pair_mismatch(depth_of(a), depth_of(b), invert(poses[b]) @ poses[a])
        for a, b in pairs
        if b is not None
    )
    overlapping = [value for value in each if value is not None]
    return float(np.median(overlapping)) if overlapping else None


def list_quality_warnings(
    figures: DepthStats, poses: np.ndarray | None, mismatch: float | None
) -> list[BuildWarning]:
    warnings, median = [], figures.median
    suspects = "Check the depth unit, the intrinsics, and the axes and direction of the poses."
    if not PLAUSIBLE_MEDIAN_DEPTH_M[0] <= median <= PLAUSIBLE_MEDIAN_DEPTH_M[1]:
        warnings.append(
            BuildWarning(
                "depth_range",
                f"The median depth is {median:.3g} m, unlikely for a workspace. Check --depth-unit.",
            )
        )
    if figures.coverage < MIN_DEPTH_COVERAGE:
        warnings.append(
            BuildWarning(
                "sparse_depth",
                f"Only {figures.coverage:.0%} of pixels have depth. "
                "Keep within the sensor's range, and out of sunlight.",
            )
        )
    if poses is None:
        return warnings
    if len(poses) == 1:
        warnings.append(
            BuildWarning(
                "few_viewpoints", "The scan is a single frame, so objects are seen from one side only."
            )
        )
    elif measure_path_extent(poses) < MIN_TRAVEL_RATIO * median:
        warnings.append(
            BuildWarning(
                "few_viewpoints",
                f"The camera hardly moved ({measure_path_extent(poses):.2f} m, at a depth of {median:.2f} m), "
                "so objects are seen from one side only. Walk around them. "
                "If you did, the poses do not show it.",
            )
        )
    elif mismatch is None:
        warnings.append(
            BuildWarning(
                "frames_disagree", f"Neighbouring frames do not overlap under their poses. {suspects}"
            )
        )
    if mismatch is not None and mismatch > MAX_DEPTH_MISMATCH:
        warnings.append(
            BuildWarning(
                "frames_disagree",
                f"Depth disagrees by {mismatch:.0%} between neighbouring frames. {suspects}",
            )
        )
    return warnings


def _find_neighbor(poses: np.ndarray, index: int, median_depth: float) -> int | None:
    """The frame nearest in order whose view differs enough to test the poses."""
    moved = np.linalg.norm(poses[:, :3, 3] - poses[index, :3, 3], axis=1) / median_depth
    turned = np.linalg.norm(poses[:, :3, 2] - poses[index, :3, 2], axis=1)
    apart = np.flatnonzero(np.maximum(moved, turned) > MIN_MISMATCH_BASELINE)
    return int(apart[np.argmin(np.abs(apart - index))]) if len(apart) else None


def _measure_pair_mismatch(
    source: DepthAndIntrinsics, target: DepthAndIntrinsics, target_from_source: np.ndarray
) -> float | None:
    """Carry one frame's depth into another, and give the upper quartile of the relative difference."""
    (depth, intrinsics), (target_depth, target_intrinsics) = source, target
    step = max(depth.shape[1] // MISMATCH_WIDTH_PX, 1)
    thinned = depth[::step, ::step]
    own = (make_pixel_rays(intrinsics / [[step], [step], [1]], thinned.shape) * thinned[..., None])[
        thinned > 0
    ]
    points = transform_points(target_from_source, own)
    points = points[points[:, 2] > 1e-3]
    pixels = np.rint((points / points[:, 2:]) @ target_intrinsics[:2].T).astype(int)
    inside = ((pixels >= 0) & (pixels < target_depth.shape[::-1])).all(axis=1)
    carried, seen = points[inside, 2], target_depth[pixels[inside, 1], pixels[inside, 0]]
    if np.count_nonzero(seen) <= MIN_MISMATCH_OVERLAP * len(own):
        return None
    behind = carried[seen > 0] / seen[seen > 0] - 1
    if target_from_source[2, 2] < np.cos(WIDE_BASELINE_RAD):
        visible = behind < MAX_DEPTH_MISMATCH
        behind = behind[visible] if visible.mean() > MIN_VISIBLE_SHARE else behind
    return float(np.percentile(np.abs(behind), 75))


MAX_POSE_DISTANCE_RATIO, MAX_POSE_OUTLIER_SHARE = (
    10.0,
    0.1,
)  # Times the scan's usual extent; and a share of the frames.
MIN_STATIONARY_AGREEMENT = 0.7  # Two views from one place agree at least this well.


def drop_frozen_poses(scan: Scan, poses: np.ndarray) -> Scan:
    """Drops the frames that repeat a pose while the view changes. If all do, the scan has no poses."""
    runs = np.split(np.arange(len(scan)), np.flatnonzero(np.diff(poses, axis=0).any(axis=(1, 2))) + 1)
    tried = [run for run in runs if len(run) > 1]
    stuck = [
        int(k) for run in compress(tried, prefetch_map(partial(_view_changes, scan), tried)) for k in run[1:]
    ]
    if not stuck:
        return scan
    if len(runs) == 1:
        warning = BuildWarning(
            "pose_source", "Every frame has the same pose though the view changes, so the camera is tracked."
        )
        return scan.with_frame_poses(dict.fromkeys(range(len(scan)))).with_warnings(warning)
    warning = BuildWarning(
        "frames_skipped",
        f"Skipped {len(stuck)} of {len(scan)} frames, whose pose stays the same though the view changes.",
    )
    return scan.drop_frames(stuck).with_warnings(warning)


def _view_changes(scan: Scan, run: np.ndarray) -> bool:
    indices = np.unique(run[[0, len(run) // 2, -1]]).tolist()
    first, *others = (
        PyramidLevel(make_frame_thumbnail(scan[index], SCORING_SIDE_PX), SCORING_POINTS) for index in indices
    )
    return any(
        measure_agreement(first, other, np.eye(4)).in_both < MIN_STATIONARY_AGREEMENT for other in others
    )


def drop_outlier_poses(scan: Scan, depth: float) -> Scan:
    if (poses := scan.poses) is None:
        return scan
    distances = np.linalg.norm(poses[:, :3, 3] - np.median(poses[:, :3, 3], axis=0), axis=1)
    strays = distances > MAX_POSE_DISTANCE_RATIO * (
        depth + np.quantile(distances, 1 - MAX_POSE_OUTLIER_SHARE, method="lower")
    )
    extent = measure_path_extent(poses[~strays])
    if extent > MAX_PATH_EXTENT_M:
        raise InputError(
            f"The camera's path in {scan.path} spans {extent:,.0f} m, "
            f"and the limit is {MAX_PATH_EXTENT_M:.0f} m. Give a part of the scan, or the right --pose-unit."
        )
    if not strays.any():
        return scan
    warning = BuildWarning(
        "frames_skipped",
        f"Skipped {strays.sum()} of {len(scan)} frames, whose poses lie far from all the others.",
    )
    return scan.drop_frames(np.flatnonzero(strays).tolist()).with_warnings(warning)
