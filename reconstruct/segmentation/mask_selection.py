"""Choose, among SAM's overlapping proposals for one keyframe, those that are whole objects.

An object's outline runs along depth discontinuities and concave creases. The outline of a label or of one
face of a box runs across smooth surface or along convex edges, and a mask of several objects has creases
inside it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.segmentation.candidates import Candidates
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
    """The geometric edges in a crop of a keyframe."""

    def __init__(
        self, keyframe: Keyframe, surface: SceneSurface, candidates: Candidates, crop: tuple[slice, slice]
    ) -> None:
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
        """Return 1 for a mask whose outline and interior are those of a single object, and less otherwise."""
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
    proposals: list[Proposal],
    crop: tuple[slice, slice],
    keyframe: Keyframe,
    surface: SceneSurface,
    candidates: Candidates,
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
    """Replace each mask of flush boxes by its members, which get its score: no edge runs between them."""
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
    area, covered, members = np.count_nonzero(mask), np.zeros_like(mask), []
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
    """Apply non-maximum suppression to the proposals that SAM has some confidence in."""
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
