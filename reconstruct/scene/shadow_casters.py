"""Approximate a body by a few convex polytopes, which the shadow kernel uses as occluders."""

import numpy as np
from scipy.spatial import ConvexHull, HalfspaceIntersection

from cuda_kernels.shadows import HULL_PLANES, Lighting, ShadowCaster
from reconstruct.scene.manifest import Light

MAX_CUT_DEPTH = 2  # Cuts are recursive, so a body has up to four casters.
MAX_CUT_VOLUME_RATIO = 0.72  # A cut must reduce hull volume to this ratio. An arch is cut, but not a cup.
CUT_FRACTIONS = (0.25, 0.5, 0.75)
HULL_TOLERANCE = 0.01  # A caster may exceed the convex hull by this fraction of its radius.
MAX_SAMPLED_POINTS = 1500
MARGIN_M = 1e-4  # The margin gives a flat shape some volume.


def make_lighting(light: Light) -> Lighting:
    to_lamp = np.divide(light.to_lamp, np.linalg.norm(light.to_lamp) + 1e-12).tolist()
    nearness = 0.0 if light.lamp_distance is None else 1 / light.lamp_distance
    return Lighting(to_lamp, light.lamp_radius, light.lamp_share, light.sky_share, nearness)


def fit_shadow_casters(points: np.ndarray, cuts: int = MAX_CUT_DEPTH) -> list[ShadowCaster]:
    """Fit convex shadow casters to (N, 3) points that cover a body's surface."""
    if len(points) < 4:
        return []
    return [_fit_caster(part) for part in _split_points(np.asarray(points, float), cuts)]


def _compute_hull(points: np.ndarray) -> ConvexHull:
    return ConvexHull(points, qhull_options="QJ")


def _split_points(points: np.ndarray, cuts: int) -> list[np.ndarray]:
    """Split points recursively by the axis-aligned plane that most reduces the volume of their hulls."""
    if not cuts or len(points) < 100:
        return [points]
    sample = points[:: len(points) // MAX_SAMPLED_POINTS + 1]
    candidates = []
    for axis in range(3):
        for position in sample[:, axis].min() + np.multiply(CUT_FRACTIONS, np.ptp(sample[:, axis])):
            halves = [sample[sample[:, axis] < position], sample[sample[:, axis] >= position]]
            if min(map(len, halves)) >= 20:
                candidates.append((sum(_compute_hull(half).volume for half in halves), axis, position))
    volume, axis, position = min(candidates, default=(np.inf, 0, 0.0))
    if volume > MAX_CUT_VOLUME_RATIO * _compute_hull(sample).volume:
        return [points]
    below = points[:, axis] < position
    return _split_points(points[below], cuts - 1) + _split_points(points[~below], cuts - 1)


def _fit_caster(points: np.ndarray) -> ShadowCaster:
    """Fit a convex shadow caster to points, by greedily cutting their bounding box with hull faces."""
    hull = _compute_hull(points)
    corners = points[hull.vertices]
    center = (corners.min(axis=0) + corners.max(axis=0)) / 2
    radius = float(np.linalg.norm(corners - center, axis=1).max()) + MARGIN_M
    normals = np.concatenate([np.eye(3), -np.eye(3), hull.equations[:: len(hull.equations) // 500 + 1, :3]])
    extents = corners @ normals.T
    planes = np.column_stack([normals, -extents.max(axis=0) - MARGIN_M])
    chosen = list(range(6))
    while len(chosen) < HULL_PLANES:
        polytope = HalfspaceIntersection(planes[chosen], corners.mean(axis=0), qhull_options="QJ")
        excess = (polytope.intersections @ normals.T + planes[:, 3]).max(axis=0)
        if excess.max() < HULL_TOLERANCE * radius:
            break
        chosen.append(int(excess.argmax()))
    half_width = float(np.ptp(extents, axis=0).min()) / 2
    return ShadowCaster(center, radius, half_width, planes[chosen] * (1, 1, 1, -1))
