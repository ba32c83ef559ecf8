"""The segmentation stage: from the fused surface and the frames to movable object instances.

A cluster that is not clearly a movable object stays part of the fixed background.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull, enclosing_rectangle
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface
from reconstruct.fusion.visibility import FreeSpace
from reconstruct.scans.depth import project_normalized
from reconstruct.segmentation.candidates import (
    MAX_OBJECT_RANGE,
    MAX_OBJECT_SIZE_M,
    estimate_blur_height,
    find_candidates,
)
from reconstruct.segmentation.clusters import Clusters, drop_stray_pieces
from reconstruct.segmentation.creases import MIN_CREASE_CONCAVITY
from reconstruct.segmentation.lifting import MaskVotes, lift_masks
from reconstruct.segmentation.parts import can_stand, is_concave, is_fragment, join_parts
from reconstruct.segmentation.segmenters import FALLBACK_WARNING, Segmenter, SegmenterName
from reconstruct.segmentation.silhouettes import (
    DepthlessObject,
    Silhouette,
    distance_outside_visual_hull,
    extract_silhouettes,
    find_depthless_objects,
)

FRAME_HALF_WIDTH = 0.49  # A point is in view within this share of the image's size from its middle.
MAX_CUT_OFF_SHARE = 0.005
MIN_PERIPHERY_RANGE = 0.5  # Beyond this many camera distances from the origin may be a robot or furniture.
MIN_FRAMED_SHARE = 0.4  # This share of the frames that show a peripheral cluster must show all of it.
MAX_SEEN_THROUGH_SHARE = 0.5
MAX_HIDDEN_SUPPORT = 0.5  # How far the support is assumed to continue behind clutter, in camera distances.
MIN_MASKED_SHARE = 0.4  # Masks confirm an object in this share of the keyframes that show it.
MIN_OVERALL_SHARE = 0.3  # Masks must also confirm the object in this share of all keyframes.
MIN_DISTINCT_SHARE = 0.5  # An object that touches fixed geometry must be masked in this share of keyframes.
MIN_WIDTH_TOLERANCES = 3.0  # Without masks, a narrower footprint is a piece of a wall or of a cable.
MIN_LEDGE_NORMAL_Z = 0.7
MAX_LEDGE_GAP_VOXELS = 6.0
MIN_LEDGE_SHARE = 0.4  # The share of an object's foot that must have the ledge beside it.
MAX_ATTACHED_LENGTH = 0.5  # The longest contact with fixed geometry, over the root of the cluster's area.

MAX_OBJECTS = 48
SMOOTHING_NEIGHBORS = 16
MIN_LEDGE_CLEARANCES = 2.0  # A lower ledge is a part of the main support that the sensor bent.
MIN_MEASURED_EXTENT = 0.75  # Depth gives an object's shape if it spans this share of the visual hull.
# A poorly posed frame raises the support where it alone saw it, by up to this many times the frames' scatter.
MAX_BULGE_SCATTERS = 5.0
MAX_BULGE_HEIGHT = 0.15  # The highest such bulge, as a share of the object's height.


@dataclass(frozen=True)
class Instance:
    """One movable object that segmentation found: its observed surface and its silhouettes."""

    rows: np.ndarray  # The vertices of the fused surface that it replaces.
    points: np.ndarray  # (N, 3): its surface without depth bleeding, or else the cells of its visual hull.
    normals: np.ndarray | None  # (N, 3), or None if the depth did not show the object.
    silhouettes: list[Silhouette]
    ledge: float = 0.0  # The height of the fixed surface around its base, which is 0 on the main support.


@dataclass(frozen=True)
class Segmentation:
    source: SegmenterName
    instances: list[Instance]  # In order of how much of their surface was seen.
    noise: np.ndarray  # A (V,) mask of the vertices that are neither objects nor fixed geometry.
    warnings: list[BuildWarning]

    @property
    def is_provisional(self) -> bool:
        """Whether segmentation fell back to geometry for lack of SAM's weights, and so must not be cached."""
        return any(warning.code == FALLBACK_WARNING for warning in self.warnings)


def segment_objects(
    surface: SceneSurface,
    views: Sequence[DepthView],
    segmenter: Segmenter,
    requested: Sequence[DepthView | None] = (),
) -> Segmentation:
    """Find the movable objects on the fused surface.

    `views` are the scan's frames and `requested` the frames in `segmenter.frames`, all in the scene frame.
    """
    free_space = FreeSpace(views, surface.margin)
    candidates = find_candidates(surface)
    masks = segmenter.mask_views(surface, candidates, requested or views)
    votes = MaskVotes(surface, candidates.mask, masks.views)
    labels = lift_masks(surface, candidates, votes, free_space)
    instances = []
    for depthless in find_depthless_objects(surface, masks.views, candidates.mask):
        if instance := _make_depthless_instance(surface, labels, depthless):
            instances.append(instance)
            labels[instance.rows] = -1
    trust_masks = masks.source == "masks"
    clusters = Clusters(surface, join_parts(surface, labels, votes, free_space, trust_masks=trust_masks))

    noise = candidates.ripples.copy()
    silhouettes = {}
    for label, rows in clusters.members.items():
        if is_fragment(surface, rows) or is_transient_cluster(clusters, label, free_space):
            noise[rows] = not len(clusters.find_contacts(label).labels)
        elif is_bounded(clusters, label, views):
            silhouettes[label] = extract_silhouettes(surface, clusters.labels, rows, votes)
    movable = select_movable(clusters, silhouettes, votes, free_space, trust_masks=trust_masks)
    not_fixed = noise | np.isin(clusters.labels, movable)
    for label in movable:
        rows = clusters.members[label]
        if instance := make_instance(surface, rows, silhouettes[label], not_fixed):
            instances.append(instance)
        else:
            noise[rows] = True

    instances.sort(key=lambda instance: -len(instance.rows))
    warnings = list(masks.warnings)
    if len(instances) > MAX_OBJECTS:
        text = f"Of {len(instances)} objects, only the {MAX_OBJECTS} largest are movable."
        warnings.append(BuildWarning("too_many_objects", text))
    return Segmentation(masks.source, instances[:MAX_OBJECTS], noise, warnings)


def make_instance(
    surface: SceneSurface,
    rows: np.ndarray,
    silhouettes: list[Silhouette],
    not_fixed: np.ndarray | None = None,
) -> Instance | None:
    """Make an `Instance` of the vertices `rows`, without depth that bleeds into the support or past masks.

    Return None if too little surface is left. `not_fixed` is a (V,) mask of the vertices of other objects and
    of noise, which do not count as a surface to stand on.
    """
    rows = drop_stray_pieces(surface, rows)
    points = surface.vertices[rows]
    is_container = is_concave(surface, rows)
    if is_container:
        silhouettes = [silhouette.to_convex() for silhouette in silhouettes]
    top = np.quantile(points[:, 2], 0.9)
    bulge = min(MAX_BULGE_HEIGHT * top, MAX_BULGE_SCATTERS * surface.resolution.scatter)
    # A blurred step passes half of its height where the true edge is.
    kept = points[:, 2] >= max(min(top / 2, estimate_blur_height(surface)), bulge)
    if is_container and kept.any():  # Its floor is as low as the blurred edge, but lies within its walls.
        kept |= distance_outside_hull(convex_hull_2d(points[kept, :2]), points[:, :2]) < -3 * surface.voxel
    kept &= distance_outside_visual_hull(silhouettes, points) < surface.voxel / 2
    kept &= surface.concavity[rows] < 1.5 * MIN_CREASE_CONCAVITY
    if np.count_nonzero(kept) < MIN_VERTICES:
        return None
    ledge = find_ledge(surface, rows, not_fixed) or 0.0
    is_raised = ledge > MIN_LEDGE_CLEARANCES * surface.clearances[rows].max()
    normals = _smooth_normals(points[kept], surface.normals[rows[kept]])
    return Instance(rows, points[kept], normals, silhouettes, ledge if is_raised else 0.0)


def _smooth_normals(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Average each normal with those of its neighbors that face the same way."""
    neighbors = normals[KDTree(points).query(points, SMOOTHING_NEIGHBORS)[1]]
    alike = np.einsum("ijk,ik->ij", neighbors, normals) > 0.5
    sums = np.einsum("ijk,ij->ik", neighbors, alike)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def _make_depthless_instance(
    surface: SceneSurface, labels: np.ndarray, depthless: DepthlessObject
) -> Instance | None:
    """Make an `Instance` from an object's visual hull, or return None if depth shows the object well."""
    rows = np.flatnonzero(labels >= 0)
    reach = depthless.cell + 2 * surface.tolerance
    gaps = KDTree(depthless.hull_points).query(surface.vertices[rows], distance_upper_bound=reach)[0]
    inside = np.isfinite(gaps)
    shares = np.bincount(labels[rows], inside) / np.maximum(np.bincount(labels[rows]), 1)
    enclosed = rows[shares[labels[rows]] > 0.5]
    if np.count_nonzero(inside) >= MIN_VERTICES:
        low, high = np.quantile(surface.vertices[rows[inside]], (0.02, 0.98), axis=0)
        extents = high - low + np.array([0, 0, surface.margin])
        spanned = (extents > MIN_MEASURED_EXTENT * np.ptp(depthless.hull_points, axis=0)).all()
        hull_area = 6 * (len(depthless.hull_points) * depthless.cell**3) ** (2 / 3)
        is_measured = spanned and surface.areas[rows[inside]].sum() > 0.3 * hull_area
        if is_measured or len(enclosed) < inside.sum() / 2:
            return None
    return Instance(enclosed, depthless.hull_points, None, depthless.silhouettes)


def is_transient_cluster(clusters: Clusters, label: int, free_space: FreeSpace) -> bool:
    """Return whether most frames saw through a cluster, which means that it was there only briefly."""
    return bool(free_space.contains(clusters.sample(label)).mean() > MAX_SEEN_THROUGH_SHARE)


def is_bounded(clusters: Clusters, label: int, views: Sequence[DepthView]) -> bool:
    """Return whether a cluster has an object's size, lies in the workspace, and was wholly in view.

    A cluster that runs off the edge of every image may be a wall, an arm, or far larger than it appears.
    """
    surface, points = clusters.surface, clusters.sample(label)
    center, sides, _ = enclosing_rectangle(points[:, :2])
    if max(sides[0], np.ptp(points[:, 2])) > MAX_OBJECT_SIZE_M or not surface.support.any():
        return False
    if np.linalg.norm(center) > MAX_OBJECT_RANGE * surface.camera_distance:
        return False
    offsets = (np.abs(project_normalized(points, view)[0]) for view in views)
    outside = np.array([(offset > FRAME_HALF_WIDTH).any(axis=1) for offset in offsets])
    if outside.all(axis=0).mean() > MAX_CUT_OFF_SHARE:  # No frame shows where it ends.
        return False
    cut_off = outside.mean(axis=1)
    full_views = sum(share <= MAX_CUT_OFF_SHARE for share in cut_off)
    partial_or_full_views = sum(share < 1 for share in cut_off)
    is_peripheral = np.linalg.norm(center) > MIN_PERIPHERY_RANGE * surface.camera_distance
    if is_peripheral and full_views < MIN_FRAMED_SHARE * partial_or_full_views:
        return False
    return full_views >= (1 if len(views) <= 3 else 2) or _is_subject(surface, points)


def select_movable(
    clusters: Clusters,
    silhouettes: Mapping[int, list[Silhouette]],
    votes: MaskVotes,
    free_space: FreeSpace,
    *,
    trust_masks: bool,
) -> list[int]:
    """Return the labels of the clusters that the masks confirm as objects, and that rest on something.

    Only the clusters in `silhouettes` are considered. With `trust_masks`, the masks show exactly the objects,
    as a user's do, so every cluster that has a silhouette is movable.
    """
    if trust_masks:
        return [label for label, masks in silhouettes.items() if masks]
    surface = clusters.surface
    movable = []
    for label, masks in silhouettes.items():
        rows, points = clusters.members[label], clusters.sample(label)
        contacts = clusters.find_contacts(label)
        if not can_stand(surface, rows, contacts, free_space):
            continue
        center, sides, _ = enclosing_rectangle(points[:, :2])
        ledge = find_ledge(surface, rows)
        needed = max(MIN_MASKED_SHARE * votes.count_showing(rows), MIN_OVERALL_SHARE * len(votes.views), 1)
        confirmed = len(masks) >= needed
        over_support = distance_outside_hull(surface.support_hull, center[None])[0] < 0
        over_support |= ledge is not None and abs(ledge) < surface.margin  # Another table at its height.
        over_support |= confirmed and _is_over_hidden_support(surface, center, free_space)
        if not confirmed:
            is_thin = sides[1] < MIN_WIDTH_TOLERANCES * surface.tolerance or len(rows) < 2 * MIN_VERTICES
            if is_thin or not over_support or (votes.views and len(contacts.labels)):
                continue
        # A piece of a wall or of furniture is attached to fixed geometry, and not only beneath it.
        attached = ~np.isin(contacts.labels, list(silhouettes))
        if ledge is not None and ledge > surface.margin:
            attached &= contacts.points[:, 2] > ledge + 4 * surface.voxel
        is_distinct = len(masks) > MIN_DISTINCT_SHARE * len(votes.views)
        if not is_distinct and attached.sum() > MAX_ATTACHED_LENGTH * np.sqrt(len(rows)):
            continue
        grounded = over_support and _could_reach_support(surface, points, free_space, confirmed)
        if grounded or ledge is not None or _is_subject(surface, points):
            movable.append(label)
    return movable


def _is_subject(surface: SceneSurface, points: np.ndarray) -> bool:
    """Return whether a cluster stands at the center of the scan, and hides the support there."""
    footprint = convex_hull_2d(points[:, :2])
    if distance_outside_hull(footprint, np.zeros((1, 2)))[0] > 0 or points[:, 2].min() > 3 * surface.margin:
        return False
    beneath = distance_outside_hull(footprint, surface.vertices[surface.support, :2]) < 0
    return bool(surface.areas[surface.support][beneath].sum() < 0.5 * footprint.volume)


def _is_over_hidden_support(surface: SceneSurface, center: np.ndarray, free_space: FreeSpace) -> bool:
    """Return whether the support may continue to `center`, hidden from every camera by clutter."""
    seen = surface.vertices[surface.support, :2]
    gaps = np.linalg.norm(seen - center, axis=1)
    if gaps.min() > MAX_HIDDEN_SUPPORT * surface.camera_distance:
        return False
    path = np.linspace((*seen[gaps.argmin()], 0), (*center, 0), 20)
    is_seen_through = free_space.contains(path - (0, 0, surface.margin))
    return bool(free_space.is_occluded(path[-1:])[0] and not is_seen_through.any())


def _could_reach_support(
    surface: SceneSurface, points: np.ndarray, free_space: FreeSpace, confirmed: bool
) -> bool:
    """Return whether a cluster may continue down to the support where no camera saw free space.

    A round object hides its foot, and dark sides give no depth. Unless masks have confirmed the cluster, the
    hidden part may not be much taller than what was seen.
    """
    lowest = points[:, 2].min()
    if lowest < 2 * surface.margin:
        return True
    if lowest > (3 if confirmed else 1) * np.ptp(points, axis=0).max():
        return False
    column = np.column_stack([points[::8, :2], np.ones(len(points[::8]))])
    free = [free_space.contains(column * (1, 1, height)) for height in np.linspace(surface.margin, lowest, 8)]
    return bool(np.mean(~np.any(free, axis=0)) > 0.1)


def find_ledge(surface: SceneSurface, rows: np.ndarray, ignored: np.ndarray | None = None) -> float | None:
    """Return the height of the upward-facing surface around the lowest part of a cluster, if there is one.

    `ignored` is a (V,) mask of the vertices that may not count as that surface.
    """
    points = surface.vertices[rows]
    reach, lowest = MAX_LEDGE_GAP_VOXELS * surface.voxel, np.quantile(points[:, 2], 0.01)
    drops = lowest - surface.vertices[:, 2]
    is_ledge = (surface.normals[:, 2] > MIN_LEDGE_NORMAL_Z) & (drops > -surface.voxel)
    is_ledge &= drops < max(reach, np.ptp(points[:, 2]) / 2)  # A round object hides its foot.
    is_ledge[rows] = False
    if ignored is not None:
        is_ledge &= ~ignored
    ledge, foot = surface.vertices[is_ledge], points[points[:, 2] < lowest + reach / 2, :2]
    gaps, nearest = KDTree(ledge[:, :2]).query(foot, 8, distance_upper_bound=reach)
    if len(ledge) < MIN_VERTICES or np.isfinite(gaps[:, 0]).mean() < MIN_LEDGE_SHARE:
        return None
    return float(np.quantile(ledge[nearest[np.isfinite(gaps)], 2], 0.3))
