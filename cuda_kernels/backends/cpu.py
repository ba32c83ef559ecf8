"""The CPU backend, which runs the C++ kernels on as many threads as PyTorch is set to use."""

import math
import weakref
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from cuda_kernels.backends.interface import (
    SPLAT_FLOATS,
    BackendUnavailableError,
    KernelArgument,
    MeshTables,
    Projection,
    Relighting,
    ceil_divide,
)
from cuda_kernels.memory import guard_allocation

CPU = torch.device("cpu")
SPAN_INTS = 4  # The size of `Spans` in csrc/cpu/lists.h.
ENTRY_BYTES = 16  # An entry of a tile's list, with its mask.

ALIGNMENT_BYTES = 64  # The widest SIMD vector, and a cache line.
MAX_IDLE_BUFFERS = 8  # The most unused buffers that the pool keeps of each size.
MAX_POOLED_BYTES = 1 << 27


class ArrayPool:
    """Reusable scratch memory, which avoids page faults. Buffer sizes are powers of two."""

    def __init__(self) -> None:
        self._idle: dict[int, list[np.ndarray]] = {}

    def empty(self, count: int, dtype: type) -> np.ndarray:
        """Return a flat, aligned array. Its memory returns to the pool when no view of it remains."""
        size = max(count * np.dtype(dtype).itemsize, ALIGNMENT_BYTES)
        if size > MAX_POOLED_BYTES:
            return np.frombuffer(_allocate_aligned(size), dtype, count)
        size = 1 << (size - 1).bit_length()
        idle = self._idle.setdefault(size, [])
        try:  # Threads may share a pool, and `pop` is atomic.
            buffer = idle.pop()
        except IndexError:
            buffer = _allocate_aligned(size)
        # The memoryview makes views of the array keep the array alive, and not just the buffer.
        array: np.ndarray = np.frombuffer(buffer.data, dtype, count)
        weakref.finalize(array, _return_to_pool, idle, buffer)
        return array


def _allocate_aligned(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT_BYTES, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT_BYTES :][:size]


def _return_to_pool(idle: list[np.ndarray], buffer: np.ndarray) -> None:
    if len(idle) < MAX_IDLE_BUFFERS:
        idle.append(buffer)


def _import_extension(instruction_set: str) -> ModuleType:
    try:
        return import_module(f"cuda_kernels._{instruction_set}")
    except ImportError as error:
        message = "The CPU kernels are not compiled. Run `scripts/setup`, or `pip install .` in the checkout."
        raise BackendUnavailableError(message) from error


def instruction_sets() -> list[str]:
    """Return the SIMD instruction sets that this processor supports, widest first."""
    return list(_import_extension("baseline").instruction_sets())


class _TileLists(NamedTuple):
    """Per-tile splat lists: SB_LIST_PARAMETERS (csrc/cpu/kernels.h), then the other arrays of lists.h."""

    views: int
    gaussians: int
    width: int
    height: int
    splats: np.ndarray
    tile_starts: np.ndarray
    entries: np.ndarray
    masks: np.ndarray
    cells: np.ndarray

    @property
    def parameters(self) -> tuple[Any, ...]:
        return self[:-2]


class CpuBackend:
    """The CPU `Backend`. It uses NumPy between kernels, since PyTorch's idle threads would waste cores."""

    batch_splats = 1 << 19

    def __init__(self, instruction_set: str) -> None:
        self._module = _import_extension(instruction_set)
        self._arrays = ArrayPool()
        self._max_entries = psutil.virtual_memory().total // ENTRY_BYTES

    def call(self, kernel: str, *arguments: KernelArgument | np.ndarray) -> None:
        self._module.set_threads(torch.get_num_threads())
        arrays = [value.numpy(force=True) if isinstance(value, Tensor) else value for value in arguments]
        getattr(self._module, kernel)(*arrays)

    def each(self, kernel: str, count: int, *arguments: KernelArgument) -> None:
        if count:
            self.call(kernel, count, *arguments)

    def _list_splats(self, projection: Projection, relighting: Relighting | None = None) -> _TileLists:
        """Project the Gaussians, and list the splats of each tile, not yet sorted."""
        module = self._module
        empty = self._arrays.empty
        views, count = projection.view_count, projection.gaussian_count
        width, height = projection.width, projection.height
        layout = (views, count, width, height)
        rows = views * ceil_divide(count, module.WIDEST_LANES) * module.WIDEST_LANES
        tiles = views * ceil_divide(width, module.TILE) * ceil_divide(height, module.TILE)
        cell_count = tiles * ceil_divide(count, module.RUN)
        with guard_allocation(4 * rows * (SPLAT_FLOATS + SPAN_INTS) + 8 * cell_count, CPU, "The splats"):
            splats, spans = empty(rows * SPLAT_FLOATS, np.float32), empty(rows * SPAN_INTS, np.int32)
            cells, tile_starts = empty(cell_count, np.int64), np.empty(tiles + 1, np.int64)
        relit = (0, splats, splats) if relighting is None else (1, *relighting)  # With 0, none is read.
        self.call("project", *projection, *relit, self._max_entries, splats, spans, cells, tile_starts)
        total = int(tile_starts[-1])
        with guard_allocation(total * ENTRY_BYTES, CPU, "The lists of the splats in each tile"):
            entries, masks = empty(total, np.uint64), empty(total, np.uint64)
        self.call("write_entries", *layout, spans, cells, entries)
        return _TileLists(*layout, splats, tile_starts, entries, masks, cells)

    def render(self, projection: Projection, background: Sequence[float], images: Sequence[Tensor]) -> Any:
        lists = self._list_splats(projection)
        self.call("blend", *lists.parameters, lists.masks, *background, *images)
        return lists

    def render_backward(
        self, projection: Projection, saved: Any, images: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        floats = len(saved.entries) * SPLAT_FLOATS
        with guard_allocation(4 * floats + saved.cells.nbytes + saved.splats.nbytes, CPU, "The gradients"):
            cells = (saved.cells, self._arrays.empty(len(saved.cells), np.int64))
            moments = self._arrays.empty(floats, np.float32)
        self.call("blend_backward", *saved.parameters, saved.masks, *images, *cells, moments)
        self.call("project_backward", *projection, *cells, saved.splats, moments, *outputs)

    def prepare_static_layer(self, projection: Projection, background: Sequence[float]) -> Any:
        size = (projection.height, projection.width)
        with guard_allocation(math.prod(size) * (3 + 4 + 4), CPU, "The pixels of a static layer"):
            images = (np.empty((*size, 3), np.uint8), np.empty(size, np.float32), np.empty(size, np.int32))
        lists = self._list_splats(projection)
        self.call("draw", *lists.parameters, lists.masks, *background, *images)
        return lists.gaussians, lists.splats, lists.tile_starts, lists.entries, lists.masks, *images

    def draw(
        self,
        projection: Projection,
        background: Sequence[float],
        images: Sequence[Tensor],
        static_layer: Any,
        relighting: Relighting | None = None,
    ) -> None:
        lists = self._list_splats(projection, relighting)
        if static_layer is None:
            self.call("draw", *lists.parameters, lists.masks, *background, *images)
        else:
            self.call("redraw", *lists.parameters, *background, *images, *static_layer)

    def draw_meshes(
        self, tables: MeshTables, light: Tensor, pinholes: Tensor, poses: Tensor, images: Sequence[Tensor]
    ) -> None:
        height, width = images[1].shape[1:]
        cameras = (pinholes, poses, len(poses), poses.shape[1], width, height)
        self.call("draw_meshes", len(tables.meshes), *tables, light, *cameras, *images)

    def color_loss(
        self, image: Tensor, target: Tensor, l1_gain: float, ssim_gain: float, gradient: Tensor
    ) -> Tensor:
        planes, height, width = image.shape
        losses = image.new_empty(planes * ceil_divide(height, self._module.LOSS_STRIP))
        self.call("color_loss", image, target, planes, width, height, l1_gain, ssim_gain, gradient, losses)
        return losses
