"""The segmentation stage: from the fused surface and the frames to movable object instances."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface
from reconstruct.fusion.visibility import FreeSpace
from reconstruct.segmentation.candidates import estimate_blur_height, find_candidates
from reconstruct.segmentation.clusters import Clusters, drop_stray_pieces
from reconstruct.segmentation.creases import MIN_CREASE_CONCAVITY
from reconstruct.segmentation.lifting import MaskVotes, lift_masks
from reconstruct.segmentation.movability import find_ledge, is_bounded, is_transient_cluster, select_movable
from reconstruct.segmentation.parts import is_concave, is_fragment, join_parts
from reconstruct.segmentation.segmenters import Segmenter, SegmenterName
from reconstruct.segmentation.silhouettes import (
    DepthlessObject,
    Silhouette,
    distance_outside_visual_hull,
    extract_silhouettes,
    find_depthless_objects,
)

MAX_OBJECTS = 48
SMOOTHING_NEIGHBORS = 16
MIN_LEDGE_CLEARANCES = 2.0  # A lower ledge is a part of the main support that the sensor bent.
MIN_MEASURED_EXTENT = (
    0.75  # Depth gives an object's shape if its surface spans this share of the visual hull.
)
# A poorly posed frame raises the support where it alone saw it, by up to this many times the frames' scatter.
MAX_BULGE_SCATTERS = 5.0
MAX_BULGE_HEIGHT = 0.15  # As a share of the object's height.


@dataclass(frozen=True)
class Instance:
    """One movable object."""

    rows: np.ndarray  # The vertices of the fused surface that it replaces.
    points: np.ndarray  # (N, 3): its surface without depth bleeding, or else the cells of its visual hull.
    normals: np.ndarray | None  # (N, 3), or None if the depth did not show the object.
    silhouettes: list[Silhouette]
    ledge: float = (
        0.0  # The height of the fixed, level surface around its foot, which is 0 on the main support.
    )


@dataclass(frozen=True)
class Segmentation:
    source: SegmenterName
    instances: list[Instance]  # In order of how much of their surface was seen.
    noise: np.ndarray  # A (V,) mask of the vertices that are neither objects nor fixed geometry.
    warnings: list[BuildWarning]


def segment_objects(
    surface: SceneSurface,
    views: Sequence[DepthView],
    segmenter: Segmenter,
    requested: Sequence[DepthView | None] = (),
) -> Segmentation:
    """Find the movable objects.

    Args:
        surface: The fused surface.
        views: The frames, in the scene frame.
        segmenter: The source of per-view masks.
        requested: The segmenter's own `frames`, in the scene frame.
    """
    free_space = FreeSpace(views, surface.margin)
    candidates = find_candidates(surface)
    masks = segmenter.mask_views(surface, candidates, requested or views)
    votes = MaskVotes(surface, candidates.mask, masks.views)
    labels = lift_masks(surface, candidates, votes, free_space)
    instances = []
    for found in find_depthless_objects(surface, masks.views, candidates.mask):
        if instance := _make_depthless_instance(surface, labels, found):
            instances.append(instance)
            labels[instance.rows] = -1
    trust_masks = masks.source == "masks"
    clusters = Clusters(surface, join_parts(surface, labels, votes, free_space, trust_masks=trust_masks))

    noise, silhouettes = candidates.ripples.copy(), {}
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
        warnings.append(
            BuildWarning(
                "too_many_objects",
                f"Of {len(instances)} objects, only the {MAX_OBJECTS} largest are movable.",
            )
        )
    return Segmentation(masks.source, instances[:MAX_OBJECTS], noise, warnings)


def make_instance(
    surface: SceneSurface,
    rows: np.ndarray,
    silhouettes: list[Silhouette],
    not_fixed: np.ndarray | None = None,
) -> Instance | None:
    """Trim the skirt and the bleeding from a cluster. Return None if too little surface is left.

    `not_fixed` is a (V,) mask of the vertices of other objects and of noise, which are no ledge to stand on.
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
    if is_container and kept.any():  # Its floor is as low as a skirt, but lies within its walls.
        kept |= distance_outside_hull(convex_hull_2d(points[kept, :2]), points[:, :2]) < -3 * surface.voxel
    kept &= distance_outside_visual_hull(silhouettes, points) < surface.voxel / 2
    kept &= surface.concavity[rows] < 1.5 * MIN_CREASE_CONCAVITY
    if np.count_nonzero(kept) < MIN_VERTICES:
        return None
    ledge = find_ledge(surface, rows, not_fixed) or 0.0
    is_raised = ledge > MIN_LEDGE_CLEARANCES * surface.clearances[rows].max()
    return Instance(
        rows,
        points[kept],
        _smooth_normals(points[kept], surface.normals[rows[kept]]),
        silhouettes,
        ledge if is_raised else 0.0,
    )


def _smooth_normals(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Average each normal with those of its neighbors that face the same way."""
    neighbors = normals[KDTree(points).query(points, SMOOTHING_NEIGHBORS)[1]]
    alike = np.einsum("ijk,ik->ij", neighbors, normals) > 0.5
    sums = np.einsum("ijk,ij->ik", neighbors, alike)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def _make_depthless_instance(
    surface: SceneSurface, labels: np.ndarray, found: DepthlessObject
) -> Instance | None:
    """Give a visual hull the clusters within it. Return None if those show the object well enough."""
    rows = np.flatnonzero(labels >= 0)
    reach = found.cell + 2 * surface.tolerance
    inside = np.isfinite(
        KDTree(found.hull_points).query(surface.vertices[rows], distance_upper_bound=reach)[0]
    )
    shares = np.bincount(labels[rows], inside) / np.maximum(np.bincount(labels[rows]), 1)
    own = rows[shares[labels[rows]] > 0.5]
    if np.count_nonzero(inside) >= MIN_VERTICES:
        measured = surface.vertices[rows[inside]]
        extents = np.ptp(np.quantile(measured, (0.02, 0.98), axis=0), axis=0) + np.array(
            [0, 0, surface.margin]
        )
        spanned = (extents > MIN_MEASURED_EXTENT * np.ptp(found.hull_points, axis=0)).all()
        hull_area = 6 * (len(found.hull_points) * found.cell**3) ** (2 / 3)
        if (spanned and surface.areas[rows[inside]].sum() > 0.3 * hull_area) or len(own) < inside.sum() / 2:
            return None
    return Instance(own, found.hull_points, None, found.silhouettes)
