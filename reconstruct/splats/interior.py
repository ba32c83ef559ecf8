"""An opaque layer just inside an object, which shows wherever the scan did not see it."""

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.scene.discs import make_disc_splats
from reconstruct.scene.splat_colors import interpolate_colors
from reconstruct.splats.initialization import average_by_cell

DISC_SPACING_VOXELS, LINING_DEPTH_VOXELS = 1.5, 0.75  # In fusion's voxels.
MAX_LINING_DISCS = 6000


def _choose_disc_spacing(skin: SurfacePoints, voxel: float) -> float:
    return max(
        DISC_SPACING_VOXELS * voxel, skin.spacing * max(np.sqrt(len(skin.points) / MAX_LINING_DISCS), 1)
    )


def make_lining(skin: SurfacePoints, own: Gaussians, voxel: float) -> Gaussians:
    """In the colours of the nearest of its `own` splats."""
    spacing = _choose_disc_spacing(skin, voxel)
    points, normals = average_by_cell(skin.points, skin.normals, np.full(len(skin.points), spacing))[:2]
    return make_disc_splats(
        points - LINING_DEPTH_VOXELS * voxel * normals,
        normals,
        interpolate_colors(own, points),
        0.55 * spacing,
    )
