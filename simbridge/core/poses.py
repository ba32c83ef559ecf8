"""Poses of the tool, and the moves between them."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import about_z, rigid

DOWNWARD = np.diag([1.0, -1.0, -1.0])


def difference(current: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The translation and the rotation vector, in the outer frame, that take one pose to another."""
    return np.concatenate(
        [wanted[:3, 3] - current[:3, 3], _rotation_vector(wanted[:3, :3] @ current[:3, :3].T)]
    )


def _rotation_vector(rotation: np.ndarray) -> np.ndarray:
    """SciPy's checks cost a fifth of a control step, so it serves only near half a turn."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotation.tolist()
    axis, twice_cosine = (zy - yz, xz - zx, yx - xy), xx + yy + zz - 1
    if twice_cosine < -1.9:
        return Rotation.from_matrix(rotation).as_rotvec()
    twice_sine = math.hypot(*axis)
    return np.array(axis) * (math.atan2(twice_sine, twice_cosine) / twice_sine if twice_sine else 0.5)


def displaced(pose: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The inverse of `difference`: `pose` after a translation and a rotation vector."""
    return rigid(Rotation.from_rotvec(change[3:]).as_matrix() @ pose[:3, :3], pose[:3, 3] + change[:3])


def raised(pose: np.ndarray, height: float) -> np.ndarray:
    return rigid(translation=(0.0, 0.0, height)) @ pose


def pointing_down(position: Sequence[float] | np.ndarray, yaw: float) -> np.ndarray:
    """A tool at `position` whose z axis points down and whose x axis has the heading `yaw`."""
    return rigid(about_z(yaw) @ DOWNWARD, position)


def heading(direction: np.ndarray) -> float:
    """The angle about z from the x axis to `direction`."""
    return float(np.arctan2(direction[1], direction[0]))
