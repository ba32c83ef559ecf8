"""The CUDA kernels: their launch shapes, and the sorts between them."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.interface import Argument, pieces

SPLAT_DEPTH = 5

# As in csrc/cuda/launch.cuh.
THREADS = 256
WARP = 32
TILE = 16

CUDA_SOURCES = Path(__file__).parents[1] / "csrc" / "cuda"
# The .cu file of each kernel.
SOURCES = {
    kernel: path.stem
    for path in sorted(CUDA_SOURCES.glob("*.cu"))
    for kernel in re.findall(r"^SB_KERNEL\S* (\w+)\(", path.read_text(), re.MULTILINE)
}

# Runs a named kernel on a number of blocks of THREADS threads.
Launcher = Callable[[str, int, Sequence[Argument]], None]


def packed(argument: Argument) -> np.generic:
    """An argument as the kernel receives it."""
    if isinstance(argument, Tensor):
        if not argument.is_contiguous():
            raise ValueError("Kernels take contiguous tensors.")
        return np.uint64(argument.data_ptr())
    return np.int32(argument) if isinstance(argument, int) else np.float32(argument)


def _tile_count(images: int, width: int, height: int) -> int:
    return images * pieces(width, TILE) * pieces(height, TILE)


class CudaBackend:
    def __init__(self, launch: Launcher) -> None:
        self._launch = launch

    def each(self, kernel: str, count: int, *arguments: Argument) -> None:
        if count:
            self._launch(kernel, pieces(count, THREADS), (count, *arguments))

    def blend(
        self, splats: Tensor, background: Sequence[float], images: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        (views, count, _), (height, width) = splats.shape, images[0].shape[-2:]
        # A hidden splat's depth is arbitrary. It is in no tile, so its place in the order does not matter.
        by_depth = splats[..., SPLAT_DEPTH].flatten().argsort(stable=True)
        listing = ("list_tiles", views * count, splats, by_depth, count, width, height)
        counts, unused = torch.empty_like(by_depth), splats.new_empty(0, dtype=torch.int32)
        self.each(*listing, 0, counts, unused, unused)
        ends = counts.cumsum(0)
        entry_tiles, entries = splats.new_empty(2, int(ends[-1]) if count else 0, dtype=torch.int32)
        self.each(*listing, 1, ends, entry_tiles, entries)
        entry_tiles, by_tile = entry_tiles.sort(stable=True)
        tiles = _tile_count(views, width, height)
        numbers = torch.arange(tiles + 1, dtype=torch.int32, device=splats.device)
        lists = (torch.searchsorted(entry_tiles, numbers), entries[by_tile])
        self._launch("blend", tiles, (splats, width, height, *lists, *background, *images))
        return lists

    def blend_backward(self, splats: Tensor, tiles: Sequence[Tensor], images: Sequence[Tensor]) -> Tensor:
        height, width = images[0].shape[-2:]
        moments = torch.zeros_like(splats)
        blocks = _tile_count(len(splats), width, height)
        self._launch("blend_backward", blocks, (splats, width, height, *tiles, *images, moments))
        return moments

    def color_loss(
        self, image: Tensor, target: Tensor, l1_gain: float, ssim_gain: float, gradient: Tensor
    ) -> Tensor:
        planes, height, width = image.shape
        blocks = _tile_count(planes, width, height)
        losses = image.new_empty(blocks * THREADS // WARP)
        self._launch(
            "color_loss", blocks, (image, target, width, height, l1_gain, ssim_gain, gradient, losses)
        )
        return losses
