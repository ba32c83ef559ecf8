"""Query the depth frames around one object for free space and for surface that no camera saw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.fusion.visibility import FreeSpace
from reconstruct.scans.depth import measure_depth_gaps
from reconstruct.scene.manifest import UnseenSurface
from reconstruct.segmentation.silhouettes import Silhouette, distance_outside_visual_hull

UNSEEN_SAMPLES = 4000
MAX_SEEN_TOLERANCES = 1.5
MIN_SEEN_COSINE = 0.1
# The scene's x is to the first camera's right, so that camera stood in front.
SIDES = {"front": (0, -1, 0), "back": (0, 1, 0), "left": (-1, 0, 0), "right": (1, 0, 0), "top": (0, 0, 1)}


@dataclass(frozen=True)
class Evidence:
    """The observations that the completed shape of an object must not contradict."""

    free_space: FreeSpace
    silhouettes: list[Silhouette]
    base: float  # The height of what the object stands on.
    tolerance: float  # How far a measured point may lie from the true surface.

    def rules_out(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the (N, 3) points that were seen to be empty, or that lie under the support."""
        outside = distance_outside_visual_hull(self.silhouettes, points) > self.tolerance
        return outside | self.free_space.contains(points) | (points[:, 2] < -2 * self.tolerance)


def measure_unseen_part(body: SurfacePoints, views: Sequence[DepthView], tolerance: float) -> UnseenSurface:
    """Return the fraction of an object's surface that no depth frame saw, and its least-seen side."""
    rows = np.flatnonzero((body.points[:, 2] > body.base_height + body.spacing) | (body.normals[:, 2] > 0))
    rows = np.random.default_rng(0).choice(rows, UNSEEN_SAMPLES)
    points, normals = body.points[rows], body.normals[rows]
    seen = np.zeros(UNSEEN_SAMPLES, bool)
    for view in views:
        to_eye = view.world_from_camera[:3, 3] - points
        facing = np.einsum("ij,ij->i", to_eye, normals) / np.linalg.norm(to_eye, axis=1)
        errors = np.abs(measure_depth_gaps(points, view)[0]) * facing
        seen |= (facing > MIN_SEEN_COSINE) & (errors < MAX_SEEN_TOLERANCES * tolerance)
    if seen.all():
        return UnseenSurface(share=0.0)
    outward = np.einsum("ij,ij->i", normals[:, :2], points[:, :2] - points[:, :2].mean(axis=0))
    inner = (outward < -body.spacing) & (normals[:, 2] > -0.5)
    sides = np.where(inner, len(SIDES), (normals @ np.array(list(SIDES.values())).T).argmax(axis=1))
    sides[normals[:, 2] < -0.7] = len(SIDES) + 1
    worst = [*SIDES, "inside", "lower"][int(np.bincount(sides[~seen]).argmax())]
    return UnseenSurface(share=float(1 - seen.mean()), side=worst)
