"""Green marks that show a camera where the goal is. Nothing collides with them.

They are traced ray by ray over the finished view. Splats are blended in the order of their centres, so a
mark made of splats would be striped by those of the surface that it lies on.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from simbridge.sensors.splat_bodies import View

GREEN = np.array([25, 230, 65])
NEAR = 0.01

# The depth of a scanned surface is rough, so the background hides a mark only from this far in front of it.
BACKGROUND_SLACK = 0.03


@dataclass(frozen=True)
class Marker(ABC):
    radius: float
    rim_shade: ClassVar[float] = 0.0  # How much darker it is at its edge.

    @abstractmethod
    def trace(self, rays: np.ndarray, camera_from_goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For (H, W, 3) `rays` with z = 1: the depth of the mark, and how far each passes from its centre."""

    def painted(self, view: View, intrinsics: np.ndarray, camera_from_goal: np.ndarray) -> View:
        rows, columns = np.indices(view.depth.shape)
        rays = np.dstack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(intrinsics).T
        depth, miss = self.trace(rays, camera_from_goal)
        hidden = (view.depth > 0) & (view.depth + BACKGROUND_SLACK * (view.ids == 0) < depth)
        pixel_size = np.maximum(depth, NEAR) / intrinsics[0, 0]
        cover = np.clip((self.radius - miss) / pixel_size + 0.5, 0, 1) * (depth > NEAR) * ~hidden
        rgb, touched = view.rgb.copy(), cover > 0
        color = GREEN * (1 - self.rim_shade * (miss[touched, None] / self.radius).clip(max=1) ** 2)
        rgb[touched] = np.round(rgb[touched] + cover[touched, None] * (color - rgb[touched]))
        return replace(view, rgb=rgb, depth=np.where(cover > 0.5, depth, view.depth).astype(np.float32))


class Ball(Marker):
    rim_shade = 0.3

    def trace(self, rays: np.ndarray, camera_from_goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        center, squared_lengths = camera_from_goal[:3, 3], np.einsum("ijk,ijk->ij", rays, rays)
        nearest = rays @ center / squared_lengths
        miss = np.linalg.norm(rays * nearest[..., None] - center, axis=2)
        return nearest - np.sqrt(np.maximum(self.radius**2 - miss**2, 0) / squared_lengths), miss


class Spot(Marker):
    """A level, filled circle, seen from above."""

    def trace(self, rays: np.ndarray, camera_from_goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        up, center = camera_from_goal[:3, 2:].T
        depth = center @ up / np.minimum(rays @ up, -1e-9)
        return depth, np.linalg.norm(rays * depth[..., None] - center, axis=2)
