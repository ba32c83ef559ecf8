"""Create, select and transform Gaussian splats, and look up their base colors."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch import Tensor

from cuda_kernels.gaussians import SH_DC, Gaussians
from reconstruct.core.transforms import transform_points

DISC_THICKNESS_RATIO = 0.1  # A disc's thickness divided by its radius.

COLOR_NEIGHBORS = 12


def make_disc_splats(
    points: np.ndarray, normals: np.ndarray, colors: np.ndarray, sigma: ArrayLike, opacity: float = 0.95
) -> Gaussians:
    """Return flat, round Gaussians at (N, 3) `points`, facing unit `normals`, with `colors` in [0, 1].

    `sigma`, one value or N, is the in-plane standard deviation. 0.7 times the point spacing leaves no holes.
    """
    upward = np.where(normals[:, 2:] < 0, -normals, normals)  # The quaternion is singular at -z.
    wxyz = np.stack([1 + upward[:, 2], -upward[:, 1], upward[:, 0], np.zeros(len(points))], axis=1)
    columns = (
        points,
        np.log(np.broadcast_to(sigma, len(points))[:, None] * np.array([1.0, 1.0, DISC_THICKNESS_RATIO])),
        wxyz / np.linalg.norm(wxyz, axis=1, keepdims=True),
        np.full(len(points), np.log(opacity / (1 - opacity))),
        (colors - 0.5) / SH_DC,
        np.zeros((len(points), 0, 3)),
    )
    return Gaussians(*(torch.tensor(np.ascontiguousarray(column, dtype=np.float32)) for column in columns))


def select_splats(splats: Gaussians, mask: np.ndarray) -> Gaussians:
    return splats[torch.from_numpy(mask)]


def get_splat_colors(splats: Gaussians) -> np.ndarray:
    """Return the (N, 3) view-independent colors of splats, in [0, 1]."""
    return (0.5 + SH_DC * splats.sh_dc.numpy()).clip(0, 1)


def find_nearest_colors(
    splats: Gaussians, points: np.ndarray, count: int = COLOR_NEIGHBORS
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, K, 3) colors and (N, K) opacities of each point's nearest splats, or gray if none."""
    if not len(splats):
        return np.full((len(points), 1, 3), 0.5), np.ones((len(points), 1))
    nearest = KDTree(splats.means.numpy()).query(points, k=range(1, min(count, len(splats)) + 1))[1]
    return get_splat_colors(splats)[nearest], splats.opacity_logits.sigmoid().numpy()[nearest] + 1e-6


def interpolate_colors(splats: Gaussians, points: np.ndarray, count: int = COLOR_NEIGHBORS) -> np.ndarray:
    """Return the (N, 3) opacity-weighted mean color of the splats nearest to each point."""
    colors, weights = find_nearest_colors(splats, points, count)
    return np.einsum("ijk,ij->ik", colors, weights / weights.sum(axis=1, keepdims=True))


def compute_splat_axes(splats: Gaussians) -> Tensor:
    """Return (N, 3, 3) rotation matrices, whose columns are each splat's unit axes."""
    return splats.means.new_tensor(_get_rotations(splats).as_matrix())


def get_similarity_scale(similarity: np.ndarray) -> float:
    return float(np.cbrt(np.linalg.det(similarity[:3, :3])))


def transform_splats(splats: Gaussians, new_from_old: np.ndarray) -> Gaussians:
    """Apply a 4x4 similarity transform to splats, and rotate their spherical harmonics with them."""
    tensor = splats.means.new_tensor
    scale = get_similarity_scale(new_from_old)
    rotation = new_from_old[:3, :3] / scale
    log_scales = splats.log_scales + float(np.log(scale))
    means = transform_points(new_from_old, splats.means.cpu().numpy())
    wxyz = (Rotation.from_matrix(rotation) * _get_rotations(splats)).as_quat(scalar_first=True)
    # Rotation maps the coefficients linearly, so least squares over enough directions finds the map exactly.
    directions = Rotation.random(32, rng=0).as_matrix()[:, 0]
    before = evaluate_harmonics(directions)[:, : splats.sh_rest.shape[1]]
    after = evaluate_harmonics(directions @ rotation.T)[:, : splats.sh_rest.shape[1]]
    sh_rest = tensor(np.linalg.pinv(after) @ before) @ splats.sh_rest
    return replace(splats, means=tensor(means), log_scales=log_scales, wxyz=tensor(wxyz), sh_rest=sh_rest)


def _get_rotations(splats: Gaussians) -> Rotation:
    return Rotation.from_quat(splats.wxyz.cpu().numpy(), scalar_first=True)


def evaluate_harmonics(directions: np.ndarray) -> np.ndarray:
    """Return the (..., 15) real spherical harmonics of degrees 1 to 3, with the order and signs of 3DGS."""
    x, y, z = np.moveaxis(directions, -1, 0)
    xx, yy, zz = x * x, y * y, z * z
    first = (-y, z, -x)
    second = (x * y, -y * z, 3 * zz - 1, -x * z, xx - yy)
    third = (y * (yy - 3 * xx), x * y * z, y * (1 - 5 * zz), z * (5 * zz - 3), x * (1 - 5 * zz))
    polynomials = np.stack([*first, *second, *third, z * (xx - yy), x * (3 * yy - xx)], axis=-1)
    squared_norms = (24, 24, 24, 120, 120, 10, 120, 30, 35, 840, 21, 14, 21, 210, 35)
    return np.asarray(polynomials * np.sqrt(np.array(squared_norms) / (32 * np.pi)))
