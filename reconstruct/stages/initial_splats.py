"""Create the splats that training starts from. This module loads without Open3D or pydantic."""

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.tsdf import DepthView
from reconstruct.fusion.meshes import compute_normals_and_areas
from reconstruct.fusion.tsdf import FusedSurface
from reconstruct.splats.initialization import cover_depth_gaps, seed_surface
from reconstruct.splats.presets import QualityPreset


def initialize_splats(
    fused: FusedSurface,
    views: list[DepthView],
    typical_depth: float,
    preset: QualityPreset,
    device: torch.device,
) -> Gaussians:
    """Return disc-shaped splats that tile the fused surface and cover the pixels that have no depth."""
    surface = fused.whole
    cameras = np.array([view.world_from_camera[:3, 3] for view in views])
    normals, voxel = compute_normals_and_areas(surface)[0], fused.resolution.voxel
    seeds = seed_surface(surface.vertices, normals, surface.colors, cameras, voxel, preset.max_splats // 2)
    return cover_depth_gaps(seeds.to(device), views, typical_depth)
