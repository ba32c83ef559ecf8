"""An object's closed surface as dense points: what geometry tells splats about its shape."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree


@dataclass(frozen=True)
class Skin:
    points: np.ndarray  # (N, 3), in the scene frame
    normals: np.ndarray  # (N, 3), outward
    spacing: float

    def distances(self, points: np.ndarray, reach: float) -> np.ndarray:
        """Signed distances, negative inside. Those beyond `reach` may be given as infinite."""
        low, high = self.points.min(axis=0) - reach, self.points.max(axis=0) + reach
        near = ((points > low) & (points < high)).all(axis=1)
        gaps, nearest = KDTree(self.points).query(points[near])
        sides = np.einsum("ij,ij->i", points[near] - self.points[nearest], self.normals[nearest])
        distances = np.full(len(points), np.inf)
        distances[near] = np.where(sides < 0, -gaps, gaps)
        return distances

    def gaps_to_foot(self, places: np.ndarray, reach: float) -> np.ndarray:
        """How far (..., 2) places are from the object's part below `reach`; infinite beyond `reach`."""
        foot = self.points[self.points[:, 2] < max(reach, self.spacing), :2]
        return KDTree(foot).query(places, distance_upper_bound=reach + self.spacing / 2)[0] - self.spacing / 2
