"""The network of every trained policy: an encoder for each camera or cloud, and a perceptron over them all.

It is small enough to train on two cores in minutes.
"""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from simbridge.policies.learned.inputs import NEAR, VECTOR, prepared
from simbridge.policies.learned.outputs import move_size
from simbridge.policies.learned.spec import Spec

CHANNELS = (16, 32, 48, 64)
GRID = 4  # Cells along each side of the last feature map, which keep where in the picture a thing is.
CODE = 96


class PictureEncoder(nn.Sequential):
    def __init__(self, is_depth: bool) -> None:
        layers: list[nn.Module] = []
        for before, after in pairwise((1 if is_depth else 3, *CHANNELS)):
            side = 3 if layers else 4
            layers += [nn.Conv2d(before, after, side, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True)]
        ending = nn.AdaptiveAvgPool2d(GRID), nn.Flatten(), nn.Linear(CHANNELS[-1] * GRID**2, CODE)
        super().__init__(*layers, *ending, nn.LayerNorm(CODE))
        self._is_depth = is_depth

    def forward(self, input: Tensor) -> Tensor:
        pictures = input.float()
        if self._is_depth:  # As nearness, which is finest close up, and 0 where it is unknown.
            pictures = torch.where(pictures > 0, 4 * NEAR / (pictures + NEAR), 0)[..., None]
        else:
            pictures = pictures / 127.5 - 1
        return super().forward(pictures.permute(0, 3, 1, 2))


class CloudEncoder(nn.Module):
    """Features of each point, and the greatest of each over the cloud."""

    def __init__(self) -> None:
        super().__init__()
        self.each = nn.Sequential(
            nn.Linear(3, 32), nn.ReLU(True), nn.Linear(32, 32), nn.ReLU(True), nn.Linear(32, 64)
        )
        self.all = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, CODE), nn.LayerNorm(CODE))

    def forward(self, points: Tensor) -> Tensor:
        return self.all(self.each(points.float() / NEAR).max(dim=1).values)


class Network(nn.Module):
    vector_mean: Tensor
    move_mean: Tensor
    move_scale: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self._spec, example = spec, prepared(spec, _blank(spec))
        self._encoded = [name for name in example if name != VECTOR]
        self.encoders = nn.ModuleList(
            CloudEncoder() if name == "points" else PictureEncoder(name.startswith("depth_"))
            for name in self._encoded
        )
        widths = (example[VECTOR].shape[1] + CODE * len(self.encoders), *spec.widths)
        self.trunk = nn.Sequential(
            *(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU()))
        )
        self.head = nn.Linear(widths[-1], spec.chunk * move_size(spec))
        self.register_buffer("vector_mean", torch.zeros(example[VECTOR].shape[1]))
        self.register_buffer("move_mean", torch.zeros(move_size(spec)))
        self.register_buffer("move_scale", torch.ones(move_size(spec)))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """(N, chunk, values) moves."""
        codes = [encoder(inputs[name]) for name, encoder in zip(self._encoded, self.encoders, strict=True)]
        output = self.head(self.trunk(torch.cat([inputs[VECTOR] - self.vector_mean, *codes], dim=1)))
        if self._spec.bounding != "none":
            output = output.tanh() if self._spec.bounding == "tanh" else output.clamp(-1, 1)
        return output.unflatten(1, (self._spec.chunk, -1)) * self.move_scale + self.move_mean


def _blank(spec: Spec) -> dict[str, np.ndarray]:
    return {name: np.ones((1, *shape), np.float32) for name, shape in spec.inputs.items()}
