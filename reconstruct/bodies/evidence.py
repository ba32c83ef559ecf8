"""What the frames say about the space around one object. A completion may not contradict it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.fusion.visibility import FreeSpace
from reconstruct.scans.depth import measure_depth_gaps
from reconstruct.scene.manifest import UnseenSurface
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


UNSEEN_SAMPLES = 4000
MAX_SEEN_TOLERANCES = 1.5
MIN_SEEN_COSINE = 0.1
# The scene's x is to the first camera's right, so that camera stood in front.
SIDE_DIRECTIONS = {
    "front": (0, -1, 0),
    "back": (0, 1, 0),
    "left": (-1, 0, 0),
    "right": (1, 0, 0),
    "top": (0, 0, 1),
}


def measure_unseen_part(skin: SurfacePoints, views: Sequence[DepthView], grain: float) -> UnseenSurface:
    rows = np.flatnonzero((skin.points[:, 2] > skin.base_height + skin.spacing) | (skin.normals[:, 2] > 0))
    rows = np.random.default_rng(0).choice(rows, UNSEEN_SAMPLES)
    points, normals, seen = skin.points[rows], skin.normals[rows], np.zeros(UNSEEN_SAMPLES, bool)
    for view in views:
        to_eye = view.world_from_camera[:3, 3] - points
        facing = np.einsum("ij,ij->i", to_eye, normals) / np.linalg.norm(to_eye, axis=1)
        seen |= (facing > MIN_SEEN_COSINE) & (
            np.abs(measure_depth_gaps(points, view)[0]) * facing < MAX_SEEN_TOLERANCES * grain
        )
    if seen.all():
        return UnseenSurface(share=0.0)
    outward = np.einsum("ij,ij->i", normals[:, :2], points[:, :2] - points[:, :2].mean(axis=0))
    inner = (outward < -skin.spacing) & (normals[:, 2] > -0.5)
    sides = np.where(
        inner, len(SIDE_DIRECTIONS), (normals @ np.array(list(SIDE_DIRECTIONS.values())).T).argmax(axis=1)
    )
    sides[normals[:, 2] < -0.7] = len(SIDE_DIRECTIONS) + 1
    worst = [*SIDE_DIRECTIONS, "inside", "lower"][int(np.bincount(sides[~seen]).argmax())]
    return UnseenSurface(share=float(1 - seen.mean()), side=worst)
