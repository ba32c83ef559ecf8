"""Render which pixels show something that no photo of the scan saw."""

from dataclasses import replace

import numpy as np
import torch

from cuda_kernels.gaussians import SH_DC
from simbridge.rendering.scene_splats import SplatBodies


def render_inferred_shares(
    splats: SplatBodies,
    intrinsics: np.ndarray,
    scene_from_camera: np.ndarray,
    width: int,
    height: int,
    scene_from_body: np.ndarray,
) -> np.ndarray:
    """Return the (V, H, W) share of each pixel's color that comes from inferred splats, or from no splat.

    The views are given as for `SplatBodies.render`.
    """
    gaussians = splats.gaussians.with_degree(0)
    levels = torch.where(gaussians.is_inferred(), 0.5, -0.5) / SH_DC
    black_and_white = replace(gaussians, sh_dc=levels[:, None].repeat(1, 3))
    painted = SplatBodies(black_and_white, splats.bodies, splats.body_count, background=(1.0, 1.0, 1.0))
    views = painted.render(intrinsics, scene_from_camera, width, height, scene_from_body).to_numpy()
    return views.rgb[..., 0] / np.float32(255)
