"""The orientation of splats, and carrying them to another frame."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import sph_harm_y
from torch import Tensor

from cuda_kernels.gaussians import Gaussians
from reconstruct.core.transforms import transform_points


def compute_splat_axes(splats: Gaussians) -> Tensor:
    """(N, 3, 3): the columns are each splat's unit axes."""
    return splats.means.new_tensor(_get_rotations(splats).as_matrix())


def get_similarity_scale(similarity: np.ndarray) -> float:
    return float(np.cbrt(np.linalg.det(similarity[:3, :3])))


def transform_splats(splats: Gaussians, new_from_old: np.ndarray) -> Gaussians:
    """The splats in another frame and unit, where they look the same from each side as before."""
    scale, tensor = get_similarity_scale(new_from_old), splats.means.new_tensor
    turn, sizes = new_from_old[:3, :3] / scale, splats.log_scales + float(np.log(scale))
    means = transform_points(new_from_old, splats.means.cpu().numpy())
    wxyz = (Rotation.from_matrix(turn) * _get_rotations(splats)).as_quat(scalar_first=True)
    # Turned harmonics are a linear mix of the same harmonics, which enough directions determine exactly.
    directions = Rotation.random(32, rng=0).as_matrix()[:, 0]
    before, after = (
        _evaluate_harmonics(each)[:, : splats.sh_rest.shape[1]] for each in (directions, directions @ turn.T)
    )
    mix = tensor(np.linalg.pinv(after) @ before)
    return replace(
        splats, means=tensor(means), log_scales=sizes, wxyz=tensor(wxyz), sh_rest=mix @ splats.sh_rest
    )


def _get_rotations(splats: Gaussians) -> Rotation:
    return Rotation.from_quat(splats.wxyz.cpu().numpy(), scalar_first=True)


def _evaluate_harmonics(directions: np.ndarray) -> np.ndarray:
    """(N, 15): the real harmonics of degrees 1 to 3, in the order and with the signs of 3DGS."""
    polar, azimuth = np.arccos(directions[:, 2]), np.arctan2(directions[:, 1], directions[:, 0])
    columns = []
    for degree in (1, 2, 3):
        for order in range(-degree, degree + 1):
            value = sph_harm_y(degree, abs(order), polar, azimuth) * (np.sqrt(2) if order else 1)
            columns.append(value.imag if order < 0 else value.real)
    return np.stack(columns, axis=1)
