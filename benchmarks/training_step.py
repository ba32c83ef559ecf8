"""A splat training step with a negligible learning rate, so that every step does the same work."""

from collections.abc import Callable
from itertools import cycle

import torch

from benchmarks.splat_scenes import SplatScene
from cuda_kernels.adam import VisibleAdam
from reconstruct.splats.training import DEFAULT_RASTERIZER, compute_gradients

LEARNING_RATE = 1e-8


class TrainingStep:
    def __init__(self, splats: SplatScene) -> None:
        self._adam, self._photos = VisibleAdam(splats.gaussians), cycle(splats.photos)

    def __call__(self) -> None:
        self._adam.step(
            compute_gradients(self._adam.gaussians, next(self._photos), (0, 0, 0), DEFAULT_RASTERIZER),
            [LEARNING_RATE] * 6,
        )


def measure_gpu_peak(make: Callable[[], Callable[[], object]]) -> int:
    """Return the peak GPU bytes while `make` sets up an operation and the operation runs eight times."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work = make()
    for _ in range(8):
        work()
    return torch.cuda.max_memory_allocated() - before
