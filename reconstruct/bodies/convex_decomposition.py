"""The convex pieces with which a shape collides."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import NamedTuple

import manifold3d
import numpy as np
import trimesh
from scipy.cluster.vq import kmeans2
from scipy.spatial import ConvexHull, KDTree
from trimesh.convex import convex_hull

from reconstruct.bodies.coacd_process import run_coacd_process
from reconstruct.core.transforms import invert, transform_points
from reconstruct.core.warnings import COARSE_COLLISION, BuildWarning
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull
from reconstruct.fusion.meshes import decimate_mesh
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody

DECOMPOSED_TRIANGLES = 1200
HULL_TRIANGLES = 120
CONCAVITY_RANGE = (0.08, 0.3)
MAX_PIECES, MERGE_CANDIDATES = 64, 6
MIN_DENTED_SOLIDITY = 0.62  # A shape that fills less of its hull has holes, however thin it is.
MIN_CONVEX_SOLIDITY = 0.85  # The solid's share of its hull's volume.
MIN_PIECE_VOLUME_SHARE = 1e-4  # Of the volume. CoACD can return flat pieces.
COARSE_PIECES, COARSE_SAMPLES = 24, 6000
DENT_SAMPLES = 1000
MIN_FULL_FOOT_SHARE = 0.85  # The underside's share of its outline.


class ConvexDecomposition(NamedTuple):
    hulls: list[Triangles]
    coarse: bool  # Whether the decomposition failed.


def decompose_convex(
    mesh: trimesh.Trimesh, sole: float = 0.0, tolerance: float = 0.0, max_pieces: int = MAX_PIECES
) -> ConvexDecomposition:
    """Decompose a mesh into convex pieces.

    Args:
        mesh: The shape.
        sole: If above 0, the mesh stands on z = 0, and what is lower than half of this is made flat.
        tolerance: Dents of up to this depth in meters are noise, and need not be followed.
        max_pieces: More pieces than this are merged, since each costs time in every step of physics.
    """
    whole = mesh.convex_hull
    closed = mesh.is_volume
    if closed and mesh.volume > MIN_CONVEX_SOLIDITY * whole.volume:
        return ConvexDecomposition([make_collision_hull(mesh.vertices, sole)], coarse=False)
    if (
        closed
        and mesh.volume > MIN_DENTED_SOLIDITY * whole.volume
        and _measure_dents(mesh, whole) < tolerance
    ):
        return ConvexDecomposition([make_collision_hull(mesh.vertices, sole)], coarse=False)
    given = to_triangles(mesh)
    if closed:
        given = to_triangles(decimate_closed_mesh(given, DECOMPOSED_TRIANGLES))
    # CoACD scales the longest side to 2.
    corners = run_coacd_process(
        given, float(np.clip(2 * tolerance / mesh.extents.max(), *CONCAVITY_RANGE)), closed
    )
    least = MIN_PIECE_VOLUME_SHARE * (mesh.volume if closed else whole.volume)
    solid = [
        piece
        for piece in corners or _cluster_surface(mesh)
        if len(piece) > 3 and ConvexHull(piece, qhull_options="QJ").volume > least
    ]
    solid = _merge_smallest_pieces(solid, max_pieces)
    hulls = [make_collision_hull(piece, sole) for piece in solid or [mesh.vertices]]
    return ConvexDecomposition(
        _add_shared_foot(hulls, mesh, sole) if sole and len(hulls) > 1 else hulls, coarse=not corners
    )


def _merge_smallest_pieces(pieces: list[np.ndarray], count: int) -> list[np.ndarray]:
    """Merge the smallest piece into the neighbor to whose hull it adds least, until `count` are left."""

    def volume(points: np.ndarray) -> float:
        return float(ConvexHull(points, qhull_options="QJ").volume)

    pieces, volumes = list(pieces), [volume(piece) for piece in pieces]
    while len(pieces) > count:
        smallest = int(np.argmin(volumes))
        piece, _ = pieces.pop(smallest), volumes.pop(smallest)
        tree = KDTree(piece)
        nearest = np.argsort([tree.query(other)[0].min() for other in pieces])[:MERGE_CANDIDATES]
        grown = {int(index): volume(np.vstack([pieces[index], piece])) for index in nearest}
        host = min(grown, key=lambda index: grown[index] - volumes[index])
        pieces[host], volumes[host] = np.vstack([pieces[host], piece]), grown[host]
    return pieces


def _measure_dents(mesh: trimesh.Trimesh, hull: trimesh.Trimesh) -> float:
    """Return the depth under its convex hull that nine tenths of a surface stay within."""
    points = trimesh.sample.sample_surface(mesh, DENT_SAMPLES, seed=0)[0]
    return float(np.quantile(-distance_outside_hull(ConvexHull(hull.vertices), points), 0.9))


def make_coarse_warning(name: str) -> BuildWarning:
    text = f"The convex decomposition of {name} failed, so it collides as a coarser shape."
    return BuildWarning(COARSE_COLLISION, text, name)


def make_collision_hull(points: np.ndarray, sole: float = 0.0) -> Triangles:
    """A hull with few corners, those near the underside set on it so that the object does not rock."""
    hull = trimesh.convex.convex_hull(points)
    corners = decimate_mesh(to_triangles(hull), HULL_TRIANGLES).vertices
    corners = corners.clip(*hull.bounds)
    if sole and hull.bounds[1, 2] > sole:
        corners[corners[:, 2] < sole / 2, 2] = 0
    return to_triangles(trimesh.convex.convex_hull(corners))


def to_triangles(mesh: trimesh.Trimesh) -> Triangles:
    return Triangles(np.array(mesh.vertices), np.array(mesh.faces))


def _cluster_surface(mesh: trimesh.Trimesh) -> list[np.ndarray]:
    """Stretches of the surface. Their hulls make a shell, which keeps the wider openings."""
    points = trimesh.sample.sample_surface(mesh, COARSE_SAMPLES, seed=0)[0]
    labels = kmeans2(points, COARSE_PIECES, minit="++", rng=0)[1]
    return [points[labels == label] for label in np.unique(labels)]


def _add_shared_foot(hulls: list[Triangles], mesh: trimesh.Trimesh, sole: float) -> list[Triangles]:
    """Let one piece carry the others. Each that touches the support costs the solver four contacts."""
    flat = (mesh.triangles[:, :, 2] < sole / 2).all(axis=1)
    if not flat.any() or mesh.bounds[1, 2] < 6 * sole:
        return hulls
    rim = convex_hull_2d(mesh.triangles[flat].reshape(-1, 3)[:, :2])
    if mesh.area_faces[flat].sum() < MIN_FULL_FOOT_SHARE * rim.volume:
        return hulls
    ring = rim.points[rim.vertices]
    foot = np.concatenate([np.column_stack([ring, np.full(len(ring), z)]) for z in (0, 2 * sole)])
    raised = [
        make_collision_hull(np.maximum(hull.vertices, (-np.inf, -np.inf, 1.5 * sole)))
        for hull in hulls
        if hull.vertices[:, 2].max() > 2 * sole
    ]
    return [make_collision_hull(foot, sole), *raised]


def decimate_closed_mesh(closed: Triangles, triangles: int) -> trimesh.Trimesh:
    """With `triangles` faces, or as many more as it takes to stay closed."""
    low, high = closed.vertices.min(axis=0), closed.vertices.max(axis=0)
    while triangles < len(closed.faces):
        vertices, faces = decimate_mesh(closed, triangles)
        mesh = trimesh.Trimesh(vertices.clip(low, high), faces)
        if mesh.is_volume:
            return mesh
        triangles *= 2
    return trimesh.Trimesh(*closed, process=False)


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
