"""Find floaters: splats in the empty space above the support, where the arm and its camera will move."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.fusion.visibility import FreeSpace

MIN_CLEARANCE_VOXELS = 5.0  # A splat nearer to a surface than this is part of it.
FREE_SPACE_MARGIN_DEPTHS = 0.04  # These three are multiples of the typical depth.
MAX_REACH_DEPTHS = 1.2  # The arm's space extends this far from the workspace's center.
CAMERA_CLEARANCE_DEPTHS = 0.25  # The scanner and whatever carried it passed through this space.


class FloaterFinder:
    """A test for splats that are far from every surface, and in space that the scan showed to be empty.

    A dark or shiny thing has no fused surface either, but no depth frame sees through it, so its splats stay.
    """

    def __init__(
        self,
        views: Sequence[DepthView],
        surface_points: np.ndarray,
        center: np.ndarray,
        voxel: float,
        typical_depth: float,
    ) -> None:
        self._free_space = FreeSpace(views, FREE_SPACE_MARGIN_DEPTHS * typical_depth)
        self._surface = KDTree(surface_points, balanced_tree=False)
        self._cameras = KDTree([view.world_from_camera[:3, 3] for view in views])
        self._center, self._clearance, self._depth = center, MIN_CLEARANCE_VOXELS * voxel, typical_depth

    def find(self, means: np.ndarray) -> np.ndarray:
        """Return a mask of the floaters among the splats at (N, 3) `means`, in the scene frame."""
        in_reach = np.linalg.norm(means - self._center, axis=1) < MAX_REACH_DEPTHS * self._depth
        rows = np.flatnonzero(in_reach & (means[:, 2] > self._clearance))
        rows = rows[np.isinf(self._surface.query(means[rows], distance_upper_bound=self._clearance)[0])]
        by_camera = self._cameras.query(means[rows])[0] < CAMERA_CLEARANCE_DEPTHS * self._depth
        floaters = np.zeros(len(means), bool)
        floaters[rows] = by_camera | self._free_space.contains(means[rows])
        return floaters
