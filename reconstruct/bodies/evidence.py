"""What the frames say about the space around one object. A completion may not contradict it."""

from dataclasses import dataclass

import numpy as np

from reconstruct.fusion.free_space import FreeSpace
from reconstruct.segmentation.silhouettes import Silhouette, distance_outside_visual_hull


@dataclass(frozen=True)
class Evidence:
    free_space: FreeSpace
    silhouettes: list[Silhouette]
    base: float  # The height of what the object stands on.
    tolerance: float  # How far a measured point may lie from the true surface.

    def rules_out(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the (N, 3) points that were seen to be empty, or that lie under the support."""
        outside = distance_outside_visual_hull(self.silhouettes, points) > self.tolerance
        return outside | self.free_space.contains(points) | (points[:, 2] < -2 * self.tolerance)
