"""Rigid transforms as 4x4 matrices named `a_from_b`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

MAX_TRANSLATION = 1e8  # No real pose is this far away, and squared distances would overflow float32.


def make_pose(rotation: ArrayLike | None = None, translation: ArrayLike = (0.0, 0.0, 0.0)) -> np.ndarray:
    """Return the 4x4 transform x -> rotation @ x + translation. `rotation` is a 3x3 matrix."""
    matrix = np.eye(4)
    if rotation is not None:
        matrix[:3, :3] = rotation
    matrix[:3, 3] = translation
    return matrix


def rotation_about_z(angle: float) -> np.ndarray:
    """Return the 3x3 rotation by `angle` radians about the z axis."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0.0], [sin, cos, 0.0], [0.0, 0.0, 1.0]])


def invert(a_from_b: np.ndarray) -> np.ndarray:
    rotation = a_from_b[:3, :3].T
    return make_pose(rotation, -rotation @ a_from_b[:3, 3])


def transform_points(a_from_b: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Transform (..., 3) points from frame b to frame a."""
    return points @ a_from_b[:3, :3].T + a_from_b[:3, 3]


def look_at(eye: ArrayLike, target: ArrayLike, up: ArrayLike = (0.0, 0.0, 1.0)) -> np.ndarray:
    """Return `world_from_camera`, with OpenCV axes, for an upright camera at `eye` that faces `target`."""
    forward = np.subtract(target, eye, dtype=float)
    forward /= np.linalg.norm(forward)
    right = np.cross(forward, np.asarray(up, dtype=float))
    if np.linalg.norm(right) < 1e-6:
        right = np.cross(forward, np.eye(3)[np.argmin(np.abs(forward))])
    right /= np.linalg.norm(right)
    return make_pose(np.stack([right, np.cross(forward, right), forward], axis=1), eye)


def is_rigid(matrix: np.ndarray, tolerance: float = 1e-2) -> bool:
    """Tell whether `matrix` is a finite 4x4 rotation and translation, with no scale or reflection."""
    return matrix.shape == (4, 4) and bool(np.isfinite(matrix).all() and are_rigid(matrix, tolerance))


def orthonormalize_pose(matrix: np.ndarray) -> np.ndarray | None:
    """Return a 4x4 pose with an exactly orthonormal rotation, or None if it is not close to rigid."""
    if not np.abs(matrix).max() < MAX_TRANSLATION or not is_rigid(matrix):
        return None
    left, _, right = np.linalg.svd(matrix[:3, :3])
    return make_pose(left @ right, matrix[:3, 3])


def are_rigid(matrices: np.ndarray, tolerance: float = 1e-2) -> np.ndarray:
    """Tell which of (..., 4, 4) finite matrices are rigid transforms."""
    rotations = matrices[..., :3, :3]
    return (
        (np.abs(rotations @ rotations.mT - np.eye(3)).max(axis=(-2, -1)) < tolerance)
        & (np.linalg.det(rotations) > 0)
        & (np.abs(matrices[..., 3, :] - (0, 0, 0, 1)).max(axis=-1) < tolerance)
    )


def pose_from_xyzw(position: ArrayLike, xyzw: ArrayLike) -> np.ndarray:
    """Convert (..., 3) positions and (..., 4) xyzw quaternions to (..., 4, 4) poses."""
    rotation = Rotation.from_quat(xyzw).as_matrix()
    pose = np.zeros((*rotation.shape[:-2], 4, 4))
    pose[..., :3, :3], pose[..., :3, 3], pose[..., 3, 3] = rotation, position, 1
    return pose


def pose_to_xyzw(pose: np.ndarray) -> tuple[list[Any], list[Any]]:
    """Convert (..., 4, 4) poses to positions and xyzw quaternions, as lists.

    The sign is chosen so that x >= 0, which is continuous for an end effector that points down.
    """
    xyzw = Rotation.from_matrix(pose[..., :3, :3], assume_valid=True).as_quat()  # Checks are slow.
    return pose[..., :3, 3].tolist(), np.where(xyzw[..., :1] < 0, -xyzw, xyzw).tolist()
