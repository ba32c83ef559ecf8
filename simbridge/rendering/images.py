"""Images, which are NumPy arrays where they were drawn on the CPU and tensors where on a GPU.

They never leave a GPU unasked. On the CPU PyTorch does not touch them: once woken, its threads would spin on
the cores that the kernels need. Code for both kinds calls the functions that the two libraries share.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, Generic, TypeVar

import numpy as np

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
