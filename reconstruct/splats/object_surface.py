"""Sample an object's closed surface evenly, for reading its colors and for placing splats on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.spatial import KDTree

from reconstruct.core.surface_points import SurfacePoints

SAMPLE_SPACING_VOXELS = 0.6
MAX_SAMPLES = 16_000
NEIGHBORS = 8
MAX_NEIGHBOR_SPACINGS = 2.2
MIN_NEIGHBOR_COSINE = 0.35  # The inside of a thin wall is no neighbor of its outside, even at a corner.
MAX_OPPOSITE_COSINE = -0.2
CLEARANCE_STEPS_VOXELS = (0.3, 0.6, 1.0, 1.5, 2.0)


class Offsets(NamedTuple):
    """Where points lie, each relative to one sample."""

    rows: np.ndarray  # (N,): the sample
    heights: np.ndarray  # (N,): the offset along its outward normal
    sideways: np.ndarray  # (N, 3): the rest of the offset


@dataclass(frozen=True)
class ObjectSurface:
    points: np.ndarray  # (N, 3), in a frame whose z is up
    normals: np.ndarray  # (N, 3), outward
    spacing: float  # The distance between neighboring samples, in meters.
    voxel: float  # The scan's voxel size, which is the scale of the surface's errors.

    @classmethod
    def from_body(cls, body: SurfacePoints, voxel: float) -> Self:
        budget_spacing = body.spacing * max(np.sqrt(len(body.points) / MAX_SAMPLES), 1)
        spacing = max(SAMPLE_SPACING_VOXELS * voxel, float(budget_spacing))
        means = group_by_cell(body.points, body.normals, spacing)[1]
        return cls(means @ body.points, normalize_rows(means @ body.normals), spacing, voxel)

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.points)

    @cached_property
    def adjacency(self) -> csr_array:
        """The symmetric (N, N) matrix that is 1 for samples that are neighbors along the surface."""
        gaps, others = self.tree.query(self.points, range(2, NEIGHBORS + 2))
        rows, columns = np.nonzero(gaps < MAX_NEIGHBOR_SPACINGS * self.spacing)
        columns = others[rows, columns]
        linked = np.einsum("ij,ij->i", self.normals[rows], self.normals[columns]) > MIN_NEIGHBOR_COSINE
        links = coo_array((np.ones(linked.sum()), (rows[linked], columns[linked])), (len(self),) * 2).tocsr()
        return links.maximum(links.T)

    @cached_property
    def clearances(self) -> np.ndarray:
        """How deep a point can lie under each sample before another face is nearer, up to two voxels."""
        first, *others = (self.voxel * step for step in CLEARANCE_STEPS_VOXELS)
        clearances, rows = np.full(len(self), first), np.arange(len(self))
        for depth in others:
            below = self.points[rows] - depth * self.normals[rows]
            rows = rows[np.isinf(self.tree.query(below, distance_upper_bound=0.8 * depth)[0])]
            clearances[rows] = depth
        return clearances

    def locate(self, points: np.ndarray, rows: np.ndarray | None = None) -> Offsets:
        """Return the offsets of (N, 3) points from the samples in `rows`, or else from their nearest."""
        rows = self.tree.query(points, eps=0.1)[1] if rows is None else rows
        offsets = points - self.points[rows]
        heights = np.einsum("ij,ij->i", offsets, self.normals[rows])
        return Offsets(rows, heights, offsets - heights[:, None] * self.normals[rows])

    def dilate(self, mask: np.ndarray, steps: int = 1) -> np.ndarray:
        for _ in range(steps):
            mask = mask | (self.adjacency @ mask > 0)
        return mask

    def erode(self, mask: np.ndarray, steps: int = 1) -> np.ndarray:
        return ~self.dilate(~mask, steps)

    def smooth(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of (N, C) values over each sample and its neighbors."""
        return (values + self.adjacency @ values) / (1 + self.adjacency.sum(axis=1))[:, None]


def group_by_cell(points: np.ndarray, normals: np.ndarray, size: float) -> tuple[np.ndarray, csr_array]:
    """Return each point's cell in a voxel grid, and the matrix that averages values over the cells.

    Points that face opposite ways get different cells, which keeps both sides of a thin wall.
    """
    keys = np.floor((points - points.min(axis=0)) / size + 0.25).astype(np.int64) @ (2, 1 << 21, 1 << 42)
    _, firsts, cells = np.unique(keys, return_index=True, return_inverse=True)
    is_opposite = np.einsum("ij,ij->i", normals, normals[firsts[cells]]) < MAX_OPPOSITE_COSINE
    cells = np.unique(keys + is_opposite, return_inverse=True)[1]
    return cells, coo_array((1 / np.bincount(cells)[cells], (cells, np.arange(len(cells))))).tocsr()


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
