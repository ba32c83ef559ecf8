"""Whether a scan can be built, and whether it is worth building."""

from dataclasses import dataclass

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scans.scan import Frame, Scan
from reconstruct.transforms import invert, transform_points

SAMPLED_FRAMES = 24
PIXELS_ACROSS = 160  # Depth is thinned to about this width.

PLAUSIBLE_MEDIAN_DEPTH_M = (0.1, 4.5)
LEAST_COVERAGE = 0.15  # A close RealSense scan with a third of its pixels builds well.
LEAST_TRAVEL = 0.1  # The camera path's extent, as a share of the median depth.

# Frames are compared once the camera has moved by this share of the median depth, or turned by as many
# radians. Consecutive video frames agree whatever the poses mean.
BASELINE = 0.1
LEAST_OVERLAP = 0.1
# The upper quartile of the mismatch, as a share of depth: the median is fooled by a table that a wrong
# pose carries onto itself. Three real scans gave 0.006 to 0.024, and 0.11 or more with their poses inverted
# or their axes flipped.
MOST_MISMATCH = 0.05


@dataclass(frozen=True)
class Summary:
    """What `simbridge inspect` reports. Depth figures come from frames spread through the scan."""

    format: str
    frames: int
    color_frames: int
    color_size: tuple[int, int]
    depth_size: tuple[int, int]
    median_depth_m: float
    depth_range_m: tuple[float, float]  # The 5th and 95th percentiles.
    depth_coverage: float
    camera_travel_m: float  # The diagonal of the box around the camera's path.
    depth_mismatch: float | None  # Between neighbouring frames, as a share of depth. None without overlap.
    warnings: list[str]  # The reader's, then those about the figures above.


def check_buildable(scan: Scan) -> np.ndarray:
    """Refuse a scan that reads well but that a build cannot use. Returns its (N, 4, 4) poses."""
    poses = scan.poses
    if poses is None:
        raise InputError(
            f"{scan.path} has no valid camera poses. Add rigid world-from-camera poses: frame-N.pose.txt "
            "for frame files, groundtruth.txt on the images' clock for TUM, or the app's frame_N.json."
        )
    if not scan.color_frames:
        raise InputError(
            f"{scan.path} has no colour image that goes with a depth image. Export it again with colour."
        )
    return poses


def summarize(scan: Scan) -> Summary:
    poses = check_buildable(scan)
    indices = np.unique(np.linspace(0, len(scan) - 1, SAMPLED_FRAMES).round().astype(int))
    frames = {int(index): scan.without_color(index) for index in indices}
    known = np.concatenate([frame.depth[frame.depth > 0] for frame in frames.values()])
    near, median, far = (float(value) for value in np.percentile(known, (5, 50, 95)))
    coverage = len(known) / sum(frame.depth.size for frame in frames.values())
    travel = float(np.linalg.norm(np.ptp(poses[:, :3, 3], axis=0)))
    mismatches = []
    for index, frame in frames.items():
        other = _neighbour(poses, index, median)
        if other is not None:
            mismatches.append(
                _mismatch(frame, scan.without_color(other), invert(poses[other]) @ poses[index])
            )
    overlapping = [value for value in mismatches if value is not None]
    mismatch = float(np.median(overlapping)) if overlapping else None
    color = scan[scan.color_frames[0]].color
    assert color is not None
    return Summary(
        format=scan.format,
        frames=len(scan),
        color_frames=len(scan.color_frames),
        color_size=(color.shape[1], color.shape[0]),
        depth_size=(frames[0].depth.shape[1], frames[0].depth.shape[0]),
        median_depth_m=median,
        depth_range_m=(near, far),
        depth_coverage=coverage,
        camera_travel_m=travel,
        depth_mismatch=mismatch,
        warnings=scan.warnings + _warnings(median, coverage, travel, mismatch),
    )


def _warnings(median: float, coverage: float, travel: float, mismatch: float | None) -> list[str]:
    warnings = []
    suspects = "Check the depth unit, the intrinsics, and the axes and direction of the poses."
    if not PLAUSIBLE_MEDIAN_DEPTH_M[0] <= median <= PLAUSIBLE_MEDIAN_DEPTH_M[1]:
        warnings.append(
            f"The median depth is {median:.3g} m, unlikely for a workspace. Check the depth unit."
        )
    if coverage < LEAST_COVERAGE:
        warnings.append(
            f"Only {coverage:.0%} of pixels have depth. Keep within the sensor's range, and out of sunlight."
        )
    if travel < LEAST_TRAVEL * median:
        warnings.append(
            f"The camera hardly moved ({travel:.2f} m, at a depth of {median:.2f} m), so objects are seen "
            "from one side only. Walk around them. If you did, check the direction of the poses: an orbit "
            "written as camera-from-world looks like this."
        )
    elif mismatch is None:
        warnings.append(f"Neighbouring frames do not overlap under their poses. {suspects}")
    if mismatch is not None and mismatch > MOST_MISMATCH:
        warnings.append(f"Depth disagrees by {mismatch:.0%} between neighbouring frames. {suspects}")
    return warnings


def _neighbour(poses: np.ndarray, index: int, median_depth: float) -> int | None:
    """The frame nearest in order whose view differs enough to test the poses."""
    moved = np.linalg.norm(poses[:, :3, 3] - poses[index, :3, 3], axis=1) / median_depth
    turned = np.linalg.norm(poses[:, :3, 2] - poses[index, :3, 2], axis=1)
    apart = np.flatnonzero(np.maximum(moved, turned) > BASELINE)
    return int(apart[np.argmin(np.abs(apart - index))]) if len(apart) else None


def _mismatch(source: Frame, target: Frame, target_from_source: np.ndarray) -> float | None:
    """Carry one frame's depth into another, and give the upper quartile of the relative difference."""
    step = max(source.depth.shape[1] // PIXELS_ACROSS, 1)
    rows, columns = (step * axis for axis in np.nonzero(source.depth[::step, ::step]))
    rays = np.stack([columns, rows, np.ones(len(rows))], axis=1) @ np.linalg.inv(source.depth_intrinsics).T
    points = transform_points(target_from_source, rays * source.depth[rows, columns, None])
    points = points[points[:, 2] > 1e-3]
    pixels = np.rint((points / points[:, 2:]) @ target.depth_intrinsics[:2].T).astype(int)
    inside = ((pixels >= 0) & (pixels < target.depth.shape[::-1])).all(axis=1)
    carried, seen = points[inside, 2], target.depth[pixels[inside, 1], pixels[inside, 0]]
    if np.count_nonzero(seen) <= LEAST_OVERLAP * len(rows):
        return None
    return float(np.percentile(np.abs(carried[seen > 0] / seen[seen > 0] - 1), 75))
