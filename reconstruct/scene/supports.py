"""The geometry of a support: its outline, and where points lie in relation to it."""

import numpy as np
import shapely

from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.manifest import Manifest, Support

# Supports whose tops differ by less than this are told apart by their outlines.
SAME_LEVEL_M = 0.01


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
    """Measure the signed horizontal distance of points from the edge of a support.

    Args:
        support: A support, with or without an outline.
        points: (..., 3) points in the scene frame. Their height does not matter.

    Returns:
        (...,) distances in metres, which are negative above and below the support.
    """
    x, y = _to_top_plane(support, points)
    polygon, squared = make_top_polygon(support), np.full(np.shape(x), np.inf)
    for ring in shapely.get_rings(polygon):
        corners = shapely.get_coordinates(ring)
        for (start_x, start_y), (edge_x, edge_y) in zip(corners, np.diff(corners, axis=0), strict=False):
            from_x, from_y = x - start_x, y - start_y
            along = np.clip((from_x * edge_x + from_y * edge_y) / max(edge_x**2 + edge_y**2, 1e-18), 0, 1)
            squared = np.minimum(squared, (from_x - along * edge_x) ** 2 + (from_y - along * edge_y) ** 2)
    return np.where(shapely.contains_xy(polygon, x, y), -1, 1) * np.sqrt(squared)


def is_over_support(support: Support, points: np.ndarray) -> np.ndarray:
    """Tell which of (..., 3) scene-frame points are within the outline, faster than `distance_outside_support`."""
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
    return int(
        min(
            level,
            key=lambda i: (max(0.0, float(distance_outside_support(manifest.supports[i], point))), gaps[i]),
        )
    )


def make_test_table(support: Support, side: float, thickness: float) -> Support:
    """Return a square box at the origin that has the friction and restitution of `support`."""
    shape = {"size": [side, side, thickness], "outline": None, "holes": []}
    return support.model_copy(update={"scene_from_support": np.eye(4).tolist(), **shape})


def _to_top_plane(support: Support, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    local = transform_points(invert(np.array(support.scene_from_support)), np.asarray(points, float))
    return local[..., 0], local[..., 1]
