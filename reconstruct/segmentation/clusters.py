"""Clusters of the fused surface's vertices, with queries on where they touch each other."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.spatial import KDTree

from reconstruct.fusion.scene_surface import SceneSurface, group_by_label, label_grid_cells

MAX_CLUSTER_SAMPLES = 1500
CONTACT_VOXELS = 2.5
CONTACT_NEIGHBORS = 24
STRAY_GAP_VOXELS, MIN_PIECE_SHARE = 4.0, 0.08


@dataclass(frozen=True)
class Contacts:
    """The places where a cluster touches others."""

    points: np.ndarray  # (N, 3)
    labels: np.ndarray  # (N,): the other cluster at each point.


class Clusters:
    """Clusters of vertices. `labels` maps each vertex to a cluster or -1, and `members` is the inverse."""

    def __init__(self, surface: SceneSurface, labels: np.ndarray) -> None:
        self.surface, self.labels = surface, labels
        self.members = {int(labels[rows[0]]): rows for rows in group_by_label(labels)}
        self._bounds = {label: _get_bounds(surface.vertices[rows]) for label, rows in self.members.items()}
        self._rows = np.flatnonzero(labels >= 0)
        self._tree = KDTree(surface.vertices[self._rows])
        faces = surface.mesh.faces
        edges = (faces.ravel(), np.roll(faces, 1, axis=1).ravel())
        self._edges = coo_array((np.ones(faces.size, bool), edges), shape=(len(labels),) * 2).tocsr()

    def merge(self, label: int, host: int) -> None:
        self.labels[self.members[label]] = host
        self.members[host] = np.concatenate([self.members[host], self.members.pop(label)])
        self._bounds[host] = _get_bounds(np.vstack([self._bounds[host], self._bounds.pop(label)]))

    def sample(self, label: int) -> np.ndarray:
        """Return at most `MAX_CLUSTER_SAMPLES` of a cluster's points, with shape (N, 3)."""
        rows = self.members[label]
        return self.surface.vertices[rows[:: len(rows) // MAX_CLUSTER_SAMPLES + 1]]

    def find_neighbors(self, rows: np.ndarray) -> np.ndarray:
        """Return (N, K) indices of clustered vertices near each vertex in `rows`, padded with that vertex."""
        points, reach = self.surface.vertices[rows], CONTACT_VOXELS * self.surface.voxel
        distances, nearest = self._tree.query(points, CONTACT_NEIGHBORS, distance_upper_bound=reach)
        return np.where(np.isfinite(distances), self._rows.take(nearest, mode="clip"), rows[:, None])

    def find_contacts(self, label: int) -> Contacts:
        rows = self.members[label]
        rows = rows[:: len(rows) // (4 * MAX_CLUSTER_SAMPLES) + 1]
        others = self.labels[self.find_neighbors(rows)]
        foreign = others != label
        touching = foreign.any(axis=1)
        labels = others[touching, foreign[touching].argmax(axis=1)]
        return Contacts(self.surface.vertices[rows[touching]], labels)

    def find_seam(self, label: int, other: int) -> np.ndarray:
        """Return the vertices of cluster `label` that share a mesh edge with cluster `other`."""
        rows = self.members[label]
        starts, ends = self._edges[rows].nonzero()
        return np.unique(rows[starts[self.labels[ends] == other]])

    def find_larger_nearby(self, label: int, reach: float) -> list[int]:
        """Return the labels of larger clusters within `reach` of cluster `label`, the nearest first."""
        low, high = self._bounds[label]
        gaps = {}
        tree = KDTree(self.surface.vertices[self.members[label]])
        for other, (other_low, other_high) in self._bounds.items():
            is_larger = len(self.members[other]) > len(self.members[label])
            if is_larger and max((other_low - high).max(), (low - other_high).max()) < reach:
                points = self.surface.vertices[self.members[other]]
                points = points[((points > low - reach) & (points < high + reach)).all(axis=1)]
                points = points[:: len(points) // MAX_CLUSTER_SAMPLES + 1]
                gaps[other] = tree.query(points, distance_upper_bound=reach)[0].min(initial=np.inf)
        return sorted((other for other in gaps if gaps[other] < reach), key=gaps.__getitem__)


def drop_stray_pieces(surface: SceneSurface, rows: np.ndarray) -> np.ndarray:
    """Return the vertex indices `rows` without small, disconnected pieces, such as masked background."""
    pieces = label_grid_cells((surface.vertices[rows] // (STRAY_GAP_VOXELS * surface.voxel)).astype(int))
    sizes = np.bincount(pieces)
    return rows[sizes[pieces] >= MIN_PIECE_SHARE * sizes.max()]


def _get_bounds(points: np.ndarray) -> np.ndarray:
    return np.array([points.min(axis=0), points.max(axis=0)])
