"""Segment what a user points at with SAM 2.1, and track each candidate mask through several views."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np
from scipy.spatial import KDTree

from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface
from reconstruct.fusion.visibility import project_to_pixels
from reconstruct.segmentation.keyframes import Keyframe
from reconstruct.segmentation.sam import Proposal, Sam
from reconstruct.segmentation.sam_masks import MaskedKeyframe
from reconstruct.segmentation.silhouettes import DepthlessObject, Silhouette, find_depthless_objects

MIN_CROP_PIXELS = 192
CROP_SIZE_RATIO = 3.0  # The side of SAM's crop, over the object's longer side in the image.
PROMPT_POINTS = 3
VISIBILITY_TOLERANCE_VOXELS = 2.0
MIN_VIEW_IOU = 0.5  # A mask that agrees less with the votes so far shows something else.
MIN_SILHOUETTE_COVERAGE = 0.9
MAX_DEPTHLESS_IMAGE_SHARE = 0.25
MAX_TRANSPARENT_PATCH_IOU = 0.45
RAY_SAMPLES = 6
MAX_TRANSPARENT_HEIGHT_SHARE = 0.35  # The tallest clear object, as a share of the camera's height.


@dataclass(frozen=True)
class Hypothesis:
    """One interpretation of a click. SAM proposes three: a detail, a part and a whole."""

    selected: np.ndarray  # A (V,) mask of the surface's vertices.
    confidence: float  # From 0 to 1: SAM's own score, times the agreement of the other views.
    masks: list[tuple[Keyframe, np.ndarray]]

    def to_silhouettes(self, surface: SceneSurface, selected: np.ndarray) -> list[Silhouette]:
        """Return a silhouette for each view whose mask covers `selected`, with other objects as occluders."""
        silhouettes = []
        for keyframe, mask in self.masks:
            own = keyframe.lookup(selected, 0) > 0
            if np.count_nonzero(own & mask) > MIN_SILHOUETTE_COVERAGE * np.count_nonzero(own):
                others = keyframe.lookup(surface.raised & ~selected, 0) > 0
                silhouettes.append(Silhouette.from_mask(keyframe, mask, others & ~mask))
        return silhouettes


def propose_objects(
    sam: Sam, keyframes: Sequence[Keyframe], pixel: np.ndarray, surface: SceneSurface, eligible: np.ndarray
) -> list[Hypothesis]:
    """Return candidate objects at a pixel: SAM's masks, tracked across views and fused by vertex voting.

    Args:
        sam: The model.
        keyframes: The view that the user clicked in, followed by other views.
        pixel: The clicked (x, y) in the first keyframe.
        surface: The fused surface.
        eligible: A (V,) mask of the vertices that may be selected.
    """
    views = [_VisibleVertices(keyframe, surface, eligible) for keyframe in keyframes]
    tracks = []
    for proposal in _predict_in_crop(sam, keyframes[0], [pixel[None]], keyframes[0].lookup(eligible, 0) > 0):
        inside = views[0].lift(proposal.mask)
        if proposal.mask[pixel[1], pixel[0]] and inside.sum() >= MIN_VERTICES:
            tracks.append(_MaskTrack(views[0], proposal))
    for view in views[1:] if tracks else []:
        shown = [view.keyframe.lookup(track.inside > track.outside, 0) > 0 for track in tracks]
        prompts = [prompt for image in shown if image.any() for prompt in _choose_prompts(image)]
        proposals = _predict_in_crop(sam, view.keyframe, prompts, np.any(shown, axis=0)) if prompts else []
        for track in tracks:
            track.extend(view, proposals)
    return [track.to_hypothesis(surface.vertices, eligible) for track in tracks]


def find_transparent_object(
    sam: Sam, keyframes: Sequence[Keyframe], pixel: np.ndarray, surface: SceneSurface
) -> DepthlessObject | None:
    """Triangulate an object that has no depth, and is somewhere along a pixel's ray in the first keyframe."""
    first = keyframes[0]
    eye = first.world_from_camera[:3, 3]
    direction = first.world_from_camera[:3, :3] @ np.linalg.solve(first.intrinsics, (*pixel, 1))
    if direction[2] >= 0:
        return None
    heights = MAX_TRANSPARENT_HEIGHT_SHARE * eye[2] * np.linspace(0.2, 1, RAY_SAMPLES) ** 2
    along_ray = eye + np.outer((heights - eye[2]) / direction[2], direction)
    views = []
    for keyframe in keyframes:
        x, y, _, inside = project_to_pixels(along_ray, keyframe)
        prompts = list(np.unique(np.column_stack([x, y])[inside], axis=0)[:, None])
        proposals = _predict_in_crop(sam, keyframe, prompts, np.ones(keyframe.depth.shape, bool))
        masks: list[np.ndarray] = []
        for proposal in sorted(proposals, key=lambda other: -other.predicted_iou):
            is_new = all(_compute_iou(proposal.mask, mask) < 0.9 for mask in masks)
            if is_new and 0 < proposal.mask.mean() < MAX_DEPTHLESS_IMAGE_SHARE:
                masks.append(proposal.mask)
        views.append(MaskedKeyframe(keyframe, np.zeros(keyframe.depth.shape, int), np.zeros(1), masks))
    for candidate in find_depthless_objects(surface, views, surface.raised):
        x, y, depths, _ = project_to_pixels(candidate.hull_points, first)
        gaps = np.hypot(x - pixel[0], y - pixel[1]) * depths / first.intrinsics[0, 0]
        if gaps.min() < candidate.cell and not _show_same_surface(candidate.silhouettes, surface):
            return candidate
    return None


def _show_same_surface(silhouettes: Sequence[Silhouette], surface: SceneSurface) -> bool:
    """Tell whether all masks outline the same patch of fused surface, such as the table inside a ring.

    A transparent object covers a different patch in each view.
    """
    patches = []
    for silhouette in silhouettes:
        x, y, _, inside = project_to_pixels(surface.vertices, silhouette)
        patches.append(inside & (silhouette.distances[y, x] < 0))
    ious = [_compute_iou(*pair) for pair in combinations(patches, 2)]
    return bool(np.median(ious) > MAX_TRANSPARENT_PATCH_IOU)


class _VisibleVertices:
    """The selectable vertices of the fused surface that one keyframe sees."""

    def __init__(self, keyframe: Keyframe, surface: SceneSurface, eligible: np.ndarray) -> None:
        self.keyframe = keyframe
        self._x, self._y, depths, inside = project_to_pixels(surface.vertices, keyframe)
        gaps = np.abs(keyframe.depth[self._y, self._x] - depths)
        self.visible = eligible & inside & (gaps < VISIBILITY_TOLERANCE_VOXELS * surface.voxel)

    def lift(self, mask: np.ndarray) -> np.ndarray:
        return self.visible & mask[self._y, self._x]


class _MaskTrack:
    """One SAM mask tracked across views, with each vertex's votes for being inside or outside it."""

    def __init__(self, view: _VisibleVertices, proposal: Proposal) -> None:
        self.inside, self.outside = np.zeros((2, len(view.visible)))
        self._score = proposal.predicted_iou
        self._agreements: list[float] = []
        self._masks: list[tuple[Keyframe, np.ndarray]] = []
        self._vote(view, proposal.mask, 1.5)  # The user's own view breaks ties.

    def extend(self, view: _VisibleVertices, proposals: Sequence[Proposal]) -> None:
        """Add the votes of this view's SAM mask that has the best IoU with the vertices selected so far."""
        expected = view.visible & (self.inside > self.outside)
        if not proposals or expected.sum() < MIN_VERTICES:
            return
        known = self.inside + self.outside > 0
        ious = [_compute_iou(view.lift(proposal.mask) & known, expected) for proposal in proposals]
        scores = [iou + 0.2 * proposal.predicted_iou for iou, proposal in zip(ious, proposals, strict=True)]
        best = int(np.argmax(scores))
        self._agreements.append(ious[best])
        if ious[best] > MIN_VIEW_IOU:
            self._vote(view, proposals[best].mask, ious[best])

    def to_hypothesis(self, vertices: np.ndarray, eligible: np.ndarray) -> Hypothesis:
        """Select vertices by majority vote. A vertex without votes follows its nearest voted neighbor."""
        voted = self.inside + self.outside > 0
        selected = np.zeros(len(vertices), bool)
        nearest = KDTree(vertices[voted]).query(vertices[eligible])[1]
        selected[eligible] = (self.inside > self.outside)[voted][nearest]
        return Hypothesis(selected, self._score * float(np.mean(self._agreements or [1.0])), self._masks)

    def _vote(self, view: _VisibleVertices, mask: np.ndarray, weight: float) -> None:
        lifted = view.lift(mask)
        self.inside[lifted] += weight
        self.outside[view.visible & ~lifted] += weight
        self._masks.append((view.keyframe, mask))


def _choose_prompts(shown: np.ndarray) -> list[np.ndarray]:
    """Return two SAM prompts for a mask: its innermost pixel, and a few well-spread inner pixels."""
    closed = cv2.morphologyEx(shown.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3)))
    depths = cv2.distanceTransform(closed, cv2.DIST_L2, 3)
    inner = np.argwhere(depths >= 0.5 * depths.max())
    chosen = [inner[depths[*inner.T].argmax()]]
    while len(chosen) < PROMPT_POINTS:
        chosen.append(inner[KDTree(chosen).query(inner)[0].argmax()])
    points = np.array(chosen)[:, ::-1]
    return [points[:1], points]


def _predict_in_crop(
    sam: Sam, keyframe: Keyframe, prompts: Sequence[np.ndarray], subject: np.ndarray
) -> list[Proposal]:
    """Run SAM on a crop around the prompts and the mask `subject`, and return masks of the whole image."""
    marked = subject.astype(np.uint8)
    for prompt in prompts:
        marked[prompt[:, 1], prompt[:, 0]] = 1
    x, y, width, height = cv2.boundingRect(marked)
    half = round(max(CROP_SIZE_RATIO * max(width, height), MIN_CROP_PIXELS) / 2)
    middle_x, middle_y = x + width // 2, y + height // 2
    left, top = max(middle_x - half, 0), max(middle_y - half, 0)
    crop = np.s_[top : middle_y + half, left : middle_x + half]
    proposals = []
    for proposal in sam.predict(keyframe.color[crop], [prompt - (left, top) for prompt in prompts]):
        mask = np.zeros(subject.shape, bool)
        mask[crop] = proposal.mask
        proposals.append(Proposal(mask, proposal.predicted_iou, proposal.stability))
    return proposals


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return int(np.count_nonzero(first & second)) / max(int(np.count_nonzero(first | second)), 1)
