"""The C++ kernels, on as many threads as PyTorch is set to use."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.interface import SPLAT_FLOATS, Argument, BackendUnavailableError, pieces


def _compiled(instruction_set: str) -> ModuleType:
    try:
        return import_module(f"cuda_kernels._{instruction_set}")
    except ImportError as error:
        message = "The CPU kernels are not compiled. Run `scripts/setup`, or `pip install .` in the checkout."
        raise BackendUnavailableError(message) from error


def instruction_sets() -> list[str]:
    """Those that this processor runs, widest first."""
    return list(_compiled("baseline").instruction_sets())


class CpuBackend:
    """Sums between kernels use NumPy: PyTorch's threads would spin on the cores that the kernels need."""

    def __init__(self, instruction_set: str) -> None:
        self._module = _compiled(instruction_set)

    def _call(self, kernel: str, *arguments: Argument) -> None:
        self._module.set_threads(torch.get_num_threads())
        getattr(self._module, kernel)(
            *(a.detach().numpy() if isinstance(a, Tensor) else a for a in arguments)
        )

    def each(self, kernel: str, count: int, *arguments: Argument) -> None:
        if count:
            self._call(kernel, count, *arguments)

    def blend(
        self, splats: Tensor, background: Sequence[float], images: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        (views, count, _), (height, width) = splats.shape, images[0].shape[-2:]
        drawing = (splats, views, count, width, height)
        tiles = views * pieces(width, self._module.TILE) * pieces(height, self._module.TILE)
        runs = pieces(count, self._module.BIN_GRAIN)
        starts = np.zeros(tiles * runs + 1, np.int64)
        self._call("count_entries", *drawing, torch.from_numpy(starts[1:]))
        np.cumsum(starts, out=starts)
        entries, masks = torch.empty(2, int(starts[-1]), dtype=torch.uint64)
        self._call("write_entries", *drawing, torch.from_numpy(starts), entries)
        lists = (torch.from_numpy(starts[np.arange(tiles + 1) * runs]), entries, masks)
        self._call("blend", *drawing, *lists, *background, *images)
        return lists

    def blend_backward(self, splats: Tensor, tiles: Sequence[Tensor], images: Sequence[Tensor]) -> Tensor:
        (views, count, _), (height, width) = splats.shape, images[0].shape[-2:]
        entry_moments, moments = splats.new_empty(len(tiles[1]), SPLAT_FLOATS), torch.empty_like(splats)
        self._call(
            "blend_backward", splats, views, count, width, height, *tiles, *images, entry_moments, moments
        )
        return moments

    def color_loss(
        self, image: Tensor, target: Tensor, l1_gain: float, ssim_gain: float, gradient: Tensor
    ) -> Tensor:
        planes, height, width = image.shape
        losses = image.new_empty(planes * pieces(height, self._module.LOSS_STRIP))
        self._call("color_loss", image, target, planes, width, height, l1_gain, ssim_gain, gradient, losses)
        return losses
