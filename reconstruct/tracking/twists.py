"""Small rigid motions as twists: a translation followed by a rotation vector, six numbers in all."""

import numpy as np
from scipy.spatial.transform import Rotation

ORBIT_WEIGHT = 0.4  # How much orbiting the viewed point changes the image, relative to a translation.


def twist_to_pose(twists: np.ndarray) -> np.ndarray:
    """Convert (..., 6) twists to (..., 4, 4) poses. The translation is copied, not exponentiated."""
    matrices = np.zeros((*twists.shape[:-1], 4, 4))
    matrices[..., :3, :3] = Rotation.from_rotvec(twists[..., 3:]).as_matrix()
    matrices[..., :3, 3], matrices[..., 3, 3] = twists[..., :3], 1
    return matrices


def pose_to_twist(matrices: np.ndarray) -> np.ndarray:
    return np.concatenate([matrices[..., :3, 3], Rotation.from_matrix(matrices[..., :3, :3]).as_rotvec()], -1)


def compute_adjoint(a_from_b: np.ndarray) -> np.ndarray:
    """Return the (..., 6, 6) adjoint matrices that map a small twist from frame b to frame a."""
    rotations = a_from_b[..., :3, :3]
    matrices = np.zeros((*a_from_b.shape[:-2], 6, 6))
    matrices[..., :3, :3] = matrices[..., 3:, 3:] = rotations
    matrices[..., :3, 3:] = np.cross(a_from_b[..., :3, 3:], rotations, axis=-2)
    return matrices


def make_twist_units(depth: float) -> np.ndarray:
    """Return the (6,) scales under which translation and rotation move an image at `depth` about equally."""
    return np.array([depth, depth, depth, 1, 1, 1])


def make_image_motion_matrix(depth: float) -> np.ndarray:
    """Return the matrix that maps a camera's twist to a vector whose norm says how far its image moves."""
    about_focus = compute_adjoint(twist_to_pose(np.array([0, 0, -depth, 0, 0, 0])))
    return np.asarray(np.repeat([1 / depth, ORBIT_WEIGHT], 3)[:, None] * about_focus)


def view_distances(pose: np.ndarray, others: np.ndarray, depth: float) -> np.ndarray:
    """Measure how much the view from `pose` differs from the views from (..., 4, 4) other poses.

    The distance combines the shifts of the camera and of the point that it sees at `depth`, both divided by
    `depth`. For a pure rotation it is about the angle in radians.
    """
    difference = others - pose
    shifts = difference[..., :3, 3] / depth
    return np.linalg.norm(np.concatenate([shifts, shifts + difference[..., :3, 2]], axis=-1), axis=-1)
