"""Splats grouped into rigid bodies, which the rasteriser moves as it draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views


@dataclass(frozen=True)
class View:
    rgb: np.ndarray  # (H, W, 3) uint8
    depth: np.ndarray  # (H, W) float32 metres, where the ray first becomes half opaque; else 0
    ids: np.ndarray  # (H, W) int32: 0 for the background, i + 1 for the manifest's object i


@dataclass(frozen=True)
class SplatBodies:
    gaussians: Gaussians
    bodies: torch.Tensor  # (N,) int32, the body of each Gaussian
    body_count: int
    background: Sequence[float]

    @classmethod
    def of(cls, parts: Sequence[Gaussians], background: Sequence[float], device: torch.device) -> Self:
        """One body for each of `parts`, which are in their bodies' frames."""
        return cls(concatenate(parts).to(device), _numbered(parts).to(device), len(parts), background)

    def extended(self, parts: Sequence[Gaussians]) -> "SplatBodies":
        """These bodies, followed by one more for each of `parts`."""
        device = self.gaussians.device
        return SplatBodies(
            concatenate([self.gaussians, *(part.to(device) for part in parts)]),
            torch.cat([self.bodies, _numbered(parts).to(device) + self.body_count]),
            self.body_count + len(parts),
            self.background,
        )

    def draw(
        self,
        intrinsics: np.ndarray,
        scene_from_camera: np.ndarray,
        width: int,
        height: int,
        scene_from_body: np.ndarray,
    ) -> View:
        views = Views.of(intrinsics, scene_from_camera, width, height, scene_from_body)
        drawn = render(self.gaussians, views, self.bodies, self.background)
        # NumPy does the rest: once woken, PyTorch's threads would spin on the cores that the kernels need.
        color, depth, ids = (images[0].cpu().numpy() for images in (drawn.color, drawn.depth, drawn.ids))
        return View(np.dstack(tuple((color.clip(0, 1) * 255).round().astype(np.uint8))), depth, ids)


def _numbered(parts: Sequence[Gaussians]) -> torch.Tensor:
    return torch.cat([torch.full((len(part),), i, dtype=torch.int32) for i, part in enumerate(parts)])
