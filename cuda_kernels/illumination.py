"""The light that shades meshes and turned splats. csrc/common/illumination.h has the same model."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

# These constants must match those in csrc/common/illumination.h.
REFLECTANCE, GRAZING_REFLECTANCE = 0.04, 0.4
HIGHLIGHT_WIDTH = 0.04
BOUNCE_SHARE = 0.7


class Illumination(NamedTuple):
    """A wide lamp, and a sky and a ground that each fill a hemisphere. Directions are in body 0's frame.

    `lamp`, `sky` and `ground` are the linear RGB light that a matte white surface reflects when it faces
    each. A stored color is the square root of linear light.
    """

    to_lamp: np.ndarray
    to_sky: np.ndarray
    lamp: np.ndarray
    sky: np.ndarray
    ground: np.ndarray
    lamp_radius: float  # Radians.

    def pack(self, device: torch.device) -> Tensor:
        return torch.from_numpy(np.hstack(self, dtype=np.float32)).to(device)

    def compute_irradiance(self, normals: np.ndarray) -> np.ndarray:
        """Return the (N, 3) linear light on surfaces with (N, 3) unit normals."""
        return self._mix(0.5 + 0.5 * normals @ self.to_sky) + np.outer(self._face(normals), self.lamp)

    def describe_surfaces(self, normals: np.ndarray, world_from_body: np.ndarray) -> np.ndarray:
        """Return the (N, 4) `surfaces` of a `BatchRenderer`, for splats that were scanned in this light.

        `normals` are in the frame of their body, and `world_from_body` is its 4x4 pose in the scan.
        """
        brightness = self.compute_irradiance(normals @ world_from_body[:3, :3].T).sum(axis=1)
        brightness = brightness.clip(max(np.sum(self.sky + self.ground) / 2, 1e-9))
        return np.column_stack([normals, 1 / brightness]).astype(np.float32)

    def shade(
        self,
        normals: np.ndarray,
        to_eye: np.ndarray,
        colors: np.ndarray,
        openness: ArrayLike = 1.0,
        gloss: ArrayLike = 0.0,
    ) -> np.ndarray:
        """Return the (N, 3) stored colors of surfaces. `openness` is 1 minus the ambient occlusion."""
        albedo, openness = colors**2, np.asarray(openness)
        bounced = openness / (1 - BOUNCE_SHARE * albedo.mean(axis=1) * (1 - openness))
        diffuse = albedo * self.compute_irradiance(normals) * bounced[:, None]
        cosines = (normals * to_eye).sum(axis=1).clip(0, 1)
        mirrored = 2 * cosines[:, None] * normals - to_eye
        misses = 1 + (1 - mirrored @ self.to_lamp).clip(0) / HIGHLIGHT_WIDTH
        highlights = (4 * self._face(normals)).clip(max=1) / (2 * HIGHLIGHT_WIDTH * misses**2)
        seen = self._mix((0.5 + 1.5 * mirrored @ self.to_sky).clip(0, 1)) + np.outer(highlights, self.lamp)
        reflectance = (REFLECTANCE + GRAZING_REFLECTANCE * (1 - cosines) ** 5) * openness * gloss
        return np.sqrt((diffuse + reflectance[:, None] * seen).clip(0, 1))

    def _face(self, normals: np.ndarray) -> np.ndarray:
        cosines = normals @ self.to_lamp
        return np.asarray(0.5 * (cosines + np.hypot(cosines, self.lamp_radius)))

    def _mix(self, sky_shares: np.ndarray) -> np.ndarray:
        return np.asarray(self.ground + np.outer(sky_shares, self.sky - self.ground))


# A matte surface that nothing occludes keeps its own color in this light.
EVEN_ILLUMINATION = Illumination(np.eye(3)[2], np.eye(3)[2], np.zeros(3), np.ones(3), np.ones(3), 0.2)
