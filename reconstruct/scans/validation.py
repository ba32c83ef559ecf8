"""Check a scan's quality: depth statistics, agreement between frames, and poses from a lost tracker."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert, transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scans.conventions import make_scoring_level
from reconstruct.scans.limits import MAX_PATH_EXTENT_M, PLAUSIBLE_MEDIAN_DEPTH_M
from reconstruct.scans.pyramid import measure_agreement
from reconstruct.scans.scan import Scan

SAMPLED_FRAMES = 24
MISMATCH_WIDTH_PX = 160  # Depth is subsampled to about this width.

MIN_DEPTH_COVERAGE = 0.15  # A close RealSense scan with a third of its pixels builds well.
MIN_TRAVEL_RATIO = 0.1  # The camera path's extent, as a share of the median depth.

# Frames are compared once the camera has moved by this share of the median depth, or turned by as many
# radians. Consecutive video frames agree whatever the poses mean.
MIN_MISMATCH_BASELINE = 0.1
MIN_MISMATCH_OVERLAP = 0.1
# This limits the upper quartile of the relative depth difference. The median would miss a wrong pose that
# maps a table onto itself. Three real scans have 0.006 to 0.024.
MAX_DEPTH_MISMATCH = 0.05
# Between cameras whose directions differ this much, occlusion explains many of the differences.
WIDE_BASELINE_RAD = np.radians(35)
MIN_VISIBLE_SHARE = 0.3

DepthAndIntrinsics = tuple[np.ndarray, np.ndarray]  # An image and its intrinsics.

MAX_POSE_DISTANCE_RATIO = 10.0  # A pose is an outlier at this multiple of the scan's typical extent.
MAX_POSE_OUTLIER_SHARE = 0.1
MIN_STATIONARY_AGREEMENT = 0.7  # Two views from one place agree at least this well.


class DepthStats(NamedTuple):
    near: float  # The 5th percentile, in meters.
    median: float
    far: float  # The 95th percentile.
    coverage: float  # The share of pixels that have depth.


def check_buildable(scan: Scan) -> None:
    """Refuse a scan that has no color frame to train on."""
    if not set(scan.color_frames) - set(scan.held_out):
        raise InputError(
            f"{scan.path} has no color image that goes with a depth image. Export it again with color."
        )


def sample_indices(count: int, limit: int = SAMPLED_FRAMES) -> list[int]:
    """Return at most `limit` indices, spread evenly from 0 to `count - 1`."""
    return np.unique(np.linspace(0, count - 1, limit).round().astype(int)).tolist()


def measure_depth_stats(scan: Scan, frames: int = SAMPLED_FRAMES) -> DepthStats:
    depths = [scan.load_without_color(index).depth for index in sample_indices(len(scan), frames)]
    known = np.concatenate([depth[depth > 0] for depth in depths])
    if not len(known):
        raise InputError(f"No depth in {scan.path} falls in the color camera's view. Check its calibration.")
    near, median, far = np.percentile(known[:: len(known) // 500_000 + 1], (5, 50, 95)).tolist()
    return DepthStats(near, median, far, len(known) / sum(depth.size for depth in depths))


def measure_path_extent(poses: np.ndarray) -> float:
    """Return the diagonal of the bounding box of the camera positions."""
    return float(np.linalg.norm(np.ptp(poses[:, :3, 3], axis=0)))


def measure_depth_mismatch(
    load_depth: Callable[[int], DepthAndIntrinsics], poses: np.ndarray, median: float
) -> float | None:
    """Return the median relative depth mismatch between neighboring frames, or None if none overlap."""
    pairs = ((index, _find_neighbor(poses, index, median)) for index in sample_indices(len(poses)))
    mismatches = (
        _measure_pair_mismatch(load_depth(a), load_depth(b), invert(poses[b]) @ poses[a])
        for a, b in pairs
        if b is not None
    )
    overlapping = [value for value in mismatches if value is not None]
    return float(np.median(overlapping)) if overlapping else None


def describe_scan_problems(
    stats: DepthStats, poses: np.ndarray | None, mismatch: float | None
) -> Iterator[BuildWarning]:
    """Yield warnings about implausible or sparse depth, too little motion, and frames that disagree."""
    median = stats.median
    suspects = "Check the depth unit, the intrinsics, and the axes and direction of the poses."
    if not PLAUSIBLE_MEDIAN_DEPTH_M[0] <= median <= PLAUSIBLE_MEDIAN_DEPTH_M[1]:
        text = f"The median depth is {median:.3g} m, unlikely for a workspace. Check --depth-unit."
        yield BuildWarning("depth_range", text)
    if stats.coverage < MIN_DEPTH_COVERAGE:
        advice = "Keep within the sensor's range, and out of sunlight."
        yield BuildWarning("sparse_depth", f"Only {stats.coverage:.0%} of pixels have depth. {advice}")
    if poses is None:
        return
    if len(poses) == 1:
        text = "The scan is a single frame, so objects are seen from one side only."
        yield BuildWarning("few_viewpoints", text)
    elif (extent := measure_path_extent(poses)) < MIN_TRAVEL_RATIO * median:
        yield BuildWarning(
            "few_viewpoints",
            f"The camera hardly moved ({extent:.2f} m, at a depth of {median:.2f} m), "
            "so objects are seen from one side only. Walk around them. If you did, the poses do not show it.",
        )
    elif mismatch is None:
        text = f"Neighboring frames do not overlap under their poses. {suspects}"
        yield BuildWarning("frames_disagree", text)
    if mismatch is not None and mismatch > MAX_DEPTH_MISMATCH:
        text = f"Depth disagrees by {mismatch:.0%} between neighboring frames. {suspects}"
        yield BuildWarning("frames_disagree", text)


def _find_neighbor(poses: np.ndarray, index: int, median_depth: float) -> int | None:
    """Return the frame nearest to `index` in order whose pose differs enough to compare depths, or None."""
    moved = np.linalg.norm(poses[:, :3, 3] - poses[index, :3, 3], axis=1) / median_depth
    turned = np.linalg.norm(poses[:, :3, 2] - poses[index, :3, 2], axis=1)
    apart = np.flatnonzero(np.maximum(moved, turned) > MIN_MISMATCH_BASELINE)
    return int(apart[np.argmin(np.abs(apart - index))]) if len(apart) else None


def _measure_pair_mismatch(
    source: DepthAndIntrinsics, target: DepthAndIntrinsics, target_from_source: np.ndarray
) -> float | None:
    """Reproject one frame's depth into another, and return the upper quartile of the relative difference."""
    (depth, intrinsics), (target_depth, target_intrinsics) = source, target
    step = max(depth.shape[1] // MISMATCH_WIDTH_PX, 1)
    thinned = depth[::step, ::step]
    rays = make_pixel_rays(intrinsics / [[step], [step], [1]], thinned.shape)
    source_points = (rays * thinned[..., None])[thinned > 0]
    points = transform_points(target_from_source, source_points)
    points = points[points[:, 2] > 1e-3]
    pixels = np.rint((points / points[:, 2:]) @ target_intrinsics[:2].T).astype(int)
    inside = ((pixels >= 0) & (pixels < target_depth.shape[::-1])).all(axis=1)
    projected, measured = points[inside, 2], target_depth[pixels[inside, 1], pixels[inside, 0]]
    if np.count_nonzero(measured) <= MIN_MISMATCH_OVERLAP * len(source_points):
        return None
    behind = projected[measured > 0] / measured[measured > 0] - 1
    if target_from_source[2, 2] < np.cos(WIDE_BASELINE_RAD):
        visible = behind < MAX_DEPTH_MISMATCH
        behind = behind[visible] if visible.mean() > MIN_VISIBLE_SHARE else behind
    return float(np.percentile(np.abs(behind), 75))


def drop_frozen_poses(scan: Scan, poses: np.ndarray) -> Scan:
    """Drop frames whose pose repeats while the view changes. If all poses are equal, discard the poses."""
    runs = np.split(np.arange(len(scan)), np.flatnonzero(np.diff(poses, axis=0).any(axis=(1, 2))) + 1)
    tried = [run for run in runs if len(run) > 1]
    frozen_runs = compress(tried, prefetch_map(partial(_view_changes, scan), tried))
    stuck = [int(k) for run in frozen_runs for k in run[1:]]
    if not stuck:
        return scan
    if len(runs) == 1:
        warning = BuildWarning(
            "pose_source", "Every frame has the same pose though the view changes, so the camera is tracked."
        )
        return scan.with_frame_poses(dict.fromkeys(range(len(scan)))).with_warnings(warning)
    text = f"Skipped {len(stuck)} of {len(scan)} frames, whose pose stays the same though the view changes."
    return scan.drop_frames(stuck).with_warnings(BuildWarning("frames_skipped", text))


def _view_changes(scan: Scan, run: np.ndarray) -> bool:
    indices = np.unique(run[[0, len(run) // 2, -1]]).tolist()
    first, *others = (make_scoring_level(scan, index) for index in indices)
    agreements = (measure_agreement(first, other, np.eye(4)) for other in others)
    return any(agreement.in_both < MIN_STATIONARY_AGREEMENT for agreement in agreements)


def drop_outlier_poses(scan: Scan, depth: float) -> Scan:
    """Drop frames whose positions lie far from all others, and refuse a path that is too long."""
    if (poses := scan.poses) is None:
        return scan
    distances = np.linalg.norm(poses[:, :3, 3] - np.median(poses[:, :3, 3], axis=0), axis=1)
    typical_extent = depth + np.quantile(distances, 1 - MAX_POSE_OUTLIER_SHARE, method="lower")
    outliers = distances > MAX_POSE_DISTANCE_RATIO * typical_extent
    extent = measure_path_extent(poses[~outliers])
    if extent > MAX_PATH_EXTENT_M:
        raise InputError(
            f"The camera's path in {scan.path} spans {extent:,.0f} m, "
            f"and the limit is {MAX_PATH_EXTENT_M:.0f} m. Give a part of the scan, or the right --pose-unit."
        )
    if not outliers.any():
        return scan
    text = f"Skipped {outliers.sum()} of {len(scan)} frames, whose poses lie far from all the others."
    return scan.drop_frames(np.flatnonzero(outliers).tolist()).with_warnings(
        BuildWarning("frames_skipped", text)
    )
