"""A textured plane of splats, and RGB-D photos of it."""

import numpy as np
from scipy import ndimage

from cuda_kernels.morton import compute_morton_order
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import look_at
from reconstruct.scene.splat_operations import make_disc_splats

ABOVE = look_at((0.1, 0.05, 0.45), (0, 0, 0), up=(0, 1, 0))


def make_wall():
    """Return splats that cover 0.8 m of the plane z = 0."""
    points = np.mgrid[-0.4:0.4:100j, -0.4:0.4:100j, 0:1].reshape(3, -1).T
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(100, 100, 1)), 1).reshape(-1, 1)
    colors = (0.4 + 0.3 * noise * (1, 0.9, 0.8)).clip(0.1, 0.75)
    splats = make_disc_splats(points, np.tile((0, 0, 1.0), (len(points), 1)), colors, 0.0056)
    return splats[compute_morton_order(splats.means)]


def photograph(splats, pose, scale=1):
    width, height = 160 * scale, 120 * scale
    intrinsics = make_centered_intrinsics(170 * scale, width, height)
    image = render(splats, Views.from_poses(intrinsics, pose, width, height))
    color = (255 * image.color[0].clamp(0, 1)).round().byte().permute(1, 2, 0).contiguous().numpy()
    depth = image.depth[0].numpy()
    return DepthView(depth, intrinsics, pose, np.ones_like(depth), color)
