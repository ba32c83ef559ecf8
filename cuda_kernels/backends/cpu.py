"""The C++ kernels, on as many threads as PyTorch is set to use."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.interface import (
    SPLAT_FLOATS,
    Argument,
    BackendUnavailableError,
    Projection,
    pieces,
)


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

    batch_splats = 1 << 18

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

    def render(self, projection: Projection, background: Sequence[float], images: Sequence[Tensor]) -> Any:
        views, count = projection.view_count, projection.gaussian_count
        width, height = projection.width, projection.height
        splats = torch.empty(views, count, SPLAT_FLOATS)
        self.each("project", *projection, splats)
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
        return splats, lists

    def render_backward(
        self, projection: Projection, saved: Any, images: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        splats, tiles = saved
        (views, count, _), (height, width) = splats.shape, images[0].shape[-2:]
        entry_moments, moments = splats.new_empty(len(tiles[1]), SPLAT_FLOATS), torch.empty_like(splats)
        self._call(
            "blend_backward", splats, views, count, width, height, *tiles, *images, entry_moments, moments
        )
        self.each("project_backward", *projection, splats, moments, *outputs)

    def backdrop(self, projection: Projection, background: Sequence[float]) -> Any:
        return projection

    def draw(
        self, projection: Projection, background: Sequence[float], pictures: Sequence[Tensor], backdrop: Any
    ) -> None:
        if backdrop is not None:
            names = Projection._fields[1:8]
            whole: Any = {n: torch.cat([getattr(backdrop, n), getattr(projection, n)]) for n in names}
            projection = projection._replace(gaussian_count=len(whole["means"]), **whole)
        rgb, depth, ids = pictures
        color = torch.empty(len(rgb), 3, *depth.shape[1:])
        self.render(projection, background, (color, *torch.empty(2, *depth.shape), depth, ids))
        rgb.numpy()[:] = (color.numpy().clip(0, 1) * 255).round().transpose(0, 2, 3, 1)

    def color_loss(
        self, image: Tensor, target: Tensor, l1_gain: float, ssim_gain: float, gradient: Tensor
    ) -> Tensor:
        planes, height, width = image.shape
        losses = image.new_empty(planes * pieces(height, self._module.LOSS_STRIP))
        self._call("color_loss", image, target, planes, width, height, l1_gain, ssim_gain, gradient, losses)
        return losses
