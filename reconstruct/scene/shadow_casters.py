"""The few convex shapes that stand for a body when it casts a shadow."""

import numpy as np
from scipy.spatial import ConvexHull, HalfspaceIntersection

from cuda_kernels.shadows import HULL_PLANES, Lighting, ShadowCaster
from reconstruct.scene.manifest import Light

MAX_CUT_DEPTH = 2  # One after another, so there are up to four shapes.
MAX_CUT_VOLUME_RATIO = (
    0.72  # The halves' share of the hull's volume. A cup stays whole, and an arch does not.
)
CUT_FRACTIONS = (0.25, 0.5, 0.75)
HULL_TOLERANCE = 0.01  # Of its radius.
MAX_SAMPLED_POINTS = 1500
MARGIN_M = 1e-4  # Gives a flat shape an inside.


def make_lighting(light: Light) -> Lighting:
    to_lamp = np.divide(light.to_lamp, np.linalg.norm(light.to_lamp) + 1e-12).tolist()
    nearness = 0.0 if light.lamp_distance is None else 1 / light.lamp_distance
    return Lighting(to_lamp, light.lamp_radius, light.lamp_share, light.sky_share, nearness)


def fit_shadow_casters(points: np.ndarray, cuts: int = MAX_CUT_DEPTH) -> list[ShadowCaster]:
    """From (N, 3) points all over a body's surface."""
    if len(points) < 4:
        return []
    return [_fit_caster(part) for part in _split_points(np.asarray(points, float), cuts)]


def _compute_hull(points: np.ndarray) -> ConvexHull:
    return ConvexHull(points, qhull_options="QJ")


def _split_points(points: np.ndarray, cuts: int) -> list[np.ndarray]:
    if not cuts or len(points) < 100:
        return [points]
    sample, tried = points[:: len(points) // MAX_SAMPLED_POINTS + 1], []
    for axis in range(3):
        for place in sample[:, axis].min() + np.multiply(CUT_FRACTIONS, np.ptp(sample[:, axis])):
            halves = [sample[sample[:, axis] < place], sample[sample[:, axis] >= place]]
            if min(map(len, halves)) >= 20:
                tried.append((sum(_compute_hull(half).volume for half in halves), axis, place))
    volume, axis, place = min(tried, default=(np.inf, 0, 0.0))
    if volume > MAX_CUT_VOLUME_RATIO * _compute_hull(sample).volume:
        return [points]
    below = points[:, axis] < place
    return _split_points(points[below], cuts - 1) + _split_points(points[~below], cuts - 1)


def _fit_caster(points: np.ndarray) -> ShadowCaster:
    """Its box, cut again and again by the face of its hull that takes off the most."""
    hull = _compute_hull(points)
    corners = points[hull.vertices]
    centre = (corners.min(axis=0) + corners.max(axis=0)) / 2
    radius = float(np.linalg.norm(corners - centre, axis=1).max()) + MARGIN_M
    normals = np.concatenate([np.eye(3), -np.eye(3), hull.linearize[:: len(hull.linearize) // 500 + 1, :3]])
    extents = corners @ normals.T
    sides, chosen = np.column_stack([normals, -extents.max(axis=0) - MARGIN_M]), list(range(6))
    while len(chosen) < HULL_PLANES:
        present = HalfspaceIntersection(sides[chosen], corners.mean(axis=0), qhull_options="QJ").intersections
        excess = (present @ normals.T + sides[:, 3]).max(axis=0)
        if excess.max() < HULL_TOLERANCE * radius:
            break
        chosen.append(int(excess.argmax()))
    return ShadowCaster(
        centre, radius, float(np.ptp(extents, axis=0).min()) / 2, sides[chosen] * (1, 1, 1, -1)
    )
