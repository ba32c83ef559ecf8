"""A set of 3D Gaussians, in the form that is trained and stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# The degree-0 spherical harmonic. A Gaussian's mean color is 0.5 + SH_DC * sh_dc.
SH_DC = 0.28209479177387814

# The number of spherical harmonic coefficients above degree 0, for degrees 0 to 3.
SH_REST_COUNTS = (0, 3, 8, 15)


@dataclass(frozen=True)
class Gaussians:
    """The raw float32 parameters of N Gaussians. The kernels apply exp, sigmoid and normalization."""

    means: Tensor  # (N, 3), meters, in the frame of each Gaussian's body
    log_scales: Tensor  # (N, 3), log of the standard deviations
    wxyz: Tensor  # (N, 4), any non-zero length
    opacity_logits: Tensor  # (N,)
    sh_dc: Tensor  # (N, 3)
    sh_rest: Tensor  # (N, K, 3), K in SH_REST_COUNTS

    def __post_init__(self) -> None:
        count = len(self.means)
        rest = self.sh_rest.shape[1] if self.sh_rest.ndim == 3 else -1
        shapes = [tuple(tensor.shape) for tensor in self.tensors()]
        expected = [(count, 3), (count, 3), (count, 4), (count,), (count, 3), (count, rest, 3)]
        if shapes != expected or rest not in SH_REST_COUNTS:
            raise ValueError(f"Gaussians need shapes {expected}, with K in {SH_REST_COUNTS}; got {shapes}.")
        if any(t.dtype != torch.float32 or t.device != self.means.device for t in self.tensors()):
            raise ValueError("Gaussians need float32 tensors on one device.")

    def tensors(self) -> tuple[Tensor, ...]:
        return self.means, self.log_scales, self.wxyz, self.opacity_logits, self.sh_dc, self.sh_rest

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, rows: Tensor | slice) -> "Gaussians":
        return self.map(lambda tensor: tensor[rows])

    @property
    def degree(self) -> int:
        return SH_REST_COUNTS.index(self.sh_rest.shape[1])

    @property
    def device(self) -> torch.device:
        return self.means.device

    def map(self, function: Callable[[Tensor], Tensor]) -> "Gaussians":
        return Gaussians(*(function(tensor) for tensor in self.tensors()))

    def to(self, device: torch.device | str) -> "Gaussians":
        return self.map(lambda tensor: tensor.to(device))

    def with_degree(self, degree: int) -> "Gaussians":
        """Return a copy whose spherical harmonics are truncated or zero-padded to `degree`."""
        rest = self.sh_rest.new_zeros(len(self), SH_REST_COUNTS[degree], 3)
        shared = min(rest.shape[1], self.sh_rest.shape[1])
        rest[:, :shared] = self.sh_rest[:, :shared]
        return Gaussians(self.means, self.log_scales, self.wxyz, self.opacity_logits, self.sh_dc, rest)


def concatenate(parts: Sequence[Gaussians]) -> Gaussians:
    """Join sets of Gaussians, at the highest spherical harmonic degree among them."""
    degree = max(part.degree for part in parts)
    columns = zip(*(part.with_degree(degree).tensors() for part in parts), strict=True)
    return Gaussians(*(torch.cat(column) for column in columns))
