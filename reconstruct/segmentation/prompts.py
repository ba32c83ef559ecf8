"""Choose where in a keyframe SAM is prompted."""

import cv2
import numpy as np

from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.fusion.footprints import distance_outside_hull
from reconstruct.fusion.projection import project_to_pixels
from reconstruct.fusion.scene_surface import SceneSurface, group_by_label
from reconstruct.segmentation.candidates import MAX_OBJECT_RANGE, Candidates
from reconstruct.segmentation.keyframes import Keyframe

MAX_PATCHES = 20
MAX_SINGLE_POINTS = 24
MAX_ANOMALIES = 5
MAX_OVERHANG = 0.1  # How far beyond the support a prompted patch may lie, in camera distances.
POINTS_PER_PATCH = 4
MIN_REGION_PIXELS = 60
MIN_POINT_SPACING_VOXELS = 8
MIN_ANOMALY_CONTRAST = 14  # In levels out of 255.
CROP_MARGIN = 0.15  # As a share of the longer side of the prompted region.
MIN_CROP_PIXELS = 240

Crop = tuple[slice, slice]


def choose_prompts(
    keyframe: Keyframe, surface: SceneSurface, candidates: Candidates, random: np.random.Generator
) -> tuple[list[np.ndarray], Crop]:
    """Return point prompts as (N, 2) arrays of (x, y), and the part of the image that they are about.

    Several points on one convex patch make SAM mask a whole object, and not a label on it. Single points find
    objects whose faces are flush. Spots on the support that differ from it in color or depth may be clear
    objects.
    """
    patches = keyframe.lookup(candidates.patches, -1)
    regions = [_to_mask(rows, patches.shape) for rows in group_by_label(patches.ravel(), MIN_REGION_PIXELS)]
    regions = [region for region in regions if _is_in_workspace(region, keyframe, surface)]
    regions = sorted(regions, key=_rank_region, reverse=True)[:MAX_PATCHES]
    prompts = [_spread_points(_find_interior(region), POINTS_PER_PATCH, 0, random) for region in regions]
    if regions:
        spacing = (
            MIN_POINT_SPACING_VOXELS * surface.voxel * keyframe.intrinsics[0, 0] / surface.camera_distance
        )
        interiors = np.any([_find_interior(region) for region in regions], axis=0)
        prompts += list(_spread_points(interiors, MAX_SINGLE_POINTS, spacing, random)[:, None])
    columns = [_prompt_column_beneath(region, keyframe, surface) for region in regions]
    prompts += [column for column in columns if column is not None][:MAX_ANOMALIES]
    anomalies = _find_anomalies(keyframe, surface, candidates)
    prompts += [
        _spread_points(_find_interior(region), count, 0, random) for region in anomalies for count in (1, 3)
    ]
    prompted = np.any([np.zeros(patches.shape, bool), *regions, *anomalies], axis=0)
    for prompt in prompts:
        prompted[prompt[:, 1], prompt[:, 0]] = True
    return prompts, _crop_around(prompted)


def _is_in_workspace(region: np.ndarray, keyframe: Keyframe, surface: SceneSurface) -> bool:
    """Return whether a region lies over or near the support, and is not a wall that leaves the image."""
    middle = np.median(surface.vertices[keyframe.vertex_ids[region], :2], axis=0)
    overhang = distance_outside_hull(surface.support_hull, middle[None])[0] / surface.camera_distance
    near_origin = np.linalg.norm(middle) < 0.5 * surface.camera_distance
    return bool(near_origin or (overhang < MAX_OVERHANG and _measure_border_share(region) < 0.25))


def _prompt_column_beneath(
    region: np.ndarray, keyframe: Keyframe, surface: SceneSurface
) -> np.ndarray | None:
    """Return pixels from a patch down to the support, if it floats, as the lid of a clear jar does."""
    top = np.median(surface.vertices[keyframe.vertex_ids[region]], axis=0)
    x, y, _, inside = project_to_pixels(top * np.array([(1, 1, 0.9), (1, 1, 0.5), (1, 1, 0.1)]), keyframe)
    below = keyframe.vertex_ids[y[1], x[1]]
    floats = inside.all() and (below < 0 or surface.vertices[below, 2] < 0.2 * top[2])
    return np.column_stack([x, y]) if floats else None


def _find_anomalies(keyframe: Keyframe, surface: SceneSurface, candidates: Candidates) -> list[np.ndarray]:
    """Return the compact regions in front of the support where color or depth is not the support's."""
    height, width = keyframe.depth.shape
    on_support = keyframe.lookup(surface.support, False).astype(bool)
    if on_support.sum() < MIN_REGION_PIXELS:
        return []
    eye = keyframe.world_from_camera[:3, 3]
    directions = make_pixel_rays(keyframe.intrinsics, (height, width)) @ keyframe.world_from_camera[:3, :3].T
    plane_depth = eye[2] / np.maximum(-directions[..., 2], 1e-3)
    ranges = np.linalg.norm(eye[:2] + plane_depth[..., None] * directions[..., :2], axis=2)
    table = np.zeros((height, width), np.uint8)
    cv2.fillConvexPoly(table, cv2.convexHull(cv2.findNonZero(on_support.astype(np.uint8))), 1)
    explained = cv2.dilate(keyframe.lookup(candidates.mask, False).astype(np.uint8), np.ones((9, 9)))
    searched = (cv2.erode(table, np.ones((21, 21))) > explained) & (
        ranges < MAX_OBJECT_RANGE * surface.camera_distance
    )

    small = cv2.resize(keyframe.color, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    usual = cv2.resize(cv2.medianBlur(small, 31), (width, height))
    contrast = cv2.absdiff(cv2.blur(keyframe.color, (3, 3)), usual).max(axis=2)
    threshold = max(MIN_ANOMALY_CONTRAST, 4 * np.median(contrast[on_support]))
    wrong_depth = np.abs(keyframe.sensor_depth - plane_depth) > 6 * surface.tolerance
    wrong_depth = cv2.morphologyEx(wrong_depth.astype(np.uint8), cv2.MORPH_OPEN, np.ones((7, 7))) > 0
    odd = (searched & ((contrast > threshold) | wrong_depth)).astype(np.uint8)
    labels = cv2.connectedComponents(cv2.morphologyEx(odd, cv2.MORPH_CLOSE, np.ones((9, 9))))[1] - 1
    regions = [_to_mask(rows, labels.shape) for rows in group_by_label(labels.ravel(), 2 * MIN_REGION_PIXELS)]
    regions = [region for region in regions if _measure_border_share(region) == 0]
    return sorted(regions, key=_rank_region, reverse=True)[:MAX_ANOMALIES]


def _to_mask(flat_indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, bool)
    mask.flat[flat_indices] = True
    return mask


def _rank_region(region: np.ndarray) -> float:
    """Rank a region by its size and its nearness to the middle of the image."""
    pixels = np.argwhere(region)
    offset = pixels.mean(axis=0) / region.shape - 0.5
    return float(np.sqrt(len(pixels)) * np.exp(-8 * offset @ offset))


def _measure_border_share(region: np.ndarray) -> float:
    """Return the share of a region's perimeter, taken as a square's, that lies on the image's border."""
    touching = region[[2, -3]].sum() + region[:, [2, -3]].sum()
    return float(touching / np.sqrt(region.sum()) / 4)


def _find_interior(region: np.ndarray) -> np.ndarray:
    distances = cv2.distanceTransform(region.astype(np.uint8), cv2.DIST_L2, 3)
    return distances >= min(0.5 * distances.max(), 7)


def _spread_points(region: np.ndarray, count: int, spacing: float, random: np.random.Generator) -> np.ndarray:
    """Sample up to `count` pixels by farthest-point sampling, at least `spacing` apart."""
    pixels = np.argwhere(region)[:, ::-1]
    pixels = pixels[random.permutation(len(pixels))[: 12 * count]]
    distances, chosen = np.full(len(pixels), np.inf), list[np.ndarray]()
    while len(chosen) < count and distances.max() >= spacing:
        chosen.append(pixels[distances.argmax()])
        distances = np.minimum(distances, np.linalg.norm(pixels - chosen[-1], axis=1))
    return np.array(chosen)


def _crop_around(region: np.ndarray) -> Crop:
    x, y, width, height = cv2.boundingRect(region.astype(np.uint8))
    side = max((1 + 2 * CROP_MARGIN) * max(width, height), MIN_CROP_PIXELS)

    def span(start: int, length: int, limit: int) -> slice:
        size = min(round(side), limit)
        first = int(np.clip(start + (length - size) // 2, 0, limit - size))
        return slice(first, first + size)

    return span(y, height, region.shape[0]), span(x, width, region.shape[1])
