"""Sparse TSDF fusion in hashed blocks of voxels, and mesh extraction by marching cubes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.interface import MAX_ITEMS, KernelArgument, get_backend
from cuda_kernels.marching_cubes import make_case_table
from cuda_kernels.memory import guard_allocation

# These constants must match those in csrc/common/block_table.h.
BLOCK_SIDE = 8
BLOCK_VOXELS = BLOCK_SIDE**3
KEY_BITS = 21
KEY_OFFSET = 1 << (KEY_BITS - 1)
STALLED_COUNTER = 1
COUNTER_COUNT = 4

KEY_STEPS = np.array([1, 1 << KEY_BITS, 1 << 2 * KEY_BITS])
MAX_BLOCKS = MAX_ITEMS // BLOCK_VOXELS
MIN_BUCKETS_PER_BLOCK = 4  # A sparse hash table keeps probe sequences short.
BUCKET_BYTES = 16
MAX_QUEUED_SEARCHES = 16  # The host queues this many frames before it checks whether the table overflowed.


# These constants must match those in csrc/common/fusion.h.
DISTANCE, CONFIDENCE, RED, GREEN, BLUE, COLOR_CONFIDENCE = range(6)
PLANES = 6

BLOCK_BYTES = 4 * PLANES * BLOCK_VOXELS
MAX_TRUNCATION_VOXELS = 256  # The block search takes one step for every four voxels.
MAX_CONCURRENT_BLOCKS = 2048  # Blocks per launch, a few times what the largest GPU runs at once.
MAX_FLOAT32 = float(np.finfo(np.float32).max)

_CORNERS = np.array(list(product(range(2), repeat=3)))[:, ::-1]
_DTYPES = {torch.float32: np.float32, torch.uint8: np.uint8}
Image = np.ndarray | Tensor

Frame = TypeVar("Frame")


def check_images(depth: Image, confidence: Image, color: Image | None) -> None:
    if depth.ndim != 2 or tuple(confidence.shape) != tuple(depth.shape):
        raise ValueError("Depth and confidence must be images of one size.")
    if color is not None and (color.shape[2:] != (3,) or color.dtype not in (np.uint8, torch.uint8)):
        raise ValueError("Color must be (height, width, 3) uint8.")


class DeviceView:
    """A `DepthView` packed into tensors on `device`. Contiguous tensors already there are not copied."""

    height: int
    width: int

    def __init__(
        self,
        device: torch.device,
        depth: Image,
        intrinsics: np.ndarray,
        world_from_camera: np.ndarray,
        confidence: Image,
        color: Image | None = None,
        color_intrinsics: np.ndarray | None = None,
    ) -> None:
        check_images(depth, confidence, color)
        color = np.zeros((0, 0, 3), np.uint8) if color is None else color
        (self.height, self.width), (color_height, color_width, _) = depth.shape, color.shape
        if not 0 < self.width * self.height <= MAX_ITEMS // 3 or color_width * color_height > MAX_ITEMS // 3:
            raise ValueError(f"A frame's images must have from 1 to {MAX_ITEMS // 3:,} pixels.")
        matrices = _make_camera_matrices(intrinsics, color_intrinsics, world_from_camera)
        self.depth = _to_device(device, depth, torch.float32)
        self.camera = _to_device(device, matrices, torch.float32)
        self.confidence = _to_device(device, confidence, torch.float32)
        self.color = _to_device(device, color, torch.uint8)
        # The frame's part of SB_INTEGRATION_PARAMETERS (csrc/common/fusion.h).
        sizes = (self.width, self.height, color_width, color_height)
        self.arguments = (self.depth, self.confidence, self.color, self.camera, *sizes)


def _to_device(device: torch.device, image: Image, dtype: torch.dtype) -> Tensor:
    if isinstance(image, Tensor):
        return image.to(device, dtype).contiguous()
    # The driver copies pageable memory before it returns, so the array may be freed at once.
    return torch.from_numpy(np.require(image, _DTYPES[dtype], ["C", "W"])).to(device, non_blocking=True)


def _make_camera_matrices(
    intrinsics: np.ndarray, color_intrinsics: np.ndarray | None, world_from_camera: np.ndarray
) -> np.ndarray:
    """Return the back-projection, the depth projection and the color projection, with shape (3, 3, 4)."""
    pinholes = np.array([intrinsics, intrinsics if color_intrinsics is None else color_intrinsics], float)
    if pinholes.shape != (2, 3, 3) or np.shape(world_from_camera) != (4, 4):
        raise ValueError("Intrinsics must be 3x3, and a pose 4x4.")
    if not (np.isfinite(pinholes).all() and np.isfinite(world_from_camera).all()):
        raise ValueError("A frame's intrinsics and pose must be finite.")
    pinholes[:, :2, 2] += 0.5
    pinholes[:, 2] = 0, 0, 1
    matrices = np.zeros((3, 4, 4))
    matrices[:, 3, 3] = 1
    try:
        matrices[1:, :3] = pinholes @ np.linalg.inv(world_from_camera)[:3]
        matrices[0] = np.linalg.inv(matrices[1])
    except np.linalg.LinAlgError as error:
        raise ValueError("A frame's intrinsics and pose must be invertible.") from error
    if not np.abs(matrices).max() < MAX_FLOAT32:
        raise ValueError("A frame's camera and its inverse must be finite in single precision.")
    return matrices[:, :3]


@dataclass(frozen=True)
class DepthView:
    """One RGB-D frame for fusion. The color image shares the depth image's pose, but may have any size."""

    depth: np.ndarray  # (H, W) meters; 0 where unknown
    intrinsics: np.ndarray  # 3x3
    world_from_camera: np.ndarray  # 4x4
    confidence: np.ndarray  # (H, W): each pixel's weight
    color: np.ndarray | None = None  # (h, w, 3) uint8
    color_intrinsics: np.ndarray | None = None  # 3x3; by default that of the depth

    def __post_init__(self) -> None:
        check_images(self.depth, self.confidence, self.color)

    def to(self, device: torch.device) -> DeviceView:
        camera = (self.intrinsics, self.world_from_camera)
        return DeviceView(device, self.depth, *camera, self.confidence, self.color, self.color_intrinsics)


@dataclass(frozen=True)
class Surface:
    """A triangle mesh that was extracted from a TSDF."""

    vertices: np.ndarray  # (V, 3) meters
    faces: np.ndarray  # (F, 3), counter-clockwise seen from free space
    colors: np.ndarray  # (V, 3) in [0, 1]
    confidence: np.ndarray  # (V,): the weight of all that was fused there


class TsdfVolume:
    """A TSDF that starts with room for `capacity` blocks, and grows as needed.

    Depth or confidence that is not a positive, finite number counts as unknown.
    """

    def __init__(
        self, voxel_size: float, truncation: float, device: torch.device | str = "cpu", capacity: int = 256
    ) -> None:
        if not 0 < voxel_size <= truncation <= MAX_TRUNCATION_VOXELS * voxel_size < math.inf:
            raise ValueError(
                f"The voxel size {voxel_size} must be above 0, and the truncation {truncation} "
                f"from 1 to {MAX_TRUNCATION_VOXELS} voxels."
            )
        self.voxel_size, self.truncation = float(voxel_size), float(truncation)
        self._voxels = torch.zeros(0, PLANES, BLOCK_VOXELS, device=device)
        self.device = self._voxels.device
        self._table = BlockTable(max(capacity, 1), self.device)

    @property
    def block_count(self) -> int:
        return self._table.count

    @property
    def voxels(self) -> Tensor:
        """The writable (blocks, PLANES, 512) voxel data. Distances are in units of the truncation."""
        return self._allocate_voxels(self._table.count)[: self._table.count]

    def keys(self) -> np.ndarray:
        """Return each block's packed coordinates, in the order of `voxels`."""
        return self._table.keys[: self._table.count].cpu().numpy()

    def positions(self) -> np.ndarray:
        """Return the position of each voxel in meters, with shape (blocks, 512, 3)."""
        blocks = self.keys()[:, None] // KEY_STEPS % (1 << KEY_BITS) - KEY_OFFSET
        within = np.indices((BLOCK_SIDE,) * 3).reshape(3, -1).T[:, ::-1]
        return (blocks[:, None] * BLOCK_SIDE + within).astype(np.float32) * np.float32(self.voxel_size)

    def cover(self, low: np.ndarray, high: np.ndarray) -> None:
        """Allocate every block that overlaps the box from `low` to `high`."""
        corners = np.floor(np.array([low, high]) / (BLOCK_SIDE * self.voxel_size))
        if not (np.abs(corners) < KEY_OFFSET - 2).all():
            raise ValueError(f"The box from {low} to {high} is beyond the reach of the voxels.")
        first, last = corners.astype(np.int64)
        sides = (last - first + 1).clip(0).tolist()
        with guard_block_allocation(math.prod(sides), math.prod(sides) * BLOCK_BYTES, self.device):
            blocks = np.indices(sides).reshape(3, -1).T + first
        self._table.add(self._to_tensor((blocks + KEY_OFFSET) @ KEY_STEPS))

    def reserve(self, *views: DepthView | DeviceView, reach: float = math.inf) -> None:
        """Allocate the blocks near the frames' surfaces, up to the depth `reach`, without fusing."""
        self._table.search_each(views, lambda view: self._search(self._move_to_device(view), reach))

    def integrate(self, *views: DepthView | DeviceView) -> None:
        """Fuse each frame in turn into the blocks near its surface, allocating any that are missing.

        On a GPU, pass many frames at once: the host synchronizes only once for every few frames.
        """
        self._table.search_each(views, self._integrate)

    def carve(self, view: DepthView | DeviceView) -> None:
        """Fuse a frame into every allocated block, so that free space far from surfaces is recorded too."""
        count = self._table.count
        self._run("carve", count * BLOCK_VOXELS, *self._make_arguments(self._move_to_device(view), count))

    def extract(self, min_confidence: float = 0.0) -> Surface:
        """Run marching cubes over the voxels whose confidence is above `min_confidence`."""
        keys = self.keys()
        order = np.argsort(keys)
        neighbors = self._to_tensor(_find_neighbors(keys, order))
        table = self._to_tensor(make_case_table().astype(np.int32))
        cubes = (len(keys) * BLOCK_VOXELS, self.voxels, neighbors, table, float(min_confidence))
        codes, *counts = self._voxels.new_empty(3, len(keys), BLOCK_VOXELS, dtype=torch.int32)
        self._run("count_cubes", *cubes, codes, *counts)
        vertex_count, face_count = (_to_running_totals(part, self._to_tensor(order)) for part in counts)
        vertices, faces = self._voxels.new_empty(vertex_count, 7), codes.new_empty(face_count, 3)
        self._run("write_cubes", *cubes, self._table.keys, codes, *counts, vertices, faces)
        # A crossed edge at the rim of what was seen has a vertex but no face.
        rows, corners = vertices.cpu().numpy(), faces.cpu().numpy()
        used = np.bincount(corners.ravel(), minlength=len(rows)) > 0
        rows = rows[used]
        positions = rows[:, :3].astype(np.float64) * self.voxel_size
        return Surface(positions, (np.cumsum(used) - 1)[corners], rows[:, 3:6], rows[:, 6])

    def _run(self, kernel: str, count: int, *arguments: KernelArgument) -> None:
        get_backend(self.device).each(kernel, count, *arguments)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def _move_to_device(self, view: DepthView | DeviceView) -> DeviceView:
        if isinstance(view, DepthView):
            return view.to(self.device)
        if view.depth.device != self.device:
            raise ValueError(f"The frame is on {view.depth.device}, and the volume on {self.device}.")
        return view

    def _allocate_voxels(self, blocks: int) -> Tensor:
        """Grow the voxel storage to hold at least `blocks` blocks, and return it."""
        if blocks > self._voxels.shape[0]:
            with guard_block_allocation(blocks, blocks * BLOCK_BYTES, self.device):
                grown = self._voxels.new_zeros(blocks, PLANES, BLOCK_VOXELS)
            grown[: len(self._voxels)] = self._voxels
            self._voxels = grown
        return self._voxels

    def _search(self, view: DeviceView, reach: float) -> None:
        search = (view.depth, view.camera, view.width, self.voxel_size, self.truncation, float(reach))
        self._run("find_blocks", view.width * view.height, *search, *self._table.arguments())

    def _make_arguments(self, view: DeviceView, blocks: int) -> tuple[KernelArgument, ...]:
        return (
            self._table.keys,
            self._allocate_voxels(blocks),
            *view.arguments,
            self.voxel_size,
            self.truncation,
        )

    def _integrate(self, frame: DepthView | DeviceView) -> None:
        view, table = self._move_to_device(frame), self._table
        integration = self._make_arguments(view, table.capacity)
        self._search(view, math.inf)
        threads = min(table.capacity, MAX_CONCURRENT_BLOCKS) * BLOCK_VOXELS
        self._run("integrate", threads, *integration, table.listed, table.counters, table.stamp)


@contextmanager
def guard_block_allocation(blocks: float, size: int, device: torch.device) -> Iterator[None]:
    """Raise `MemoryError` if there are too many `blocks`, or if their `size` in bytes does not fit."""
    message = f"{blocks:,.0f} blocks of voxels are more than {device} can hold. Use larger voxels."
    if blocks > MAX_BLOCKS:
        raise MemoryError(message)
    try:
        with guard_allocation(size, device, "Voxels"):
            yield
    except MemoryError as error:
        raise MemoryError(message) from error


class BlockTable:
    """A hash table from a voxel block's key to its storage slot, which never changes (block_table.h)."""

    count: int
    capacity: int
    keys: Tensor  # (capacity,), of which the first `count` are in use.
    listed: Tensor
    counters: Tensor

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.stamp = 0
        self._rebuild(torch.zeros(0, dtype=torch.int64, device=device), capacity)

    def arguments(self) -> tuple[KernelArgument, ...]:
        """Increment the frame stamp, and return the table's kernel arguments (SB_TABLE_PARAMETERS)."""
        self.stamp += 1
        return *self._arguments, self.stamp

    def add(self, keys: Tensor) -> None:
        """Insert the blocks among the distinct `keys` that are not yet in the table."""
        existing = self.keys[: self.count]
        required = torch.cat([existing, keys[~torch.isin(keys, existing)]])
        self._rebuild(required, max(self.capacity, len(required)))

    def search_each(self, frames: Sequence[Frame], search: Callable[[Frame], None]) -> None:
        """Run the kernel launcher `search` on each frame. If the block table fills, grow it and retry."""
        done = 0
        while done < len(frames):
            first_stamp = self.stamp + 1
            try:
                for frame in frames[done : done + MAX_QUEUED_SEARCHES]:
                    search(frame)
            finally:  # A frame that is refused must leave the table usable.
                required, stalled_at, *_ = self.counters.tolist()
                self.count = min(required, self.capacity)
                if stalled_at:
                    self._grow(required)
            done += stalled_at - first_stamp if stalled_at else MAX_QUEUED_SEARCHES

    def _grow(self, required: int) -> None:
        try:
            self._rebuild(self.keys[: self.count], max(required, self.capacity) * 3 // 2 + 1)
        except MemoryError:
            self._rebuild(self.keys[: self.count], self.capacity)
            raise

    def _rebuild(self, keys: Tensor, capacity: int) -> None:
        size = 1 << (MIN_BUCKETS_PER_BLOCK * capacity - 1).bit_length()
        with guard_block_allocation(capacity, size * BUCKET_BYTES, keys.device):
            buckets = keys.new_full((size,), -1)
            entries = keys.new_full((size, 2), -1, dtype=torch.int32)
            self.keys, self.listed = keys.new_empty(capacity), entries.new_empty(capacity)
        self.count, self.capacity = len(keys), capacity
        self.keys[: self.count] = keys
        self.counters = entries.new_tensor([self.count] + [0] * (COUNTER_COUNT - 1))
        self._arguments = (buckets, entries, self.keys, self.listed, self.counters, size, capacity)
        get_backend(keys.device).each("index_blocks", self.count, *self.arguments())
        if self.count and self.counters[STALLED_COUNTER]:
            self._rebuild(keys, 2 * capacity)


def _find_neighbors(keys: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the (blocks, 8) slots of each block's 2x2x2 neighborhood, or -1. `order` sorts `keys`."""
    required = keys[:, None] + _CORNERS @ KEY_STEPS
    slots = order[np.minimum(np.searchsorted(keys[order], required), len(keys) - 1)]
    return np.where(keys[slots] == required, slots, -1)


def _to_running_totals(counts: Tensor, order: Tensor) -> int:
    """Replace (blocks, 512) counts by their cumulative sum in place, and return the total.

    Blocks are summed in `order`, so that the mesh does not depend on the order of their allocation.
    """
    totals = counts.cumsum_(1)[order, -1].long()
    starts = torch.empty_like(totals)
    starts[order] = totals.cumsum(0) - totals
    counts += starts[:, None].int()
    return int(totals.sum())
