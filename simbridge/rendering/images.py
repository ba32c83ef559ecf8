"""Images, which are NumPy arrays where they were drawn on the CPU and tensors where on a GPU.

They never leave a GPU unasked. On the CPU PyTorch does not touch them: once woken, its threads would spin on
the cores that the kernels need. Code for both kinds calls the functions that the two libraries share.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, Generic, Self, TypeVar

import numpy as np

from reconstruct.scene.manifest import ColorMap

Array = TypeVar("Array")


@dataclass(frozen=True)
class View(Generic[Array]):
    """What a camera records. In a batch each image has a leading axis, and `views[i]` is one of them."""

    rgb: Array  # (H, W, 3) uint8
    depth: Array  # (H, W) float32 metres, where the ray first becomes half opaque; else 0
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
    """PyTorch is looked up only for a tensor, so that a process that draws nothing need not load it."""
    return np if isinstance(array, np.ndarray) else import_module("torch")


def as_array_like(images: Any, values: np.ndarray) -> Any:
    """`values` as an array of the same kind as `images`, on the same device."""
    return get_array_module(images).asarray(values, device=images.device)


CURVE_TABLE_STEPS = 4095  # Of the table that raises to the power.


def apply_color_map(rgb: Any, color_map: ColorMap) -> Any:
    """(..., 3) uint8 images. The sums are of whole numbers, so no batch size or device changes them."""
    xp, levels = get_array_module(rgb), np.arange(256) / 255
    shares = np.array(color_map.matrix)[..., None] * levels + np.array(color_map.offset)[:, None, None] / 3
    tables = as_array_like(rgb, np.rint(CURVE_TABLE_STEPS * shares).astype(np.int32))
    curve = as_array_like(
        rgb, np.rint(255 * np.linspace(0, 1, CURVE_TABLE_STEPS + 1) ** color_map.power).astype(np.uint8)
    )
    red, green, blue = (xp.asarray(rgb[..., channel], dtype=xp.int64) for channel in range(3))
    return xp.stack(
        [curve[(row[0][red] + row[1][green] + row[2][blue]).clip(0, CURVE_TABLE_STEPS)] for row in tables],
        axis=-1,
    )


def back_project_batch(depth: Any, intrinsics: np.ndarray, base_from_camera: np.ndarray) -> Any:
    """(3, V, pixels) points from (V, H, W) depth and (V, 4, 4) poses. Those without depth are NaN."""
    xp, (count, height, width) = get_array_module(depth), depth.shape
    per_column, per_row, first = (base_from_camera[:, :3, :3] @ np.linalg.inv(intrinsics)).T[..., None]
    across = as_array_like(depth, per_column * np.arange(width) + first)
    down = as_array_like(depth, per_row * np.arange(height))
    points = across[:, :, None] + down[..., None]
    points *= xp.where(depth > 0, depth, np.nan)
    points += as_array_like(depth, base_from_camera[:, :3, 3].T.copy())[..., None, None]
    return points.reshape(3, count, -1)


def subsample_points(clouds: Sequence[Any], radius: float, size: int) -> Any:
    """(V, size, 3) float32: evenly from the points of `back_project_batch` within `radius`; zeros where none is."""
    xp = get_array_module(clouds[0])
    x, y, z = points = xp.concat(list(clouds), axis=2)
    within = x * x + y * y + z * z < radius**2
    counts = to_numpy(within.sum(axis=1))
    selection = xp.zeros((len(counts), size, 3), dtype=xp.float32, device=points.device)
    if counts.any():
        (seeing,), firsts = counts.nonzero(), counts.cumsum() - counts
        ranks = np.array([firsts[v] + np.linspace(0, counts[v] - 1, size).astype(int) for v in seeing])
        chosen = xp.where(within.reshape(-1))[0][as_array_like(points, ranks)]
        picked = xp.moveaxis(points.reshape(3, -1)[:, chosen], 0, 2)
        selection[as_array_like(points, seeing)] = xp.asarray(picked, dtype=xp.float32)
    return selection


TARGET_SAMPLES_PER_SIDE = 200  # Along the longer side. More take longer, and change little.
MAX_SUPERSAMPLING_FACTOR = 4


@dataclass(frozen=True)
class Supersampler:
    """A grid with a sample at each pixel's centre. If `across` is even, pixels share those on their edges."""

    factor: int

    @classmethod
    def for_image(cls, width: int, height: int) -> Self:
        return cls(min(max(round(TARGET_SAMPLES_PER_SIDE / max(width, height)), 1), MAX_SUPERSAMPLING_FACTOR))

    def intrinsics(self, intrinsics: np.ndarray) -> np.ndarray:
        across, center = self.factor, self.factor // 2
        return np.array([[across, 0, center], [0, across, center], [0, 0, 1]]) @ intrinsics

    def size(self, width: int, height: int) -> tuple[int, int]:
        return self.factor * width + self._shared, self.factor * height + self._shared

    def downsample(self, samples: View[Any]) -> View[Any]:
        """A batch of views. Colour is a pixel's mean, and depth and ids are those of its centre."""
        if self.factor == 1:
            return samples
        xp, centers = get_array_module(samples.depth), slice(self.factor // 2, None, self.factor)
        sums = xp.asarray(samples.rgb, dtype=xp.int16)
        for _ in range(2):
            sums = self._summed_rows(sums).swapaxes(1, 2)
        weight = (self.factor * (1 + self._shared)) ** 2
        rgb = xp.asarray((sums + weight // 2) // weight, dtype=xp.uint8)
        images = rgb, samples.depth[:, centers, centers], samples.ids[:, centers, centers]
        return View(*(image.flatten().reshape(image.shape) for image in images))  # Contiguous.

    @property
    def _shared(self) -> int:
        return 1 - self.factor % 2

    def _summed_rows(self, images: Any) -> Any:
        if self._shared:
            images = images[:, :-1] + images[:, 1:]
        return sum(images[:, row :: self.factor] for row in range(self.factor))
