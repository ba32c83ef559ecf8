"""Sparse fusion of depth into a truncated signed distance field, and the mesh of its surface."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.choice import get_backend
from cuda_kernels.backends.interface import KernelArgument
from cuda_kernels.block_table import (
    BLOCK_SIDE,
    BLOCK_VOXELS,
    KEY_BITS,
    KEY_OFFSET,
    KEY_STEPS,
    BlockTable,
    guard_block_allocation,
)
from cuda_kernels.cube_table import make_case_table
from cuda_kernels.device_view import DeviceView, check_images

# As in csrc/common/fusion.h.
DISTANCE, CONFIDENCE, RED, GREEN, BLUE, COLOR_CONFIDENCE = range(6)
PLANES = 6

BLOCK_BYTES = 4 * PLANES * BLOCK_VOXELS
MAX_TRUNCATION_VOXELS = 256  # The search takes a step for every four.
MAX_CONCURRENT_BLOCKS = 2048  # A GPU is given threads for this many, a few times what the largest can run.

_CORNERS = np.array(list(product(range(2), repeat=3)))[:, ::-1]


@dataclass(frozen=True)
class DepthView:
    """One frame, as fusion takes it. Colour is seen from the same place, at any size."""

    depth: np.ndarray  # (H, W) metres; 0 where unknown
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
    vertices: np.ndarray  # (V, 3) metres
    faces: np.ndarray  # (F, 3), counter-clockwise seen from free space
    colors: np.ndarray  # (V, 3) in [0, 1]
    confidence: np.ndarray  # (V,): the weight of all that was fused there


class TsdfVolume:
    """Depth or confidence that is not a positive, finite number counts as unknown.

    It starts with room for `capacity` blocks, and grows as needed.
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
        """(blocks, PLANES, 512), which the caller may edit. Distances are in units of the truncation."""
        return self._storage(self._table.count)[: self._table.count]

    def keys(self) -> np.ndarray:
        """Each block's packed coordinates, in the order of `voxels`."""
        return self._table.keys[: self._table.count].cpu().numpy()

    def positions(self) -> np.ndarray:
        """(blocks, 512, 3): where each voxel is, in metres."""
        blocks = self.keys()[:, None] // KEY_STEPS % (1 << KEY_BITS) - KEY_OFFSET
        within = np.indices((BLOCK_SIDE,) * 3).reshape(3, -1).T[:, ::-1]
        return (blocks[:, None] * BLOCK_SIDE + within).astype(np.float32) * np.float32(self.voxel_size)

    def cover(self, low: np.ndarray, high: np.ndarray) -> None:
        """Make every block that overlaps a box."""
        corners = np.floor(np.array([low, high]) / (BLOCK_SIDE * self.voxel_size))
        if not (np.abs(corners) < KEY_OFFSET - 2).all():
            raise ValueError(f"The box from {low} to {high} is beyond the reach of the voxels.")
        first, last = corners.astype(np.int64)
        sides = (last - first + 1).clip(0).tolist()
        with guard_block_allocation(math.prod(sides), math.prod(sides) * BLOCK_BYTES, self.device):
            blocks = np.indices(sides).reshape(3, -1).T + first
        self._table.add(self._tensor((blocks + KEY_OFFSET) @ KEY_STEPS))

    def reserve(self, *views: DepthView | DeviceView, reach: float = math.inf) -> None:
        """Make the blocks near the frames' surfaces, where their depth is below `reach`, and fuse nothing."""
        self._table.search_each(views, lambda view: self._search(self._here(view), reach))

    def integrate(self, *views: DepthView | DeviceView) -> None:
        """Fuse each frame in turn into the blocks near its surface, making those that are missing.

        A call waits for the device once for every few frames, so a GPU is faster when given many.
        """
        self._table.search_each(views, self._integrate)

    def carve(self, view: DepthView | DeviceView) -> None:
        """Fuse a frame into all the blocks there are, and make none. This marks all the free space seen."""
        count = self._table.count
        self._run("carve", count * BLOCK_VOXELS, *self._integration(self._here(view), count))

    def extract(self, min_confidence: float = 0.0) -> Surface:
        """The surface, through voxels whose confidence is above `min_confidence`."""
        keys = self.keys()
        order, count = np.argsort(keys), len(keys) * BLOCK_VOXELS
        neighbours = self._tensor(_find_neighbors(keys, order))
        table = self._tensor(make_case_table().astype(np.int32))
        cubes = (count, self.voxels, neighbours, table, float(min_confidence))
        codes, *counts = self._voxels.new_empty(3, len(keys), BLOCK_VOXELS, dtype=torch.int32)
        self._run("count_cubes", *cubes, codes, *counts)
        vertex_count, face_count = (_to_running_totals(part, self._tensor(order)) for part in counts)
        vertices, faces = self._voxels.new_empty(vertex_count, 7), codes.new_empty(face_count, 3)
        self._run("write_cubes", *cubes, self._table.keys, codes, *counts, vertices, faces)
        # A crossed edge at the rim of what was seen has a vertex but no face.
        rows, corners = vertices.cpu().numpy(), faces.cpu().numpy()
        used = np.bincount(corners.ravel(), minlength=len(rows)) > 0
        rows = rows[used]
        metres = rows[:, :3].astype(np.float64) * self.voxel_size
        return Surface(metres, (np.cumsum(used) - 1)[corners], rows[:, 3:6], rows[:, 6])

    def _run(self, kernel: str, count: int, *arguments: KernelArgument) -> None:
        get_backend(self.device).each(kernel, count, *arguments)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def _here(self, view: DepthView | DeviceView) -> DeviceView:
        if isinstance(view, DepthView):
            return view.to(self.device)
        if view.depth.device != self.device:
            raise ValueError(f"The frame is on {view.depth.device}, and the volume on {self.device}.")
        return view

    def _storage(self, blocks: int) -> Tensor:
        """Voxels are allocated only once they are needed, so reserving many frames copies none."""
        if blocks > self._voxels.shape[0]:
            with guard_block_allocation(blocks, blocks * BLOCK_BYTES, self.device):
                grown = self._voxels.new_zeros(blocks, PLANES, BLOCK_VOXELS)
            grown[: len(self._voxels)] = self._voxels
            self._voxels = grown
        return self._voxels

    def _search(self, view: DeviceView, reach: float) -> None:
        search = (view.depth, view.camera, view.width, self.voxel_size, self.truncation, float(reach))
        self._run("find_blocks", view.width * view.height, *search, *self._table.arguments())

    def _integration(self, view: DeviceView, blocks: int) -> tuple[KernelArgument, ...]:
        return self._table.keys, self._storage(blocks), *view.arguments, self.voxel_size, self.truncation

    def _integrate(self, given: DepthView | DeviceView) -> None:
        view, table = self._here(given), self._table
        integration = self._integration(view, table.capacity)
        self._search(view, math.inf)
        threads = min(table.capacity, MAX_CONCURRENT_BLOCKS) * BLOCK_VOXELS
        self._run("integrate", threads, *integration, table.listed, table.counters, table.stamp)


def _find_neighbors(keys: np.ndarray, order: np.ndarray) -> np.ndarray:
    """(blocks, 8): the slot of the block at each corner's offset, or -1. `order` sorts the keys."""
    wanted = keys[:, None] + _CORNERS @ KEY_STEPS
    slots = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[slots] == wanted, slots, -1)


def _to_running_totals(counts: Tensor, order: Tensor) -> int:
    """Sum (blocks, 512) counts in place, and return the total.

    Blocks are taken in `order`, so that the mesh does not depend on which was given which slot.
    """
    totals = counts.cumsum_(1)[order, -1].long()
    starts = torch.empty_like(totals)
    starts[order] = totals.cumsum(0) - totals
    counts += starts[:, None].int()
    return int(totals.sum())
