"""Small motions as six numbers: a shift, then a rotation vector."""

import numpy as np
from scipy.spatial.transform import Rotation


def twist_to_pose(twists: np.ndarray) -> np.ndarray:
    """(..., 4, 4) from (..., 6)."""
    matrices = np.zeros((*twists.shape[:-1], 4, 4))
    matrices[..., :3, :3] = Rotation.from_rotvec(twists[..., 3:]).as_matrix()
    matrices[..., :3, 3], matrices[..., 3, 3] = twists[..., :3], 1
    return matrices


def pose_to_twist(matrices: np.ndarray) -> np.ndarray:
    return np.concatenate([matrices[..., :3, 3], Rotation.from_matrix(matrices[..., :3, :3]).as_rotvec()], -1)


def compute_adjoint(a_from_b: np.ndarray) -> np.ndarray:
    """(..., 6, 6): carries a small twist from frame b to frame a."""
    turns, matrices = a_from_b[..., :3, :3], np.zeros((*a_from_b.shape[:-2], 6, 6))
    matrices[..., :3, :3] = matrices[..., 3:, 3:] = turns
    matrices[..., :3, 3:] = np.cross(a_from_b[..., :3, 3:], turns, axis=-2)
    return matrices


def make_twist_units(depth: float) -> np.ndarray:
    """Those of a twist in which a shift and a turn weigh alike."""
    return np.array([depth, depth, depth, 1, 1, 1])


def view_distances(pose: np.ndarray, others: np.ndarray, depth: float) -> np.ndarray:
    """How unlike a camera's view those of (..., 4, 4) others are: about radians, or shares of `depth`."""
    apart = others - pose
    eyes = apart[..., :3, 3] / depth
    return np.linalg.norm(np.concatenate([eyes, eyes + apart[..., :3, 2]], axis=-1), axis=-1)
