"""Our training step, on Gaussians that barely move, so that every step does the same work."""

from collections.abc import Callable
from itertools import cycle

import torch

from benchmarks.scenes import Splats
from cuda_kernels.adam import VisibleAdam
from reconstruct.splats.training import DEFAULT_RASTERIZER, compute_gradients

RATE = 1e-8


class OurStep:
    def __init__(self, splats: Splats) -> None:
        self._adam, self._photos = VisibleAdam(splats.gaussians), cycle(splats.photos)

    def __call__(self) -> None:
        self._adam.step(
            compute_gradients(self._adam.gaussians, next(self._photos), (0, 0, 0), DEFAULT_RASTERIZER),
            [RATE] * 6,
        )


def peak_on_gpu(make: Callable[[], Callable[[], object]]) -> int:
    """The most bytes held by making some work, with its Gaussians and optimiser, and doing it eight times."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work = make()
    for _ in range(8):
        work()
    return torch.cuda.max_memory_allocated() - before
