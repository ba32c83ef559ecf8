"""Draw opaque, shaded triangle meshes over rendered splats. csrc/common/triangles.h has the method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from cuda_kernels.backends.interface import MeshTables, get_backend
from cuda_kernels.illumination import Illumination
from cuda_kernels.morton import compute_morton_order
from cuda_kernels.views import CameraImages, Views

# These constants must match those in csrc/common/triangles.h and csrc/cuda/triangles.cu.
CLUSTER_SIZE = 32
CORNER_FLOATS = 6
NORMAL_FIELD, COLOR_FIELD, FINISH_FIELD = 3, 4, 5
MAX_BODIES = 4096
MAX_MATERIALS = 256


class Corners(NamedTuple):
    """The corners of F triangles. A triangle shows only from the side on which they run counter-clockwise."""

    positions: np.ndarray  # (F, 3, 3)
    normals: np.ndarray  # (F, 3, 3)
    colors: np.ndarray  # (F, 3, 3), in [0, 1]
    openness: np.ndarray  # (F, 3): 1 minus the ambient occlusion
    gloss: np.ndarray  # (F, 3), in [0, 1]
    materials: np.ndarray  # (F, 3): integers below MAX_MATERIALS, for `Mesh.repaint`

    def select(self, rows: np.ndarray) -> "Corners":
        return Corners(*(field[rows] for field in self))


@dataclass(frozen=True)
class Mesh:
    """A rigid body's triangles at several levels of detail, in clusters that are culled together."""

    clusters: np.ndarray  # (C, 3, CORNER_FLOATS, CLUSTER_SIZE) float32
    balls: np.ndarray  # (C, 4) float32: the center and radius of each cluster
    level_sizes: np.ndarray  # (L,): the number of clusters in each level, finest first
    level_cells: np.ndarray  # (L,): the size in meters of the detail that each level has lost

    @classmethod
    def from_levels(cls, levels: Mapping[float, Corners]) -> Self:
        """Pack levels of detail, which are given finest first by their cell size. None may be empty."""
        packed = [_pack_clusters(corners) for corners in levels.values()]
        clusters = np.concatenate(packed)
        points = clusters[:, :, :3]
        centers = (points.min(axis=(1, 3)) + points.max(axis=(1, 3))) / 2
        radii = np.linalg.norm(points - centers[:, None, :, None], axis=2).max(axis=(1, 2))
        sizes = np.array([len(level) for level in packed])
        return cls(clusters, np.column_stack([centers, radii]), sizes, np.array(list(levels)))

    def get_corners(self, max_cell: float = 0.0) -> Corners:
        """Return the coarsest level that has lost no detail larger than `max_cell` meters."""
        level = int(np.searchsorted(self.level_cells[1:], max_cell, side="right"))
        clusters = self.clusters[self.level_sizes[:level].sum() :][: self.level_sizes[level]]
        rows = clusters.transpose(0, 3, 1, 2).reshape(-1, 3, CORNER_FLOATS)
        rows = rows[(rows[:, 0, :3] != rows[:, 1, :3]).any(axis=1)]
        normals, colors, finish = (_unpack_bytes(rows[..., field]) for field in range(3, CORNER_FLOATS))
        normals = (normals - 127.5) / np.linalg.norm(normals - 127.5, axis=-1, keepdims=True)
        openness, gloss, materials = np.moveaxis(finish, -1, 0)
        return Corners(rows[..., :3], normals, colors / 255, openness / 255, gloss / 255, materials)

    def repaint(self, old: np.ndarray, new: np.ndarray) -> Self:
        """Return a copy in which material m has the color `new[m]` for `old[m]`, and keeps its pattern."""
        clusters = self.clusters.copy()
        materials = clusters[:, :, FINISH_FIELD].astype(np.int32) >> 16
        colors = _unpack_bytes(clusters[:, :, COLOR_FIELD]) / np.float32(255)
        clusters[:, :, COLOR_FIELD] = _pack_bytes(colors + (new - old).astype(np.float32)[materials])
        return replace(self, clusters=clusters)

    def with_gloss(self, gloss: float) -> Self:
        clusters = self.clusters.copy()
        others = clusters[:, :, FINISH_FIELD].astype(np.int32) & 0xFF00FF
        clusters[:, :, FINISH_FIELD] = others | round(255 * gloss) << 8
        return replace(self, clusters=clusters)

    def measure_ball(self) -> np.ndarray:
        """Return the center and the radius of a ball around the mesh."""
        centers, radii = self.balls[:, :3], self.balls[:, 3:]
        center = ((centers - radii).min(axis=0) + (centers + radii).max(axis=0)) / 2
        return np.append(center, (np.linalg.norm(centers - center, axis=1) + radii[:, 0]).max())


class MeshRenderer:
    """A renderer for one or more meshes, each given with the index of its body."""

    def __init__(self, meshes: Sequence[tuple[int, Mesh]], device: torch.device) -> None:
        bodies, parts = zip(*meshes, strict=True)
        self._last_body = max(bodies)
        if not 0 <= min(bodies) <= self._last_body < MAX_BODIES:
            raise ValueError(f"A mesh's body index must be from 0 to {MAX_BODIES - 1}.")
        levels = np.cumsum([0, *(len(mesh.level_sizes) for mesh in parts)])
        tables = (
            np.column_stack([bodies, levels[:-1], levels[1:]]).astype(np.int32),
            np.array([mesh.measure_ball() for mesh in parts], np.float32),
            np.cumsum(np.concatenate([[0], *(mesh.level_sizes for mesh in parts)]), dtype=np.int32),
            np.concatenate([mesh.level_cells for mesh in parts], dtype=np.float32),
            np.concatenate([mesh.balls for mesh in parts]),
            np.concatenate([mesh.clusters for mesh in parts]),
        )
        self._tables = MeshTables(*(torch.from_numpy(table).to(device) for table in tables))

    def draw_on(self, images: CameraImages, views: Views, illumination: Illumination) -> None:
        """Draw the meshes in place, wherever they are nearer than the images' depth or it is 0."""
        if images.depth.shape != (len(views), views.height, views.width):
            raise ValueError("The images were not rendered from these views.")
        if self._last_body >= views.body_count:
            raise ValueError(f"Body {self._last_body} has a mesh, but only {views.body_count} are posed.")
        device = self._tables.clusters.device
        views = views.to(device)
        cameras = views.pinholes.contiguous(), views.camera_from_body.contiguous()
        outputs = images.rgb, images.depth, images.ids
        get_backend(device).draw_meshes(self._tables, illumination.pack(device), *cameras, outputs)


def make_empty_images(views: Views, device: torch.device) -> CameraImages:
    """Return black images without depth, on which meshes can be drawn alone."""
    size = (len(views), views.height, views.width)
    arrays = np.zeros((*size, 3), np.uint8), np.zeros(size, np.float32), np.zeros(size, np.int32)
    return CameraImages(*(torch.from_numpy(array).to(device) for array in arrays))


def _pack_clusters(corners: Corners) -> np.ndarray:
    """Group triangles by the way they face and then by place, so that a cluster is often culled whole."""
    finish = np.stack([corners.openness, corners.gloss, corners.materials / 255], axis=-1)
    fields = map(_pack_bytes, (0.5 + 0.5 * corners.normals, corners.colors, finish))
    rows = np.dstack([corners.positions, *fields]).astype(np.float32)
    order = compute_morton_order(torch.from_numpy(rows[:, :, :3].mean(axis=1))).numpy()
    normals = corners.normals.sum(axis=1)[order]
    rows = rows[order[np.hstack([normals, -normals]).argmax(axis=1).argsort(kind="stable")]]
    padding = np.broadcast_to(rows[-1, 0], (-len(rows) % CLUSTER_SIZE, 3, CORNER_FLOATS))  # It has no area.
    clusters = np.concatenate([rows, padding]).reshape(-1, CLUSTER_SIZE, 3, CORNER_FLOATS)
    return np.ascontiguousarray(clusters.transpose(0, 2, 3, 1))


def _pack_bytes(values: np.ndarray) -> np.ndarray:
    """Pack (..., 3) values in [0, 1] as whole numbers of 24 bits, which float32 holds exactly."""
    levels = np.rint(255 * values.clip(0, 1))
    return np.asarray(levels[..., 0] + 256 * levels[..., 1] + 65536 * levels[..., 2])


def _unpack_bytes(packed: np.ndarray) -> np.ndarray:
    return packed.astype("<i4", order="C")[..., None].view(np.uint8)[..., :3]
