"""Recognize two clusters as one object whose middle another object hides."""

import numpy as np
from scipy.spatial import KDTree

from reconstruct.fusion.free_space import FreeSpace
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface
from reconstruct.segmentation.clusters import MAX_CLUSTER_SAMPLES, Clusters
from reconstruct.segmentation.creases import colors_differ
from reconstruct.segmentation.votes import MaskVotes

MAX_PLANAR_GAP_M, MAX_CURVED_GAP_M = 0.15, 0.06
MIN_GAP_VOXELS = 2.5  # Faces that are nearer touch, and the masks have already judged them.
MIN_COPLANAR_COSINE = np.cos(np.radians(15))
MIN_FACE_SHARE = 0.3
MIN_HIDDEN_SHARE = 0.8
MAX_TANGENT_SLOPE = 0.4  # The cosine between a surface's normal and a line that continues that surface.
MAX_SEAM_CONCAVITY = 0.1
MAX_SEPARATE_SHARE = 0.8  # Clusters that more of the views mask apart are two objects, however they curve.
MIN_DISTINCT_VIEWS = 3  # So are clusters that touch, if this many views mask them apart and none together.
MIN_TANGENT_SHARE = 0.6


def find_continuation(clusters: Clusters, label: int, votes: MaskVotes, free_space: FreeSpace) -> int | None:
    """Return a larger cluster whose surface continues this one's across a gap that no camera saw into."""
    surface, own = clusters.surface, clusters.members[label]
    for other in clusters.find_larger_nearby(label, MAX_PLANAR_GAP_M):
        rows = clusters.members[other]
        if _share_a_plane(surface, own, rows, free_space):
            return other
        joint, separate = votes.count_joint_views(own, rows)
        is_distinct = separate > MAX_SEPARATE_SHARE * len(votes.views)
        if not joint and separate >= MIN_DISTINCT_VIEWS:
            is_distinct |= bool(len(clusters.find_seam(label, other)))
        if not is_distinct and _continue_smoothly(surface, own, rows, free_space):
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
    face, rest = (
        surface.vertices[rows[surface.normals[rows] @ normal > MIN_COPLANAR_COSINE]]
        for rows in (first, second)
    )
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
    return bool(
        free_space.is_occluded(_sample_gaps(face[edge], rest[nearest[edge]])).mean() > MIN_HIDDEN_SHARE
    )


def _continue_smoothly(
    surface: SceneSurface, first: np.ndarray, second: np.ndarray, free_space: FreeSpace
) -> bool:
    """Return whether two surfaces of one color run toward each other, and neither is seen to end."""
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
    return bool(
        free_space.is_occluded(bridge).mean() > MIN_HIDDEN_SHARE / 2 and not free_space.contains(bridge).any()
    )


def _sample_gaps(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return points on the middle third of each segment."""
    return np.linspace(starts, ends, 7)[2:-2].reshape(-1, 3)
