"""Fit an oriented box to an object's observed faces, or an upright primitive to its silhouettes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import cv2
import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from reconstruct.bodies.evidence import Evidence
from reconstruct.core.transforms import invert, look_at, rotation_about_z, transform_points
from reconstruct.fusion.footprints import enclosing_rectangle
from reconstruct.segmentation.silhouettes import Silhouette

MIN_FACE_COSINE = 0.85  # The least cosine between a point's normal and its face's normal.
MIN_FACE_POINTS, MIN_FACE_SHARE = 12, 0.02
MIN_TILT_GAIN = 0.03  # A tilted box must explain this much more of the points than an upright one.
MAX_EMPTY_FACE_SHARE = 0.15  # An unseen face stops growing when this share of it was seen to be empty.
FACE_SAMPLES = 12
LOAD_MARGIN_M = 0.015

RING_ANGLES = np.arange(32) * np.pi / 16
RING_DIRECTIONS = np.column_stack([np.cos(RING_ANGLES), np.sin(RING_ANGLES)])
MAX_OUTLINE_RESIDUAL = 0.05  # The median outline error, as a share of the object's smaller dimension.
MIN_CONVEXITY = 0.85  # A mask's share of its convex hull.


@dataclass(frozen=True)
class Box:
    axes: np.ndarray  # (3, 3): its axes as columns, in the scene frame.
    bounds: np.ndarray  # (2, 3): its lowest and highest coordinates along them.
    observed: np.ndarray  # (2, 3) bool: whether each face was seen.

    def signed_distances(self, points: np.ndarray) -> np.ndarray:
        """Return each of (..., 3) points' largest signed distance to the box's faces, negative inside."""
        local = points @ self.axes
        return np.maximum(self.bounds[0] - local, local - self.bounds[1]).max(axis=-1)

    def sample_face(self, side: int, axis: int) -> np.ndarray:
        ranges = [np.linspace(low, high, FACE_SAMPLES) for low, high in self.bounds.T]
        ranges[axis] = self.bounds[side, axis, None]
        return np.stack(np.meshgrid(*ranges), axis=-1).reshape(-1, 3) @ self.axes.T

    def sample_surface(self) -> np.ndarray:
        return np.vstack([self.sample_face(side, axis) for side in range(2) for axis in range(3)])

    def inlier_share(self, points: np.ndarray, tolerance: float) -> float:
        return float(np.mean(np.abs(self.signed_distances(points)) < tolerance))


def fit_box(points: np.ndarray, normals: np.ndarray, evidence: Evidence) -> Box:
    """Return the box that best fits oriented surface points, with its hidden faces grown outward."""
    alike = normals[:: len(normals) // 300 + 1] @ normals.T > 0.97
    dominant = normals[alike[alike.sum(axis=1).argmax()]].mean(axis=0)
    candidates = []
    for tilted, up in enumerate((np.eye(3), look_at((0, 0, 0), dominant)[:3, :3])):
        for yaw in _propose_yaws(points @ up, normals @ up):
            axes = _refine_axes(points, normals, up @ rotation_about_z(yaw), evidence.tolerance, bool(tilted))
            box = _enclose_points(points, normals, axes, evidence.tolerance)
            residuals = np.minimum(np.abs(box.signed_distances(points)) / evidence.tolerance, 1)
            cost = residuals.mean() + evidence.rules_out(box.sample_surface()).mean() + MIN_TILT_GAIN * tilted
            candidates.append((cost, box))
    return _grow_hidden_faces(min(candidates, key=lambda candidate: candidate[0])[1], evidence)


def grow_under_loads(box: Box, loads: Sequence[np.ndarray], evidence: Evidence) -> Box:
    """Extend an upright box's unseen sides to reach under the centers of `loads`, the objects on top."""
    up = int(np.abs(box.axes[2]).argmax())
    for load in loads if abs(box.axes[2, up]) > MIN_FACE_COSINE else ():
        middle = (load @ box.axes).min(axis=0) / 2 + (load @ box.axes).max(axis=0) / 2
        for side, axis in product(range(2), set(range(3)) - {up}):
            shortfall = (2 * side - 1) * (middle[axis] - box.bounds[side, axis]) + LOAD_MARGIN_M
            if shortfall > 0 and not box.observed[side, axis]:
                box = _grow_face(box, side, axis, shortfall, evidence)
    return box


def _propose_yaws(points: np.ndarray, normals: np.ndarray) -> list[float]:
    """Return two candidate yaws for a box: from the smallest enclosing rectangle, and from the normals."""
    fourfold = np.mean((normals[:, 0] + 1j * normals[:, 1]) ** 4)
    return [enclosing_rectangle(points[:, :2])[2], float(np.angle(fourfold)) / 4]


def _refine_axes(
    points: np.ndarray, normals: np.ndarray, axes: np.ndarray, tolerance: float, tilted: bool
) -> np.ndarray:
    """Align a box's axes with its observed faces by Gauss-Newton. Unless `tilted`, only yaw changes."""
    for _ in range(3):
        hessian, gradient = np.eye(3) * tolerance**2 * len(points), np.zeros(3)
        for direction in (*axes.T, *-axes.T):
            face = points[_select_face(points @ direction, normals @ direction, tolerance)]
            if len(face):
                offsets = face - face.mean(axis=0)
                slopes = np.cross(direction, offsets) * (tilted, tilted, 1)
                hessian += slopes.T @ slopes
                gradient += slopes.T @ (offsets @ direction)
        axes = Rotation.from_rotvec(-np.linalg.solve(hessian, gradient)).as_matrix() @ axes
    return axes


def _select_face(coordinates: np.ndarray, alignments: np.ndarray, tolerance: float) -> np.ndarray:
    """Return a mask of the points on the outermost face in one direction. It is empty for an unseen face."""
    face = (alignments > MIN_FACE_COSINE) & (coordinates > np.quantile(coordinates, 0.99) - 4 * tolerance)
    return face & (face.sum() >= max(MIN_FACE_POINTS, MIN_FACE_SHARE * len(face)))


def _enclose_points(points: np.ndarray, normals: np.ndarray, axes: np.ndarray, tolerance: float) -> Box:
    bounds, observed = np.zeros((2, 3)), np.zeros((2, 3), bool)
    for side, sign in enumerate((-1, 1)):
        for axis in range(3):
            coordinates = sign * points @ axes[:, axis]
            face = _select_face(coordinates, sign * normals @ axes[:, axis], tolerance)
            observed[side, axis] = face.any()
            extent = np.median(coordinates[face]) if face.any() else np.quantile(coordinates, 0.995)
            bounds[side, axis] = sign * extent
    bounds[1] = np.maximum(bounds[1], bounds[0] + 1e-4)
    return Box(axes, bounds, observed)


def _grow_hidden_faces(box: Box, evidence: Evidence) -> Box:
    """Extend a box's unseen underside down to its support, and thicken a box seen as one face only."""
    axis = int(np.abs(box.axes[2]).argmax())
    side = int(box.axes[2, axis] < 0)
    drop = box.sample_surface()[:, 2].min() - evidence.base
    if drop > 0 and not box.observed[side, axis]:
        box = _grow_face(box, side, axis, drop / abs(box.axes[2, axis]), evidence)
    sides = box.bounds[1] - box.bounds[0]
    axis = int(sides.argmin())
    if sides[axis] < 3 * evidence.tolerance and box.observed[:, axis].sum() == 1:
        box = _grow_face(box, int(box.observed[0, axis]), axis, np.median(sides) / 2, evidence)
    return box


def _grow_face(box: Box, side: int, axis: int, distance: float, evidence: Evidence) -> Box:
    """Move one face outward by up to `distance`, stopping before space that was seen to be empty."""
    steps = int(np.clip(distance / evidence.tolerance, 1, 20))
    for _ in range(steps):
        bounds = box.bounds.copy()
        bounds[side, axis] += (2 * side - 1) * distance / steps
        grown = replace(box, bounds=bounds)
        before, after = (evidence.rules_out(state.sample_face(side, axis)).mean() for state in (box, grown))
        if after > MAX_EMPTY_FACE_SHARE and after > before + 0.02:
            break
        box = grown
    return box


def fit_primitive(silhouettes: Sequence[Silhouette], hull_points: np.ndarray) -> np.ndarray | None:
    """Fit a truncated cone, a box or a sphere to silhouettes. Return its vertices, or None if none fits.

    The primitive replaces the visual hull, which has a false pointed top when all cameras are above the
    object.
    """
    outlines = [np.argwhere(view.distances < 0)[:, ::-1] for view in silhouettes]
    convexities = [len(pixels) / cv2.contourArea(cv2.convexHull(pixels)) for pixels in outlines]
    if np.median(convexities) < MIN_CONVEXITY:
        return None
    measured = [(pixels @ RING_DIRECTIONS.T).max(axis=0) + 0.5 for pixels in outlines]
    (x, y), (length, width), yaw = enclosing_rectangle(hull_points[:, :2])
    height = hull_points[:, 2].max()
    scale = min(width, height)

    def residuals(values: np.ndarray, shape: Callable[..., np.ndarray]) -> np.ndarray:
        points = shape(*values[2:]) + np.array([*values[:2], 0])
        gaps = []
        for silhouette, support in zip(silhouettes, measured, strict=True):
            local = transform_points(invert(silhouette.world_from_camera), points)
            pixels = local / local[:, 2:] @ silhouette.intrinsics[:2].T
            meters_per_pixel = local[:, 2].mean() / silhouette.intrinsics[0, 0]
            gaps.append(((pixels @ RING_DIRECTIONS.T).max(axis=0) - support) * meters_per_pixel)
        return np.concatenate(gaps)

    starts: list[tuple[Callable[..., np.ndarray], tuple[float, ...]]] = [
        (_sample_truncated_cone, (width / 2, width / 2, height)),
        (_sample_box, (length, width, height, yaw)),
        (_sample_sphere, (width / 2,)),
    ]
    fits = [
        (least_squares(residuals, (x, y, *start), loss="soft_l1", f_scale=scale / 50, args=(shape,)), shape)
        for shape, start in starts
    ]
    fit, shape = min(fits, key=lambda pair: pair[0].cost)
    if np.median(np.abs(fit.fun)) > MAX_OUTLINE_RESIDUAL * scale:
        return None
    return shape(*fit.x[2:]) + np.array([*fit.x[:2], 0])


def _sample_ring(radius: float, height: float) -> np.ndarray:
    return np.column_stack([abs(radius) * RING_DIRECTIONS, np.full(len(RING_DIRECTIONS), abs(height))])


def _sample_truncated_cone(bottom_radius: float, top_radius: float, height: float) -> np.ndarray:
    return np.vstack([_sample_ring(bottom_radius, 0), _sample_ring(top_radius, height)])


def _sample_box(length: float, width: float, height: float, yaw: float) -> np.ndarray:
    corners = np.indices((2, 2, 2)).reshape(3, -1).T - (0.5, 0.5, 0)
    return corners * np.abs([length, width, height]) @ rotation_about_z(yaw).T


def _sample_sphere(radius: float) -> np.ndarray:
    rings = [_sample_ring(radius * np.sin(angle), radius * (1 - np.cos(angle))) for angle in RING_ANGLES[:17]]
    return np.vstack(rings)
