"""The input sizes of the known-answer checks, and their error metrics."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# A value on a threshold, such as a voxel that projects between two pixels, may be rounded to either side.
MAX_OUTLIER_FRACTION = 1e-3


@dataclass(frozen=True)
class Workload:
    width: int
    height: int
    gaussians: int
    clustered_gaussians: int  # This many of them lie in one tile, which makes its list long.
    environments: int  # The number of views that one call draws.
    voxel_size_m: float

    @property
    def intrinsics(self) -> np.ndarray:
        focal_px = 0.85 * self.width
        cx, cy = 0.49 * self.width, 0.51 * self.height
        return np.array([[focal_px, 0, cx], [0, 1.02 * focal_px, cy], [0, 0, 1]])


# The sizes of a build and of a batch of environments. The image is no whole number of tiles, one tile's list
# takes several rounds of merging to sort, and a frame has more blocks than `integrate` has threads for.
REALISTIC_WORKLOAD = Workload(
    width=648, height=486, gaussians=100_000, clustered_gaussians=6000, environments=8, voxel_size_m=0.004
)


def measure_max_error(actual: Tensor, expected: Tensor | float) -> float:
    """Return the largest absolute difference. NaN counts as infinite."""
    return float(_subtract(actual, expected).max())


def measure_error_without_outliers(actual: Tensor, expected: Tensor | float) -> float:
    """Return the largest absolute difference, apart from a few finite outliers."""
    differences = _subtract(actual, expected).flatten()
    if not differences.isfinite().all():
        return math.inf
    return float(differences.kthvalue(math.ceil(len(differences) * (1 - MAX_OUTLIER_FRACTION))).values)


def measure_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference as a fraction of the norm of `expected`."""
    return float(_subtract(actual, expected).norm() / expected.double().norm())


def _subtract(actual: Tensor, expected: Tensor | float) -> Tensor:
    differences = actual.cpu().double() - torch.as_tensor(expected).cpu().double()
    return differences.abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
