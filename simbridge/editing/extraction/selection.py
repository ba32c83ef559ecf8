"""Select the surface of the object that a user indicates with a pixel, a 3D point or a box."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import trimesh
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.core.errors import InputError
from reconstruct.fusion.meshes import label_components
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface
from reconstruct.fusion.visibility import project_to_pixels
from reconstruct.segmentation.candidates import find_candidates
from reconstruct.segmentation.instances import Instance, make_instance
from reconstruct.segmentation.keyframes import Keyframe, choose_views, render_keyframes
from reconstruct.segmentation.sam import Sam, WeightsUnavailableError, check_weights_folder
from simbridge.editing.extraction.mask_tracking import Hypothesis, find_transparent_object, propose_objects
from simbridge.editing.extraction.rescan import BACKGROUND_OWNER, Rescan

logger = logging.getLogger(__name__)

MASKED_VIEWS = 6
MAX_POINT_GAP_M = 0.03  # The largest distance from the user's 3D point to the surface that it selects.
MAX_PIXEL_GAP_VOXELS = 3.0
MIN_WHOLE_SHARE = 0.9  # A selection with this share of an object's surface is that whole object.
MAX_SLIVER_SHARE = 0.1
MIN_HEIGHT_CLEARANCES = 1.5  # Anything lower is noise on the support.
RIM_VOXELS = 3.5
MIN_CONFIDENCE = 0.3
MIN_CONCAVITY = 0.2
CREASE_RADIUS_VOXELS = 2.0
MIN_CREASE_SHARE = 0.6
MIN_THICKNESS_VOXELS = 1.0  # The standard deviation of a selection across its best plane.
MIN_LEVEL_NORMAL_Z = 0.8
CYLINDER_SIDES = 48
BOX_ADVICE = 'For a clear object, give a `box` with `shape = "box"` or `"cylinder"`.'


@dataclass(frozen=True)
class Selection:
    selected: np.ndarray  # A (V,) mask of the vertices that the new object takes.
    instance: Instance


def select_in_box(rescan: Rescan, box: np.ndarray, device: torch.device) -> Selection:
    """Select the surface above the support in a (2, 3) box, or else a transparent object in that box."""
    selected = _find_contents(rescan, box)
    rises = _rises_above_support(rescan.surface, selected)
    if rises and (selection := _to_selection(rescan.surface, selected)):
        return selection
    best_view = _find_best_view(rescan, box.mean(axis=0))
    if best_view is not None and (sam := _load_sam(device)):
        keyframes = _render_keyframes(rescan, best_view[0], box)
        selection = _select_transparent_object(rescan, sam, keyframes, best_view[1])
        if selection and _is_inside(selection.instance.points, box).mean() > 0.5:
            return selection
    raise InputError(f"nothing stands above the support in that box. {BOX_ADVICE}")


def fill_box(rescan: Rescan, box: np.ndarray, shape: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the vertices in a box, and the corners of the box or cylinder that fills it."""
    if shape == "box":
        ring = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)])
    else:
        angles = np.linspace(0, 2 * np.pi, CYLINDER_SIDES, endpoint=False)
        ring = np.column_stack([np.cos(angles), np.sin(angles)])
    ring = box.mean(axis=0)[:2] + ring * np.ptp(box, axis=0)[:2] / 2
    corners = np.vstack([np.column_stack([ring, np.full(len(ring), z)]) for z in box[:, 2]])
    return _find_contents(rescan, box), corners


def select_at_point(rescan: Rescan, point: np.ndarray, device: torch.device) -> Selection:
    """Select the object whose surface is nearest to a point, or the transparent object that contains it."""
    surface = rescan.surface
    gaps = np.linalg.norm(surface.vertices - point, axis=1)
    if point[2] > surface.margin:  # A point inside an object may be nearest to the support.
        gaps[~surface.raised] = np.inf
    seed = int(gaps.argmin()) if gaps.min() < MAX_POINT_GAP_M or _is_behind_surface(surface, point) else None
    best_view = _find_best_view(rescan, point if seed is None else surface.vertices[seed])
    if best_view is None:
        raise InputError("no camera of the scan looked at that point. Point at the object itself.")
    return _select_from_seed(rescan, seed, *best_view, point, device)


def select_at_pixel(
    rescan: Rescan, view: DepthView, pixel: np.ndarray, point: np.ndarray, device: torch.device
) -> Selection:
    """Select the object that a pixel of `view` shows. `point` is that pixel, back-projected."""
    gaps = np.linalg.norm(rescan.surface.vertices - point, axis=1)
    seed = int(gaps.argmin()) if gaps.min() < MAX_PIXEL_GAP_VOXELS * rescan.surface.voxel else None
    return _select_from_seed(rescan, seed, view, pixel, point, device)


def covers_whole(rescan: Rescan, selected: np.ndarray, owner: int) -> bool:
    """Tell whether a selection covers so much of an existing object that the rest is negligible."""
    own = (rescan.owners == owner) & rescan.surface.raised
    return bool(np.count_nonzero(own & ~selected) < max((1 - MIN_WHOLE_SHARE) * own.sum(), MIN_VERTICES))


def _select_from_seed(
    rescan: Rescan,
    seed: int | None,
    view: DepthView,
    pixel: np.ndarray,
    point: np.ndarray,
    device: torch.device,
) -> Selection:
    surface = rescan.surface
    sam = _load_sam(device)
    keyframes = _render_keyframes(rescan, view, point[None]) if sam else []
    is_raised = seed is not None and surface.raised[seed]
    if seed is not None and is_raised:
        owner = int(rescan.owners[seed])
        eligible = surface.raised & (rescan.owners == owner)
        hypotheses = propose_objects(sam, keyframes, pixel, surface, eligible) if sam else []
        for hypothesis in _rank_hypotheses(rescan, hypotheses, eligible, seed):
            if owner != BACKGROUND_OWNER and covers_whole(rescan, hypothesis.selected, owner):
                continue
            if selection := _to_selection(surface, hypothesis.selected, hypothesis):
                return selection
        if owner != BACKGROUND_OWNER and (selection := _to_selection(surface, eligible)):
            return selection
    if sam and (selection := _select_transparent_object(rescan, sam, keyframes, pixel)):
        return selection
    if is_raised:
        raise InputError("that has no outline of its own, like a wall. Give a `box` around the object.")
    cause = "nothing is there" if seed is None else "that is the bare support"
    raise InputError(f"{cause}. Point at the object itself. {BOX_ADVICE}")


def _rank_hypotheses(
    rescan: Rescan, hypotheses: list[Hypothesis], eligible: np.ndarray, seed: int
) -> Iterator[Hypothesis]:
    """Yield candidate selections: SAM masks bounded by creases, geometric segments, then all SAM masks."""
    surface, scored = rescan.surface, []
    for hypothesis in hypotheses:
        selected = _clean_selection(surface, hypothesis.selected, eligible, seed)
        if hypothesis.confidence > MIN_CONFIDENCE and _could_be_object(rescan, selected):
            score = hypothesis.confidence * (0.5 + _measure_crease_share(surface, selected))
            scored.append(Hypothesis(selected, score, hypothesis.masks))
    scored.sort(key=lambda item: -item.confidence)
    # Without a crease around it, a mask is a label or one face, unless the object has no better hypothesis.
    yield from (item for item in scored if _measure_crease_share(surface, item.selected) > MIN_CREASE_SHARE)
    candidates = find_candidates(surface)
    for labels in (candidates.segments, candidates.patches):
        labeled = eligible & (labels >= 0)
        if labeled.any() and candidates.mask[seed]:
            nearest = KDTree(surface.vertices[labeled]).query(surface.vertices)[1]
            filled = labels[labeled][nearest]
            segment = eligible & candidates.mask & (filled == filled[seed])
            selected = _clean_selection(surface, segment, eligible, seed)
            if _could_be_object(rescan, selected):
                yield Hypothesis(selected, 0.0, [])
    yield from scored


def _clean_selection(surface: SceneSurface, mask: np.ndarray, eligible: np.ndarray, seed: int) -> np.ndarray:
    """Remove small detached pieces from a vertex mask, and add thin rims and small holes next to it."""
    faces = surface.mesh.faces
    if not mask.any():
        return mask
    pieces = label_components(faces, mask)
    sizes = np.bincount(pieces + 1)[pieces + 1]
    mask = mask & ((sizes > MAX_SLIVER_SHARE * mask.sum()) | (pieces == pieces[seed]))
    if not mask.any():
        return mask
    # Depth bleeds beyond a mask. A morphological opening of the rest tells that rim from a neighbor.
    vertices, reach = surface.vertices, RIM_VOXELS * surface.voxel
    rest = np.flatnonzero(eligible & ~mask)
    in_rim = KDTree(vertices[mask]).query(vertices[rest])[0] < reach
    rim = rest[in_rim]
    mask[rim[KDTree(vertices[rest[~in_rim]]).query(vertices[rim])[0] > reach]] = True
    islands = label_components(faces, eligible & ~mask)
    touching = np.isin(islands, islands[faces[mask[faces].any(axis=1)]]) & (islands >= 0)
    return mask | (touching & (np.bincount(islands + 1)[islands + 1] < MAX_SLIVER_SHARE * mask.sum()))


def _could_be_object(rescan: Rescan, selected: np.ndarray) -> bool:
    surface = rescan.surface
    if not _rises_above_support(surface, selected) or (selected & rescan.cut_off).any():
        return False
    variances, axes = np.linalg.eigh(np.cov(surface.vertices[selected].T))
    if variances[0] > (MIN_THICKNESS_VOXELS * surface.voxel) ** 2:
        return True
    if abs(axes[2, 0]) > MIN_LEVEL_NORMAL_Z:  # A level sheet may be the top of a low object.
        return _measure_crease_share(surface, selected) > MIN_CREASE_SHARE
    # An upright sheet that is a small part of something larger is a label on it.
    pieces = label_components(surface.mesh.faces, surface.raised)
    return bool(selected[np.isin(pieces, pieces[selected])].mean() > 0.5)


def _rises_above_support(surface: SceneSurface, selected: np.ndarray) -> bool:
    high = surface.vertices[selected, 2] > MIN_HEIGHT_CLEARANCES * surface.clearances[selected]
    return bool(np.count_nonzero(high) >= MIN_VERTICES)


def _measure_crease_share(surface: SceneSurface, selected: np.ndarray) -> float:
    """Return the share of a selection's border that is a concave crease, the support or the mesh's edge."""
    faces = surface.mesh.faces
    edges = np.sort(trimesh.geometry.faces_to_edges(faces[selected[faces].all(axis=1)]), axis=1)
    edges, counts = np.unique(edges, axis=0, return_counts=True)
    border = np.unique(edges[counts == 1])
    if not len(border):
        return 1.0
    continues = np.isin(border, faces[(surface.raised & ~selected)[faces].any(axis=1)])
    creases = KDTree(surface.vertices[surface.concavity > MIN_CONCAVITY])
    is_smooth = creases.query(surface.vertices[border])[0] > CREASE_RADIUS_VOXELS * surface.voxel
    return float(1 - np.mean(continues & is_smooth))


def _to_selection(
    surface: SceneSurface, selected: np.ndarray, hypothesis: Hypothesis | None = None
) -> Selection | None:
    silhouettes = hypothesis.to_silhouettes(surface, selected) if hypothesis else []
    instance = make_instance(surface, np.flatnonzero(selected), silhouettes)
    return None if instance is None else Selection(selected, instance)


def _select_transparent_object(
    rescan: Rescan, sam: Sam, keyframes: list[Keyframe], pixel: np.ndarray
) -> Selection | None:
    candidate = find_transparent_object(sam, keyframes, pixel, rescan.surface)
    if candidate is None:
        return None
    points = candidate.hull_points
    selected = _find_contents(rescan, np.array([points.min(axis=0), points.max(axis=0)]))
    if (rescan.owners[selected] != BACKGROUND_OWNER).any():  # The masks found an existing neighbor.
        return None
    return Selection(selected, Instance(np.flatnonzero(selected), points, None, candidate.silhouettes))


def _find_contents(rescan: Rescan, box: np.ndarray) -> np.ndarray:
    """Return a mask of a box's vertices above the support, without slivers of neighboring objects."""
    surface = rescan.surface
    selected = surface.raised & _is_inside(surface.vertices, box)
    count = selected.sum()
    for owner in np.unique(rescan.owners[selected]):
        own = surface.raised & (rescan.owners == owner)
        if np.count_nonzero(selected & own) < max(MAX_SLIVER_SHARE * min(count, own.sum()), MIN_VERTICES):
            selected &= ~own
    return selected


def _is_inside(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    return np.asarray(((points >= box[0]) & (points <= box[1])).all(axis=1))


def _is_behind_surface(surface: SceneSurface, point: np.ndarray) -> bool:
    """Return whether a point is inside an object, judged by the normal of the nearest object vertex."""
    rows = np.flatnonzero(surface.raised)
    if not len(rows) or point[2] <= surface.margin:
        return False
    offsets = surface.vertices[rows] - point
    nearest = np.linalg.norm(offsets, axis=1).argmin()
    return bool(offsets[nearest] @ surface.normals[rows[nearest]] > 0.7 * np.linalg.norm(offsets[nearest]))


def _find_best_view(rescan: Rescan, point: np.ndarray) -> tuple[DepthView, np.ndarray] | None:
    """Return the view in which a point is least hidden and most central, and its pixel there."""
    best, min_cost = None, np.inf
    for view in rescan.views:
        (x,), (y,), (depth,), (inside,) = project_to_pixels(point[None], view)
        is_hidden = 0 < view.depth[y, x] < depth - MAX_PIXEL_GAP_VOXELS * rescan.surface.voxel
        cost = float(is_hidden + np.linalg.norm(np.divide((y, x), view.depth.shape) - 0.5))
        if inside and cost < min_cost:
            best = (view, np.array([x, y]))
            min_cost = cost
    return best


def _render_keyframes(rescan: Rescan, first: DepthView, subject: np.ndarray) -> list[Keyframe]:
    """Render keyframes of the view `first`, then of other views of `subject`, sorted by distance from it."""
    others = [view for view in choose_views(rescan.views, subject, MASKED_VIEWS) if view is not first]
    pose = first.world_from_camera
    others.sort(key=lambda view: float(np.linalg.norm((view.world_from_camera - pose)[:, 3])))
    return render_keyframes(rescan.surface, [first, *others])


def _load_sam(device: torch.device) -> Sam | None:
    try:
        return Sam.load(check_weights_folder(None), device)
    except WeightsUnavailableError as error:
        logger.warning("The object is outlined by geometry alone. SAM 2.1 was not used because %s.", error)
        return None
