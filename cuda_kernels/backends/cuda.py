"""The CUDA backend: the kernels' launch sizes, and the buffers between them (csrc/cuda/tiles.cuh)."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuda_kernels.backends.interface import (
    SPLAT_FLOATS,
    KernelArgument,
    KernelLaunchError,
    MeshTables,
    Projection,
    Relighting,
    ceil_divide,
)
from cuda_kernels.memory import guard_allocation

# These constants must match those in csrc/cuda.
THREADS_PER_BLOCK = 256
WARP_SIZE = 32
TILE_PX = 16
LOSS_TILE_PX = 32
FOOTPRINT_FLOATS = 12
MAX_GAUSSIANS = 2**28
SAMPLES_PER_PIXEL = 4

# Enough blocks to keep a large GPU busy. Beyond that, a block projects its Gaussians into several views.
PROJECTION_BLOCKS = 8192
MESH_BLOCKS = 2048  # Likewise for meshes. With many views, one block draws a whole mesh.
MAX_BLOCKS_PER_MESH = 32
MAX_MESH_PIXELS = 1 << 24  # The samples of this many pixels take 537 MB. More views are drawn in parts.

CUDA_SOURCES = Path(__file__).parents[1] / "csrc" / "cuda"
# The .cu file of each kernel.
KERNEL_FILES = {
    kernel: path.stem
    for path in sorted(CUDA_SOURCES.glob("*.cu"))
    for kernel in re.findall(r"^SB_KERNEL\S* (\w+)\(", path.read_text(), re.MULTILINE)
}

# Runs a named kernel on a number of blocks of THREADS_PER_BLOCK threads. None stands for a null pointer.
Launcher = Callable[[str, int, Sequence[KernelArgument | None]], None]


class _TileLists(NamedTuple):
    ends: Tensor
    lengths: Tensor
    entries: Tensor
    footprints: Tensor


class _StaticLayer(NamedTuple):
    lists: _TileLists
    rgb: Tensor
    depth: Tensor


class CudaBackend:
    batch_splats = 1 << 26  # The footprints of this many splats take 3.2 GB.

    def __init__(self, launch: Launcher) -> None:
        self.launcher = launch

    def each(self, kernel: str, count: int, *arguments: KernelArgument) -> None:
        if count:
            self._launch(kernel, ceil_divide(count, THREADS_PER_BLOCK), (count, *arguments))

    def render(self, projection: Projection, background: Sequence[float], images: Sequence[Tensor]) -> Any:
        lists, _ = self._make_sorted_lists(projection)
        self._launch(
            "blend",
            len(lists.ends),
            (*lists, projection.bodies, *_get_sizes(projection), *background, *images),
        )
        return lists

    def render_backward(
        self, projection: Projection, saved: Any, images: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        moments = projection.means.new_zeros(projection.view_count, projection.gaussian_count, SPLAT_FLOATS)
        self._launch("blend_backward", len(saved.ends), (*saved, *_get_sizes(projection), *images, moments))
        self.each("project_backward", *projection, saved.footprints, moments, *outputs)

    def prepare_static_layer(self, projection: Projection, background: Sequence[float]) -> Any:
        size, empty = (1, projection.height, projection.width), projection.means.new_empty
        images = empty(*size, 3, dtype=torch.uint8), empty(size), empty(size, dtype=torch.int32)
        lists, _ = self._make_sorted_lists(projection)
        self._draw_lists(projection, lists, background, images)
        return _StaticLayer(lists, *images[:2])

    def draw(
        self,
        projection: Projection,
        background: Sequence[float],
        images: Sequence[Tensor],
        static_layer: Any,
        relighting: Relighting | None = None,
    ) -> None:
        if static_layer is None:
            lists, _ = self._make_sorted_lists(projection, None, relighting)
            return self._draw_lists(projection, lists, background, images)
        static = static_layer.lists
        moving, spare = self._make_sorted_lists(projection, static, relighting)
        lengths, touched = moving.lengths.new_zeros(2, len(moving.lengths))
        merging: tuple[Any, ...] = (*moving[:3], len(static.ends), *static[:3], lengths, spare, touched)
        self._launch("merge_backdrop", len(lengths), merging)
        cached_images = (static_layer.rgb, static_layer.depth)
        reused = (1, touched, static.footprints.shape[1], static.footprints, *cached_images)
        merged = moving._replace(lengths=lengths, entries=spare)
        return self._draw_lists(projection, merged, background, images, reused)

    def draw_meshes(
        self, tables: MeshTables, light: Tensor, pinholes: Tensor, poses: Tensor, images: Sequence[Tensor]
    ) -> None:
        height, width = images[1].shape[1:]
        count, batch_size = len(tables.meshes), max(MAX_MESH_PIXELS // (width * height), 1)
        for part in (slice(first, first + batch_size) for first in range(0, len(poses), batch_size)):
            views = len(poses[part])
            pixels = views * height * width
            with guard_allocation(8 * SAMPLES_PER_PIXEL * pixels, poses.device, "The samples of the meshes"):
                samples = poses.new_zeros(pixels, SAMPLES_PER_PIXEL, dtype=torch.int64)
            blocks = min(ceil_divide(MESH_BLOCKS, views * count), MAX_BLOCKS_PER_MESH)
            cameras = (pinholes[part], poses[part], views, poses.shape[1], width, height)
            arguments = (count, *tables, light, *cameras, blocks, samples)
            self._launch("rasterize_meshes", views * count * blocks, arguments)
            self.each("resolve_samples", pixels, samples, *(image[part] for image in images))

    def color_loss(
        self, image: Tensor, target: Tensor, l1_gain: float, ssim_gain: float, gradient: Tensor
    ) -> Tensor:
        planes, height, width = image.shape
        blocks = planes * ceil_divide(width, LOSS_TILE_PX) * ceil_divide(height, LOSS_TILE_PX)
        losses = image.new_empty(blocks * THREADS_PER_BLOCK // WARP_SIZE)
        arguments = (image, target, width, height, l1_gain, ssim_gain, gradient, losses)
        self._launch("color_loss", blocks, arguments)
        return losses

    def _launch(self, kernel: str, blocks: int, arguments: Sequence[KernelArgument | None]) -> None:
        try:
            self.launcher(kernel, blocks, arguments)
        except Exception as error:  # The errors of cuda-core share no public base class.
            raise KernelLaunchError(f"CUDA error in the kernel `{kernel}`: {error}") from error

    def _draw_lists(
        self,
        projection: Projection,
        lists: _TileLists,
        background: Sequence[float],
        images: Sequence[Tensor],
        static_layer: Sequence[KernelArgument | None] = (0, None, 0, None, None, None),
    ) -> None:
        arguments = (*lists, projection.bodies, *_get_sizes(projection), *background, *images, *static_layer)
        self._launch("draw", len(lists.ends), arguments)

    def _make_sorted_lists(
        self, projection: Projection, static: _TileLists | None = None, relighting: Relighting | None = None
    ) -> tuple[_TileLists, Tensor]:
        """Return each tile's depth-sorted splats and a spare buffer, with room to merge in `static`."""
        views, count = projection.view_count, projection.gaussian_count
        first = 0 if static is None else static.footprints.shape[1]
        if first + count > MAX_GAUSSIANS:
            raise ValueError(
                f"{first + count:,} Gaussians are too many. A GPU draws up to {MAX_GAUSSIANS:,}."
            )
        tiles = ceil_divide(projection.width, TILE_PX) * ceil_divide(projection.height, TILE_PX)
        capacities, lengths = projection.bodies.new_zeros(2, views * tiles)
        self._project(projection, None, first, 0, None, capacities, None, None)
        if static is not None:
            capacities.view(views, tiles).addcmul_(capacities.view(views, tiles).sign(), static.lengths)
        ends = capacities.cumsum(0)
        total = int(ends[-1])  # The one time that a frame waits for the GPU.
        size = 4 * FOOTPRINT_FLOATS * views * count + 16 * total
        with guard_allocation(size, ends.device, f"The splats of {views} views"):
            footprints = projection.means.new_empty(views, count, FOOTPRINT_FLOATS)
            entries, spare = ends.new_empty(total), ends.new_empty(total)
        self._project(projection, relighting, first, 1, ends, lengths, entries, footprints)
        self._launch("sort_lists", len(ends), (ends, lengths, entries, spare))
        return _TileLists(ends, lengths, entries, footprints), spare

    def _project(
        self, projection: Projection, relighting: Relighting | None, *listing: KernelArgument | None
    ) -> None:
        if blocks := ceil_divide(projection.gaussian_count, THREADS_PER_BLOCK):
            groups = min(ceil_divide(PROJECTION_BLOCKS, blocks), projection.view_count)
            relit = (0, None, None) if relighting is None else (1, *relighting)
            self._launch("project", blocks * groups, (*projection, *relit, groups, *listing))


def _get_sizes(projection: Projection) -> tuple[int, int, int]:
    return projection.gaussian_count, projection.width, projection.height
