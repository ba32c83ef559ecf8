"""The convex pieces with which a shape collides."""

from typing import NamedTuple

import numpy as np
import trimesh
from scipy.cluster.vq import kmeans2
from scipy.spatial import ConvexHull, KDTree

from reconstruct.bodies.coacd_process import run_coacd_process
from reconstruct.core.warnings import COARSE_COLLISION, BuildWarning
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull
from reconstruct.fusion.meshes import decimate_mesh
from reconstruct.scene.triangles import Triangles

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
