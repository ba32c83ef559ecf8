"""Fit an oriented box to the observed faces of an object."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.bodies.evidence import Evidence
from reconstruct.core.transforms import look_at, rotation_about_z
from reconstruct.fusion.footprints import enclosing_rectangle

MIN_FACE_COSINE = 0.85  # The cosine between a point's normal and that of the face that it is on.
MIN_FACE_POINTS, MIN_FACE_SHARE = 12, 0.02
MIN_TILT_GAIN = 0.03  # A tilted box must explain this much more of the points than an upright one.
MAX_EMPTY_FACE_SHARE = 0.15  # An unseen face stops growing when this share of it was seen to be empty.
FACE_SAMPLES = 12
LOAD_MARGIN_M = 0.015


@dataclass(frozen=True)
class Box:
    axes: np.ndarray  # (3, 3): its axes as columns, in the scene frame.
    bounds: np.ndarray  # (2, 3): its lowest and highest coordinates along them.
    observed: np.ndarray  # (2, 3) bool: whether each face was seen.

    def signed_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the distance of (..., 3) points beyond the farthest face, which is negative inside."""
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
    return _grow_hidden_faces(min(candidates, key=lambda each: each[0])[1], evidence)


def grow_under_loads(box: Box, loads: Sequence[np.ndarray], evidence: Evidence) -> Box:
    """Extend the hidden sides of an upright box until it is under the middle of each of its loads."""
    up = int(np.abs(box.axes[2]).argmax())
    for load in loads if abs(box.axes[2, up]) > MIN_FACE_COSINE else ():
        middle = (load @ box.axes).min(axis=0) / 2 + (load @ box.axes).max(axis=0) / 2
        for side, axis in product(range(2), set(range(3)) - {up}):
            shortfall = (2 * side - 1) * (middle[axis] - box.bounds[side, axis]) + LOAD_MARGIN_M
            if shortfall > 0 and not box.observed[side, axis]:
                box = _grow_face(box, side, axis, shortfall, evidence)
    return box


def _propose_yaws(points: np.ndarray, normals: np.ndarray) -> list[float]:
    """Return the angles about z of the smallest enclosing rectangle and of the sides' normals."""
    fourfold = np.mean((normals[:, 0] + 1j * normals[:, 1]) ** 4)
    return [enclosing_rectangle(points[:, :2])[2], float(np.angle(fourfold)) / 4]


def _refine_axes(
    points: np.ndarray, normals: np.ndarray, axes: np.ndarray, tolerance: float, tilted: bool
) -> np.ndarray:
    """Align the axes with the observed faces by Gauss-Newton steps. Upright ones turn only about z."""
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
    """Return a mask of the points on the outermost face in one direction, or of none if it is unseen."""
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
    """Lower the underside to what the box stands on, and give a box that showed one face a depth."""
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
        before, after = (evidence.rules_out(each.sample_face(side, axis)).mean() for each in (box, grown))
        if after > MAX_EMPTY_FACE_SHARE and after > before + 0.02:
            break
        box = grown
    return box
