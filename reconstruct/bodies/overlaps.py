"""Trim the convex pieces of touching bodies, so that none starts inside another.

A convex piece bulges beyond the surface that it stands for, and PyBullet would push the bodies apart.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, product

import manifold3d
import numpy as np
from scipy.spatial import ConvexHull
from trimesh.convex import convex_hull

from reconstruct.bodies.convex_decomposition import to_triangles
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.writer import RigidBody

CLEARANCE_M = 2e-4  # Both bodies' collision margins.
MIN_PIECE_VOLUME_M3 = 1e-8
CUTS_TRIED = 9
FOOT_HEIGHT_M = 0.001


def remove_overlaps(bodies: Sequence[RigidBody]) -> list[RigidBody]:
    """Return the bodies with each overlapping pair of convex pieces cut apart by a plane."""
    pieces = [
        [transform_points(body.scene_from_object, piece.vertices) for piece in body.convex_pieces]
        for body in bodies
    ]
    surfaces = [transform_points(body.scene_from_object, body.mesh.vertices) for body in bodies]
    changed = set()
    for first, second in combinations(range(len(bodies)), 2):
        if not _boxes_overlap(surfaces[first], surfaces[second]):
            continue
        for i, j in product(range(len(pieces[first])), range(len(pieces[second]))):
            cut = _cut_apart(pieces[first][i], pieces[second][j], surfaces[first], surfaces[second])
            if cut is not None:
                pieces[first][i], pieces[second][j] = cut
                changed |= {first, second}
    trimmed = list(bodies)
    for number in changed:
        object_from_scene = invert(bodies[number].scene_from_object)
        hulls = [
            to_triangles(convex_hull(transform_points(object_from_scene, each)))
            for each in pieces[number]
            if len(each)
        ]
        trimmed[number] = replace(bodies[number], convex_pieces=hulls or bodies[number].convex_pieces)
    return trimmed


def _boxes_overlap(first: np.ndarray, second: np.ndarray) -> bool:
    if not len(first) or not len(second):
        return False
    gaps = np.maximum(first.min(axis=0) - second.max(axis=0), second.min(axis=0) - first.max(axis=0))
    return bool(gaps.max() < CLEARANCE_M)


def _keeps_feet(normal: np.ndarray, pieces: Sequence[np.ndarray], surfaces: Sequence[np.ndarray]) -> bool:
    """Return whether a cut along `normal` leaves two bodies on one support standing on it."""
    floors = [surface[:, 2].min() for surface in surfaces]
    if abs(floors[0] - floors[1]) > FOOT_HEIGHT_M:
        return True
    first_feet, second_feet = (piece[piece[:, 2] < max(floors) + FOOT_HEIGHT_M] @ normal for piece in pieces)
    first_stands = not len(first_feet) or first_feet.mean() < (pieces[1] @ normal).min()
    second_stands = not len(second_feet) or second_feet.mean() > (pieces[0] @ normal).max()
    return first_stands and second_stands


def _cut_apart(
    first: np.ndarray, second: np.ndarray, first_surface: np.ndarray, second_surface: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the corners of two pieces after the cut, or None if they do not overlap.

    The plane is normal to the direction of least penetration that spares their feet. It is placed where it
    cuts off the least of the two bodies' true surfaces.
    """
    if not _boxes_overlap(first, second):
        return None
    solids = [manifold3d.Manifold.hull_points(each) for each in (first, second)]
    if (solids[0] ^ solids[1]).volume() <= 0:
        return None
    planes = [ConvexHull(each, qhull_options="QJ").linearize for each in (first, second)]
    difference = (first[:, None] - second).reshape(-1, 3)  # The Minkowski difference.
    faces = ConvexHull(difference, qhull_options="QJ").linearize
    normals = faces[np.argsort(-faces[:, 3]), :3]
    keeping_feet = (
        each for each in normals if _keeps_feet(each, (first, second), (first_surface, second_surface))
    )
    normal = next(keeping_feet, normals[0])
    offsets = np.linspace((second @ normal).min(), (first @ normal).max(), CUTS_TRIED)
    heights = [
        surface[(surface @ own[:, :3].T + own[:, 3]).max(axis=1) < 5 * CLEARANCE_M] @ normal
        for surface, own in zip((first_surface, second_surface), planes, strict=True)
    ]
    losses = [np.sum((heights[0] - at).clip(0)) + np.sum((at - heights[1]).clip(0)) for at in offsets]
    offset = offsets[np.argmin(losses)]
    kept = [
        solid.trim_by_plane(tuple(sign * normal), sign * offset + CLEARANCE_M / 2)
        for solid, sign in zip(solids, (-1, 1), strict=True)
    ]
    first, second = (
        np.array(solid.to_mesh64().vert_properties)
        if solid.volume() > MIN_PIECE_VOLUME_M3
        else np.zeros((0, 3))
        for solid in kept
    )
    return first, second
