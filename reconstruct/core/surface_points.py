"""An object's closed surface as dense points: what geometry tells splats about its shape."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree


@dataclass(frozen=True)
class SurfacePoints:
    points: np.ndarray  # (N, 3), in the scene frame
    normals: np.ndarray  # (N, 3), outward
    spacing: float
    base_height: float = 0.0  # The height of what it stands on.
    supporting_body: int = 0  # What that is: 0 for the background, and i + 1 for object i.

    def project_underside(self) -> np.ndarray:
        return self.points[self.points[:, 2] < self.base_height + self.spacing] * (1, 1, 0) + (
            0,
            0,
            self.base_height,
        )

    def signed_distances(self, points: np.ndarray, reach: float) -> np.ndarray:
        """Signed distances, negative inside. Those beyond `reach` may be given as infinite."""
        low, high = self.points.min(axis=0) - reach, self.points.max(axis=0) + reach
        near = ((points > low) & (points < high)).all(axis=1)
        gaps, nearest = KDTree(self.points).query(points[near])
        sides = np.einsum("ij,ij->i", points[near] - self.points[nearest], self.normals[nearest])
        distances = np.full(len(points), np.inf)
        distances[near] = np.where(sides < 0, -gaps, gaps)
        return distances

    def footprint_distances(self, places: np.ndarray, reach: float) -> np.ndarray:
        """How far (..., 2) places are from the object's part below `reach`; infinite beyond `reach`."""
        foot = self.points[self.points[:, 2] < self.base_height + max(reach, self.spacing), :2]
        return KDTree(foot).query(places, distance_upper_bound=reach + self.spacing / 2)[0] - self.spacing / 2
