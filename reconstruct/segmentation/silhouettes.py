"""Silhouettes and visual hulls, which bound an object's shape where depth bleeds or is missing.

Clear, black and shiny objects give little or wrong depth, so they are found by triangulating their masks. A
stain or a shadow triangulates to the support's plane, and a reflection to below it. Only a mask that has
height in several views is an object.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Self

import cv2
import numpy as np

from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.fusion.visibility import project_to_pixels
from reconstruct.segmentation.candidates import MAX_OBJECT_RANGE
from reconstruct.segmentation.keyframes import Keyframe
from reconstruct.segmentation.lifting import MaskVotes
from reconstruct.segmentation.sam_masks import MaskedKeyframe

CROP_MARGIN = 0.6  # The margin around a mask, as a share of its longer side.
MIN_COVERAGE = 0.85  # A mask that covers less of the object's visible surface is only a part of it.
MAX_BLEEDING_VOXELS = 2.0
OCCLUSION_SLACK_M = 0.02  # Another object that lies this little behind a point may still hide it.
NO_OCCLUDER_DEPTH_M = 1e3

MAX_MASKS_PER_VIEW = 12
MIN_PARALLAX_RAD = np.radians(12)
MAX_CENTER_ERROR = 0.25  # How far a ray may miss the center, over the square root of the mask's area.
MAX_SIZE_RATIO = 1.35
MIN_VIEW_SHARE = 0.4
MIN_CENTER_HEIGHT_M = 0.008
HULL_GRID_CELLS = 40
MIN_VOTE_SHARE = 0.75
MIN_IOU = 0.65  # The least IoU between the masks and the projected visual hull.
MIN_IOU_GAIN = 0.15  # The visual hull's IoU must exceed that of a flat mark on the support by this much.
MAX_ENCLOSED_SHARE = 0.6  # A more enclosed mask may be the support seen through a ring, which has parallax.
MAX_REJECTED_HYPOTHESES = 24


@dataclass(frozen=True)
class Silhouette:
    """One object's mask in a crop of one keyframe."""

    intrinsics: np.ndarray
    world_from_camera: np.ndarray
    distances: np.ndarray  # (H, W): the signed distance to the outline in pixels, negative inside.
    depth: np.ndarray  # (H, W): the depth of other objects, behind which the mask says nothing.

    @classmethod
    def from_mask(cls, keyframe: Keyframe, mask: np.ndarray, occluders: np.ndarray) -> Self:
        """Make the silhouette of `mask` in a crop of a keyframe. `occluders` masks other objects' pixels."""
        x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
        margin = round(CROP_MARGIN * max(width, height))
        left, top = max(x - margin, 0), max(y - margin, 0)
        crop = np.s_[top : y + height + margin, left : x + width + margin]
        distances = _compute_signed_distances(mask[crop].astype(np.uint8))
        depth = np.where(occluders, keyframe.depth, NO_OCCLUDER_DEPTH_M)[crop].astype(np.float32)
        intrinsics = keyframe.intrinsics - [[0, 0, left], [0, 0, top], [0, 0, 0]]
        return cls(intrinsics, keyframe.world_from_camera, distances, cv2.erode(depth, np.ones((5, 5))))

    def to_convex(self) -> Self:
        """Return the convex hull of this silhouette. Masks often leave out the inside of a container."""
        inside = np.zeros(self.distances.shape, np.uint8)
        cv2.fillConvexPoly(inside, cv2.convexHull(cv2.findNonZero((self.distances < 0).astype(np.uint8))), 1)
        return replace(self, distances=_compute_signed_distances(inside))

    def distances_outside(self, points: np.ndarray) -> np.ndarray:
        """Return how far (N, 3) points lie outside the silhouette's cone in meters, or -1 where unknown."""
        x, y, depths, inside = project_to_pixels(points, self)
        known = inside & (self.depth[y, x] > depths + OCCLUSION_SLACK_M)
        return np.where(known, self.distances[y, x] * depths / self.intrinsics[0, 0], -1.0)


def _compute_signed_distances(inside: np.ndarray) -> np.ndarray:
    outward, inward = (cv2.distanceTransform(image, cv2.DIST_L2, 5) for image in (1 - inside, inside))
    return np.where(inside, 0.5 - inward, outward - 0.5).astype(np.float32)


def distance_outside_visual_hull(silhouettes: Sequence[Silhouette], points: np.ndarray) -> np.ndarray:
    """Return how far points lie outside the visual hull, ignoring the worst of three or more silhouettes."""
    if not silhouettes:
        return np.full(len(points), -1.0)
    distances = np.sort([silhouette.distances_outside(points) for silhouette in silhouettes], axis=0)
    return distances[-1 if len(silhouettes) < 3 else -2]


def extract_silhouettes(
    surface: SceneSurface, labels: np.ndarray, rows: np.ndarray, votes: MaskVotes
) -> list[Silhouette]:
    """Return a cluster's silhouette in each view whose masks cover it.

    `labels` has the cluster of each vertex or -1, and `rows` has the vertex indices of this cluster.
    """
    label = labels[rows[0]]
    confirmations = np.zeros(len(labels))
    masked_views = []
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
            masked_views.append((view, clusters, is_own[view.labels]))

    silhouettes = []
    for view, clusters, mask in masked_views:
        keyframe = view.keyframe
        bleeding = MAX_BLEEDING_VOXELS * surface.voxel * keyframe.intrinsics[0, 0] / surface.camera_distance
        near_mask = cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 3) <= bleeding
        confirmed = keyframe.lookup(confirmations, 0) > 0
        missed = confirmed & ~near_mask
        if np.count_nonzero(missed) > (1 - MIN_COVERAGE) * np.count_nonzero(confirmed):
            continue
        # A thin part that other views' masks include, such as a handle, is kept.
        missed = cv2.morphologyEx(missed.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3)))
        near_missed = cv2.dilate(missed, np.ones((2 * round(bleeding) + 3,) * 2)) > 0
        mask = mask | (near_missed & (clusters == label))
        others = ((clusters >= 0) & (clusters != label)) | ((view.labels > 0) & (keyframe.depth == 0))
        silhouettes.append(Silhouette.from_mask(keyframe, mask, others & ~mask))
    return silhouettes


@dataclass(frozen=True)
class DepthlessObject:
    """An object that the masks show and the depth does not, such as a glass."""

    silhouettes: list[Silhouette]
    hull_points: np.ndarray  # (N, 3): the occupied cells of its visual hull.
    cell: float


@dataclass(frozen=True)
class _Sighting:
    """One mask in one keyframe that may show a depthless object."""

    keyframe: Keyframe
    mask: np.ndarray
    direction: np.ndarray  # The unit ray through the mask's centroid.
    angular_size: float

    @property
    def eye(self) -> np.ndarray:
        return self.keyframe.world_from_camera[:3, 3]


def find_depthless_objects(
    surface: SceneSurface, views: Sequence[MaskedKeyframe], occluders: np.ndarray
) -> list[DepthlessObject]:
    """Return the objects that the masks show and the fused surface does not.

    `occluders` is a (V,) mask of the vertices that may hide a part of such an object.
    """
    by_keyframe: dict[int, list[_Sighting]] = {}
    for view in views:
        sightings = [_make_sighting(view.keyframe, mask) for mask in view.depthless[:MAX_MASKS_PER_VIEW]]
        by_keyframe.setdefault(id(view.keyframe), []).extend(sightings)
    min_views = max(2, round(MIN_VIEW_SHARE * len(by_keyframe)))
    hypotheses = {}
    for first_view, second_view in combinations(by_keyframe.values(), 2):
        for pair in product(first_view, second_view):
            center = _triangulate(pair)
            if center is None or np.linalg.norm(center[:2]) > MAX_OBJECT_RANGE * surface.camera_distance:
                continue
            size = np.mean([seen.angular_size * np.linalg.norm(center - seen.eye) for seen in pair])
            matches = (_find_best_match(sightings, center, size) for sightings in by_keyframe.values())
            inliers = [match for match in matches if match is not None]
            if len(inliers) >= min_views:
                hypotheses[tuple(map(id, inliers))] = (size * len(inliers), center, size, inliers)

    objects: list[DepthlessObject] = []
    rejected: list[np.ndarray] = []
    for _, center, size, inliers in sorted(hypotheses.values(), key=lambda entry: -entry[0]):
        taken = any(np.linalg.norm(hull.hull_points - center, axis=1).min() < size / 4 for hull in objects)
        if taken or sum(np.linalg.norm(center - other) < size / 4 for other in rejected) > 1:
            continue
        if verified := _carve_visual_hull(center, size, inliers, occluders):
            objects.append(verified)
        else:
            rejected.append(center)
        if len(rejected) >= MAX_REJECTED_HYPOTHESES:
            break
    return objects


def _make_sighting(keyframe: Keyframe, mask: np.ndarray) -> _Sighting:
    moments = cv2.moments(mask.astype(np.uint8), binaryImage=True)
    ray = np.linalg.solve(keyframe.intrinsics, (moments["m10"], moments["m01"], moments["m00"]))
    direction = keyframe.world_from_camera[:3, :3] @ ray / np.linalg.norm(ray)
    return _Sighting(keyframe, mask, direction, np.sqrt(moments["m00"]) / keyframe.intrinsics[0, 0])


def _triangulate(pair: tuple[_Sighting, _Sighting]) -> np.ndarray | None:
    """Triangulate two masks' centroids. Return None unless their rays meet above the support."""
    first, second = pair
    cosine, baseline = first.direction @ second.direction, second.eye - first.eye
    if abs(cosine) > np.cos(MIN_PARALLAX_RAD):
        return None
    along = np.array([[1, -cosine], [cosine, -1]]) @ (baseline @ first.direction, baseline @ second.direction)
    along /= 1 - cosine**2
    points = first.eye + along[0] * first.direction, second.eye + along[1] * second.direction
    center = (points[0] + points[1]) / 2
    meet = np.linalg.norm(points[0] - points[1]) < 2 * MAX_CENTER_ERROR * along[0] * first.angular_size
    return center if meet and along.min() > 0 and center[2] > MIN_CENTER_HEIGHT_M else None


def _find_best_match(sightings: list[_Sighting], center: np.ndarray, size: float) -> _Sighting | None:
    """Return the mask of one view that best fits an object of `size` meters at `center`."""
    best, best_error = None, 1.0
    for sighting in sightings:
        offset = center - sighting.eye
        along = offset @ sighting.direction
        miss = np.sqrt(max(offset @ offset - along**2, 0)) / size / MAX_CENTER_ERROR
        mismatch = abs(np.log(max(along, 1e-6) * sighting.angular_size / size)) / np.log(MAX_SIZE_RATIO)
        if (error := np.hypot(miss, mismatch)) < best_error:
            best, best_error = sighting, error
    return best


def _carve_visual_hull(
    center: np.ndarray, size: float, sightings: list[_Sighting], occluders: np.ndarray
) -> DepthlessObject | None:
    """Carve a depthless object's visual hull. Return None unless it is on the support and fits the masks."""
    if np.median([_measure_enclosure(seen, occluders) for seen in sightings]) > MAX_ENCLOSED_SHARE:
        return None
    reach = max(2 * size, 1.3 * center[2])
    cell = 2 * reach / HULL_GRID_CELLS
    points = (np.indices((HULL_GRID_CELLS,) * 3).reshape(3, -1).T + 0.5) * cell + (*(center[:2] - reach), 0)
    votes = np.zeros(len(points))
    for sighting in sightings:
        x, y, _, inside = project_to_pixels(points, sighting.keyframe)
        votes += inside & sighting.mask[y, x]
    points = points[votes > MIN_VOTE_SHARE * len(sightings)]
    if len(points) < HULL_GRID_CELLS or points[:, 2].min() > 2 * cell:
        return None
    footprint = points[points[:, 2] < points[:, 2].min() + cell / 2] * (1, 1, 0)
    solid = np.median([_measure_iou(points, cell, sighting) for sighting in sightings])
    flat = np.median([_measure_iou(footprint, cell, sighting) for sighting in sightings])
    if solid < MIN_IOU or solid - flat < MIN_IOU_GAIN:
        return None
    silhouettes = [
        Silhouette.from_mask(seen.keyframe, seen.mask, (seen.keyframe.lookup(occluders, 0) > 0) & ~seen.mask)
        for seen in sightings
    ]
    return DepthlessObject(silhouettes, points, cell)


def _measure_enclosure(sighting: _Sighting, occluders: np.ndarray) -> float:
    """Return the fraction of the pixels just outside a mask that show geometry above the support."""
    around = (cv2.dilate(sighting.mask.astype(np.uint8), np.ones((9, 9))) > 0) & ~sighting.mask
    return float(sighting.keyframe.lookup(occluders, 0)[around].mean())


def _measure_iou(points: np.ndarray, cell: float, sighting: _Sighting) -> float:
    x, y, depths, _ = project_to_pixels(points, sighting.keyframe)
    image = np.zeros(sighting.mask.shape, np.uint8)
    image[y, x] = 1
    side = int(np.ceil(cell * sighting.keyframe.intrinsics[0, 0] / depths.mean())) | 1
    projected = cv2.dilate(image, np.ones((side, side))) > 0
    return np.count_nonzero(projected & sighting.mask) / np.count_nonzero(projected | sighting.mask)
