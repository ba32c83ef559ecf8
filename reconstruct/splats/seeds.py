"""The first splats: discs that tile the fused surface."""

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians
from reconstruct.splats.discs import discs

SIGMA_PER_SPACING = 0.65
LEVELS_PER_OCTAVE = 2
SEED_OPACITY = 0.9


def seed_surface(
    points: np.ndarray, normals: np.ndarray, colors: np.ndarray, cameras: np.ndarray, voxel: float, most: int
) -> Gaussians:
    """At most `most` discs from a surface's vertices, each about as large as the next in the nearest image.

    `cameras` is (V, 3), where the cameras were. `voxel` is the distance between the closest vertices.
    """
    ranges = KDTree(cameras).query(points)[0]
    gaps = KDTree(points).query(points, k=[5])[0][:, 0]  # Far from the cameras the vertices are sparse.
    least = np.where(gaps > 2 * voxel, np.minimum(gaps, 4 * voxel), voxel)
    angle = voxel / np.median(ranges)
    while True:
        levels = np.ceil(LEVELS_PER_OCTAVE * np.log2(np.maximum(angle * ranges, least) / voxel) - 0.25)
        spacing = voxel * 2 ** (levels / LEVELS_PER_OCTAVE)
        cells = _cells(points, normals, spacing, levels)
        counts = np.bincount(cells)
        if len(counts) <= most:
            break
        angle *= max(np.sqrt(len(counts) / most), 1.05)
    means = (
        np.stack([np.bincount(cells, column) for column in values.T], axis=1) / counts[:, None]
        for values in (points, normals, colors, spacing[:, None])
    )
    centres, directions, tints, spacings = means
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-9)
    return discs(centres, directions, tints, SIGMA_PER_SPACING * spacings[:, 0], SEED_OPACITY)


def _cells(points: np.ndarray, normals: np.ndarray, spacing: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """A number for each occupied cell. The two faces of a thin wall fall in different ones."""
    places = np.floor(points / spacing[:, None] + 0.5).astype(np.int64)
    facing = normals @ (0.36, 0.48, 0.8) > 0
    keys = places @ (1 << 8, 1 << 26, 1 << 44) + 2 * levels.astype(np.int64) + facing
    return np.unique(keys, return_inverse=True)[1]
