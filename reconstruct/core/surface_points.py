"""An object's closed surface as a dense point cloud, which tells the splat code where the object is."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree


@dataclass(frozen=True)
class SurfacePoints:
    points: np.ndarray  # (N, 3), in the scene frame
    normals: np.ndarray  # (N, 3), outward
    spacing: float  # The distance between neighboring points, in meters.
    base_height: float = 0.0  # The height of the surface that the object stands on.
    supporting_body: int = 0  # The body that it stands on: 0 for the background, i + 1 for object i.

    def project_underside(self) -> np.ndarray:
        """Return the points of the object's underside, projected onto the surface that it stands on."""
        underside = self.points[self.points[:, 2] < self.base_height + self.spacing]
        return underside * (1, 1, 0) + (0, 0, self.base_height)

    def signed_distances(self, points: np.ndarray, reach: float) -> np.ndarray:
        """Return (N, 3) points' signed distances to the surface. Those beyond `reach` may be infinite."""
        low, high = self.points.min(axis=0) - reach, self.points.max(axis=0) + reach
        near = ((points > low) & (points < high)).all(axis=1)
        gaps, nearest = KDTree(self.points).query(points[near])
        sides = np.einsum("ij,ij->i", points[near] - self.points[nearest], self.normals[nearest])
        distances = np.full(len(points), np.inf)
        distances[near] = np.where(sides < 0, -gaps, gaps)
        return distances

    def footprint_distances(self, places: np.ndarray, reach: float) -> np.ndarray:
        """Return the xy distance of (..., 2) points from the object's base, or inf beyond `reach`."""
        foot = self.points[self.points[:, 2] < self.base_height + max(reach, self.spacing), :2]
        return KDTree(foot).query(places, distance_upper_bound=reach + self.spacing / 2)[0] - self.spacing / 2
