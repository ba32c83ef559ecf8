"""Find clear, black and shiny objects, which give little or wrong depth, by triangulating their masks.

A stain or a shadow triangulates to the support's plane and a reflection to below it. Only a mask with real
height in several views is an object.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np

from reconstruct.fusion.projection import project_to_pixels
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.segmentation.candidates import MAX_OBJECT_RANGE
from reconstruct.segmentation.keyframes import Keyframe
from reconstruct.segmentation.mask_selection import MaskedKeyframe
from reconstruct.segmentation.silhouettes import Silhouette

MAX_MASKS_PER_VIEW = 12
MIN_PARALLAX_RAD = np.radians(12)
MAX_CENTER_ERROR = 0.25  # Relative to the mask's size, which is the square root of its area.
MAX_SIZE_RATIO = 1.35
MIN_VIEW_SHARE = 0.4
MIN_CENTER_HEIGHT_M = 0.008
HULL_GRID_CELLS = 40
MIN_VOTE_SHARE = 0.75
MIN_IOU = 0.65  # Between the masks and the projected visual hull.
MIN_IOU_GAIN = 0.15  # Over a flat mark on the support.
MAX_ENCLOSED_SHARE = 0.6  # The support that shows through a ring has parallax too.
MAX_REJECTED_HYPOTHESES = 24


@dataclass(frozen=True)
class DepthlessObject:
    silhouettes: list[Silhouette]
    hull_points: np.ndarray  # (N, 3): the occupied cells of its visual hull.
    cell: float


@dataclass(frozen=True)
class _Sighting:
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
        for pair in ((first, second) for first in first_view for second in second_view):
            center = _triangulate(pair)
            if center is None or np.linalg.norm(center[:2]) > MAX_OBJECT_RANGE * surface.camera_distance:
                continue
            size = np.mean([each.angular_size * np.linalg.norm(center - each.eye) for each in pair])
            matches = (_find_best_match(sightings, center, size) for sightings in by_keyframe.values())
            inliers = [match for match in matches if match is not None]
            if len(inliers) >= min_views:
                hypotheses[tuple(map(id, inliers))] = (size * len(inliers), center, size, inliers)

    found: list[DepthlessObject] = []
    rejected: list[np.ndarray] = []
    for _, center, size, inliers in sorted(hypotheses.values(), key=lambda each: -each[0]):
        taken = any(np.linalg.norm(each.hull_points - center, axis=1).min() < size / 4 for each in found)
        if taken or sum(np.linalg.norm(center - other) < size / 4 for other in rejected) > 1:
            continue
        if verified := _carve_visual_hull(center, size, inliers, occluders):
            found.append(verified)
        else:
            rejected.append(center)
        if len(rejected) >= MAX_REJECTED_HYPOTHESES:
            break
    return found


def _make_sighting(keyframe: Keyframe, mask: np.ndarray) -> _Sighting:
    moments = cv2.moments(mask.astype(np.uint8), binaryImage=True)
    ray = np.linalg.solve(keyframe.intrinsics, (moments["m10"], moments["m01"], moments["m00"]))
    direction = keyframe.world_from_camera[:3, :3] @ ray / np.linalg.norm(ray)
    return _Sighting(keyframe, mask, direction, np.sqrt(moments["m00"]) / keyframe.intrinsics[0, 0])


def _triangulate(pair: tuple[_Sighting, _Sighting]) -> np.ndarray | None:
    """Return the point above the support that both centroids show, if there is one."""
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
    best, least = None, 1.0
    for sighting in sightings:
        offset = center - sighting.eye
        along = offset @ sighting.direction
        miss = np.sqrt(max(offset @ offset - along**2, 0)) / size / MAX_CENTER_ERROR
        mismatch = abs(np.log(max(along, 1e-6) * sighting.angular_size / size)) / np.log(MAX_SIZE_RATIO)
        if (error := np.hypot(miss, mismatch)) < least:
            best, least = sighting, error
    return best


def _carve_visual_hull(
    center: np.ndarray, size: float, sightings: list[_Sighting], occluders: np.ndarray
) -> DepthlessObject | None:
    """Carve the visual hull, and accept it if it stands on the support and explains the masks."""
    if np.median([_measure_enclosure(each, occluders) for each in sightings]) > MAX_ENCLOSED_SHARE:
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
    ious = np.array(
        [[_measure_iou(each, cell, sighting) for each in (points, footprint)] for sighting in sightings]
    )
    solid, flat = np.median(ious, axis=0)
    if solid < MIN_IOU or solid - flat < MIN_IOU_GAIN:
        return None
    silhouettes = [
        Silhouette.from_mask(each.keyframe, each.mask, (each.keyframe.lookup(occluders, 0) > 0) & ~each.mask)
        for each in sightings
    ]
    return DepthlessObject(silhouettes, points, cell)


def _measure_enclosure(sighting: _Sighting, occluders: np.ndarray) -> float:
    """Return the share of a mask's surroundings that shows raised geometry."""
    around = (cv2.dilate(sighting.mask.astype(np.uint8), np.ones((9, 9))) > 0) & ~sighting.mask
    return float(sighting.keyframe.lookup(occluders, 0)[around].mean())


def _measure_iou(points: np.ndarray, cell: float, sighting: _Sighting) -> float:
    x, y, depths, _ = project_to_pixels(points, sighting.keyframe)
    image = np.zeros(sighting.mask.shape, np.uint8)
    image[y, x] = 1
    side = int(np.ceil(cell * sighting.keyframe.intrinsics[0, 0] / depths.mean())) | 1
    drawn = cv2.dilate(image, np.ones((side, side))) > 0
    return np.count_nonzero(drawn & sighting.mask) / np.count_nonzero(drawn | sighting.mask)
