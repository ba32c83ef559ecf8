"""An object's silhouettes, which bound its shape where depth bleeds over an edge or is missing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from reconstruct.fusion.projection import project_to_pixels
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.segmentation.keyframes import Keyframe
from reconstruct.segmentation.votes import MaskVotes

CROP_MARGIN = 0.6  # As a share of the mask's longer side.
MIN_COVERAGE = 0.85  # A mask that covers less of the object's visible surface is only a part of it.
MAX_BLEEDING_VOXELS = 2.0
OCCLUSION_SLACK_M = 0.02  # Another object that lies this little behind a point may still hide it.
NO_OCCLUDER_DEPTH_M = 1e3


@dataclass(frozen=True)
class Silhouette:
    """One object's mask in a crop of one keyframe."""

    intrinsics: np.ndarray
    world_from_camera: np.ndarray
    distances: np.ndarray  # (H, W): the signed distance to the outline in pixels, negative inside.
    depth: np.ndarray  # (H, W): the depth of other objects, behind which the mask says nothing.

    @classmethod
    def from_mask(cls, keyframe: Keyframe, mask: np.ndarray, occluders: np.ndarray) -> Self:
        """Crop a keyframe around `mask`. `occluders` masks the pixels that show other objects."""
        x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
        margin = round(CROP_MARGIN * max(width, height))
        left, top = max(x - margin, 0), max(y - margin, 0)
        crop = np.s_[top : y + height + margin, left : x + width + margin]
        distances = _compute_signed_distances(mask[crop].astype(np.uint8))
        depth = np.where(occluders, keyframe.depth, NO_OCCLUDER_DEPTH_M)[crop].astype(np.float32)
        intrinsics = keyframe.intrinsics - [[0, 0, left], [0, 0, top], [0, 0, 0]]
        return cls(intrinsics, keyframe.world_from_camera, distances, cv2.erode(depth, np.ones((5, 5))))

    def to_convex(self) -> Self:
        """Return the silhouette of the mask's convex hull, for a container whose inside masks leave out."""
        inside = np.zeros(self.distances.shape, np.uint8)
        cv2.fillConvexPoly(inside, cv2.convexHull(cv2.findNonZero((self.distances < 0).astype(np.uint8))), 1)
        return replace(self, distances=_compute_signed_distances(inside))

    def distances_outside(self, points: np.ndarray) -> np.ndarray:
        """Return how far (N, 3) points lie outside the silhouette's cone in meters, or -1 where unknown."""
        x, y, depths, inside = project_to_pixels(points, self)
        known = inside & (self.depth[y, x] > depths + OCCLUSION_SLACK_M)
        return np.where(known, self.distances[y, x] * depths / self.intrinsics[0, 0], -1.0)


def _compute_signed_distances(inside: np.ndarray) -> np.ndarray:
    outward, inward = (cv2.distanceTransform(each, cv2.DIST_L2, 5) for each in (1 - inside, inside))
    return np.where(inside, 0.5 - inward, outward - 0.5).astype(np.float32)


def distance_outside_visual_hull(silhouettes: Sequence[Silhouette], points: np.ndarray) -> np.ndarray:
    """Return how far points lie outside the visual hull. Of three or more silhouettes, one may be wrong."""
    if not silhouettes:
        return np.full(len(points), -1.0)
    distances = np.sort([silhouette.distances_outside(points) for silhouette in silhouettes], axis=0)
    return distances[-1 if len(silhouettes) < 3 else -2]


def extract_silhouettes(
    surface: SceneSurface, labels: np.ndarray, rows: np.ndarray, votes: MaskVotes
) -> list[Silhouette]:
    """Return the silhouette of the cluster `rows` in each view whose masks cover it.

    Args:
        surface: The fused surface.
        labels: The cluster of each vertex, or -1.
        rows: The cluster's vertex indices.
        votes: The masked keyframes.
    """
    label = labels[rows[0]]
    confirmations, found = np.zeros(len(labels)), []
    for view, vertex_labels in zip(votes.views, votes.labels, strict=True):
        clusters = view.keyframe.lookup(labels, -1)
        own_pixels, all_pixels = (
            np.bincount(view.labels[pixels], minlength=len(view.confidences))
            for pixels in (clusters == label, clusters >= 0)
        )
        is_own = own_pixels > 0.5 * all_pixels
        is_own[0] = False
        confirmations[rows] += is_own[vertex_labels[rows].clip(0)]
        if is_own.any():
            found.append((view, clusters, is_own[view.labels]))

    silhouettes = []
    for view, clusters, mask in found:
        keyframe = view.keyframe
        bleeding = MAX_BLEEDING_VOXELS * surface.voxel * keyframe.intrinsics[0, 0] / surface.camera_distance
        near_mask = cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 3) <= bleeding
        confirmed = keyframe.lookup(confirmations, 0) > 0
        missed = confirmed & ~near_mask
        if np.count_nonzero(missed) > (1 - MIN_COVERAGE) * np.count_nonzero(confirmed):
            continue
        # A thin part that other views' masks include, such as a handle, is kept.
        missed = cv2.morphologyEx(missed.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3)))
        mask = mask | (
            (cv2.dilate(missed, np.ones((2 * round(bleeding) + 3,) * 2)) > 0) & (clusters == label)
        )
        others = ((clusters >= 0) & (clusters != label)) | ((view.labels > 0) & (keyframe.depth == 0))
        silhouettes.append(Silhouette.from_mask(keyframe, mask, others & ~mask))
    return silhouettes
