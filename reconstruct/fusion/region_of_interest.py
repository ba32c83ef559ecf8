"""The region of interest: a sample of the scanned surface, weighted by how much the cameras looked at it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reconstruct.core.transforms import transform_points
from reconstruct.scans.depth import PosedDepth, project_normalized

REGION_SAMPLES = 30_000
CENTRALITY_SIGMA = 0.25  # A share of the image size. People keep their subject near the image center.


@dataclass(frozen=True)
class RegionOfInterest:
    """Points on the scanned surface, sampled in proportion to the number of pixels that observed them."""

    points: np.ndarray  # (N, 3)
    normals: np.ndarray  # (N, 3)
    depths: np.ndarray  # (N,): each point's mean depth in the views that contain it.
    centrality: np.ndarray  # (N,): a weight that is highest for points near the image centers.
    cameras: np.ndarray  # (V, 4, 4) world_from_camera

    @property
    def distance(self) -> float:
        """The median distance from the camera to the scanned region of interest, in meters."""
        return float(self.quantile(self.depths, 0.5))

    def quantile(self, values: np.ndarray, share: float) -> np.ndarray:
        """Return the quantile `share` of per-point `values`, weighted by each point's `centrality`."""
        return np.quantile(values, share, axis=0, weights=self.centrality, method="inverted_cdf")

    def transform(self, new_from_old: np.ndarray) -> "RegionOfInterest":
        points, normals = transform_points(new_from_old, self.points), self.normals @ new_from_old[:3, :3].T
        return RegionOfInterest(points, normals, self.depths, self.centrality, new_from_old @ self.cameras)


def sample_region_of_interest(
    points: np.ndarray, normals: np.ndarray, pixels: np.ndarray, views: Sequence[PosedDepth]
) -> RegionOfInterest:
    """Sample the region of interest from (N, 3) surface points, weighted by their counts of `pixels`."""
    rows = np.random.default_rng(0).choice(len(pixels), REGION_SAMPLES, p=pixels / pixels.sum())
    points = points[rows]
    sightings, depths, centrality = np.full((3, REGION_SAMPLES), 1e-9)
    for view in views:
        image_points, depth = project_normalized(points, view)
        inside = (np.abs(image_points) < 0.5).all(axis=1)
        sightings += inside
        depths += inside * depth
        centrality += inside * np.exp(-0.5 * np.sum(image_points**2, axis=1) / CENTRALITY_SIGMA**2)
    cameras = np.stack([view.world_from_camera for view in views])
    return RegionOfInterest(points, normals[rows], depths / sightings, centrality / sightings, cameras)
