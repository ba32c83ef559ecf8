"""Sparse fusion of depth into a truncated signed distance field, and the mesh of its surface."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.choice import backend_for
from cuda_kernels.backends.interface import MAX_ITEMS
from cuda_kernels.cube_table import cube_table

# As in csrc/common/fusion.h.
BLOCK_SIDE = 8
BLOCK_VOXELS = BLOCK_SIDE**3
KEY_BITS = 21
KEY_OFFSET = 1 << (KEY_BITS - 1)
DISTANCE, CONFIDENCE, RED, GREEN, BLUE, COLOR_CONFIDENCE = range(6)
PLANES = 6

_KEY_STEPS = np.array([1, 1 << KEY_BITS, 1 << 2 * KEY_BITS])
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
        if self.depth.ndim != 2 or self.confidence.shape != self.depth.shape:
            raise ValueError("Depth and confidence must be images of one size.")
        if self.color is not None and (self.color.shape[2:] != (3,) or self.color.dtype != np.uint8):
            raise ValueError("Colour must be (height, width, 3) uint8.")


@dataclass(frozen=True)
class Surface:
    vertices: np.ndarray  # (V, 3) metres
    faces: np.ndarray  # (F, 3), counter-clockwise seen from free space
    colors: np.ndarray  # (V, 3) in [0, 1]
    confidence: np.ndarray  # (V,): the weight of all that was fused there


class TsdfVolume:
    def __init__(self, voxel_size: float, truncation: float, device: torch.device | str = "cpu") -> None:
        if not 0 < voxel_size <= truncation:
            raise ValueError(
                f"The voxel size {voxel_size} must be above 0 and within the truncation {truncation}."
            )
        self.voxel_size, self.truncation = float(voxel_size), float(truncation)
        self._voxels = torch.zeros(0, PLANES, BLOCK_VOXELS, device=device)
        # Which block is where is settled on the host, once a frame, so the order is the same on every device.
        self._keys = np.zeros(0, np.int64)
        self._by_key = np.zeros(0, np.int64)
        self._search_capacity = 1 << 14

    @property
    def voxels(self) -> Tensor:
        """(blocks, PLANES, 512), which the caller may edit. Distances are in units of the truncation."""
        return self._voxels[: len(self._keys)]

    def positions(self) -> np.ndarray:
        """(blocks, 512, 3): where each voxel is, in metres."""
        blocks = self._keys[:, None] // _KEY_STEPS % (1 << KEY_BITS) - KEY_OFFSET
        within = np.indices((BLOCK_SIDE,) * 3).reshape(3, -1).T[:, ::-1]
        return (blocks[:, None] * BLOCK_SIDE + within).astype(np.float32) * np.float32(self.voxel_size)

    def cover(self, low: np.ndarray, high: np.ndarray) -> None:
        """Make every block that overlaps a box."""
        first, last = (np.floor(end / (BLOCK_SIDE * self.voxel_size)).astype(np.int64) for end in (low, high))
        blocks = np.indices(tuple(last - first + 1)).reshape(3, -1).T + first
        self._make_blocks((blocks + KEY_OFFSET) @ _KEY_STEPS)

    def reserve(self, view: DepthView) -> None:
        """Make the blocks near a frame's surface, and fuse nothing."""
        self._make_blocks(self._keys_near(view, self._tensor(view.depth)))

    def integrate(self, view: DepthView) -> None:
        """Fuse a frame into the blocks near its surface, making those that are missing."""
        depth = self._tensor(view.depth)
        self._update(view, depth, self._make_blocks(self._keys_near(view, depth)))

    def carve(self, view: DepthView) -> None:
        """Fuse a frame into all the blocks there are, and make none. This marks all the free space seen."""
        self._update(view, self._tensor(view.depth), np.arange(len(self._keys)))

    def extract(self, min_confidence: float = 0.0) -> Surface:
        """The surface, through voxels whose confidence is above `min_confidence`."""
        backend, count = backend_for(self._voxels.device), len(self._keys) * BLOCK_VOXELS
        neighbours = self._tensor(self._slots(self._keys[:, None] + _CORNERS @ _KEY_STEPS), np.int64)
        cubes = (count, self.voxels, neighbours, self._tensor(cube_table(), np.int32), float(min_confidence))
        codes, vertex_ends, face_ends = self._voxels.new_empty(3, count, dtype=torch.int32)
        backend.each("count_cubes", *cubes, codes, vertex_ends, face_ends)
        vertices = self._voxels.new_empty(int(vertex_ends.sum()), 7)
        faces = codes.new_empty(int(face_ends.sum()), 3)
        counted = (codes, vertex_ends.cumsum_(0), face_ends.cumsum_(0))
        backend.each("write_cubes", *cubes, self._tensor(self._keys, np.int64), *counted, vertices, faces)
        # A crossed edge at the rim of what was seen has a vertex but no face.
        table, corners = vertices.cpu().numpy(), faces.cpu().numpy()
        used = np.bincount(corners.ravel(), minlength=len(table)) > 0
        table = table[used]
        metres = table[:, :3].astype(np.float64) * self.voxel_size
        return Surface(metres, (np.cumsum(used) - 1)[corners], table[:, 3:6], table[:, 6])

    def _tensor(self, array: np.ndarray, dtype: type = np.float32) -> Tensor:
        return torch.from_numpy(np.require(array, dtype, ["C", "W"])).to(self._voxels.device)

    def _pinholes(self, *intrinsics: np.ndarray) -> Tensor:
        return self._tensor(np.reshape(intrinsics, (-1, 9))[:, [0, 4, 2, 5]])

    def _slots(self, keys: np.ndarray) -> np.ndarray:
        """Where each block is stored, or -1."""
        if not len(self._keys):
            return np.full(keys.shape, -1)
        places = np.searchsorted(self._keys, keys, sorter=self._by_key)
        slots = self._by_key[np.minimum(places, len(self._keys) - 1)]
        return np.where(self._keys[slots] == keys, slots, -1)

    def _make_blocks(self, keys: np.ndarray) -> np.ndarray:
        slots = self._slots(keys)
        missing = slots < 0
        total = len(self._keys) + int(missing.sum())
        if total * BLOCK_VOXELS > MAX_ITEMS:
            raise MemoryError(
                f"{total} voxel blocks are too many. Use voxels larger than {self.voxel_size} m."
            )
        if total > len(self._voxels):
            grown = self._voxels.new_zeros(max(total, len(self._voxels) * 3 // 2), PLANES, BLOCK_VOXELS)
            grown[: len(self._voxels)] = self._voxels
            self._voxels = grown
        slots[missing] = np.arange(len(self._keys), total)
        self._keys = np.concatenate([self._keys, keys[missing]])
        self._by_key = np.argsort(self._keys, kind="stable")
        return slots

    def _keys_near(self, view: DepthView, depth: Tensor) -> np.ndarray:
        camera = (self._pinholes(view.intrinsics), self._tensor(view.world_from_camera), depth.shape[1])
        while True:
            table = self._tensor(np.full(self._search_capacity + 1, -1), np.int64)
            search = (self.voxel_size, self.truncation, self._search_capacity, table)
            backend_for(depth.device).each("find_blocks", depth.numel(), depth, *camera, *search)
            keys = table.cpu().numpy()
            if keys[-1] < 0:
                return np.sort(keys[keys >= 0])
            self._search_capacity *= 4

    def _update(self, view: DepthView, depth: Tensor, slots: np.ndarray) -> None:
        color = np.zeros((0, 0, 3), np.uint8) if view.color is None else view.color
        color_intrinsics = view.intrinsics if view.color_intrinsics is None else view.color_intrinsics
        backend_for(depth.device).each(
            "integrate",
            len(slots) * BLOCK_VOXELS,
            *(self._tensor(slots, np.int64), self._tensor(self._keys, np.int64), self._voxels),
            *(depth, self._tensor(view.confidence), self._tensor(color, np.uint8)),
            self._pinholes(view.intrinsics, color_intrinsics),
            self._tensor(np.linalg.inv(view.world_from_camera)),
            *(depth.shape[1], depth.shape[0], color.shape[1], color.shape[0]),
            *(self.voxel_size, self.truncation),
        )
