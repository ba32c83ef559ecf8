"""The C++ kernels, on as many threads as PyTorch is set to use."""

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
    Projection,
    ceil_divide,
)
from cuda_kernels.memory import guard_allocation

ALIGNMENT_BYTES = 64  # Bytes: the widest set of lanes, and a cache line.
MAX_IDLE_BUFFERS = 8  # Buffers of one size.
MAX_POOLED_BYTES = 1 << 27  # Bytes.


class ArrayPool:
    """Buffers have sizes that are powers of two. The part of one that is never touched takes no memory."""

    def __init__(self) -> None:
        self._idle: dict[int, list[np.ndarray]] = {}

    def empty(self, count: int, dtype: type) -> np.ndarray:
        """A flat, aligned array. Its memory returns to the pool once it and all views of it are gone."""
        size = max(count * np.dtype(dtype).itemsize, ALIGNMENT_BYTES)
        if size > MAX_POOLED_BYTES:
            return np.frombuffer(_allocate_aligned(size), dtype, count)
        size = 1 << (size - 1).bit_length()
        idle = self._idle.setdefault(size, [])
        try:  # Threads may share a pool, and `pop` is atomic.
            buffer = idle.pop()
        except IndexError:
            buffer = _allocate_aligned(size)
        # Through a memoryview, so that a view of the array holds the array itself.
        array: np.ndarray = np.frombuffer(buffer.data, dtype, count)
        weakref.finalize(array, _return_to_pool, idle, buffer)
        return array


def _allocate_aligned(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT_BYTES, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT_BYTES :][:size]


def _return_to_pool(idle: list[np.ndarray], buffer: np.ndarray) -> None:
    if len(idle) < MAX_IDLE_BUFFERS:
        idle.append(buffer)


CPU = torch.device("cpu")
SPAN_INTS = 4  # Of `Spans` in csrc/cpu/lists.h.
ENTRY_BYTES = 16  # With its mask.


def _import_extension(instruction_set: str) -> ModuleType:
    try:
        return import_module(f"cuda_kernels._{instruction_set}")
    except ImportError as error:
        message = "The CPU kernels are not compiled. Run `scripts/setup`, or `pip install .` in the checkout."
        raise BackendUnavailableError(message) from error


def instruction_sets() -> list[str]:
    """Those that this processor runs, widest first."""
    return list(_import_extension("baseline").instruction_sets())


class _TileLists(NamedTuple):
    """SB_LIST_PARAMETERS (csrc/cpu/kernels.h), and then what else csrc/cpu/lists.h describes."""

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
    """Arrays between kernels are NumPy's: PyTorch's threads would spin on the cores that the kernels need."""

    batch_splats = 1 << 19

    def __init__(self, instruction_set: str) -> None:
        self._module = _import_extension(instruction_set)
        self._arrays = ArrayPool()
        self._most_entries = psutil.virtual_memory().total // ENTRY_BYTES

    def call(self, kernel: str, *arguments: KernelArgument | np.ndarray) -> None:
        self._module.set_threads(torch.get_num_threads())
        getattr(self._module, kernel)(
            *[a.numpy(force=True) if isinstance(a, Tensor) else a for a in arguments]
        )

    def each(self, kernel: str, count: int, *arguments: KernelArgument) -> None:
        if count:
            self.call(kernel, count, *arguments)

    def _list(self, projection: Projection) -> _TileLists:
        """Project the Gaussians, and list the splats of each tile, not yet sorted."""
        views, count, module, empty = (
            projection.view_count,
            projection.gaussian_count,
            self._module,
            self._arrays.empty,
        )
        layout = (views, count, projection.width, projection.height)
        rows = views * ceil_divide(count, module.WIDEST_LANES) * module.WIDEST_LANES
        tiles = (
            views * ceil_divide(projection.width, module.TILE) * ceil_divide(projection.height, module.TILE)
        )
        cell_count = tiles * ceil_divide(count, module.RUN)
        with guard_allocation(4 * rows * (SPLAT_FLOATS + SPAN_INTS) + 8 * cell_count, CPU, "The splats"):
            splats, spans = empty(rows * SPLAT_FLOATS, np.float32), empty(rows * SPAN_INTS, np.int32)
            cells, tile_starts = empty(cell_count, np.int64), np.empty(tiles + 1, np.int64)
        self.call("project", *projection, self._most_entries, splats, spans, cells, tile_starts)
        total = int(tile_starts[-1])
        with guard_allocation(total * ENTRY_BYTES, CPU, "The lists of the splats in each tile"):
            entries, masks = empty(total, np.uint64), empty(total, np.uint64)
        self.call("write_entries", *layout, spans, cells, entries)
        return _TileLists(*layout, splats, tile_starts, entries, masks, cells)

    def render(self, projection: Projection, background: Sequence[float], images: Sequence[Tensor]) -> Any:
        lists = self._list(projection)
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

    def backdrop(self, projection: Projection, background: Sequence[float]) -> Any:
        size = (projection.height, projection.width)
        with guard_allocation(math.prod(size) * (3 + 4 + 4), CPU, "The pixels of a backdrop"):
            picture = (np.empty((*size, 3), np.uint8), np.empty(size, np.float32), np.empty(size, np.int32))
        lists = self._list(projection)
        self.call("draw", *lists.parameters, lists.masks, *background, *picture)
        return lists.gaussians, lists.splats, lists.tile_starts, lists.entries, lists.masks, *picture

    def draw(
        self, projection: Projection, background: Sequence[float], pictures: Sequence[Tensor], backdrop: Any
    ) -> None:
        lists = self._list(projection)
        if backdrop is None:
            self.call("draw", *lists.parameters, lists.masks, *background, *pictures)
        else:
            self.call("redraw", *lists.parameters, *background, *pictures, *backdrop)

    def color_loss(
        self, image: Tensor, target: Tensor, l1_gain: float, ssim_gain: float, gradient: Tensor
    ) -> Tensor:
        planes, height, width = image.shape
        losses = image.new_empty(planes * ceil_divide(height, self._module.LOSS_STRIP))
        self.call("color_loss", image, target, planes, width, height, l1_gain, ssim_gain, gradient, losses)
        return losses
