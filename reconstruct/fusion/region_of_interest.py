"""A sample of what the cameras looked at."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reconstruct.core.transforms import transform_points
from reconstruct.scans.depth import PosedDepth, project_normalized

REGION_SAMPLES = 30_000
CENTRALITY_SIGMA = 0.25  # Of the image's size: people keep what matters near the middle.


@dataclass(frozen=True)
class RegionOfInterest:
    """Points on the scanned surface, drawn in proportion to how many pixels saw it."""

    points: np.ndarray  # (N, 3)
    normals: np.ndarray  # (N, 3)
    depths: np.ndarray  # (N,): from how far each was typically seen
    centrality: np.ndarray  # (N,), highest for what was in the middle of the images
    cameras: np.ndarray  # (V, 4, 4) world_from_camera

    @property
    def distance(self) -> float:
        """How far away the subject was."""
        return float(self.quantile(self.depths, 0.5))

    def quantile(self, values: np.ndarray, share: float) -> np.ndarray:
        return np.quantile(values, share, axis=0, weights=self.centrality, method="inverted_cdf")

    def transform(self, new_from_old: np.ndarray) -> "RegionOfInterest":
        points, normals = transform_points(new_from_old, self.points), self.normals @ new_from_old[:3, :3].T
        return RegionOfInterest(points, normals, self.depths, self.centrality, new_from_old @ self.cameras)


def sample_region_of_interest(
    points: np.ndarray, normals: np.ndarray, pixels: np.ndarray, views: Sequence[PosedDepth]
) -> RegionOfInterest:
    """`pixels` is in proportion to how many saw each point."""
    drawn = np.random.default_rng(0).choice(len(pixels), REGION_SAMPLES, p=pixels / pixels.sum())
    points = points[drawn]
    sightings, depths, centrality = np.full((3, REGION_SAMPLES), 1e-9)
    for view in views:
        places, depth = project_normalized(points, view)
        inside = (np.abs(places) < 0.5).all(axis=1)
        sightings += inside
        depths += inside * depth
        centrality += inside * np.exp(-0.5 * np.sum(places**2, axis=1) / CENTRALITY_SIGMA**2)
    cameras = np.stack([view.world_from_camera for view in views])
    return RegionOfInterest(points, normals[drawn], depths / sightings, centrality / sightings, cameras)
