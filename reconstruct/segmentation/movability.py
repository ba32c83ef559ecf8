"""Decide which clusters are movable objects. In doubt, a cluster stays part of the fixed background."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull, enclosing_rectangle
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface
from reconstruct.fusion.visibility import FreeSpace
from reconstruct.scans.depth import project_normalized
from reconstruct.segmentation.candidates import MAX_OBJECT_RANGE, MAX_OBJECT_SIZE_M
from reconstruct.segmentation.clusters import Clusters
from reconstruct.segmentation.lifting import MaskVotes
from reconstruct.segmentation.parts import can_stand
from reconstruct.segmentation.silhouettes import Silhouette

FRAME_HALF_WIDTH = 0.49  # A point is in view within this share of the image's size from its middle.
MAX_CUT_OFF_SHARE = 0.005
MIN_PERIPHERY_RANGE = (
    0.5  # Beyond this many camera distances from the origin, a large thing may be a robot or furniture.
)
MIN_FRAMED_SHARE = 0.4  # Of the frames that show such a thing, this share must show all of it.
MAX_GHOST_SHARE = 0.5
MAX_HIDDEN_SUPPORT = 0.5  # How far the support is assumed to continue behind clutter, in camera distances.
MIN_MASKED_SHARE = 0.4  # Masks confirm an object in this share of the keyframes that show it.
MIN_OVERALL_SHARE = 0.3  # They must also do so in this share of all keyframes.
MIN_DISTINCT_SHARE = (
    0.5  # An object that touches fixed geometry must be masked in this share of all keyframes.
)
MIN_WIDTH_TOLERANCES = 3.0  # Without masks, a narrower footprint is a piece of a wall or of a cable.
MIN_LEDGE_NORMAL_Z = 0.7
MAX_LEDGE_GAP_VOXELS = 6.0
MIN_LEDGE_SHARE = 0.4  # The share of an object's foot that must have the ledge beside it.
MAX_ATTACHED_LENGTH = 0.5  # Relative to the side of a square with the cluster's area.


def is_transient_cluster(clusters: Clusters, label: int, free_space: FreeSpace) -> bool:
    """Return whether most frames saw through a cluster, which was then there only for a while."""
    return bool(free_space.contains(clusters.sample(label)).mean() > MAX_GHOST_SHARE)


def is_bounded(clusters: Clusters, label: int, views: Sequence[DepthView]) -> bool:
    """Return whether a cluster has an object's size, lies in the workspace, and was wholly in view.

    What runs off the edge of every image may be a wall, an arm, or far larger than the part that was seen.
    """
    surface, points = clusters.surface, clusters.sample(label)
    center, sides, _ = enclosing_rectangle(points[:, :2])
    if max(sides[0], np.ptp(points[:, 2])) > MAX_OBJECT_SIZE_M or not surface.support.any():
        return False
    if np.linalg.norm(center) > MAX_OBJECT_RANGE * surface.camera_distance:
        return False
    outside = np.array(
        [(np.abs(project_normalized(points, view)[0]) > FRAME_HALF_WIDTH).any(axis=1) for view in views]
    )
    if outside.all(axis=0).mean() > MAX_CUT_OFF_SHARE:  # No frame shows where it ends.
        return False
    cut_off = outside.mean(axis=1)
    framings, sightings = (
        sum(share <= MAX_CUT_OFF_SHARE for share in cut_off),
        sum(share < 1 for share in cut_off),
    )
    if (
        np.linalg.norm(center) > MIN_PERIPHERY_RANGE * surface.camera_distance
        and framings < MIN_FRAMED_SHARE * sightings
    ):
        return False
    return framings >= (1 if len(views) <= 3 else 2) or _is_subject(surface, points)


def select_movable(
    clusters: Clusters,
    silhouettes: Mapping[int, list[Silhouette]],
    votes: MaskVotes,
    free_space: FreeSpace,
    *,
    trust_masks: bool,
) -> list[int]:
    """Return the clusters that the masks confirm as objects, and that rest on something.

    Args:
        clusters: All clusters.
        silhouettes: The silhouettes of each bounded cluster.
        votes: The masks that the silhouettes come from.
        free_space: What the cameras saw to be empty.
        trust_masks: Whether the masks show exactly the objects, as a user's do.
    """
    surface, movable = clusters.surface, []
    for label, own in silhouettes.items():
        rows, points, contacts = (
            clusters.members[label],
            clusters.sample(label),
            clusters.find_contacts(label),
        )
        if trust_masks:
            movable += [label] if own else []
            continue
        if not can_stand(surface, rows, contacts, free_space):
            continue
        center, sides, _ = enclosing_rectangle(points[:, :2])
        ledge = find_ledge(surface, rows)
        needed = max(MIN_MASKED_SHARE * votes.count_showing(rows), MIN_OVERALL_SHARE * len(votes.views), 1)
        confirmed = len(own) >= needed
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
        is_distinct = len(own) > MIN_DISTINCT_SHARE * len(votes.views)
        if not is_distinct and attached.sum() > MAX_ATTACHED_LENGTH * np.sqrt(len(rows)):
            continue
        grounded = over_support and _could_reach_support(surface, points, free_space, confirmed)
        if grounded or ledge is not None or _is_subject(surface, points):
            movable.append(label)
    return movable


def _is_subject(surface: SceneSurface, points: np.ndarray) -> bool:
    """Return whether a cluster stands where the cameras looked, and hides the support there."""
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
