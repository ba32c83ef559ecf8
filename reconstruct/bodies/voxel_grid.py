"""A dense voxel grid around one object, on which its shape is a signed distance field."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import ConvexHull

from cuda_kernels.tsdf import CONFIDENCE, DISTANCE, DepthView, TsdfVolume
from reconstruct.core.transforms import invert, make_pose, rotation_about_z, transform_points
from reconstruct.fusion.footprints import enclosing_rectangle
from reconstruct.fusion.tsdf import Resolution
from reconstruct.scans.views import transform_views
from reconstruct.scene.triangles import Triangles

VOXELS_ALONG = 72  # The number of voxels along the object's longest side.
MIN_VOXELS_UP = 6  # A wide, flat object must keep its thickness.
MAX_VOXELS = 2_000_000
MARGIN_VOXELS = 2
MIN_PART_SHARE = 0.02  # Loose parts with less of the volume are dropped.
HULL_DIRECTIONS = 300


class VoxelGrid:
    """A voxel grid that covers `points` down to the height `floor`, which lies between two layers.

    Attributes:
        voxel: The side of a voxel, in meters.
        positions: (X, Y, Z, 3) voxel centers, in the scene frame.
    """

    def __init__(
        self, points: np.ndarray, floor: float, resolution: Resolution, device: torch.device
    ) -> None:
        center, sides, yaw = enclosing_rectangle(points[:, :2])
        size = np.array([*sides, points[:, 2].max() - floor])
        voxel = max(min(size.max() / VOXELS_ALONG, size[2] / MIN_VOXELS_UP), resolution.voxel / 2)
        self.voxel = max(voxel, resolution.pixel, float(np.cbrt(size.prod() / MAX_VOXELS)))
        self._scene_from_grid = make_pose(rotation_about_z(yaw), (*center, floor + self.voxel / 2))
        self._volume = TsdfVolume(self.voxel, resolution.truncation(self.voxel), device)
        margin = MARGIN_VOXELS * self.voxel
        self._volume.cover(size * (-0.5, -0.5, 0) - margin, size * (0.5, 0.5, 1) + margin)
        cells = np.rint(self._volume.positions() / self.voxel).astype(int).reshape(-1, 3)
        self._first = cells.min(axis=0)
        self._index = tuple((cells - self._first).T)
        local = (np.moveaxis(np.indices(np.ptp(cells, axis=0) + 1), 0, -1) + self._first) * self.voxel
        self.positions = transform_points(self._scene_from_grid, local).astype(np.float32)

    @property
    def floor_layer(self) -> int:
        """The index of the first layer above the floor."""
        return int(-self._first[2])

    def fuse(self, views: Sequence[DepthView]) -> tuple[np.ndarray, np.ndarray]:
        """Fuse the views, and return each voxel's TSDF value in meters and its weight, 0 if unobserved."""
        for view in transform_views(views, invert(self._scene_from_grid)):
            self._volume.carve(view)
        distances, weights = np.empty((2, *self.positions.shape[:3]), np.float32)
        for dense, plane in ((distances, DISTANCE), (weights, CONFIDENCE)):
            dense[self._index] = self._volume.voxels[:, plane].cpu().numpy().ravel()
        return distances * np.float32(self._volume.truncation), weights

    def sample(self, values: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the value of the voxel nearest to each of (N, 3) points."""
        cells = transform_points(invert(self._scene_from_grid), points) / self.voxel - self._first
        return values[*np.rint(cells).astype(int).clip(0, np.array(values.shape) - 1).T]

    def hull_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the signed distance field of the convex hull of (N, 3) points."""
        planes = compute_hull_planes(points).astype(np.float32)
        positions = self.positions.reshape(-1, 3)
        chunks = np.array_split(positions, len(positions) // 4096 + 1)
        distances = [(planes[:, :3] @ chunk.T + planes[:, 3:]).max(axis=0) for chunk in chunks]
        return np.concatenate(distances).reshape(self.positions.shape[:3])

    def extract(self, field: np.ndarray) -> tuple[Triangles, np.ndarray] | None:
        """Return the closed mesh of a field and its pose, or None if the field has no inside.

        The mesh is cut flat at the floor, has no small loose parts or sealed cavities, and has its origin
        in the middle of its underside.
        """
        field = field.copy()
        field[[0, -1]] = field[:, [0, -1]] = field[:, :, -1] = self.voxel
        field[:, :, : self.floor_layer] = np.abs(field[:, :, self.floor_layer, None])
        labels = ndimage.label(field < 0)[0]
        sizes = np.bincount(labels.ravel())
        sizes[0] = 0
        if sizes.max() < 8:
            return None
        solid = ndimage.binary_fill_holes((sizes > MIN_PART_SHARE * sizes.sum())[labels])
        magnitudes = np.maximum(np.abs(field), 1e-3 * self.voxel)  # Coincident vertices would open the mesh.
        voxels = self._volume.voxels
        values = np.where(solid, -magnitudes, magnitudes)[self._index]
        voxels[:, DISTANCE] = voxels.new_tensor(values).reshape(len(voxels), -1)
        voxels[:, CONFIDENCE] = 1
        surface = self._volume.extract()
        low, high = surface.vertices.min(axis=0), surface.vertices.max(axis=0)
        origin = np.array([*(low + high)[:2] / 2, low[2]])
        scene_from_object = self._scene_from_grid @ make_pose(None, origin)
        return Triangles(surface.vertices - origin, surface.faces), scene_from_object


def compute_hull_planes(points: np.ndarray) -> np.ndarray:
    """Return the (M, 4) outward planes of the convex hull of (N, 3) points, slightly simplified."""
    directions = np.random.default_rng(0).normal(size=(HULL_DIRECTIONS, 3))
    directions = directions / np.maximum(np.std(points, axis=0), 1e-4)
    extremes = np.unique((directions.astype(np.float32) @ points.astype(np.float32).T).argmax(axis=1))
    padding = points[0] + 1e-6 * np.eye(3)  # Points in a plane or a line still get a hull.
    return ConvexHull(np.vstack([points[extremes], padding]), qhull_options="QJ").equations
