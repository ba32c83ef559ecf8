"""Sparse Adam, which updates only the Gaussians that were visible in a step."""

import math
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from cuda_kernels.backends.interface import get_backend
from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.rasterize import Gradients

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-15  # Gradients of a mean over pixels are tiny; the usual 1e-8 would damp them.


class VisibleAdam:
    """An Adam optimizer that keeps its own copy of the Gaussians, and updates that copy in place."""

    def __init__(self, gaussians: Gaussians) -> None:
        self.gaussians = gaussians.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        self._first_moments = self.gaussians.map(torch.zeros_like)
        self._second_moments = self.gaussians.map(torch.zeros_like)
        self._steps = 0

    def step(self, gradients: Gradients, rates: Sequence[float]) -> None:
        """Take one step. `rates` holds a learning rate for each tensor of `Gaussians`, in their order."""
        if gradients.parameters.sh_rest.shape != self.gaussians.sh_rest.shape:
            raise ValueError("The gradients belong to another set of Gaussians.")
        self._steps += 1
        first_bias, second_bias = (1.0 - beta**self._steps for beta in ADAM_BETAS)
        root = math.sqrt(second_bias)
        states = (self.gaussians, self._first_moments, self._second_moments, gradients.parameters)
        step_sizes = [rate * root / first_bias for rate in rates]
        arrays = chain(*zip(*(each.tensors() for each in states), step_sizes, strict=True))
        count, rest_count, _ = self.gaussians.sh_rest.shape
        backend = get_backend(self.gaussians.device)
        backend.each("adam", count, rest_count, gradients.weights, *ADAM_BETAS, ADAM_EPSILON * root, *arrays)

    def rebuild(self, kept_rows: Tensor, added: Gaussians, parents: Tensor) -> None:
        """Keep `kept_rows` and append `added`. Each new Gaussian inherits its parent's second moments."""
        self.gaussians = concatenate([self.gaussians[kept_rows], added])
        self._first_moments = concatenate([self._first_moments[kept_rows], added.map(torch.zeros_like)])
        self._second_moments = self._second_moments[torch.cat([kept_rows, parents])]

    def reorder(self, order: Tensor) -> None:
        self.gaussians = self.gaussians[order]
        self._first_moments = self._first_moments[order]
        self._second_moments = self._second_moments[order]
