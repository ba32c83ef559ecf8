"""The geometry of a support: its outline, point queries against it, its mesh and its convex decomposition."""

from functools import lru_cache
from itertools import combinations, pairwise

import numpy as np
import shapely
from scipy.spatial import ConvexHull

from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.manifest import Manifest, Support
from reconstruct.scene.triangles import Triangles

SAME_LEVEL_M = 0.01  # Supports whose tops differ by less than this are told apart by their outlines.

MIN_AREA_M2 = 4e-6  # Smaller pieces and concavities are ignored.
ROUNDING_M = 1e-6

# A sliding object catches on the edge of a piece, even one that is level with its neighbor. So each piece
# goes on past its seams as a ramp under its neighbors' tops. These are distances from the seam, and depths.
RAMP_PROFILE_M = ((0.03, 0.0002), (0.06, 0.0015), (0.08, 0.006))


def make_top_polygon(support: Support) -> shapely.Polygon:
    """Return the top face of a support, in its own frame."""
    if support.outline is None:
        half_x, half_y = support.size[0] / 2, support.size[1] / 2
        return shapely.box(-half_x, -half_y, half_x, half_y)
    return shapely.Polygon(support.outline, support.holes)


def get_top_corners(support: Support) -> np.ndarray:
    """Return the (N, 3) corners of a support's outline, in the scene frame."""
    corners = shapely.get_coordinates(make_top_polygon(support).exterior)[:-1]
    return transform_points(np.array(support.scene_from_support), np.pad(corners, ((0, 0), (0, 1))))


def distance_outside_support(support: Support, points: np.ndarray) -> np.ndarray:
    """Return the horizontal distance of (..., 3) scene-frame points from the outline, negative inside."""
    x, y = _to_top_plane(support, points)
    polygon = make_top_polygon(support)
    squared = np.full(np.shape(x), np.inf)
    for ring in shapely.get_rings(polygon):
        corners = shapely.get_coordinates(ring)
        for (start_x, start_y), (edge_x, edge_y) in zip(corners, np.diff(corners, axis=0), strict=False):
            from_x, from_y = x - start_x, y - start_y
            along = np.clip((from_x * edge_x + from_y * edge_y) / max(edge_x**2 + edge_y**2, 1e-18), 0, 1)
            squared = np.minimum(squared, (from_x - along * edge_x) ** 2 + (from_y - along * edge_y) ** 2)
    return np.where(shapely.contains_xy(polygon, x, y), -1, 1) * np.sqrt(squared)


def is_over_support(support: Support, points: np.ndarray) -> np.ndarray:
    """Tell which of (..., 3) scene-frame points are horizontally inside a support's outline."""
    x, y = _to_top_plane(support, points)
    if support.outline is None:
        return np.asarray((np.abs(x) < support.size[0] / 2) & (np.abs(y) < support.size[1] / 2))
    return np.asarray(shapely.contains_xy(make_top_polygon(support), x, y))


def overhangs_support(support: Support, points: np.ndarray) -> bool:
    """Tell whether the convex hull of (N, 3) scene-frame points reaches beyond the edge of a support."""
    if not is_over_support(support, points).all():
        return True
    if support.outline is None:
        return False
    footprint = shapely.multipoints(np.column_stack(_to_top_plane(support, points))).convex_hull
    return not make_top_polygon(support).covers(footprint)


def find_support_under(manifest: Manifest, point: np.ndarray) -> int:
    """Return the index of the support whose top is at the height of a scene-frame point, or nearest to it."""
    gaps = np.abs([support.scene_from_support[2][3] - point[2] for support in manifest.supports])
    level = np.flatnonzero(gaps <= gaps.min() + SAME_LEVEL_M).tolist()
    outside = {i: max(0.0, float(distance_outside_support(manifest.supports[i], point))) for i in level}
    return int(min(level, key=lambda i: (outside[i], gaps[i])))


def make_test_table(support: Support, side: float, thickness: float) -> Support:
    """Return a square, box-shaped support at the origin with the friction and restitution of `support`."""
    shape = {"size": [side, side, thickness], "outline": None, "holes": []}
    return support.model_copy(update={"scene_from_support": np.eye(4).tolist(), **shape})


def _to_top_plane(support: Support, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    local = transform_points(invert(np.array(support.scene_from_support)), np.asarray(points, float))
    return local[..., 0], local[..., 1]


def make_support_mesh(support: Support) -> Triangles:
    """Return the closed surface of a support, in its own frame."""
    return _extrude(make_top_polygon(support), support.size[2])


def decompose_support(support: Support) -> tuple[Triangles, ...]:
    """Return convex meshes, in a support's frame, whose union is the support. A convex support gives one."""
    return _decompose(make_top_polygon(support), support.size[2])


@lru_cache(maxsize=64)  # A world is rebuilt for every episode.
def _decompose(polygon: shapely.Polygon, thickness: float) -> tuple[Triangles, ...]:
    solids = []
    for piece in _split_polygon(polygon):
        grown, share = _grow_within(piece, polygon)
        layers = [(piece, 0.0), (grown, thickness)]
        for distance, depth in RAMP_PROFILE_M:
            level = grown.intersection(piece.buffer(share * distance, join_style="mitre"))
            layers.append((level, min(depth, thickness)))
        outlines = [(shapely.get_coordinates(level.simplify(ROUNDING_M)), depth) for level, depth in layers]
        corners = [(x, y, -depth) for outline, depth in outlines for x, y in outline]
        solids.append(_make_hull_mesh(np.round(corners, 6)))
    return tuple(solids)


def _split_polygon(polygon: shapely.Polygon) -> list[shapely.Polygon]:
    """Cut a polygon into convex pieces along the lines of its own edges, shortest cut first.

    An L shape becomes two rectangles, whose tight bounding boxes save PyBullet most collision tests.
    """
    if _is_convex(polygon):
        return [polygon.convex_hull]
    sides = [_make_left_half_plane(edge, polygon.length) for edge in _list_edges(polygon)]
    cuts = [side for side in sides if polygon.difference(side).area > MIN_AREA_M2]
    if not cuts:
        return [polygon.convex_hull]
    interior = polygon.buffer(-ROUNDING_M)
    side = min(cuts, key=lambda side: interior.intersection(side.exterior).length)
    # Snapping to a grid removes the slivers that a cut along an edge leaves.
    halves = [cut(polygon, side, grid_size=ROUNDING_M) for cut in (shapely.intersection, shapely.difference)]
    parts = shapely.simplify(shapely.get_parts(halves), 2 * ROUNDING_M)
    pieces = [piece for part in parts if part.area > MIN_AREA_M2 for piece in _split_polygon(part)]
    return _join_convex(pieces)


def _join_convex(pieces: list[shapely.Polygon]) -> list[shapely.Polygon]:
    """Merge pairs of pieces for as long as the union of some pair is convex."""
    for one, other in combinations(pieces, 2):
        both = shapely.union(one, other)
        if _is_convex(both):
            return _join_convex([both.convex_hull, *(piece for piece in pieces if piece not in (one, other))])
    return pieces


def _list_edges(polygon: shapely.Polygon) -> list[shapely.LineString]:
    """Return the edges of a polygon, directed so that it lies to their left."""
    rings = map(shapely.get_coordinates, shapely.get_rings(shapely.orient_polygons(polygon)))
    edges = (shapely.LineString(ends) for ring in rings for ends in pairwise(ring))
    return [edge for edge in edges if edge.length > ROUNDING_M]


def _grow_within(piece: shapely.Polygon, polygon: shapely.Polygon) -> tuple[shapely.Polygon, float]:
    """Dilate `piece` within `polygon`. Return it, and its growth as a share of `RAMP_PROFILE_M`'s length."""
    edges = sorted(_list_edges(polygon), key=piece.distance)
    for share in (1.0, 0.5, 0.25, 0.125):
        grown = piece.buffer(share * RAMP_PROFILE_M[-1][0], join_style="mitre")
        for edge in edges:
            inner_side = _make_left_half_plane(edge, polygon.length)
            if edge.intersects(grown) and piece.difference(inner_side).area < MIN_AREA_M2:
                grown = grown.intersection(inner_side)
        if grown.difference(polygon).area < 2 * MIN_AREA_M2:
            return grown, share
    return piece, 0.0


def _make_left_half_plane(edge: shapely.LineString, reach: float) -> shapely.Polygon:
    """Return the half-plane to the left of an edge, out to `reach` from it."""
    start, end = shapely.get_coordinates(edge)
    along = reach * (end - start) / edge.length
    return shapely.LineString([start - along, end + along]).buffer(reach, single_sided=True)


def _make_hull_mesh(points: np.ndarray) -> Triangles:
    hull = ConvexHull(points[ConvexHull(points).vertices])
    a, b, c = hull.points[hull.simplices].swapaxes(0, 1)
    inward = (np.cross(b - a, c - a) * hull.equations[:, :3]).sum(axis=1) < 0
    return Triangles(hull.points, np.where(inward[:, None], hull.simplices[:, ::-1], hull.simplices))


def _is_convex(polygon: shapely.Geometry) -> bool:
    return bool(polygon.convex_hull.area <= polygon.area + MIN_AREA_M2)


def _extrude(polygon: shapely.Polygon, thickness: float) -> Triangles:
    """Extrude a polygon from z = 0 down by `thickness`, and return the closed mesh."""
    triangles = shapely.orient_polygons(shapely.get_parts(shapely.constrained_delaunay_triangles(polygon)))
    corners = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
    flat, indices = np.unique(corners.reshape(-1, 2), axis=0, return_inverse=True)
    top, below = indices.reshape(-1, 3), len(flat)
    edges = {(a, b) for face in top.tolist() for a, b in zip(face, face[1:] + face[:1], strict=True)}
    rim = sorted((a, b) for a, b in edges if (b, a) not in edges)
    walls = [face for a, b in rim for face in ((b, a, a + below), (b, a + below, b + below))]
    vertices = np.vstack([np.column_stack([flat, np.full(below, z)]) for z in (0.0, -thickness)])
    return Triangles(vertices, np.vstack([top, top[:, ::-1] + below, walls]))
