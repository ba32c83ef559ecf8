"""Draw a small picture from several samples in each pixel.

The rasteriser widens every splat by a share of a pixel, so a surface of many ends over a pixel beyond its
true edge. In a picture of 64 pixels, that alone makes an arm a third larger.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from simbridge.rendering.images import View, get_array_module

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
