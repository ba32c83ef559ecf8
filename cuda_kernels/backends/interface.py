"""What a back end offers. Tensors are contiguous and on its device."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

# The floats of one projected Gaussian, or of its moments, and where its depth is (csrc/common/splat.h).
SPLAT_FLOATS = 16
SPLAT_DEPTH = 5

# Kernels count their work in 32-bit integers.
MAX_ITEMS = 2**31 - 1

Argument = Tensor | int | float


class BackendUnavailableError(RuntimeError):
    """The kernels cannot run on this device. The message says what to install."""


class Backend(Protocol):
    def each(self, kernel: str, count: int, *arguments: Argument) -> None:
        """Run one of the kernels that treat `count` items independently."""

    def blend(
        self, splats: Tensor, background: Sequence[float], images: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Draw (V, N, 16) `splats` into the images of a `Rendering`, and return the lists of the tiles."""

    def blend_backward(self, splats: Tensor, tiles: Sequence[Tensor], images: Sequence[Tensor]) -> Tensor:
        """The splats' moments, from colour, opacity, blended depth and then the gradients of those three."""

    def color_loss(
        self, image: Tensor, target: Tensor, l1_gain: float, ssim_gain: float, gradient: Tensor
    ) -> Tensor:
        """Fill `gradient` for (planes, H, W) images, and return parts that sum to the loss."""


def pieces(length: int, piece: int) -> int:
    """How many pieces cover `length`."""
    return -(-length // piece)
