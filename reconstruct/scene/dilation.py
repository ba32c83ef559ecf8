"""Adapt splats that were trained with the screen-space dilation of the original 3DGS to the pixel filter.

That rasterizer widens every splat by a fraction of a pixel at full opacity, and training shrinks the splats
to match. Drawn with a true pixel filter they would leave fine detail eroded. So the width that they had in
the training images is added to the splats themselves, much as Mip-Splatting's 3D filter does.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.splat_ply import read_ply

if TYPE_CHECKING:  # The splat code loads without pydantic.
    from reconstruct.scene.entities import Entity, EntityTable

DILATION_PX2 = 0.3
# The longest side of the training images of the releases that dilated, by quality.
HIGH_QUALITY_SIDE_PX, OTHER_QUALITY_SIDE_PX = 960, 640
IMPORTED_SIDE_PX = 1600  # The original 3DGS trainer reduces larger photos to this width.


def bake_dilation(splats: Gaussians, eyes: np.ndarray, focals_px: np.ndarray) -> Gaussians:
    """Widen splats by the dilation of their sharpest view, among cameras at (V, 3) `eyes` in their frame."""
    pixel_sizes = torch.full_like(splats.opacity_logits, torch.inf)
    for eye, focal in zip(eyes, focals_px.tolist(), strict=True):
        pixel_sizes = pixel_sizes.minimum((splats.means - splats.means.new_tensor(eye)).norm(dim=1) / focal)
    variances = DILATION_PX2 * pixel_sizes[:, None] ** 2
    return replace(splats, log_scales=torch.logaddexp(2 * splats.log_scales, variances.log()) / 2)


def reduce_focal_length(focal_px: float, side_px: int, max_side_px: int) -> float:
    """Return the focal length of an image after its longest side is reduced to at most `max_side_px`."""
    return focal_px * min(max_side_px / side_px, 1)


def read_splats_for_rendering(entities: "EntityTable", entity: "Entity") -> Gaussians:
    """Read an entity's splats in its own frame, with the dilation baked in if the build relied on it."""
    splats, manifest = read_ply(entities.folder / entity.splats), entities.manifest
    origin, cameras = manifest.built_from, manifest.scan_cameras
    if origin.splat_filter == "mip" or not cameras:
        return splats
    trained_side = HIGH_QUALITY_SIDE_PX if origin.quality == "high" else OTHER_QUALITY_SIDE_PX
    side = trained_side if origin.splats is None else IMPORTED_SIDE_PX
    focals = [
        reduce_focal_length(each.intrinsics[0][0], max(each.width, each.height), side) for each in cameras
    ]
    eyes = np.array([camera.mount_from_camera for camera in cameras])[:, :3, 3]
    return bake_dilation(
        splats, transform_points(invert(entities.poses()[entity.index]), eyes), np.array(focals)
    )
