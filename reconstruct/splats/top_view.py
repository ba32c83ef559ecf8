"""Orthographic images of the splats near a horizontal plane."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import look_at

ALTITUDE_SIDES = 20  # The camera is so far above the plane that its rays are nearly parallel.


class TopImage(NamedTuple):
    color: np.ndarray  # (H, W, 3): the view-independent color of whatever covers a pixel.
    opacity: np.ndarray  # (H, W)
    heights: np.ndarray  # (H, W): the surface's height above the plane, or 0 where there is none.


@dataclass(frozen=True)
class TopView:
    """A grid of square pixels on the plane z = `center[2]`. Columns run along x, and rows against y."""

    center: np.ndarray
    spacing: float
    shape: tuple[int, int]

    @classmethod
    def around(cls, low: np.ndarray, high: np.ndarray, height: float, spacing: float) -> Self:
        """Return the view that covers the (x, y) rectangle from `low` to `high`."""
        columns, rows = np.ceil((high - low) / spacing).astype(int).tolist()
        return cls(np.array([*(low + high) / 2, height]), spacing, (rows + 4, columns + 4))

    @cached_property
    def points(self) -> np.ndarray:
        """The (H, W, 3) centers of the pixels."""
        rows, columns = np.indices(self.shape) - (np.reshape(self.shape, (2, 1, 1)) - 1) / 2
        return self.center + self.spacing * np.dstack([columns, -rows, np.zeros(self.shape)])

    @cached_property
    def camera(self) -> Views:
        height, width = self.shape
        intrinsics = make_centered_intrinsics(self._altitude / self.spacing, width, height)
        pose = look_at(np.add(self.center, (0, 0, self._altitude)), self.center, up=(0, 1, 0))
        return Views.from_poses(intrinsics, pose, width, height)

    @property
    def _altitude(self) -> float:
        return ALTITUDE_SIDES * self.spacing * max(self.shape)

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the row and column under each of (N, 3) points, clipped, and whether it is in the image."""
        offsets = (points[:, 1::-1] - self.center[1::-1]) / (-self.spacing, self.spacing)
        pixels = np.floor(offsets + np.divide(self.shape, 2))
        clipped = pixels.clip(0, np.subtract(self.shape, 1)).astype(int)
        return clipped[:, 0], clipped[:, 1], (pixels == clipped).all(axis=1)

    def rasterize(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the pixels that have any of (N, 3) points over them."""
        rows, columns, inside = self.locate(points)
        mask = np.zeros(self.shape, bool)
        mask[rows[inside], columns[inside]] = True
        return mask

    def render(self, splats: Gaussians) -> TopImage:
        rendering = render(splats.with_degree(0), self.camera)
        opacity, depth = rendering.opacity[0].numpy(), rendering.depth[0].numpy()
        color = rendering.color[0].permute(1, 2, 0).numpy() / np.maximum(opacity, 1e-3)[..., None]
        return TopImage(color, opacity, np.where(depth > 0, self._altitude - depth, 0))
