"""An opaque layer just inside an object, which shows wherever the scan did not see it."""

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.core.surface_points import Skin
from reconstruct.scene.discs import discs
from reconstruct.scene.splat_colors import colors_at
from reconstruct.splats.initialization import merged_cells

SPACING, DEPTH = 1.5, 0.75  # In fusion's voxels.
MOST_DISCS = 6000


def spacing_on(skin: Skin, voxel: float) -> float:
    return max(SPACING * voxel, skin.spacing * max(np.sqrt(len(skin.points) / MOST_DISCS), 1))


def lining_of(skin: Skin, own: Gaussians, voxel: float) -> Gaussians:
    """In the colours of the nearest of its `own` splats."""
    spacing = spacing_on(skin, voxel)
    points, normals = merged_cells(skin.points, skin.normals, np.full(len(skin.points), spacing))[:2]
    return discs(points - DEPTH * voxel * normals, normals, colors_at(own, points), 0.55 * spacing)
