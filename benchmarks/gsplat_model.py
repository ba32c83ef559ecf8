"""Gaussians, stored and rendered as in gsplat's example trainer."""

from typing import Any

import gsplat
import torch
from torch import Tensor

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.gsplat_rasterizer import to_gsplat_cameras
from cuda_kernels.pixel_filter import FILTER_VARIANCE_PX2
from reconstruct.splats.photos import Photo

PARAMETER_NAMES = ("means", "scales", "quats", "opacities", "sh0", "shN")
# gsplat's own mode for Mip-Splatting's filter. It lacks the two corrections in cuda_kernels/pixel_filter.py.
ANTIALIASING = {"rasterize_mode": "antialiased", "eps2d": FILTER_VARIANCE_PX2}


class GsplatModel:
    def __init__(self, gaussians: Gaussians, photos: list[Photo]) -> None:
        tensors = dict(zip(PARAMETER_NAMES, gaussians.tensors(), strict=True)) | {
            "sh0": gaussians.sh_dc[:, None]
        }
        self.parameters = {name: torch.nn.Parameter(tensor.clone()) for name, tensor in tensors.items()}
        self.photos = photos
        self._cameras = [to_gsplat_cameras(photo.camera, gaussians.device) for photo in photos]

    def draw(self, number: int, degree: int, **options: Any) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Return the (1, H, W, channels) image from a photo's camera, its opacity and gsplat's metadata."""
        means, scales, quats, opacities, dc, rest = (self.parameters[name] for name in PARAMETER_NAMES)
        shapes = (means, quats, scales.exp(), opacities.sigmoid(), torch.cat([dc, rest], dim=1))
        camera = self.photos[number].camera
        return gsplat.rasterization(
            *shapes,
            *self._cameras[number],
            camera.width,
            camera.height,
            sh_degree=degree,
            **ANTIALIASING,
            **options,
        )

    def gaussians(self) -> Gaussians:
        means, scales, quats, opacities, dc, rest = (
            self.parameters[name].detach() for name in PARAMETER_NAMES
        )
        return Gaussians(means, scales, quats, opacities, dc[:, 0], rest)
