"""Close an object's splats with opaque discs."""

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.scene.splat_operations import interpolate_colors, make_disc_splats
from reconstruct.splats.initialization import average_by_cell

DISC_SPACING_VOXELS, LINING_DEPTH_VOXELS = 1.5, 0.75
MAX_LINING_DISCS = 6000


def _choose_disc_spacing(body: SurfacePoints, voxel: float) -> float:
    budget_spacing = body.spacing * max(np.sqrt(len(body.points) / MAX_LINING_DISCS), 1)
    return max(DISC_SPACING_VOXELS * voxel, budget_spacing)


def make_lining(body: SurfacePoints, splats: Gaussians, voxel: float) -> Gaussians:
    """Return opaque disc splats just inside an object's surface, colored like the nearest of `splats`."""
    spacing = _choose_disc_spacing(body, voxel)
    points, normals = average_by_cell(body.points, body.normals, np.full(len(body.points), spacing))[:2]
    centers = points - LINING_DEPTH_VOXELS * voxel * normals
    return make_disc_splats(centers, normals, interpolate_colors(splats, points), 0.55 * spacing)
