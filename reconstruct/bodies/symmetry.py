"""Find an object's rotational and mirror symmetries, to copy observed surface to its hidden sides."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from reconstruct.bodies.evidence import Evidence
from reconstruct.bodies.primitive_fitting import Box
from reconstruct.core.transforms import look_at, rotation_about_z
from reconstruct.fusion.footprints import convex_hull_2d, enclosing_rectangle

UP = np.array([0.0, 0.0, 1.0])
MAX_FIT_POINTS = 800
MIN_SIDE_POINTS = 30
MAX_TANGENTIAL_NORMAL = 0.4
MIN_SYMMETRIC_SHARE = 0.75  # The rest may be a handle or a spout.
MAX_RING_RULED_OUT = 0.2  # A point is symmetric if at most this share of its circle was seen to be empty.
MIN_TILT_GAIN = 0.1
MIN_UPRIGHT_SHARE = 0.9  # If an upright axis scores this high, no other axis is tried.
TEST_ANGLES, SWEEP_ANGLES = 12, 48
ARC_BINS, MIN_ARC_SHARE = 24, 0.3
MAX_RECTANGLE_FILL = 0.87  # A circle fills 0.79 of its enclosing square.
MAX_MIRROR_RULED_OUT = 0.1


@dataclass(frozen=True)
class Axis:
    origin: np.ndarray
    direction: np.ndarray

    def to_profile(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distance of (..., 3) points from the axis, and their position along it."""
        offsets = points - self.origin
        along = offsets @ self.direction
        return np.sqrt(np.maximum(np.sum(offsets**2, axis=-1) - along**2, 1e-12)), along

    def sweep(self, points: np.ndarray, count: int = SWEEP_ANGLES) -> np.ndarray:
        """Return (count, N, 3) copies of points, evenly spaced around the axis."""
        turns = Rotation.from_rotvec(np.outer(np.arange(count) * 2 * np.pi / count, self.direction))
        return (points - self.origin) @ turns.as_matrix().mT + self.origin


@dataclass(frozen=True)
class Revolution:
    """A surface of revolution that was fitted to an object's points."""

    axis: Axis
    symmetric: np.ndarray  # A mask of the points that lie on the surface of revolution.


def fit_revolution(
    points: np.ndarray, normals: np.ndarray, box: Box, evidence: Evidence
) -> Revolution | None:
    """Fit a surface of revolution to the points in `box`. Return None if too few of them lie on it."""
    step = len(points) // MAX_FIT_POINTS + 1
    sample, few_normals = points[::step], normals[::step]

    def measure_share(axis: Axis) -> float:
        symmetric = _find_symmetric(axis, sample, few_normals, evidence)
        return float(symmetric.mean()) if _spans_enough_arc(axis, sample[symmetric]) else 0.0

    middle = Axis(np.array([*enclosing_rectangle(points[:, :2])[0], 0]), UP)
    starts = [middle, _fit_normal_lines(sample, few_normals, UP)]
    axes = [middle] + [_refine_axis(axis, sample, few_normals, evidence.tolerance, False) for axis in starts]
    scored = [(measure_share(axis) + 0.01 * (axis is not middle), axis) for axis in axes]
    if max(score for score, _ in scored) < MIN_UPRIGHT_SHARE:
        starts = [_fit_normal_lines(sample, few_normals, None)]
        # A cylinder's axis is normal to its side's normals, or along its end's.
        directions = np.linalg.eigh(few_normals.T @ few_normals)[1].T
        starts += [_fit_normal_lines(sample, few_normals, direction) for direction in directions]
        starts += [Axis(box.axes @ box.bounds.mean(axis=0), direction) for direction in box.axes.T]
        axes = [_refine_axis(axis, sample, few_normals, evidence.tolerance, True) for axis in starts]
        scored += [(measure_share(axis) - MIN_TILT_GAIN, axis) for axis in axes]
    axis = max(scored, key=lambda pair: pair[0])[1]
    if measure_share(axis) < MIN_SYMMETRIC_SHARE:
        return None
    section = points @ look_at((0, 0, 0), axis.direction)[:3, :2]
    if convex_hull_2d(section).volume > MAX_RECTANGLE_FILL * enclosing_rectangle(section)[1].prod():
        return None  # The section is a rectangle. Most of a square's top would pass as symmetric.
    return Revolution(axis, _find_symmetric(axis, points, normals, evidence))


def mirror_points(points: np.ndarray, evidence: Evidence, *, may_flip: bool) -> np.ndarray:
    """Mirror (N, 3) points about their bounding box's midplanes, and return the copies not in free space.

    `may_flip` also allows mirroring the top onto the underside, which is wrong for a container.
    """
    center_xy, _, yaw = enclosing_rectangle(points[:, :2])
    center = np.array([*center_xy, (evidence.base + points[:, 2].max()) / 2])
    axes, images = rotation_about_z(yaw), [np.zeros((0, 3))]
    flips = [(-1, 1, 1), (1, -1, 1), (-1, -1, 1)] + ([(1, 1, -1), (-1, -1, -1)] if may_flip else [])
    for signs in flips:
        image = (points - center) @ axes * signs @ axes.T + center
        ruled_out = evidence.rules_out(image)
        if ruled_out.mean() < MAX_MIRROR_RULED_OUT:
            images.append(image[~ruled_out])
    return np.vstack(images)


def _spans_enough_arc(axis: Axis, points: np.ndarray) -> bool:
    """Return whether points span a wide enough arc around an axis to determine that axis."""
    across = (points - axis.origin) @ look_at((0, 0, 0), axis.direction)[:3, :2]
    counts = np.histogram(np.arctan2(*across.T), ARC_BINS, (-np.pi, np.pi))[0]
    return bool(np.sum(counts > 0.01 * len(points)) / ARC_BINS >= MIN_ARC_SHARE)


def _fit_normal_lines(points: np.ndarray, normals: np.ndarray, direction: np.ndarray | None) -> Axis:
    """Fit the axis that the points' normal lines intersect (Pottmann and Randrup's linear complex)."""
    center = points.mean(axis=0)
    moments, weights = np.cross(points - center, normals), np.ones((len(points), 1))
    for _ in range(4):
        spread = (weights * normals).T @ normals + 1e-3 * weights.sum() * np.eye(3)
        offset_from_direction = -np.linalg.solve(spread, (weights * normals).T @ moments)
        residuals = moments + normals @ offset_from_direction
        scatter = (weights * residuals).T @ residuals
        fitted = np.linalg.eigh(scatter)[1][:, 0] if direction is None else direction
        errors = np.abs(residuals @ fitted)[:, None]
        weights = 1 / (1 + (errors / (2 * np.median(errors) + 1e-6)) ** 2)
    return Axis(center + np.cross(fitted, offset_from_direction @ fitted), fitted)


def _split_normals(axis: Axis, points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the radial and the axial component of each normal."""
    radii, along = axis.to_profile(points)
    outward = (points - axis.origin - np.outer(along, axis.direction)) / radii[:, None]
    return np.einsum("ij,ij->i", normals, outward), normals @ axis.direction


def _refine_axis(
    axis: Axis, points: np.ndarray, normals: np.ndarray, tolerance: float, may_tilt: bool
) -> Axis:
    """Refine an axis of revolution so that each slice of the side wall is a circle about it."""
    for _ in range(2):
        radial, axial = _split_normals(axis, points, normals)
        side = (np.abs(radial) > 0.5) & (radial**2 + axial**2 > 0.6)
        if side.sum() < MIN_SIDE_POINTS:
            return axis
        axis = _fit_circles(axis, points[side], radial[side], axial[side], tolerance, may_tilt)
    return axis


def _fit_circles(
    axis: Axis, points: np.ndarray, radial: np.ndarray, axial: np.ndarray, tolerance: float, may_tilt: bool
) -> Axis:
    along = axis.to_profile(points)[1]
    slices = np.unique(2 * (along // (3 * tolerance)) + (radial > 0), return_inverse=True)[1]
    sizes = np.bincount(slices)
    across = look_at((0, 0, 0), axis.direction)[:3, :2]
    origin, length = axis.origin + along.mean() * axis.direction, np.ptp(points, axis=0).max()

    def shift_axis(shifts: np.ndarray) -> Axis:
        direction = axis.direction + across @ shifts[2:] / length if may_tilt else axis.direction
        return Axis(origin + across @ shifts[:2], direction / np.linalg.norm(direction))

    def residuals(shifts: np.ndarray) -> np.ndarray:
        profile = shift_axis(shifts).to_profile(points)
        offsets = [values - (np.bincount(slices, values) / sizes)[slices] for values in profile]
        return offsets[0] * radial + offsets[1] * axial

    start = np.zeros(4 if may_tilt else 2)
    fit = least_squares(
        residuals, start, bounds=(-length, length), loss="soft_l1", f_scale=tolerance / 3, max_nfev=15
    )
    return shift_axis(fit.x)


def _find_symmetric(axis: Axis, points: np.ndarray, normals: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Return a mask of the points whose normals meet the axis, and whose sweep about it avoids free space."""
    radial, axial = _split_normals(axis, points, normals)
    symmetric = radial**2 + axial**2 > 1 - MAX_TANGENTIAL_NORMAL**2
    circles = axis.sweep(points[symmetric], TEST_ANGLES).reshape(-1, 3)
    ruled_out = evidence.rules_out(circles).reshape(TEST_ANGLES, -1)
    symmetric[symmetric] = ruled_out.mean(axis=0) < MAX_RING_RULED_OUT
    return symmetric
