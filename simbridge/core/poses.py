"""Poses of the tool, and the moves between them."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import make_pose, rotation_about_z

DOWNWARD_ROTATION = np.diag([1.0, -1.0, -1.0])


def compute_pose_delta(current: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The translation and the rotation vector, in the outer frame, that take one pose to another."""
    return np.concatenate(
        [wanted[:3, 3] - current[:3, 3], _to_rotation_vector(wanted[:3, :3] @ current[:3, :3].T)]
    )


def _to_rotation_vector(rotation: np.ndarray) -> np.ndarray:
    """SciPy's checks cost a fifth of a control step, so it serves only near half a turn."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotation.tolist()
    axis, twice_cosine = (zy - yz, xz - zx, yx - xy), xx + yy + zz - 1
    if twice_cosine < -1.9:
        return Rotation.from_matrix(rotation).as_rotvec()
    twice_sine = math.hypot(*axis)
    return np.array(axis) * (math.atan2(twice_sine, twice_cosine) / twice_sine if twice_sine else 0.5)


def apply_pose_delta(pose: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The inverse of `compute_pose_delta`: `pose` after a translation and a rotation vector."""
    return make_pose(Rotation.from_rotvec(change[3:]).as_matrix() @ pose[:3, :3], pose[:3, 3] + change[:3])


def raise_pose(pose: np.ndarray, height: float) -> np.ndarray:
    return make_pose(translation=(0.0, 0.0, height)) @ pose


def make_downward_pose(position: Sequence[float] | np.ndarray, yaw: float) -> np.ndarray:
    """A tool at `position` whose z axis points down and whose x axis has the heading `yaw`."""
    return make_pose(rotation_about_z(yaw) @ DOWNWARD_ROTATION, position)


def compute_heading(direction: np.ndarray) -> float:
    """The angle about z from the x axis to `direction`."""
    return float(np.arctan2(direction[1], direction[0]))
