"""Approximate convex decomposition of collision shapes, and trimming of pieces that overlap another body."""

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
MIN_CONVEX_SOLIDITY = 0.85  # A shape that fills more of its convex hull is a single piece.
MIN_PIECE_VOLUME_SHARE = 1e-4  # CoACD can return flat pieces, which are dropped.
COARSE_PIECES, COARSE_SAMPLES = 24, 6000
DENT_SAMPLES = 1000
MIN_FULL_FOOT_SHARE = 0.85  # An underside that fills this share of its outline becomes one piece.

CLEARANCE_M = 2e-4  # This gap covers the collision margins of both bodies.
MIN_PIECE_VOLUME_M3 = 1e-8
CUTS_TRIED = 9
FOOT_HEIGHT_M = 0.001


class ConvexDecomposition(NamedTuple):
    hulls: list[Triangles]
    coarse: bool  # Whether the decomposition failed.


def decompose_convex(
    mesh: trimesh.Trimesh, sole: float = 0.0, tolerance: float = 0.0, max_pieces: int = MAX_PIECES
) -> ConvexDecomposition:
    """Decompose a mesh into convex pieces with CoACD, or into coarser pieces if that fails.

    Args:
        mesh: The shape.
        sole: If positive, vertices below half this height are moved to z = 0, to flatten the underside.
        tolerance: Dents of up to this depth in meters are noise, and need not be followed.
        max_pieces: More pieces than this are merged, since each costs time in every step of physics.
    """
    hull = mesh.convex_hull
    closed = mesh.is_volume
    is_convex = closed and mesh.volume > MIN_CONVEX_SOLIDITY * hull.volume
    is_compact = closed and mesh.volume > MIN_DENTED_SOLIDITY * hull.volume
    if is_convex or (is_compact and _measure_dents(mesh, hull) < tolerance):
        return ConvexDecomposition([make_collision_hull(mesh.vertices, sole)], coarse=False)
    triangles = to_triangles(mesh)
    if closed:
        triangles = to_triangles(decimate_closed_mesh(triangles, DECOMPOSED_TRIANGLES))
    # CoACD scales the longest side to 2.
    threshold = float(np.clip(2 * tolerance / mesh.extents.max(), *CONCAVITY_RANGE))
    corners = run_coacd_process(triangles, threshold, closed)
    min_volume = MIN_PIECE_VOLUME_SHARE * (mesh.volume if closed else hull.volume)
    pieces = corners or _cluster_surface(mesh)
    pieces = [piece for piece in pieces if len(piece) > 3 and _measure_hull_volume(piece) > min_volume]
    pieces = _merge_smallest_pieces(pieces, max_pieces)
    hulls = [make_collision_hull(piece, sole) for piece in pieces or [mesh.vertices]]
    if sole and len(hulls) > 1:
        hulls = _add_shared_foot(hulls, mesh, sole)
    return ConvexDecomposition(hulls, coarse=not corners)


def _merge_smallest_pieces(pieces: list[np.ndarray], count: int) -> list[np.ndarray]:
    """Merge the smallest piece into the neighbor whose hull grows least, until `count` pieces are left."""

    pieces, volumes = list(pieces), [_measure_hull_volume(piece) for piece in pieces]
    while len(pieces) > count:
        smallest = int(np.argmin(volumes))
        piece, _ = pieces.pop(smallest), volumes.pop(smallest)
        tree = KDTree(piece)
        nearest = np.argsort([tree.query(other)[0].min() for other in pieces])[:MERGE_CANDIDATES]
        grown = {int(index): _measure_hull_volume(np.vstack([pieces[index], piece])) for index in nearest}
        host = min(grown, key=lambda index: grown[index] - volumes[index])
        pieces[host], volumes[host] = np.vstack([pieces[host], piece]), grown[host]
    return pieces


def _measure_hull_volume(points: np.ndarray) -> float:
    return float(ConvexHull(points, qhull_options="QJ").volume)


def _measure_dents(mesh: trimesh.Trimesh, hull: trimesh.Trimesh) -> float:
    """Return the 90th percentile of the depth of a surface beneath its convex hull, in meters."""
    points = trimesh.sample.sample_surface(mesh, DENT_SAMPLES, seed=0)[0]
    return float(np.quantile(-distance_outside_hull(ConvexHull(hull.vertices), points), 0.9))


def make_coarse_warning(name: str) -> BuildWarning:
    text = f"The convex decomposition of {name} failed, so it collides as a coarser shape."
    return BuildWarning(COARSE_COLLISION, text, name)


def make_collision_hull(points: np.ndarray, sole: float = 0.0) -> Triangles:
    """Return a decimated convex hull. Vertices below `sole / 2` move to z = 0, to flatten its base."""
    hull = trimesh.convex.convex_hull(points)
    corners = decimate_mesh(to_triangles(hull), HULL_TRIANGLES).vertices
    corners = corners.clip(*hull.bounds)
    if sole and hull.bounds[1, 2] > sole:
        corners[corners[:, 2] < sole / 2, 2] = 0
    return to_triangles(trimesh.convex.convex_hull(corners))


def to_triangles(mesh: trimesh.Trimesh) -> Triangles:
    return Triangles(np.array(mesh.vertices), np.array(mesh.faces))


def _cluster_surface(mesh: trimesh.Trimesh) -> list[np.ndarray]:
    """Split a surface into patches by k-means. Their hulls form a shell that keeps wide openings open."""
    points = trimesh.sample.sample_surface(mesh, COARSE_SAMPLES, seed=0)[0]
    labels = kmeans2(points, COARSE_PIECES, minit="++", rng=0)[1]
    return [points[labels == label] for label in np.unique(labels)]


def _add_shared_foot(hulls: list[Triangles], mesh: trimesh.Trimesh, sole: float) -> list[Triangles]:
    """Replace the pieces' undersides by one flat piece, so that PyBullet solves fewer contacts."""
    flat = (mesh.triangles[:, :, 2] < sole / 2).all(axis=1)
    if not flat.any() or mesh.bounds[1, 2] < 6 * sole:
        return hulls
    rim = convex_hull_2d(mesh.triangles[flat].reshape(-1, 3)[:, :2])
    if mesh.area_faces[flat].sum() < MIN_FULL_FOOT_SHARE * rim.volume:
        return hulls
    ring = rim.points[rim.vertices]
    foot = np.concatenate([np.column_stack([ring, np.full(len(ring), z)]) for z in (0, 2 * sole)])
    tall = (hull.vertices for hull in hulls if hull.vertices[:, 2].max() > 2 * sole)
    raised = [make_collision_hull(np.maximum(vertices, (-np.inf, -np.inf, 1.5 * sole))) for vertices in tall]
    return [make_collision_hull(foot, sole), *raised]


def decimate_closed_mesh(closed: Triangles, triangles: int) -> trimesh.Trimesh:
    """Decimate a watertight mesh to `triangles` faces. Double that count until it stays watertight."""
    low, high = closed.vertices.min(axis=0), closed.vertices.max(axis=0)
    while triangles < len(closed.faces):
        vertices, faces = decimate_mesh(closed, triangles)
        mesh = trimesh.Trimesh(vertices.clip(low, high), faces)
        if mesh.is_volume:
            return mesh
        triangles *= 2
    return trimesh.Trimesh(*closed, process=False)


def get_scene_pieces(body: RigidBody) -> list[np.ndarray]:
    """Return the (N, 3) vertices of each of a body's convex pieces, in the scene frame."""
    return [transform_points(body.scene_from_object, piece.vertices) for piece in body.convex_pieces]


def remove_overlaps(bodies: Sequence[RigidBody]) -> list[RigidBody]:
    """Cut each overlapping pair of convex pieces apart by a plane, so that no body starts inside another.

    A convex piece bulges beyond the true surface, and PyBullet would push such bodies apart.
    """
    pieces = [get_scene_pieces(body) for body in bodies]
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
        local = (transform_points(object_from_scene, piece) for piece in pieces[number] if len(piece))
        hulls = [to_triangles(convex_hull(piece)) for piece in local]
        trimmed[number] = replace(bodies[number], convex_pieces=hulls or bodies[number].convex_pieces)
    return trimmed


def _boxes_overlap(first: np.ndarray, second: np.ndarray) -> bool:
    if not len(first) or not len(second):
        return False
    gaps = np.maximum(first.min(axis=0) - second.max(axis=0), second.min(axis=0) - first.max(axis=0))
    return bool(gaps.max() < CLEARANCE_M)


def _keeps_feet(normal: np.ndarray, pieces: Sequence[np.ndarray], surfaces: Sequence[np.ndarray]) -> bool:
    """Return whether two bodies that share a support keep their undersides after a cut along `normal`."""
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
    """Return the vertices of two convex pieces after cutting them apart, or None if they do not overlap.

    The cutting plane is normal to the direction of least penetration that keeps both bodies' undersides. It
    is placed to cut off as little as possible of the bodies' true surfaces.
    """
    if not _boxes_overlap(first, second):
        return None
    solids = [manifold3d.Manifold.hull_points(piece) for piece in (first, second)]
    if (solids[0] ^ solids[1]).volume() <= 0:
        return None
    planes = [ConvexHull(piece, qhull_options="QJ").equations for piece in (first, second)]
    difference = (first[:, None] - second).reshape(-1, 3)  # The Minkowski difference.
    faces = ConvexHull(difference, qhull_options="QJ").equations
    normals = faces[np.argsort(-faces[:, 3]), :3]
    surfaces = (first_surface, second_surface)
    safe_normals = (normal for normal in normals if _keeps_feet(normal, (first, second), surfaces))
    normal = next(safe_normals, normals[0])
    offsets = np.linspace((second @ normal).min(), (first @ normal).max(), CUTS_TRIED)
    heights = [
        surface[(surface @ sides[:, :3].T + sides[:, 3]).max(axis=1) < 5 * CLEARANCE_M] @ normal
        for surface, sides in zip(surfaces, planes, strict=True)
    ]
    losses = [np.sum((heights[0] - at).clip(0)) + np.sum((at - heights[1]).clip(0)) for at in offsets]
    offset = offsets[np.argmin(losses)]
    remainders = []
    for solid, sign in zip(solids, (-1, 1), strict=True):
        cut = solid.trim_by_plane(tuple(sign * normal), sign * offset + CLEARANCE_M / 2)
        is_left = cut.volume() > MIN_PIECE_VOLUME_M3
        remainders.append(np.array(cut.to_mesh64().vert_properties) if is_left else np.zeros((0, 3)))
    return remainders[0], remainders[1]
