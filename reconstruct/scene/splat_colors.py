"""The plain colours of splats."""

import numpy as np
import torch
from scipy.spatial import KDTree

from cuda_kernels.gaussians import SH_DC, Gaussians

COLOR_NEIGHBORS = 12


def select_splats(splats: Gaussians, mask: np.ndarray) -> Gaussians:
    return splats[torch.from_numpy(mask)]


def get_splat_colors(splats: Gaussians) -> np.ndarray:
    return (0.5 + SH_DC * splats.sh_dc.numpy()).clip(0, 1)


def find_nearest_colors(
    splats: Gaussians, points: np.ndarray, count: int = COLOR_NEIGHBORS
) -> tuple[np.ndarray, np.ndarray]:
    """The (N, K, 3) colours and (N, K) opacities of the splats nearest to each point. Grey without any."""
    if not len(splats):
        return np.full((len(points), 1, 3), 0.5), np.ones((len(points), 1))
    nearest = KDTree(splats.means.numpy()).query(points, k=range(1, min(count, len(splats)) + 1))[1]
    return get_splat_colors(splats)[nearest], splats.opacity_logits.sigmoid().numpy()[nearest] + 1e-6


def interpolate_colors(splats: Gaussians, points: np.ndarray, count: int = COLOR_NEIGHBORS) -> np.ndarray:
    colors, weights = find_nearest_colors(splats, points, count)
    return np.einsum("ijk,ij->ik", colors, weights / weights.sum(axis=1, keepdims=True))
