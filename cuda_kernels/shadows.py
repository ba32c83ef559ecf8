"""Soft shadows of convex hulls that move with rigid bodies. csrc/common/shadows.h has the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.interface import MAX_ITEMS, KernelArgument, get_backend
from cuda_kernels.views import CameraImages, Views, check_body_indices

# These constants must match those in csrc/common/shadows.h and shaded_images.h.
HULL_PLANES = 24
CASTER_FLOATS = 6 + 4 * HULL_PLANES
SHADOW_STRIDE_PX = 4


class ShadowCaster(NamedTuple):
    """A convex hull that casts a shadow, in its body's frame."""

    center: np.ndarray
    radius: float  # The radius of its bounding sphere.
    inner_radius: float  # Half of its least thickness.
    planes: np.ndarray  # (at most HULL_PLANES, 4): outward unit normals, and offsets along them


class Lighting(NamedTuple):
    """A lamp and a uniform sky. The `*_share` fields are their RGB fractions of unshadowed ground light."""

    to_lamp: Sequence[float]  # A unit vector in body 0's frame, where z is up.
    lamp_radius: float  # Radians.
    lamp_share: Sequence[float]
    sky_share: Sequence[float]
    inverse_lamp_distance: float = 0.0  # From body 0's origin, in 1/m. At 0 the lamp's rays are parallel.

    def compute_gains(self, occlusion: np.ndarray) -> np.ndarray:
        """Return the (N, 3) RGB multipliers that darken points, from `Shadows.compute_occlusion`'s result."""
        return np.sqrt((1 - occlusion @ np.array([self.lamp_share, self.sky_share])).clip(0))


@dataclass(frozen=True)
class Shadows:
    """Shadow casters and lighting, packed for the kernels."""

    casters: Tensor  # (C, CASTER_FLOATS)
    light: Tensor
    body_count: int

    @classmethod
    def from_casters(
        cls, bodies: Sequence[Sequence[ShadowCaster]], lighting: Lighting, device: torch.device
    ) -> Self:
        rows = [
            [body, *center, radius, inner_radius, *np.resize(planes, 4 * HULL_PLANES)]
            for body, casters in enumerate(bodies)
            for center, radius, inner_radius, planes in casters
        ]
        table = np.array(rows, np.float32).reshape(-1, CASTER_FLOATS)
        return cls(torch.from_numpy(table).to(device), _pack_lighting(lighting, device), len(bodies))

    def with_lighting(self, lighting: Lighting) -> Self:
        return replace(self, light=_pack_lighting(lighting, self.light.device))

    def compute_occlusion(
        self, points: np.ndarray, bodies: np.ndarray, world_from_body: np.ndarray
    ) -> np.ndarray:
        """Return the (N, 2) fractions of lamp and sky hidden from world points, which lie on `bodies`."""
        device = self.light.device
        positions, poses = (
            torch.from_numpy(np.array(array, np.float32, order="C")).to(device)
            for array in (points, world_from_body[None, :, :3])
        )
        body_indices = check_body_indices(torch.from_numpy(bodies), len(points), self.body_count, device)
        occlusion = positions.new_empty(len(points), 2)
        arguments = (*self._make_arguments(poses), positions, body_indices, occlusion)
        get_backend(device).each("hidden_light", len(points), *arguments)
        return occlusion.cpu().numpy()

    def cast_on(self, images: CameraImages, views: Views) -> None:
        """Darken the shadowed pixels of images that were rendered from `views`, in place."""
        if images.depth.shape != (len(views), views.height, views.width):
            raise ValueError("The images were not rendered from these views.")
        if not len(self.casters):
            return
        backend, views = get_backend(self.light.device), views.to(self.light.device)
        nodes = ((views.width - 1) // SHADOW_STRIDE_PX + 2) * ((views.height - 1) // SHADOW_STRIDE_PX + 2)
        batch_size = max(MAX_ITEMS // (3 * nodes), 1)
        for part in (slice(first, first + batch_size) for first in range(0, len(views), batch_size)):
            poses = views.camera_from_body[part].contiguous()
            cameras = (*self._make_arguments(poses), self.body_count, views.pinholes[part].contiguous())
            gains = self.light.new_empty(len(poses) * nodes, 3)
            arguments = (*cameras, images.depth[part], images.ids[part], views.width, views.height, gains)
            backend.each("shade_lattice", len(gains), *arguments)
            backend.each("shade_cells", len(gains), *arguments, images.rgb[part])

    def _make_arguments(self, poses: Tensor) -> tuple[KernelArgument, ...]:
        if poses.shape[1] != self.body_count:
            raise ValueError(f"The shadows are of {self.body_count} bodies, and {poses.shape[1]} are posed.")
        return self.casters, len(self.casters), poses, self.light


def _pack_lighting(lighting: Lighting, device: torch.device) -> Tensor:
    return torch.from_numpy(np.hstack(lighting, dtype=np.float32)).to(device)
