"""Merge each cluster that is only a part of an object into that object, which is called its host.

Masks often separate a handle, a lid or a container's wall, and occlusion cuts an object in two. Static
equilibrium and the shape of the surface show that such parts are attached.
"""

import numpy as np
from scipy.spatial import KDTree

from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull, enclosing_rectangle
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface
from reconstruct.fusion.visibility import FreeSpace
from reconstruct.segmentation.candidates import RIPPLE_TOLERANCES
from reconstruct.segmentation.clusters import MAX_CLUSTER_SAMPLES, Clusters, Contacts, drop_stray_pieces
from reconstruct.segmentation.creases import MIN_CREASE_CONCAVITY, colors_differ, has_flat_faces
from reconstruct.segmentation.lifting import MaskVotes

MIN_INWARD_COSINE = 0.4
MIN_CONTAINER_SHARE = 0.15  # The share of a container's surface that faces inward.
MIN_FACING_SHARE = 0.3  # The share of each of two groups of walls that must face the other.
MIN_SHEET_SHARE = 0.7
MIN_JOINED_SPAN, MIN_HINGE_SPAN = 0.7, 0.85
MAX_WALL_GAP_M = 0.07
MAX_WALL_GAP, MIN_WALL_LENGTH = 0.45, 0.6  # Both are shares of the container's width.
MAX_WALL_THICKNESS = 0.05  # The thickest wall, as a share of the container's width.
MAX_UNDERSIDE_NORMAL_Z = -0.3
MIN_UNDERSIDE_SHARE = 0.25  # The share of a container's base that faces downward.
MAX_BASE_HEIGHT = 0.5  # The highest base, as a share of the container's height.

MAX_PLANAR_GAP_M, MAX_CURVED_GAP_M = 0.15, 0.06
MIN_GAP_VOXELS = 2.5  # Faces that are nearer touch, and the masks have already judged them.
MIN_COPLANAR_COSINE = np.cos(np.radians(15))
MIN_FACE_SHARE = 0.3
MIN_HIDDEN_SHARE = 0.8
MAX_TANGENT_SLOPE = 0.4  # The cosine between a surface's normal and a line that continues that surface.
MAX_SEAM_CONCAVITY = 0.1
MAX_SEPARATE_SHARE = 0.8  # Clusters that more of the views mask apart are two objects, however they curve.
MIN_DISTINCT_VIEWS = 3  # Touching clusters are two objects if this many views only ever mask them apart.
MIN_TANGENT_SHARE = 0.6

MIN_AREA_M2 = 4e-4  # Less surface than this is a fragment.
MAX_FACET_AREA_M2 = 18e-4
MIN_FLATNESS = 0.75  # The length of the mean normal.
MIN_WIDTH_VOXELS = 3.0
MAX_FRAGMENT_GAP = 0.04  # A loose fragment joins an object that is this near, in camera distances.
PROBE_VOXELS = (3.0, 5.0, 8.0)  # How far beneath a cluster free space is looked for.
MIN_ENCLOSED_SHARE = 0.5  # The share of a flat cluster's border that one neighbor must hold.
MAX_CAP_WIDTH = 0.8  # The widest cap, as a share of the host's width.
MIN_FOOT_SHARE = 0.06
MIN_SEAM_LENGTH = 0.4  # The shortest seam, divided by the square root of the cluster's area.
MIN_TOP_SEAM_LENGTH = 1.5
MAX_APPENDAGE_SHARE = 0.35  # The largest appendage, as a share of the host's surface.
MAX_CREASED_SHARE = 0.3
MIN_JOINT_SHARE = 0.2
MIN_CONVEX_SHARE = 0.6
MAX_SIDE_GAP_VOXELS = 3.0
MAX_FRINGE_VOXELS, MIN_FRINGE_SHARE = 7.0, 0.85
TIPPING_DIRECTIONS = np.array([(np.cos(angle), np.sin(angle)) for angle in np.arange(16) * np.pi / 8])


def join_parts(
    surface: SceneSurface, labels: np.ndarray, votes: MaskVotes, free_space: FreeSpace, *, trust_masks: bool
) -> np.ndarray:
    """Return the per-vertex cluster labels with each part merged into its object, smallest part first.

    With `trust_masks`, clusters that the masks set apart stay apart, whatever their shapes.
    """
    clusters = Clusters(surface, labels.copy())
    _reassign_fringes(clusters, votes)
    clusters = Clusters(surface, clusters.labels)
    pending = set(clusters.members)
    while pending:
        label = min(pending, key=lambda other: (len(clusters.members[other]), other))
        pending.remove(label)
        host = _find_host(clusters, label, votes, free_space, trust_masks)
        if host is not None:
            clusters.merge(label, host)
    if not trust_masks:  # A low wall is recognized only once the higher ones have been joined.
        for label in sorted(clusters.members, key=lambda other: (len(clusters.members[other]), other)):
            if (host := find_container(clusters, label, votes)) is not None:
                clusters.merge(label, host)
    return clusters.labels


def _reassign_fringes(clusters: Clusters, votes: MaskVotes) -> None:
    """Relabel the depth that bleeds past the masks' outlines, giving each vertex to the nearest object."""
    surface = clusters.surface
    left_out = {label for label, rows in clusters.members.items() if votes.is_left_out(rows)}
    masked = np.flatnonzero((clusters.labels >= 0) & ~np.isin(clusters.labels, list(left_out)))
    tree = KDTree(surface.vertices[masked])
    for label in left_out:
        rows = clusters.members[label]
        reach = MAX_FRINGE_VOXELS * surface.voxel
        gaps, nearest = tree.query(surface.vertices[rows], distance_upper_bound=reach)
        near = np.isfinite(gaps)
        if near.mean() > MIN_FRINGE_SHARE:
            clusters.labels[rows[near]] = clusters.labels[masked[nearest[near]]]


def _find_host(
    clusters: Clusters, label: int, votes: MaskVotes, free_space: FreeSpace, trust_masks: bool
) -> int | None:
    """Return the label of the object's cluster that cluster `label` is a part of, or None."""
    surface, part, contacts = clusters.surface, clusters.members[label], clusters.find_contacts(label)
    labels, counts = np.unique(contacts.labels, return_counts=True)
    neighbors = labels[np.argsort(-counts)].tolist()
    # Holes in the depth cut pieces off an object, so a host need not touch.
    nearby = neighbors or clusters.find_larger_nearby(label, MAX_FRAGMENT_GAP * surface.camera_distance)
    nearest = nearby[0] if nearby else None
    heights = surface.vertices[part, 2]
    # Frames that disagree leave a second layer over a top. Only masks tell that from a thin object.
    max_layer_thickness = min(RIPPLE_TOLERANCES * surface.resolution.scatter, heights.min())
    is_layer = not votes.views and np.ptp(heights) < max_layer_thickness
    if is_fragment(surface, part) or is_layer:
        return nearest
    if votes.is_left_out(part):  # Background that touches a masked object is no part of it.
        neighbors = [host for host in neighbors if votes.is_left_out(clusters.members[host])]
        nearest = neighbors[0] if neighbors else None
    for host in clusters.find_larger_nearby(label, MAX_SIDE_GAP_VOXELS * surface.voxel):
        if votes.are_two_sides(part, clusters.members[host]):
            return host
    if trust_masks:
        return None
    if (container := find_container(clusters, label, votes)) is not None:
        return container
    if len(neighbors) == 1 and _is_base_of(clusters, label, neighbors[0]):
        return nearest
    for host in neighbors:
        if _meet_at_convex_edge(clusters, label, host) or is_open_lid(clusters, label, host, contacts):
            return host
        if _is_appendage(clusters, label, host, votes) or _join_smoothly(clusters, label, host):
            return host
    is_small = bool(neighbors) and surface.areas[part].sum() < MAX_FACET_AREA_M2
    if is_small and (not votes.views or _is_facet(surface, part)):
        return nearest
    if not can_stand(surface, part, contacts, free_space):
        return max(neighbors, key=lambda host: _rate_host(clusters, label, host, votes), default=nearest)
    for host in neighbors[:1]:
        if _is_inset(clusters, label, host) or _is_cap(surface, part, clusters.members[host]):
            return host
    return find_continuation(clusters, label, votes, free_space)


def _rate_host(clusters: Clusters, label: int, host: int, votes: MaskVotes) -> tuple[int, int]:
    """Score `host` as the owner of part `label`: return (views with a joint mask, smooth seam vertices)."""
    seam = clusters.find_seam(label, host)
    joint, _ = votes.count_joint_views(clusters.members[label], clusters.members[host])
    return joint, int(np.sum(clusters.surface.concavity[seam] < MIN_CREASE_CONCAVITY))


def is_fragment(surface: SceneSurface, part: np.ndarray) -> bool:
    """Return whether a cluster is too small or too narrow to be an object."""
    if len(part) < MIN_VERTICES or surface.areas[part].sum() < MIN_AREA_M2:
        return True
    points = surface.vertices[part]
    spreads = np.sqrt(np.linalg.eigvalsh(np.cov(points.T)).clip(0))
    width = min(np.sqrt(12) * spreads[1], surface.areas[part].sum() / (np.sqrt(12) * spreads[2]))
    return bool(width < MIN_WIDTH_VOXELS * surface.voxel)


def can_stand(surface: SceneSurface, part: np.ndarray, contacts: Contacts, free_space: FreeSpace) -> bool:
    """Return whether a cluster is statically stable, with its centroid over its support polygon.

    The polygon spans the cluster's contacts, and its lowest points that have no observed free space below.
    """
    points = surface.vertices[part[:: len(part) // MAX_CLUSTER_SAMPLES + 1]]
    cells = np.unique(points[:, :2] // (2 * surface.voxel), axis=0, return_inverse=True)[1]
    order = np.argsort(points[:, 2])
    lowest = points[order[np.unique(cells[order], return_index=True)[1]]]
    probes = lowest[:, None] - np.outer(PROBE_VOXELS, (0, 0, surface.voxel))
    free = free_space.contains(probes.reshape(-1, 3)).reshape(len(lowest), -1) & (probes[..., 2] > 0)
    middle = points[:, :2].mean(axis=0)
    hidden = (lowest[~free.any(axis=1), :2] - middle) @ TIPPING_DIRECTIONS.T
    touching = (contacts.points[:, :2] - middle) @ TIPPING_DIRECTIONS.T
    # A few places may escape every camera by chance, so it takes several on each side.
    enough = max(round(MIN_FOOT_SHARE * len(lowest)), 1)
    surrounded = (np.sum(hidden > -surface.voxel, axis=0) >= enough) | (touching > -surface.voxel).any(axis=0)
    return bool(surrounded.all())


def _meet_at_convex_edge(clusters: Clusters, label: int, host: int) -> bool:
    """Return whether a flat cluster joins another along a convex edge, as two faces of one box do."""
    surface, seam = clusters.surface, clusters.find_seam(label, host)
    part = clusters.members[label]
    if np.linalg.norm(surface.normals[part].mean(axis=0)) < MIN_FLATNESS:  # The part is not one face.
        return False
    # Depth often bridges the gap between two level tops, so these need a long seam.
    is_top = surface.normals[part, 2].mean() > 0.5
    if len(seam) < (MIN_TOP_SEAM_LENGTH if is_top else MIN_SEAM_LENGTH) * np.sqrt(len(part)):
        return False
    around = surface.concavity[clusters.find_neighbors(seam)]
    convex = (around.min(axis=1) < -MIN_CREASE_CONCAVITY) & (around.max(axis=1) < MIN_CREASE_CONCAVITY / 2)
    return bool(convex.mean() > MIN_CONVEX_SHARE)


def _join_smoothly(clusters: Clusters, label: int, host: int) -> bool:
    """Return whether cluster `label` and cluster `host` form one curved surface, with no crease between."""
    surface, part, seam = clusters.surface, clusters.members[label], clusters.find_seam(label, host)
    if len(seam) < MIN_SEAM_LENGTH * np.sqrt(len(part)):
        return False
    if has_flat_faces(surface.normals[part]) or has_flat_faces(surface.normals[seam]):
        return False
    creased = surface.concavity[clusters.find_neighbors(seam)].max(axis=1) > MIN_CREASE_CONCAVITY
    wraps_around = np.linalg.norm(surface.normals[seam].mean(axis=0)) < MIN_FLATNESS
    return bool(wraps_around and creased.mean() < MAX_CREASED_SHARE)


def _is_appendage(clusters: Clusters, label: int, host: int, votes: MaskVotes) -> bool:
    """Return whether a small cluster matches `host` in color, and hangs from it or often shares its mask."""
    part, rows, colors = clusters.members[label], clusters.members[host], clusters.surface.mesh.colors
    if len(part) > MAX_APPENDAGE_SHARE * len(rows):
        return False
    around = clusters.find_neighbors(part)
    if colors_differ(colors[part], colors[around[clusters.labels[around] == host]]):
        return False
    joint, separate = votes.count_joint_views(part, rows)
    surface, contacts = clusters.surface, clusters.find_contacts(label)
    heights, seam = surface.vertices[part, 2], contacts.points[contacts.labels == host, 2]
    is_alone = len(seam) > 0.8 * len(contacts.labels) and len(seam) > np.sqrt(len(part))
    is_raised = np.quantile(heights, 0.05) > 2 * surface.margin
    hangs = is_alone and is_raised and np.ptp(seam) > 0.7 * np.ptp(heights)
    return bool(hangs or joint > MIN_JOINT_SHARE * (joint + separate))


def _is_facet(surface: SceneSurface, part: np.ndarray) -> bool:
    """Return whether a cluster is one flat patch that rises above the support, such as a tab or a corner."""
    is_flat = np.linalg.norm(surface.normals[part].mean(axis=0)) > MIN_FLATNESS
    is_off_support = surface.vertices[part, 2].max() > 3 * surface.margin
    return bool(is_flat and is_off_support)


def _is_inset(clusters: Clusters, label: int, host: int) -> bool:
    """Return whether a cluster is a flat or hollow area within the host's surface, such as a label."""
    surface, part, seam = clusters.surface, clusters.members[label], clusters.find_seam(label, host)
    normal = surface.normals[part].mean(axis=0)
    if len(seam) < MIN_ENCLOSED_SHARE * 4 * np.sqrt(len(part)) or np.linalg.norm(normal) < 0.75:
        return False
    normal /= np.linalg.norm(normal)
    offsets = surface.vertices[seam] - surface.vertices[part].mean(axis=0)
    one_sided = np.linalg.norm(offsets.mean(axis=0)) / np.linalg.norm(offsets, axis=1).mean()
    relief = np.quantile(surface.vertices[part] @ normal, 0.9) - np.median(surface.vertices[seam] @ normal)
    return bool(one_sided < 0.5 and relief < surface.voxel)


def _is_cap(surface: SceneSurface, part: np.ndarray, host: np.ndarray) -> bool:
    """Return whether a cluster sits exactly on the axis of a wider, round host, as caps and knobs do."""
    upper, lower = surface.vertices[part], surface.vertices[host]
    if upper[:, 2].min() < np.quantile(lower[:, 2], 0.99) - 4 * surface.voxel:
        return False
    lower = lower[lower[:, 2] > lower[:, 2].mean(), :2]
    center, sides, _ = enclosing_rectangle(lower)
    cap_center, cap_sides, _ = enclosing_rectangle(upper[:, :2])
    is_round = convex_hull_2d(lower).volume < 0.85 * sides.prod() and sides[1] > 0.9 * sides[0]
    centered = np.linalg.norm(cap_center - center) < 1.5 * surface.voxel
    return bool(is_round and centered and cap_sides[0] < MAX_CAP_WIDTH * sides[1])


def find_inward_points(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return a mask of the points whose normals face the object's center, as inside a container."""
    to_middle = (points.min(axis=0) + points.max(axis=0)) / 2 - points
    return np.einsum("ij,ij->i", normals, to_middle) > MIN_INWARD_COSINE * np.linalg.norm(to_middle, axis=1)


def is_concave(surface: SceneSurface, rows: np.ndarray) -> bool:
    """Return whether enough of a cluster's surface faces its center for it to be a container."""
    inward = find_inward_points(surface.vertices[rows], surface.normals[rows])
    return bool(inward.mean() > MIN_CONTAINER_SHARE)


def find_container(clusters: Clusters, label: int, votes: MaskVotes) -> int | None:
    """Return the label of the container that cluster `label` is a wall of, or None."""
    if votes.is_left_out(clusters.members[label]):
        return None
    hosts = clusters.find_larger_nearby(label, MAX_WALL_GAP_M)
    return next((host for host in hosts if _is_wall_of(clusters, label, host)), None)


def _is_wall_of(clusters: Clusters, label: int, host: int) -> bool:
    """Return whether a cluster is a wall that follows and closes the outline of the container `host`."""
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
    is_on_outline = depths < 2 * surface.voxel + MAX_WALL_THICKNESS * width
    on_outline, host_on_outline = np.split(is_on_outline, [len(points)])
    if on_outline.mean() < MIN_SHEET_SHARE or points[:, 2].max() > 1.2 * container[:, 2].max():
        return False
    faces_inward = np.split(find_inward_points(surface.vertices[both], surface.normals[both]), [len(points)])
    if host_on_outline.mean() > MIN_SHEET_SHARE and min(map(np.mean, faces_inward)) > MIN_FACING_SHARE:
        return True  # Two groups of walls face each other across one cavity.
    gaps = KDTree(container[:, :2]).query(points[:, :2])[0]
    if gaps.max() < 4 * surface.voxel:  # The cluster is the other side of a wall of the container.
        return True
    is_inner_wall = find_inward_points(points, surface.normals[sides[0]]).mean() > MIN_SHEET_SHARE
    if not is_inner_wall and not is_concave(surface, clusters.members[host]):
        return False  # The cluster is a whole container, and the other stands beside it.
    is_long = enclosing_rectangle(points[:, :2])[1][0] > MIN_WALL_LENGTH * width
    return is_long and _measure_span(points[gaps < MAX_WALL_GAP * width], points) > MIN_JOINED_SPAN


def _is_base_of(clusters: Clusters, label: int, host: int) -> bool:
    """Return whether a cluster is the tapering base of the container `host`, such as a bowl's unglazed foot.

    Such a base lies wholly under the container and faces downward. Contents and pedestals do not.
    """
    surface, part, rows = clusters.surface, clusters.members[label], clusters.members[host]
    if np.mean(surface.normals[part, 2] < MAX_UNDERSIDE_NORMAL_Z) < MIN_UNDERSIDE_SHARE:
        return False
    points, container = surface.vertices[part], surface.vertices[rows]
    if points[:, 2].max() > MAX_BASE_HEIGHT * container[:, 2].max() or not is_concave(surface, rows):
        return False
    return bool(distance_outside_hull(convex_hull_2d(container[:, :2]), points[:, :2]).max() < 0)


def is_open_lid(clusters: Clusters, label: int, host: int, contacts: Contacts) -> bool:
    """Return whether a cluster is an open lid: a sloping sheet hinged along the whole length of `host`."""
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


def find_continuation(clusters: Clusters, label: int, votes: MaskVotes, free_space: FreeSpace) -> int | None:
    """Return a larger cluster whose surface continues that of cluster `label` behind an occluder, or None."""
    surface, part = clusters.surface, clusters.members[label]
    for other in clusters.find_larger_nearby(label, MAX_PLANAR_GAP_M):
        rows = clusters.members[other]
        if _share_a_plane(surface, part, rows, free_space):
            return other
        joint, separate = votes.count_joint_views(part, rows)
        is_distinct = separate > MAX_SEPARATE_SHARE * len(votes.views)
        if not joint and separate >= MIN_DISTINCT_VIEWS:
            is_distinct |= bool(len(clusters.find_seam(label, other)))
        if not is_distinct and _continue_smoothly(surface, part, rows, free_space):
            return other
    return None


def _share_a_plane(
    surface: SceneSurface, first: np.ndarray, second: np.ndarray, free_space: FreeSpace
) -> bool:
    """Return whether the main face of `first` and a face of `second` are one plane with an occluded gap."""
    normals = surface.normals[first[:: len(first) // 200 + 1]]
    alike = normals @ normals.T > MIN_COPLANAR_COSINE
    normal = normals[alike[alike.sum(axis=1).argmax()]].mean(axis=0)
    normal /= np.linalg.norm(normal)
    face = surface.vertices[first[surface.normals[first] @ normal > MIN_COPLANAR_COSINE]]
    rest = surface.vertices[second[surface.normals[second] @ normal > MIN_COPLANAR_COSINE]]
    if len(face) < MIN_FACE_SHARE * len(first):
        return False
    rest = rest[np.abs((rest - face.mean(axis=0)) @ normal) < 4 * surface.voxel]
    if len(rest) < 2 * MIN_VERTICES:
        return False
    both = np.vstack([face, rest])
    heights = (both - both.mean(axis=0)) @ np.linalg.eigh(np.cov(both.T))[1][:, 0]
    if max(np.median(np.abs(part)) for part in np.split(heights, [len(face)])) > surface.voxel / 3:
        return False
    gaps, nearest = KDTree(rest).query(face)
    if not MIN_GAP_VOXELS * surface.voxel < gaps.min() < MAX_PLANAR_GAP_M:
        return False
    edge = gaps < gaps.min() + 3 * surface.voxel
    bridge = _sample_gaps(face[edge], rest[nearest[edge]])
    return bool(free_space.is_occluded(bridge).mean() > MIN_HIDDEN_SHARE)


def _continue_smoothly(
    surface: SceneSurface, first: np.ndarray, second: np.ndarray, free_space: FreeSpace
) -> bool:
    """Return whether two surfaces of one color continue smoothly into each other across an occluded gap."""
    first, second = (rows[:: len(rows) // MAX_CLUSTER_SAMPLES + 1] for rows in (first, second))
    if colors_differ(surface.mesh.colors[first], surface.mesh.colors[second]):
        return False
    gaps, nearest = KDTree(surface.vertices[second]).query(surface.vertices[first])
    gap = np.quantile(gaps, 0.03)
    if gap > MAX_CURVED_GAP_M:
        return False
    edge = (gaps < gap + 3 * surface.voxel) & (gaps > 0)
    ends = first[edge], second[nearest[edge]]
    if surface.concavity[np.concatenate(ends)].mean() > MAX_SEAM_CONCAVITY:
        return False
    directions = (surface.vertices[ends[1]] - surface.vertices[ends[0]]) / gaps[edge, None]
    slopes = np.array([np.einsum("ij,ij->i", surface.normals[end], directions) for end in ends])
    agreeing = np.einsum("ij,ij->i", *(surface.normals[end] for end in ends)) > 0.5
    if np.mean(agreeing & (np.abs(slopes).max(axis=0) < MAX_TANGENT_SLOPE)) < MIN_TANGENT_SHARE:
        return False
    inward = surface.voxel * surface.normals[ends[0]]
    bridge = _sample_gaps(*(surface.vertices[end] - inward for end in ends))
    is_hidden = free_space.is_occluded(bridge).mean() > MIN_HIDDEN_SHARE / 2
    return bool(is_hidden and not free_space.contains(bridge).any())


def _sample_gaps(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return (M, 3) points on the middle third of the line segments from `starts` to `ends`."""
    return np.linspace(starts, ends, 7)[2:-2].reshape(-1, 3)
