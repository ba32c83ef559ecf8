"""The `Backend` interface and `get_backend`. Tensors must be contiguous and on the backend's device."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# The number of floats that the backward pass accumulates for each splat (csrc/common/splat.h).
SPLAT_FLOATS = 16

# Kernels count their work in 32-bit integers.
MAX_ITEMS = 2**31 - 1

KernelArgument = Tensor | int | float


class BackendUnavailableError(RuntimeError):
    """The kernels cannot run on this device. The message says what to install."""


class KernelLaunchError(RuntimeError):
    """A CUDA kernel could not be compiled, loaded or launched. The message names kernel and cause."""


class Projection(NamedTuple):
    """The projection kernel's arguments, ordered as SB_PROJECTION_PARAMETERS (csrc/common/project.h)."""

    gaussian_count: int
    means: Tensor
    log_scales: Tensor
    wxyz: Tensor
    opacity_logits: Tensor
    sh_dc: Tensor
    sh_rest: Tensor
    bodies: Tensor
    pinholes: Tensor
    camera_from_body: Tensor
    rest_count: int
    view_count: int
    body_count: int
    width: int
    height: int


class Relighting(NamedTuple):
    """The arrays that shade turned splats again (`Relighting` in csrc/common/illumination.h)."""

    surfaces: Tensor
    light: Tensor


class MeshTables(NamedTuple):
    """The arrays of the meshes, ordered as in `MeshInput` (csrc/common/triangles.h)."""

    meshes: Tensor
    mesh_balls: Tensor
    level_starts: Tensor
    level_cells: Tensor
    cluster_balls: Tensor
    clusters: Tensor


class Backend(Protocol):
    # The limit on Gaussians times views in one call of `draw`. A larger batch is rendered in parts.
    batch_splats: int

    def each(self, kernel: str, count: int, *arguments: KernelArgument) -> None:
        """Run an element-wise kernel on `count` items."""

    def render(self, projection: Projection, background: Sequence[float], images: Sequence[Tensor]) -> Any:
        """Render into `images`, the tensors of a `Rendering`, and return what `render_backward` needs."""

    def render_backward(
        self, projection: Projection, saved: Any, images: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        """Backpropagate into `outputs`. `images` is color, opacity, blended depth, then their gradients."""

    def prepare_static_layer(self, projection: Projection, background: Sequence[float]) -> Any:
        """Project, sort and render static Gaussians for one view, and return the result for `draw`."""

    def draw(
        self,
        projection: Projection,
        background: Sequence[float],
        images: Sequence[Tensor],
        static_layer: Any,
        relighting: Relighting | None = None,
    ) -> None:
        """Render without gradients into `images`, the tensors of a `CameraImages`.

        With a `static_layer`, the result is bit for bit the same as rendering the layer's Gaussians together
        with those of `projection`.
        """

    def draw_meshes(
        self, tables: MeshTables, light: Tensor, pinholes: Tensor, poses: Tensor, images: Sequence[Tensor]
    ) -> None:
        """Draw meshes over `images`, the tensors of a `CameraImages`."""

    def color_loss(
        self, image: Tensor, target: Tensor, l1_gain: float, ssim_gain: float, gradient: Tensor
    ) -> Tensor:
        """Write the L1 + SSIM loss's gradient to `gradient`, and return partial sums of that loss."""


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@cache
def _load_backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        from cuda_kernels.backends.cpu import CpuBackend, instruction_sets

        return CpuBackend(instruction_sets()[0])
    if device.type == "cuda":
        from cuda_kernels.backends.cuda import CudaBackend
        from cuda_kernels.backends.nvrtc import NvrtcLauncher

        return CudaBackend(NvrtcLauncher(device))
    raise BackendUnavailableError(f"The kernels run on 'cpu' and 'cuda', not on {device.type!r}.")


def get_backend(device: torch.device) -> Backend:
    return _load_backend(device)
