"""Soft shadows of convex hulls that move with rigid bodies. csrc/common/shadows.h has the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.interface import MAX_ITEMS, KernelArgument, get_backend
from cuda_kernels.views import CameraImages, Views, check_body_indices

# As in csrc/common/shadows.h.
HULL_PLANES = 24
CASTER_FLOATS = 6 + 4 * HULL_PLANES
SHADOW_STRIDE_PX = 4


class ShadowCaster(NamedTuple):
    """A convex shape, in its body's frame."""

    center: np.ndarray
    radius: float  # Of a ball about the centre that holds it.
    inner_radius: float  # Half of its least thickness.
    planes: np.ndarray  # (at most HULL_PLANES, 4): outward unit normals, and offsets along them


class Lighting(NamedTuple):
    """Shares are of the light on an open, level surface, for red, green and blue."""

    to_lamp: Sequence[float]  # A unit vector in body 0's frame, where z is up.
    lamp_radius: float  # Radians.
    lamp_share: Sequence[float]
    sky_share: Sequence[float]
    inverse_lamp_distance: float = (
        0.0  # 1 over the lamp's distance from body 0's origin. At 0 its rays are parallel.
    )

    def compute_gains(self, hidden: np.ndarray) -> np.ndarray:
        """(N, 3) factors for stored colours, from what `Shadows.hidden` gives."""
        return np.sqrt((1 - hidden @ np.array([self.lamp_share, self.sky_share])).clip(0))


@dataclass(frozen=True)
class Shadows:
    casters: Tensor  # (C, CASTER_FLOATS)
    light: Tensor
    body_count: int

    @classmethod
    def from_casters(
        cls, bodies: Sequence[Sequence[ShadowCaster]], lighting: Lighting, device: torch.device
    ) -> Self:
        """From the casters of each body."""
        rows = [
            [body, *each.center, each.radius, each.inner_radius, *np.resize(each.planes, 4 * HULL_PLANES)]
            for body, casters in enumerate(bodies)
            for each in casters
        ]
        table = np.array(rows, np.float32).reshape(-1, CASTER_FLOATS)
        return cls(torch.from_numpy(table).to(device), _pack_lighting(lighting, device), len(bodies))

    def with_lighting(self, lighting: Lighting) -> Self:
        return replace(self, light=_pack_lighting(lighting, self.light.device))

    def compute_occlusion(
        self, points: np.ndarray, bodies: np.ndarray, world_from_body: np.ndarray
    ) -> np.ndarray:
        """(N, 2): the shares of the lamp and of the sky that are hidden from world points on those bodies."""
        device = self.light.device
        places, poses = (
            torch.from_numpy(np.array(array, np.float32, order="C")).to(device)
            for array in (points, world_from_body[None, :, :3])
        )
        owners = check_body_indices(torch.from_numpy(bodies), len(points), self.body_count, device)
        found = places.new_empty(len(points), 2)
        get_backend(device).each("hidden_light", len(points), *self._arguments(poses), places, owners, found)
        return found.cpu().numpy()

    def cast_on(self, pictures: CameraImages, views: Views) -> None:
        """Darken the pictures that were drawn from `views`, in place."""
        if pictures.depth.shape != (len(views), views.height, views.width):
            raise ValueError("The pictures were not drawn from these views.")
        if not len(self.casters):
            return
        backend, views = get_backend(self.light.device), views.to(self.light.device)
        nodes = ((views.width - 1) // SHADOW_STRIDE_PX + 2) * ((views.height - 1) // SHADOW_STRIDE_PX + 2)
        at_once = max(MAX_ITEMS // (3 * nodes), 1)
        for part in (slice(first, first + at_once) for first in range(0, len(views), at_once)):
            poses = views.camera_from_body[part].contiguous()
            images = (pictures.depth[part], pictures.ids[part])
            shared = (*self._arguments(poses), self.body_count, views.pinholes[part].contiguous(), *images)
            gains = self.light.new_empty(len(poses) * nodes, 3)
            backend.each("shade_lattice", len(gains), *shared, views.width, views.height, gains)
            backend.each(
                "shade_cells", len(gains), *shared, views.width, views.height, gains, pictures.rgb[part]
            )

    def _arguments(self, poses: Tensor) -> tuple[KernelArgument, ...]:
        if poses.shape[1] != self.body_count:
            raise ValueError(f"The shadows are of {self.body_count} bodies, and {poses.shape[1]} are posed.")
        return self.casters, len(self.casters), poses, self.light


def _pack_lighting(lighting: Lighting, device: torch.device) -> Tensor:
    return torch.from_numpy(np.hstack(lighting, dtype=np.float32)).to(device)
