"""Rendered images, and color correction, back-projection and supersampling on them.

Images are NumPy arrays on the CPU, where PyTorch's idle threads would spin on the kernels' cores, and tensors
on a GPU. The functions here use only the API that the two libraries share.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, Generic, Self, TypeVar

import numpy as np

from reconstruct.scene.manifest import ColorMap

CURVE_TABLE_STEPS = 4095  # The resolution of a color map's gamma lookup table.
TARGET_SAMPLES_PER_SIDE = 200  # The samples along an image's longer side. More cost time and change little.
MAX_SUPERSAMPLING_FACTOR = 4

Array = TypeVar("Array")


@dataclass(frozen=True)
class View(Generic[Array]):
    """One camera's images. In a batch each image has a leading axis, and `views[i]` selects one view."""

    rgb: Array  # (H, W, 3) uint8
    depth: Array  # (H, W) float32 meters, where the ray first becomes half opaque; else 0
    ids: Array  # (H, W) int32: 0 for the background, i + 1 for the manifest's object i

    def __getitem__(self, index: int) -> "View[Array]":
        return self._map(lambda images: images[index])

    def to_numpy(self) -> "View[np.ndarray]":
        return self._map(to_numpy)

    def to_tensors(self) -> "View[Any]":
        return self._map(import_module("torch").as_tensor)

    def _map(self, function: Callable[[Any], Any]) -> "View[Any]":
        return View(function(self.rgb), function(self.depth), function(self.ids))


def to_numpy(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def get_array_module(array: Any) -> ModuleType:
    """Return `numpy` or `torch`, whichever `array` belongs to. PyTorch is imported only for a tensor."""
    return np if isinstance(array, np.ndarray) else import_module("torch")


def as_array_like(images: Any, values: np.ndarray) -> Any:
    """Convert `values` to the array type and device of `images`."""
    return get_array_module(images).asarray(values, device=images.device)


def apply_color_map(rgb: Any, color_map: ColorMap) -> Any:
    """Apply a color calibration to (..., 3) uint8 images. Integer sums make it exact on every device."""
    xp = get_array_module(rgb)
    levels = np.arange(256) / 255
    terms = np.array(color_map.matrix)[..., None] * levels + np.array(color_map.offset)[:, None, None] / 3
    tables = as_array_like(rgb, np.rint(CURVE_TABLE_STEPS * terms).astype(np.int32))
    gamma = np.linspace(0, 1, CURVE_TABLE_STEPS + 1) ** color_map.power
    curve = as_array_like(rgb, np.rint(255 * gamma).astype(np.uint8))
    red, green, blue = (xp.asarray(rgb[..., channel], dtype=xp.int64) for channel in range(3))
    mixed = (row[0][red] + row[1][green] + row[2][blue] for row in tables)
    return xp.stack([curve[channel.clip(0, CURVE_TABLE_STEPS)] for channel in mixed], axis=-1)


def back_project_batch(depth: Any, intrinsics: np.ndarray, base_from_camera: np.ndarray) -> Any:
    """Return (3, V, pixels) points from (V, H, W) depth and (V, 4, 4) poses, with NaN where depth is 0."""
    xp, (count, height, width) = get_array_module(depth), depth.shape
    per_column, per_row, first = (base_from_camera[:, :3, :3] @ np.linalg.inv(intrinsics)).T[..., None]
    across = as_array_like(depth, per_column * np.arange(width) + first)
    down = as_array_like(depth, per_row * np.arange(height))
    points = across[:, :, None] + down[..., None]
    points *= xp.where(depth > 0, depth, np.nan)
    points += as_array_like(depth, base_from_camera[:, :3, 3].T.copy())[..., None, None]
    return points.reshape(3, count, -1)


def subsample_points(clouds: Sequence[Any], radius: float, size: int) -> Any:
    """Subsample each view's points within `radius` of the origin to (V, size, 3). An empty view is zeros."""
    xp = get_array_module(clouds[0])
    x, y, z = points = xp.concat(list(clouds), axis=2)
    within = x * x + y * y + z * z < radius**2
    counts = to_numpy(within.sum(axis=1))
    selection = xp.zeros((len(counts), size, 3), dtype=xp.float32, device=points.device)
    if counts.any():
        (nonempty,), starts = counts.nonzero(), counts.cumsum() - counts
        ranks = np.array([starts[v] + np.linspace(0, counts[v] - 1, size).astype(int) for v in nonempty])
        chosen = xp.where(within.reshape(-1))[0][as_array_like(points, ranks)]
        picked = xp.moveaxis(points.reshape(3, -1)[:, chosen], 0, 2)
        selection[as_array_like(points, nonempty)] = xp.asarray(picked, dtype=xp.float32)
    return selection


@dataclass(frozen=True)
class Supersampler:
    """Antialiasing for small images, with `factor` samples across each pixel and one at its center.

    Blending assumes that splats cover a pixel independently, so a silhouette grows by about a third of a
    pixel in spite of the pixel filter. That shows in a small image, whose time goes to splats and hardly to
    pixels. With an even `factor`, neighboring pixels share the samples on their edges.
    """

    factor: int

    @classmethod
    def for_image(cls, width: int, height: int) -> Self:
        return cls(min(max(round(TARGET_SAMPLES_PER_SIDE / max(width, height)), 1), MAX_SUPERSAMPLING_FACTOR))

    def intrinsics(self, intrinsics: np.ndarray) -> np.ndarray:
        scale, center = self.factor, self.factor // 2
        return np.array([[scale, 0, center], [0, scale, center], [0, 0, 1]]) @ intrinsics

    def size(self, width: int, height: int) -> tuple[int, int]:
        return self.factor * width + self._edge_samples, self.factor * height + self._edge_samples

    def downsample(self, samples: View[Any]) -> View[Any]:
        """Reduce a batch of views. A pixel gets the mean color, and the depth and id of its center."""
        if self.factor == 1:
            return samples
        xp, centers = get_array_module(samples.depth), slice(self.factor // 2, None, self.factor)
        sums = xp.asarray(samples.rgb, dtype=xp.int16)
        for _ in range(2):
            sums = self._sum_rows(sums).swapaxes(1, 2)
        weight = (self.factor * (1 + self._edge_samples)) ** 2
        rgb = xp.asarray((sums + weight // 2) // weight, dtype=xp.uint8)
        images = rgb, samples.depth[:, centers, centers], samples.ids[:, centers, centers]
        return View(*(image.flatten().reshape(image.shape) for image in images))  # Contiguous.

    @property
    def _edge_samples(self) -> int:
        return 1 - self.factor % 2

    def _sum_rows(self, images: Any) -> Any:
        if self._edge_samples:
            images = images[:, :-1] + images[:, 1:]
        return sum(images[:, row :: self.factor] for row in range(self.factor))
