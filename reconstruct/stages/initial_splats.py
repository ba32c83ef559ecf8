"""The splats that training starts from."""

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.tsdf import DepthView
from reconstruct.fusion.meshes import compute_normals_and_areas
from reconstruct.fusion.tsdf import FusedSurface
from reconstruct.splats.initialization import cover_depth_gaps, seed_surface
from reconstruct.splats.presets import QualityPreset


def initialize_splats(
    fused: FusedSurface, views: list[DepthView], depth: float, recipe: QualityPreset, device: torch.device
) -> Gaussians:
    """Discs on the fused surface, and in the gaps of the depth."""
    surface, eyes = fused.whole, np.array([view.world_from_camera[:3, 3] for view in views])
    normals, voxel = compute_normals_and_areas(surface)[0], fused.resolution.voxel
    seeds = seed_surface(surface.vertices, normals, surface.colors, eyes, voxel, recipe.max_splats // 2)
    return cover_depth_gaps(seeds.to(device), views, depth)
