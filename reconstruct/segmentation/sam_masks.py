"""Choose SAM's point prompts in a keyframe, and select the proposed masks that are whole objects.

An object's outline runs along depth discontinuities and concave creases. The outline of a label or of one
face of a box runs across smooth surface or along convex edges, and a mask of several objects has creases
inside it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.fusion.footprints import distance_outside_hull
from reconstruct.fusion.scene_surface import SceneSurface, group_by_label
from reconstruct.fusion.visibility import project_to_pixels
from reconstruct.segmentation.candidates import MAX_OBJECT_RANGE, Candidates
from reconstruct.segmentation.creases import MIN_CREASE_CONCAVITY, colors_differ, has_flat_faces
from reconstruct.segmentation.keyframes import Keyframe
from reconstruct.segmentation.sam import Proposal

MIN_MASK_PIXELS = 80
MIN_PREDICTED_IOU, MIN_STABILITY = 0.3, 0.5
MAX_DUPLICATE_IOU = 0.92
EDGE_REACH_VOXELS = 2.0  # How far a mask's outline may lie from a geometric edge.
JUMP_VOXELS = 3.0
MIN_GEOMETRY_SHARE = 0.5  # A mask with less raised surface in it may be a clear object, or a flat mark.
MAX_OVERLAP = 0.2
MIN_SCORE = 0.3
MIN_TILED_SHARE = 0.88
MIN_MEMBER_QUALITY, MIN_MEMBER_SCORE = 0.92, 0.62
SMOOTH_PENALTY, CONVEX_PENALTY, INNER_EDGE_PENALTY, SUPPORT_PENALTY = 1.0, 2.0, 0.6, 0.5
MIN_DEPTHLESS_IOU, MIN_DEPTHLESS_STABILITY, MAX_DEPTHLESS_AREA = 0.6, 0.75, 0.2

MAX_PATCHES = 20
MAX_SINGLE_POINTS = 24
MAX_ANOMALIES = 5
MAX_OVERHANG = 0.1  # How far beyond the support a prompted patch may lie, in camera distances.
POINTS_PER_PATCH = 4
MIN_REGION_PIXELS = 60
MIN_POINT_SPACING_VOXELS = 8
MIN_ANOMALY_CONTRAST = 14  # The least contrast of an anomaly on the support, in levels out of 255.
CROP_MARGIN = 0.15  # The margin around the prompted region, as a share of its longer side.
MIN_CROP_PIXELS = 240

Crop = tuple[slice, slice]


def choose_prompts(
    keyframe: Keyframe, surface: SceneSurface, candidates: Candidates, random: np.random.Generator
) -> tuple[list[np.ndarray], Crop]:
    """Return point prompts as (N, 2) arrays of (x, y), and the crop of the image that contains them.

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
        focal_length = keyframe.intrinsics[0, 0]
        spacing = MIN_POINT_SPACING_VOXELS * surface.voxel * focal_length / surface.camera_distance
        interiors = np.any([_find_interior(region) for region in regions], axis=0)
        prompts += list(_spread_points(interiors, MAX_SINGLE_POINTS, spacing, random)[:, None])
    columns = [_prompt_beneath(region, keyframe, surface) for region in regions]
    prompts += [column for column in columns if column is not None][:MAX_ANOMALIES]
    anomalies = _find_anomalies(keyframe, surface, candidates)
    for region in anomalies:
        prompts += [_spread_points(_find_interior(region), count, 0, random) for count in (1, 3)]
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


def _prompt_beneath(region: np.ndarray, keyframe: Keyframe, surface: SceneSurface) -> np.ndarray | None:
    """Return three prompt pixels below a patch that seems to float, as a clear jar's lid does, or None."""
    top = np.median(surface.vertices[keyframe.vertex_ids[region]], axis=0)
    x, y, _, inside = project_to_pixels(top * np.array([(1, 1, 0.9), (1, 1, 0.5), (1, 1, 0.1)]), keyframe)
    below = keyframe.vertex_ids[y[1], x[1]]
    floats = inside.all() and (below < 0 or surface.vertices[below, 2] < 0.2 * top[2])
    return np.column_stack([x, y]) if floats else None


def _find_anomalies(keyframe: Keyframe, surface: SceneSurface, candidates: Candidates) -> list[np.ndarray]:
    """Return masks of the spots on the support whose color or depth is unusual, as with a clear object."""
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
    searched = cv2.erode(table, np.ones((21, 21))) > explained
    searched &= ranges < MAX_OBJECT_RANGE * surface.camera_distance

    small = cv2.resize(keyframe.color, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    local_median = cv2.resize(cv2.medianBlur(small, 31), (width, height))
    contrast = cv2.absdiff(cv2.blur(keyframe.color, (3, 3)), local_median).max(axis=2)
    threshold = max(MIN_ANOMALY_CONTRAST, 4 * np.median(contrast[on_support]))
    wrong_depth = np.abs(keyframe.sensor_depth - plane_depth) > 6 * surface.tolerance
    wrong_depth = cv2.morphologyEx(wrong_depth.astype(np.uint8), cv2.MORPH_OPEN, np.ones((7, 7))) > 0
    anomalous = (searched & ((contrast > threshold) | wrong_depth)).astype(np.uint8)
    labels = cv2.connectedComponents(cv2.morphologyEx(anomalous, cv2.MORPH_CLOSE, np.ones((9, 9))))[1] - 1
    regions = [_to_mask(rows, labels.shape) for rows in group_by_label(labels.ravel(), 2 * MIN_REGION_PIXELS)]
    regions = [region for region in regions if _measure_border_share(region) == 0]
    return sorted(regions, key=_rank_region, reverse=True)[:MAX_ANOMALIES]


def _to_mask(flat_indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, bool)
    mask.flat[flat_indices] = True
    return mask


def _rank_region(region: np.ndarray) -> float:
    """Return an image region's priority for prompting, higher if it is large and near the image center."""
    pixels = np.argwhere(region)
    offset = pixels.mean(axis=0) / region.shape - 0.5
    return float(np.sqrt(len(pixels)) * np.exp(-8 * offset @ offset))


def _measure_border_share(region: np.ndarray) -> float:
    """Return the approximate share of a region's perimeter that lies on the image border."""
    touching = region[[2, -3]].sum() + region[:, [2, -3]].sum()
    return float(touching / np.sqrt(region.sum()) / 4)


def _find_interior(region: np.ndarray) -> np.ndarray:
    distances = cv2.distanceTransform(region.astype(np.uint8), cv2.DIST_L2, 3)
    return distances >= min(0.5 * distances.max(), 7)


def _spread_points(region: np.ndarray, count: int, spacing: float, random: np.random.Generator) -> np.ndarray:
    """Sample up to `count` pixels by farthest-point sampling, at least `spacing` apart."""
    pixels = np.argwhere(region)[:, ::-1]
    pixels = pixels[random.permutation(len(pixels))[: 12 * count]]
    distances = np.full(len(pixels), np.inf)
    chosen = list[np.ndarray]()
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


@dataclass(frozen=True)
class MaskedKeyframe:
    keyframe: Keyframe
    labels: np.ndarray  # (H, W): 1 and up for each object, and 0 where no mask was chosen.
    confidences: np.ndarray  # One for each label from 0, in [0, 1].
    depthless: list[np.ndarray]  # (H, W) masks that the raised surface does not explain. They may overlap.


class _ScoredMask(NamedTuple):
    score: float  # SAM's quality times the agreement with the geometry.
    quality: float
    mask: np.ndarray


class _Edges:
    """The depth discontinuities and creases in a crop of a keyframe, against which masks are scored."""

    def __init__(self, keyframe: Keyframe, surface: SceneSurface, candidates: Candidates, crop: Crop) -> None:
        depth = keyframe.depth[crop]
        concavity = keyframe.lookup(surface.concavity, 0)[crop]
        self.raised = keyframe.lookup(candidates.mask, False)[crop].astype(bool)
        self._background_regions = cv2.connectedComponents((~self.raised & (depth > 0)).astype(np.uint8))[1]
        pixels_per_voxel = surface.voxel * keyframe.intrinsics[0, 0] / surface.camera_distance
        radius = max(round(EDGE_REACH_VOXELS * pixels_per_voxel), 3)
        self._disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
        span = cv2.dilate(depth, np.ones((3, 3))) - cv2.erode(np.where(depth > 0, depth, 99), np.ones((3, 3)))
        jumps = span > JUMP_VOXELS * surface.voxel + 6 * depth / keyframe.intrinsics[0, 0]
        self.edges = self.raised & (jumps | (concavity > MIN_CREASE_CONCAVITY))
        self.near_edge = cv2.dilate((self.edges | ~self.raised).astype(np.uint8), self._disc) > 0
        self.convex = cv2.dilate((concavity < -MIN_CREASE_CONCAVITY).astype(np.uint8), np.ones((5, 5))) > 0
        self._edge_width = max(2 * pixels_per_voxel, 2)

    def score(self, mask: np.ndarray) -> float:
        """Score a mask, at most 1, by whether geometric edges follow its outline and avoid its interior."""
        image = mask.astype(np.uint8)
        outline = image > cv2.erode(image, np.ones((3, 3)))
        length = max(int(np.count_nonzero(outline)), 1)
        unsupported = outline & ~self.near_edge
        convex = np.count_nonzero(unsupported & self.convex) / length
        smooth = np.count_nonzero(unsupported) / length - convex
        interior = cv2.erode(image, self._disc) > 0
        inner_edges = np.count_nonzero(interior & self.edges) / self._edge_width / length
        # The support may show through a ring, or be the floor of a thin bowl.
        outer = np.unique(self._background_regions[outline])
        leaked = np.isin(self._background_regions[interior], outer[outer > 0])
        background = np.count_nonzero(leaked) / np.count_nonzero(mask)
        penalty = SMOOTH_PENALTY * smooth + CONVEX_PENALTY * convex
        return 1 - penalty - INNER_EDGE_PENALTY * inner_edges - SUPPORT_PENALTY * background


def select_masks(
    proposals: list[Proposal], crop: Crop, keyframe: Keyframe, surface: SceneSurface, candidates: Candidates
) -> MaskedKeyframe:
    """Greedily choose the best-scoring masks that do not overlap. The proposals cover only `crop`."""
    edges = _Edges(keyframe, surface, candidates, crop)
    scored, depthless = [], []
    for proposal in _drop_duplicates(proposals):
        mask = _clean_mask(proposal.mask)
        if np.count_nonzero(mask) < MIN_MASK_PIXELS:
            continue
        if edges.raised[mask].mean() >= MIN_GEOMETRY_SHARE:
            quality = np.sqrt(proposal.predicted_iou * proposal.stability)
            scored.append(_ScoredMask(edges.score(mask) * quality, quality, mask))
        elif _could_be_depthless_object(proposal, keyframe):
            depthless.append(np.zeros(keyframe.depth.shape, bool))
            depthless[-1][crop] = mask

    scored = _split_groups(scored, surface.normals[keyframe.vertex_ids[crop]], keyframe.color[crop])
    labels, confidences = np.zeros(keyframe.depth.shape, np.int32), [0.0]
    for score, quality, mask in sorted(scored, key=lambda entry: -entry.score):
        remainder = mask & (labels[crop] == 0)
        if np.count_nonzero(remainder) < (1 - MAX_OVERLAP) * np.count_nonzero(mask):
            # What is left of a container without its contents can be an object too.
            remainder = cv2.morphologyEx(remainder.astype(np.uint8), cv2.MORPH_OPEN, np.ones((5, 5))) > 0
            if np.count_nonzero(remainder & edges.raised) < 3 * MIN_MASK_PIXELS:
                continue
            score = min(score, edges.score(remainder) * quality)
        if score > MIN_SCORE:
            labels[crop][remainder] = len(confidences)
            confidences.append(score)
    return MaskedKeyframe(keyframe, labels, np.array(confidences), depthless)


def _split_groups(scored: list[_ScoredMask], normals: np.ndarray, color: np.ndarray) -> list[_ScoredMask]:
    """Return the masks with each mask of several flush boxes replaced by the boxes' own masks.

    Each box's mask inherits the group's score, because no geometric edge runs between flush boxes.
    """
    scored = sorted(scored, key=lambda entry: -entry.score)
    scores = {index: entry.score for index, entry in enumerate(scored)}
    for index, entry in enumerate(scored):
        if members := _find_members(entry.mask, scored, normals, color):
            scores.pop(index, None)
            scores |= {member: max(scores[member], entry.score) for member in members if member in scores}
    return [scored[index]._replace(score=score) for index, score in scores.items()]


def _find_members(
    mask: np.ndarray, scored: list[_ScoredMask], normals: np.ndarray, color: np.ndarray
) -> list[int]:
    """Return the indices of confident, object-like masks of different colors that tile `mask`, if any do.

    On a curved surface such masks are the parts of one object, so `mask` must have flat faces.
    """
    area = np.count_nonzero(mask)
    covered = np.zeros_like(mask)
    members = []
    for index, (score, quality, member) in enumerate(scored):
        size = np.count_nonzero(member)
        is_good = quality > MIN_MEMBER_QUALITY and score > MIN_MEMBER_SCORE and 0.15 < size / area < 0.8
        if is_good and np.count_nonzero(member & mask & ~covered) > 0.9 * size:
            covered |= member
            members.append(index)
    if np.count_nonzero(covered & mask) < MIN_TILED_SHARE * area or not has_flat_faces(normals[mask]):
        return []
    return members if colors_differ(*(color[scored[index].mask] / 255 for index in members[:2])) else []


def _drop_duplicates(proposals: list[Proposal]) -> list[Proposal]:
    """Return SAM's proposals after a confidence threshold and non-maximum suppression."""
    usable = [p for p in proposals if p.predicted_iou > MIN_PREDICTED_IOU and p.stability > MIN_STABILITY]
    usable.sort(key=lambda proposal: -proposal.predicted_iou * proposal.stability)
    if not usable:
        return []
    samples = np.array([proposal.mask[::2, ::2].ravel() for proposal in usable], np.float32)
    shared = samples @ samples.T
    ious = shared / np.maximum(shared.diagonal() + shared.diagonal()[:, None] - shared, 1)
    kept: list[int] = []
    for index in range(len(usable)):
        if not (ious[index, kept] > MAX_DUPLICATE_IOU).any():
            kept.append(index)
    return [usable[index] for index in kept]


def _clean_mask(mask: np.ndarray) -> np.ndarray:
    """Remove the small islands of a mask, and fill its small holes."""
    min_area = 0.03 * np.count_nonzero(mask)
    for _ in range(2):
        _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
        large = stats[:, cv2.CC_STAT_AREA] >= min_area
        large[0] = False
        mask = ~large[labels.astype(int)]
    return mask


def _could_be_depthless_object(proposal: Proposal, keyframe: Keyframe) -> bool:
    confident = proposal.predicted_iou > MIN_DEPTHLESS_IOU and proposal.stability > MIN_DEPTHLESS_STABILITY
    cut_off = proposal.mask[[0, -1]].any() or proposal.mask[:, [0, -1]].any()
    return confident and not cut_off and proposal.mask.sum() < MAX_DEPTHLESS_AREA * keyframe.depth.size
