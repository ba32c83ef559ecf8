"""Split touching objects along concave creases, using geometry and color alone."""

from itertools import combinations

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from reconstruct.fusion.footprints import enclosing_rectangle
from reconstruct.fusion.meshes import label_components
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface, group_by_label

MIN_CREASE_CONCAVITY = 0.28  # A square corner has about 0.6, and the inside of a cup 0.15.
CREASE_DILATION = 2  # Noise leaves gaps in a crease, so it is widened by this many vertices.
MIN_BRIDGE_VERTICES = 150  # A smaller patch cannot join two others.
MAX_NARROW_CONTACT = 0.45  # The length of a narrow contact, as a share of the narrower patch's width.
MIN_SEPARATE_SIZE_M = 0.035  # Smaller parts side by side may be a tool's head and handle.
MAX_SEAM_GAP_TOLERANCES, SEAM_DEPTH_TOLERANCES = 9.0, 8.0
MIN_FACE_SHARE, MIN_FLAT_SHARE = 0.1, 0.72  # The least area of one flat face, and of all flat faces.
LIGHTNESS_WEIGHT = 0.4  # A shadow changes mostly lightness.
MIN_COLOR_DIFFERENCE = 13.0  # The CIELAB distance above which two colors count as different.


def find_convex_patches(surface: SceneSurface, basins: list[np.ndarray]) -> np.ndarray:
    """Label the regions between concave creases within each watershed basin. Other vertices get -1."""
    basin_of = np.full(len(surface.vertices), -1)
    for number, rows in enumerate(basins):
        basin_of[rows] = number
    corners = basin_of[surface.mesh.faces]
    faces = surface.mesh.faces[(corners[:, 0] >= 0) & (np.ptp(corners, axis=1) == 0)]
    crease = label_components(faces, (basin_of >= 0) & (surface.concavity > MIN_CREASE_CONCAVITY))
    crease = (crease >= 0) & (np.bincount(crease + 1)[crease + 1] > 1)
    for _ in range(CREASE_DILATION):
        crease[faces[crease[faces].any(axis=1)]] = True
    patches = label_components(faces, (basin_of >= 0) & ~crease)
    return np.where(np.bincount(patches + 1)[patches + 1] >= MIN_VERTICES, patches, -1)


def split_touching_objects(surface: SceneSurface, rows: np.ndarray, patches: np.ndarray) -> list[np.ndarray]:
    """Split the vertex indices `rows` of one watershed basin into the vertex indices of its objects.

    `patches` comes from `find_convex_patches`. Neighbors stay together unless color or shape separates them.
    """
    parts = [rows[group] for group in group_by_label(patches[rows])]
    if len(parts) < 2:
        return [rows]
    groups = DisjointSet(range(len(parts)))
    large = [number for number, part in enumerate(parts) if len(part) >= MIN_BRIDGE_VERTICES]
    trees = {number: KDTree(surface.vertices[parts[number]]) for number in large}
    for first, second in combinations(large, 2):
        if _are_one_object(surface, parts[first], parts[second], trees[first], trees[second]):
            groups.merge(first, second)
    owners = np.repeat([groups[number] for number in range(len(parts))], [len(part) for part in parts])
    nearest = KDTree(surface.vertices[np.concatenate(parts)]).query(surface.vertices[rows])[1]
    return [rows[group] for group in group_by_label(owners[nearest])]


def has_flat_faces(normals: np.ndarray) -> bool:
    """Return whether most of a surface with these (N, 3) normals lies on a few flat faces."""
    sample = normals[:: len(normals) // 200 + 1]
    on_large_face = np.mean(sample @ sample.T > 0.98, axis=1) > MIN_FACE_SHARE
    return bool(on_large_face.mean() > MIN_FLAT_SHARE)


def colors_differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two sets of (N, 3) RGB colors in [0, 1] differ by more than a shadow would explain."""
    if not len(first) or not len(second):
        return False
    medians = np.array([[np.median(first, axis=0), np.median(second, axis=0)]], np.float32)
    lab = cv2.cvtColor(medians, cv2.COLOR_RGB2Lab)[0] * (LIGHTNESS_WEIGHT, 1, 1)
    return bool(np.linalg.norm(lab[0] - lab[1]) > MIN_COLOR_DIFFERENCE)


def _are_one_object(
    surface: SceneSurface, first: np.ndarray, second: np.ndarray, first_tree: KDTree, second_tree: KDTree
) -> bool:
    """Return whether two convex patches are one object, judging by their gap, seam length and colors."""
    tolerance, colors = surface.tolerance, surface.mesh.colors
    first, second = first[::3], second[::3]
    reach = (MAX_SEAM_GAP_TOLERANCES + SEAM_DEPTH_TOLERANCES) * tolerance
    first_gaps = second_tree.query(surface.vertices[first], distance_upper_bound=reach)[0]
    gap = first_gaps.min()
    if gap > MAX_SEAM_GAP_TOLERANCES * tolerance:
        return False
    second_gaps = first_tree.query(surface.vertices[second], distance_upper_bound=reach)[0]
    depth = gap + SEAM_DEPTH_TOLERANCES * tolerance
    differ = colors_differ(colors[first[first_gaps < depth]], colors[second[second_gaps < depth]])
    points = [surface.vertices[first], surface.vertices[second]]
    if abs(points[0][:, 2].min() - points[1][:, 2].min()) > 4 * tolerance:  # One is on top of the other.
        return not differ
    widths = [enclosing_rectangle(patch[:, :2])[1][1] for patch in points]
    seam = points[0][first_gaps < gap + 1.5 * tolerance, :2]
    contact = enclosing_rectangle(seam)[1][0] - 2 * CREASE_DILATION * tolerance
    size = min(*widths, *(np.ptp(patch[:, 2]) for patch in points))
    is_narrow = contact < MAX_NARROW_CONTACT * min(widths) and min(widths) > MIN_SEPARATE_SIZE_M
    return not (is_narrow or (differ and size > MIN_SEPARATE_SIZE_M))
