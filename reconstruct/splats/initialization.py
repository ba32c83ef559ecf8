"""The first splats: discs that tile the fused surface."""

import numpy as np
from scipy.sparse import coo_array
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians
from reconstruct.scene.discs import make_disc_splats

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
        octaves = np.log2(np.maximum(angle * ranges, least) / voxel)
        spacing = voxel * 2 ** (np.ceil(LEVELS_PER_OCTAVE * octaves - 0.25) / LEVELS_PER_OCTAVE)
        centres, directions, spacings, tints = average_by_cell(points, normals, spacing, colors)
        if len(centres) <= most:
            return make_disc_splats(centres, directions, tints, SIGMA_PER_SPACING * spacings, SEED_OPACITY)
        angle *= max(np.sqrt(len(centres) / most), 1.05)


def average_by_cell(
    points: np.ndarray, normals: np.ndarray, spacing: np.ndarray, *others: np.ndarray
) -> list[np.ndarray]:
    """The mean of each argument over each cell of a grid. `spacing`, a size for each point, has few values.

    The two faces of a thin wall fall in different cells.
    """
    places = np.floor(points / spacing[:, None] + 0.5).astype(np.int64)
    facing = normals @ (0.36, 0.48, 0.8) > 0
    keys = places @ (1 << 8, 1 << 26, 1 << 44) + 2 * np.unique(spacing, return_inverse=True)[1] + facing
    cells = np.unique(keys, return_inverse=True)[1]
    members = coo_array((1 / np.bincount(cells)[cells], (cells, np.arange(len(cells))))).tocsr()
    means = [members @ values for values in (points, normals, spacing, *others)]
    means[1] /= np.maximum(np.linalg.norm(means[1], axis=1, keepdims=True), 1e-9)
    return means
