"""The shadows of bodies where they stand: take them out of splats and photos, or put them in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from cuda_kernels.gaussians import SH_DC, Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.shadows import ShadowCaster, Shadows
from cuda_kernels.views import CameraImages, Views
from reconstruct.scene.manifest import Light
from reconstruct.scene.shadow_casters import make_lighting

MIN_SHADOW_GAIN = 0.3


@dataclass(frozen=True)
class StaticShadows:
    """Splats are in the scene frame. An owner is the number of a body, and body 0 is the background."""

    light: Light
    casters: Sequence[Sequence[ShadowCaster]]
    scene_from_body: np.ndarray

    def remove_from(self, splats: Gaussians, owners: np.ndarray) -> Gaussians:
        return _scale_colors(splats, 1 / self._gains_at(splats, owners))

    def cast_on(self, splats: Gaussians, owners: np.ndarray) -> Gaussians:
        return _scale_colors(splats, self._gains_at(splats, owners))

    def render_gains(
        self,
        splats: Gaussians,
        owners: np.ndarray,
        intrinsics: np.ndarray,
        pose: np.ndarray,
        shape: Sequence[int],
    ) -> np.ndarray:
        """(H, W, 3): what the shadows multiply a view's colours by."""
        camera, device = (intrinsics, pose, shape[1], shape[0]), splats.device
        unmoved = Views.from_poses(*camera, np.tile(np.eye(4), (len(self.casters), 1, 1)))
        drawn = render(splats, unmoved, torch.from_numpy(owners))
        white = CameraImages(
            torch.full((1, *shape[:2], 3), 255, dtype=torch.uint8, device=device), drawn.depth, drawn.ids
        )
        self._shadows(device).cast_on(white, Views.from_poses(*camera, self.scene_from_body))
        return np.maximum(white.rgb[0].cpu().numpy() / np.float32(255), np.float32(MIN_SHADOW_GAIN))

    def _gains_at(self, splats: Gaussians, owners: np.ndarray) -> np.ndarray:
        hidden = self._shadows(splats.device).compute_occlusion(
            splats.means.cpu().numpy(), owners, self.scene_from_body
        )
        return np.maximum(make_lighting(self.light).compute_gains(hidden), MIN_SHADOW_GAIN)

    def _shadows(self, device: torch.device) -> Shadows:
        return Shadows.from_casters(self.casters, make_lighting(self.light), device)


def _scale_colors(splats: Gaussians, gains: np.ndarray) -> Gaussians:
    factors, middle = splats.means.new_tensor(gains), 0.5 / SH_DC
    sh_dc = torch.minimum((splats.sh_dc + middle) * factors - middle, splats.sh_dc.clamp(min=middle))
    return replace(splats, sh_dc=sh_dc, sh_rest=splats.sh_rest * factors[:, None])
