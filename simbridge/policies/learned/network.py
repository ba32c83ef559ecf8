"""The network of every trained policy: an encoder for each camera or cloud, and a perceptron over them all.

It is small enough to train on two cores in minutes.
"""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from simbridge.policies.learned.features import (
    LENGTH_SCALE_M,
    VECTOR_KEY,
    count_output_values,
    encode_observations,
)
from simbridge.policies.learned.spec import TrainedPolicySpec

CONV_CHANNELS = (16, 32, 48, 64)
FEATURE_GRID_SIZE = (
    4  # Cells along each side of the last feature map, which keep where in the picture a thing is.
)
EMBEDDING_SIZE = 96


class ImageEncoder(nn.Sequential):
    def __init__(self, is_depth: bool) -> None:
        layers: list[nn.Module] = []
        for before, after in pairwise((1 if is_depth else 3, *CONV_CHANNELS)):
            side = 3 if layers else 4
            layers += [nn.Conv2d(before, after, side, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True)]
        ending = (
            nn.AdaptiveAvgPool2d(FEATURE_GRID_SIZE),
            nn.Flatten(),
            nn.Linear(CONV_CHANNELS[-1] * FEATURE_GRID_SIZE**2, EMBEDDING_SIZE),
        )
        super().__init__(*layers, *ending, nn.LayerNorm(EMBEDDING_SIZE))
        self._is_depth = is_depth

    def forward(self, input: Tensor) -> Tensor:
        pictures = input.float()
        if self._is_depth:  # As nearness, which is finest close up, and 0 where it is unknown.
            pictures = torch.where(pictures > 0, 4 * LENGTH_SCALE_M / (pictures + LENGTH_SCALE_M), 0)[
                ..., None
            ]
        else:
            pictures = pictures / 127.5 - 1
        return super().forward(pictures.permute(0, 3, 1, 2))


class PointNetEncoder(nn.Module):
    """Features of each point, and the greatest of each over the cloud."""

    def __init__(self) -> None:
        super().__init__()
        self.each = nn.Sequential(
            nn.Linear(3, 32), nn.ReLU(True), nn.Linear(32, 32), nn.ReLU(True), nn.Linear(32, 64)
        )
        self.all = nn.Sequential(
            nn.BatchNorm1d(64), nn.Linear(64, EMBEDDING_SIZE), nn.LayerNorm(EMBEDDING_SIZE)
        )

    def forward(self, points: Tensor) -> Tensor:
        return self.all(self.each(points.float() / LENGTH_SCALE_M).max(dim=1).values)


class PolicyNetwork(nn.Module):
    vector_mean: Tensor
    move_mean: Tensor
    move_scale: Tensor

    def __init__(self, spec: TrainedPolicySpec) -> None:
        super().__init__()
        self._spec, example = spec, encode_observations(spec, _make_dummy_observation(spec))
        self._encoded = [name for name in example if name != VECTOR_KEY]
        self.encoders = nn.ModuleList(
            PointNetEncoder() if name == "points" else ImageEncoder(name.startswith("depth_"))
            for name in self._encoded
        )
        widths = (example[VECTOR_KEY].shape[1] + EMBEDDING_SIZE * len(self.encoders), *spec.widths)
        self.trunk = nn.Sequential(
            *(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU()))
        )
        self.head = nn.Linear(widths[-1], spec.chunk * count_output_values(spec))
        self.register_buffer("vector_mean", torch.zeros(example[VECTOR_KEY].shape[1]))
        self.register_buffer("move_mean", torch.zeros(count_output_values(spec)))
        self.register_buffer("move_scale", torch.ones(count_output_values(spec)))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """(N, chunk, values) moves."""
        codes = [encoder(inputs[name]) for name, encoder in zip(self._encoded, self.encoders, strict=True)]
        output = self.head(self.trunk(torch.cat([inputs[VECTOR_KEY] - self.vector_mean, *codes], dim=1)))
        if self._spec.bounding != "none":
            output = output.tanh() if self._spec.bounding == "tanh" else output.clamp(-1, 1)
        return output.unflatten(1, (self._spec.chunk, -1)) * self.move_scale + self.move_mean


def _make_dummy_observation(spec: TrainedPolicySpec) -> dict[str, np.ndarray]:
    return {name: np.ones((1, *shape), np.float32) for name, shape in spec.inputs.items()}
