"""A splat training step with a negligible learning rate, so that every step does the same work."""

from collections.abc import Callable
from itertools import cycle

import torch

from benchmarks.splat_scenes import SplatScene
from cuda_kernels.adam import VisibleAdam
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import Gradients, render
from reconstruct.splats.photo_model import PhotoModel
from reconstruct.splats.photos import Photo
from reconstruct.splats.training import DEFAULT_RASTERIZER, compute_gradients

LEARNING_RATE = 1e-8


class TrainingStep:
    def __init__(self, splats: SplatScene) -> None:
        self._adam, self._photos = VisibleAdam(splats.gaussians), cycle(splats.photos)

    def __call__(self) -> None:
        self._adam.step(compute_step_gradients(self._adam.gaussians, next(self._photos)), [LEARNING_RATE] * 6)


def compute_step_gradients(gaussians: Gaussians, photo: Photo) -> Gradients:
    """Return the gradients of one training step, for a photo that needs no correction."""
    model = PhotoModel(photo.world_from_camera, typical_depth=1.0)
    return compute_gradients(render(gaussians, photo.camera), photo, model, DEFAULT_RASTERIZER)


def measure_gpu_peak(make: Callable[[], Callable[[], object]]) -> int:
    """Return the peak GPU bytes while `make` sets up an operation and the operation runs eight times."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work = make()
    for _ in range(8):
        work()
    return torch.cuda.max_memory_allocated() - before
