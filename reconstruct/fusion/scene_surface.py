"""The fused surface in the scene frame, with the per-vertex values that segmentation and physics need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull

from cuda_kernels.tsdf import Surface
from reconstruct.fusion.footprints import convex_hull_2d
from reconstruct.fusion.meshes import compute_normals_and_areas, label_components, measure_concavity
from reconstruct.fusion.tsdf import FusedSurface, Resolution

# The clearance is the larger of these multiples of the voxel size and of the support's noise.
CLEARANCE_VOXELS = 1.5
CLEARANCE_SIGMAS = 3.0
# A sensor's error grows with the square of the range: a Kinect bent a floor down by 4 cm at 3 m.
CLEARANCE_GROWTH = 3.0
MAX_CLEARANCE_GROWTH = 6.0
MIN_VERTICES = 30  # A smaller piece of surface is noise.
MIN_SUPPORT_NORMAL_Z = np.cos(np.radians(45))
MAX_SUPPORT_GAP = 0.08  # Level patches that are farther apart, in camera distances, are different supports.


@dataclass(frozen=True)
class SceneSurface:
    """The fused mesh with the main support, such as the table top, at z = 0. Lengths are in meters."""

    mesh: Surface
    normals: np.ndarray  # (V, 3)
    areas: np.ndarray  # (V,)
    concavity: np.ndarray  # (V,): about 0.6 in a square corner, and negative on a convex edge.
    clearances: np.ndarray  # (V,): the height below which a vertex cannot be told from the support.
    support: np.ndarray  # (V,) bool: the vertices of the main support.
    resolution: Resolution
    camera_distance: float  # The typical distance from the camera to what it looked at.

    @property
    def vertices(self) -> np.ndarray:
        return self.mesh.vertices

    @property
    def voxel(self) -> float:
        return self.resolution.voxel

    @property
    def tolerance(self) -> float:
        """The size of the smallest reliable detail: the larger of a voxel and the frames' depth scatter."""
        return max(self.resolution.voxel, self.resolution.scatter)

    @property
    def margin(self) -> float:
        """The largest error expected of a depth measurement near the middle of the scene, in meters."""
        return float(self.clearances.min())

    @cached_property
    def support_hull(self) -> ConvexHull:
        """The 2D convex hull around the main support's observed vertices and the origin."""
        return convex_hull_2d(np.vstack([self.vertices[self.support, :2], (0, 0)]))

    @property
    def raised(self) -> np.ndarray:
        """A (V,) mask of the vertices that are clearly above the main support."""
        return self.vertices[:, 2] > self.clearances


def analyze_surface(fused: FusedSurface, support_noise: float, camera_distance: float) -> SceneSurface:
    """Compute per-vertex normals, areas and concavity, and find the main support's vertices at z = 0.

    `support_noise` is the RMS distance of the support's surface from z = 0, in meters.
    """
    mesh = fused.whole
    clearance = max(CLEARANCE_VOXELS * fused.resolution.voxel, CLEARANCE_SIGMAS * support_noise)
    growth = CLEARANCE_GROWTH * np.sum(mesh.vertices[:, :2] ** 2, axis=1) / camera_distance**2
    clearances = clearance * growth.clip(1, MAX_CLEARANCE_GROWTH)
    normals, areas = compute_normals_and_areas(mesh)
    level = (np.abs(mesh.vertices[:, 2]) <= clearances) & (normals[:, 2] > MIN_SUPPORT_NORMAL_Z)
    support = _find_main_support(mesh, level, MAX_SUPPORT_GAP * camera_distance)
    concavity = measure_concavity(mesh, normals, areas)
    return SceneSurface(
        mesh, normals, areas, concavity, clearances, support, fused.resolution, camera_distance
    )


def group_by_label(labels: np.ndarray, min_size: int = 1) -> list[np.ndarray]:
    """Return the indices that share each label, leaving out negative labels and small groups."""
    rows = np.flatnonzero(labels >= 0)
    rows = rows[np.argsort(labels[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1)
    return [group for group in groups if len(group) >= min_size]


def label_grid_cells(cells: np.ndarray) -> np.ndarray:
    """Label (N, D) integer grid cells from 1 by connected component. Diagonal neighbors are connected."""
    cells = cells - cells.min(axis=0)
    occupied = np.zeros(cells.max(axis=0) + 1, bool)
    occupied[*cells.T] = True
    return ndimage.label(occupied, np.ones((3,) * occupied.ndim))[0][*cells.T]


def _find_main_support(mesh: Surface, level: np.ndarray, max_gap: float) -> np.ndarray:
    """Return a mask of the best-observed connected region among the vertices in the mask `level`."""
    patches = label_components(mesh.faces, level)
    level[level] = np.bincount(patches[level])[patches[level]] >= MIN_VERTICES
    if level.any():
        labels = label_grid_cells(np.floor(mesh.vertices[level, :2] / max_gap).astype(int))
        level[level] = labels == np.bincount(labels, mesh.confidence[level]).argmax()
    return level
