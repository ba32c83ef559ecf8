"""A set of 3D Gaussians, in the form that is trained and stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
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
    # (N,) bool: the Gaussians that were guessed rather than seen in a photo. None marks no Gaussian.
    # This is not a parameter, so `tensors` leaves it out and `map` keeps it as it is.
    inferred: Tensor | None = None

    def __post_init__(self) -> None:
        count = len(self.means)
        rest = self.sh_rest.shape[1] if self.sh_rest.ndim == 3 else -1
        shapes = [tuple(tensor.shape) for tensor in self.tensors()]
        expected = [(count, 3), (count, 3), (count, 4), (count,), (count, 3), (count, rest, 3)]
        if shapes != expected or rest not in SH_REST_COUNTS:
            raise ValueError(f"Gaussians need shapes {expected}, with K in {SH_REST_COUNTS}; got {shapes}.")
        if any(t.dtype != torch.float32 or t.device != self.means.device for t in self.tensors()):
            raise ValueError("Gaussians need float32 tensors on one device.")
        marks = self.inferred
        if marks is not None and (marks.shape, marks.dtype) != ((count,), torch.bool):
            raise ValueError(f"`inferred` needs {count} booleans; got {tuple(marks.shape)} of {marks.dtype}.")

    def tensors(self) -> tuple[Tensor, ...]:
        return self.means, self.log_scales, self.wxyz, self.opacity_logits, self.sh_dc, self.sh_rest

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, rows: Tensor | slice) -> "Gaussians":
        if isinstance(rows, Tensor) and rows.dtype == torch.bool and rows.shape == (len(self),):
            indices = rows.nonzero()[:, 0].to(self.device)  # This is several times faster than a mask.
            return self._map_with_marks(lambda tensor: tensor.index_select(0, indices))
        return self._map_with_marks(lambda tensor: tensor[rows])

    @property
    def degree(self) -> int:
        return SH_REST_COUNTS.index(self.sh_rest.shape[1])

    @property
    def device(self) -> torch.device:
        return self.means.device

    def map(self, function: Callable[[Tensor], Tensor]) -> "Gaussians":
        """Apply a function that keeps the rows to each parameter."""
        return self._with_parameters(function, self.inferred)

    def to(self, device: torch.device | str) -> "Gaussians":
        return self._map_with_marks(lambda tensor: tensor.to(device))

    def with_degree(self, degree: int) -> "Gaussians":
        """Return a copy whose spherical harmonics are truncated or zero-padded to `degree`."""
        rest = self.sh_rest.new_zeros(len(self), SH_REST_COUNTS[degree], 3)
        shared = min(rest.shape[1], self.sh_rest.shape[1])
        rest[:, :shared] = self.sh_rest[:, :shared]
        return replace(self, sh_rest=rest)

    def is_inferred(self) -> Tensor:
        """Return an (N,) mask of the Gaussians that are marked as inferred."""
        if self.inferred is None:
            return torch.zeros(len(self), dtype=torch.bool, device=self.device)
        return self.inferred.to(self.device)

    def mark_inferred(self, mask: Tensor | np.ndarray | bool = True) -> "Gaussians":
        """Return a copy in which all Gaussians are inferred, or else exactly those in an (N,) `mask`."""
        marks = torch.as_tensor(mask, dtype=torch.bool, device=self.device)
        return replace(self, inferred=marks.expand(len(self)).clone())

    def _map_with_marks(self, function: Callable[[Tensor], Tensor]) -> "Gaussians":
        return self._with_parameters(
            function, None if self.inferred is None else function(self.is_inferred())
        )

    def _with_parameters(self, function: Callable[[Tensor], Tensor], inferred: Tensor | None) -> "Gaussians":
        means, log_scales, wxyz, opacity_logits, sh_dc, sh_rest = map(function, self.tensors())
        return Gaussians(means, log_scales, wxyz, opacity_logits, sh_dc, sh_rest, inferred)


def concatenate(parts: Sequence[Gaussians]) -> Gaussians:
    """Join sets of Gaussians, at the highest spherical harmonic degree among them."""
    degree = max(part.degree for part in parts)
    columns = zip(*(part.with_degree(degree).tensors() for part in parts), strict=True)
    joined = Gaussians(*(torch.cat(column) for column in columns))
    if all(part.inferred is None for part in parts):
        return joined
    return joined.mark_inferred(torch.cat([part.is_inferred() for part in parts]))
