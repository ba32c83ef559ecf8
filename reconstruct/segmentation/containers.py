"""Recognize containers, and the walls and lids that masks set apart from them."""

import numpy as np
from scipy.spatial import KDTree

from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull, enclosing_rectangle
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.segmentation.clusters import MAX_CLUSTER_SAMPLES, Clusters, Contacts, drop_stray_pieces
from reconstruct.segmentation.votes import MaskVotes

MIN_INWARD_COSINE = 0.4
MIN_CONTAINER_SHARE = 0.15  # The share of a container's surface that faces inward.
MIN_FACING_SHARE = 0.3  # The share of each of two groups of walls that must face the other.
MIN_SHEET_SHARE = 0.7
MIN_JOINED_SPAN, MIN_HINGE_SPAN = 0.7, 0.85
MAX_WALL_GAP_M = 0.07
MAX_WALL_GAP, MIN_WALL_LENGTH = 0.45, 0.6  # Relative to the width of the container.
MAX_WALL_THICKNESS = 0.05  # Relative to the width of the container.


def find_inward_points(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return a mask of the surface points that face their object's middle, as a container's inside does."""
    to_middle = (points.min(axis=0) + points.max(axis=0)) / 2 - points
    return np.einsum("ij,ij->i", normals, to_middle) > MIN_INWARD_COSINE * np.linalg.norm(to_middle, axis=1)


def is_concave(surface: SceneSurface, rows: np.ndarray) -> bool:
    """Return whether enough of a cluster faces its own middle for it to be a container."""
    return bool(
        find_inward_points(surface.vertices[rows], surface.normals[rows]).mean() > MIN_CONTAINER_SHARE
    )


def find_container(clusters: Clusters, label: int, votes: MaskVotes) -> int | None:
    """Return the label of the container that `label` is a wall of, if it is one."""
    if votes.is_left_out(clusters.members[label]):
        return None
    hosts = clusters.find_larger_nearby(label, MAX_WALL_GAP_M)
    return next((host for host in hosts if _is_wall_of(clusters, label, host)), None)


def _is_wall_of(clusters: Clusters, label: int, host: int) -> bool:
    """Return whether a cluster is a wall of a container, which follows and closes its outline."""
    surface, sides = clusters.surface, [clusters.members[label], clusters.members[host]]
    is_level = np.mean(surface.normals[sides[0], 2] > 0.85) > 0.3
    if is_level or not any(is_concave(surface, rows) for rows in sides):
        return False
    sides = [drop_stray_pieces(surface, rows)[:: len(rows) // MAX_CLUSTER_SAMPLES + 1] for rows in sides]
    points, container = (surface.vertices[rows] for rows in sides)
    both = np.concatenate(sides)
    footprint = convex_hull_2d(surface.vertices[both, :2])
    width = np.sqrt(footprint.volume)
    depths = -distance_outside_hull(footprint, surface.vertices[both, :2])
    on_outline, host_on_outline = np.split(
        depths < 2 * surface.voxel + MAX_WALL_THICKNESS * width, [len(points)]
    )
    if on_outline.mean() < MIN_SHEET_SHARE or points[:, 2].max() > 1.2 * container[:, 2].max():
        return False
    faces_inward = np.split(find_inward_points(surface.vertices[both], surface.normals[both]), [len(points)])
    if host_on_outline.mean() > MIN_SHEET_SHARE and min(map(np.mean, faces_inward)) > MIN_FACING_SHARE:
        return True  # Two groups of walls face each other across one cavity.
    gaps = KDTree(container[:, :2]).query(points[:, :2])[0]
    if gaps.max() < 4 * surface.voxel:  # It is the other side of one of the container's walls.
        return True
    is_inner_wall = find_inward_points(points, surface.normals[sides[0]]).mean() > MIN_SHEET_SHARE
    if not is_inner_wall and not is_concave(surface, clusters.members[host]):
        return False  # The cluster is a whole container, and the other stands beside it.
    is_long = enclosing_rectangle(points[:, :2])[1][0] > MIN_WALL_LENGTH * width
    return is_long and _measure_span(points[gaps < MAX_WALL_GAP * width], points) > MIN_JOINED_SPAN


def is_open_lid(clusters: Clusters, label: int, host: int, contacts: Contacts) -> bool:
    """Return whether a cluster is a sloping sheet whose lower edge runs along the whole of its host."""
    normals, points = clusters.surface.normals[clusters.members[label]], clusters.sample(label)
    facing = np.linalg.eigh(normals.T @ normals)[1][:, -1]
    if np.mean(np.abs(normals @ facing) > 0.85) < MIN_SHEET_SHARE or not 0.15 < abs(facing[2]) < 0.95:
        return False
    hinge = contacts.points[contacts.labels == host]
    if np.quantile(contacts.points[:, 2], 0.95) > np.median(points[:, 2]):  # It leans on something.
        return False
    return min(_measure_span(hinge, points), _measure_span(hinge, clusters.sample(host))) > MIN_HINGE_SPAN


def _measure_span(seam: np.ndarray, points: np.ndarray) -> float:
    """Return the horizontal length of a seam, as a share of the extent of `points` in the same direction."""
    if len(seam) < 3:
        return 0.0
    _, sides, yaw = enclosing_rectangle(seam[:, :2])
    longest = max(np.ptp(points[:, :2] @ (np.cos(yaw), np.sin(yaw))), 0.3 * np.ptp(points, axis=0).max())
    return float(sides[0] / longest)
