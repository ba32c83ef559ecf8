"""The network of every trained policy: a CNN per camera or a PointNet per cloud, followed by an MLP.

It is small enough to train on two cores in minutes.
"""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from simbridge.policies.learned import features
from simbridge.policies.learned.spec import TrainedPolicySpec

CONV_CHANNELS = (16, 32, 48, 64)
FEATURE_GRID_SIZE = 4  # The last feature map is pooled to this grid, which keeps coarse spatial layout.
EMBEDDING_SIZE = 96


class ImageEncoder(nn.Sequential):
    def __init__(self, is_depth: bool) -> None:
        layers: list[nn.Module] = []
        for before, after in pairwise((1 if is_depth else 3, *CONV_CHANNELS)):
            side = 3 if layers else 4
            layers += [nn.Conv2d(before, after, side, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(True)]
        pooling = nn.AdaptiveAvgPool2d(FEATURE_GRID_SIZE)
        projection = nn.Linear(CONV_CHANNELS[-1] * FEATURE_GRID_SIZE**2, EMBEDDING_SIZE)
        super().__init__(*layers, pooling, nn.Flatten(), projection, nn.LayerNorm(EMBEDDING_SIZE))
        self._is_depth = is_depth

    def forward(self, input: Tensor) -> Tensor:
        images = input.float()
        if self._is_depth:  # Inverse depth is finest close up. Missing depth becomes 0.
            scale = features.LENGTH_SCALE_M
            images = torch.where(images > 0, 4 * scale / (images + scale), 0)[..., None]
        else:
            images = images / 127.5 - 1
        return super().forward(images.permute(0, 3, 1, 2))


class PointNetEncoder(nn.Module):
    """A PointNet: the MLP `each` encodes every point, and `all` projects the maximum over the points."""

    def __init__(self) -> None:
        super().__init__()
        self.each = nn.Sequential(
            nn.Linear(3, 32), nn.ReLU(True), nn.Linear(32, 32), nn.ReLU(True), nn.Linear(32, 64)
        )
        self.all = nn.Sequential(
            nn.BatchNorm1d(64), nn.Linear(64, EMBEDDING_SIZE), nn.LayerNorm(EMBEDDING_SIZE)
        )

    def forward(self, points: Tensor) -> Tensor:
        return self.all(self.each(points.float() / features.LENGTH_SCALE_M).max(dim=1).values)


class PolicyNetwork(nn.Module):
    vector_mean: Tensor
    move_mean: Tensor
    move_scale: Tensor

    def __init__(self, spec: TrainedPolicySpec) -> None:
        super().__init__()
        self._spec = spec
        dummy = {name: np.ones((1, *shape), np.float32) for name, shape in spec.inputs.items()}
        example = features.encode_observations(spec, dummy)
        vector_size = example.pop(features.VECTOR_KEY).shape[1]
        output_size = features.count_output_values(spec)
        self._encoded = list(example)
        self.encoders = nn.ModuleList(
            PointNetEncoder() if name == "points" else ImageEncoder(name.startswith("depth_"))
            for name in self._encoded
        )
        widths = (vector_size + EMBEDDING_SIZE * len(self.encoders), *spec.widths)
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.trunk = nn.Sequential(*layers)
        self.head = nn.Linear(widths[-1], spec.chunk * output_size)
        self.register_buffer("vector_mean", torch.zeros(vector_size))
        self.register_buffer("move_mean", torch.zeros(output_size))
        self.register_buffer("move_scale", torch.ones(output_size))

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return (N, horizon, values) relative motions, which `decode_actions` converts to actions."""
        codes = [encoder(inputs[name]) for name, encoder in zip(self._encoded, self.encoders, strict=True)]
        vector = inputs[features.VECTOR_KEY] - self.vector_mean
        output = self.head(self.trunk(torch.cat([vector, *codes], dim=1)))
        if self._spec.bounding != "none":
            output = output.tanh() if self._spec.bounding == "tanh" else output.clamp(-1, 1)
        return output.unflatten(1, (self._spec.chunk, -1)) * self.move_scale + self.move_mean
