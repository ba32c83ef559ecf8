"""Render which pixels show something that no photo of the scan saw."""

from dataclasses import replace

import numpy as np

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
    painted = splats.with_flat_colors(splats.gaussians.is_inferred(), background=1.0)
    painted = replace(painted, lighting=None, contacts={})
    views = painted.render(intrinsics, scene_from_camera, width, height, scene_from_body).to_numpy()
    return views.rgb[..., 0] / np.float32(255)
