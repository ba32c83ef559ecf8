"""Morton (Z-order) sorting, which puts Gaussians that are close in space close in memory."""

import torch
from torch import Tensor

MORTON_BITS_PER_AXIS = 21
_BIT_SPREADING_STEPS = (
    (32, 0x1F00000000FFFF),
    (16, 0x1F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)


def compute_morton_order(points: Tensor) -> Tensor:
    """Return the permutation that sorts (N, 3) points in Morton order. NaN and infinity count as 0."""
    if not len(points):
        return points.new_zeros(0, dtype=torch.int64)
    finite = points.nan_to_num(0.0, 0.0, 0.0).double()
    offsets = finite - finite.amin(dim=0)
    cells = (offsets * ((2**MORTON_BITS_PER_AXIS - 1) / offsets.amax().clamp(min=1e-9))).long()
    for shift, mask in _BIT_SPREADING_STEPS:
        cells = (cells | cells << shift) & mask
    return (cells[:, 0] | cells[:, 1] << 1 | cells[:, 2] << 2).argsort(stable=True)
