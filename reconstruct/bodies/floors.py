"""Tell a container with a thin floor from an open ring, by the surface that was seen between its walls."""

from typing import Literal

import numpy as np
from scipy.spatial import KDTree

from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface

Bottom = Literal["closed", "open", "unknown"]

MIN_LEVEL_NORMAL_Z = 0.9
SURROUNDINGS_TOLERANCES = (3.0, 12.0)  # The support is sampled between these distances from the walls.
MIN_FLOOR_TOLERANCES = 0.5  # A smaller step in the median height is noise.
# Shade changes brightness far more than chromaticity, so brightness counts only at a large ratio.
MAX_SAME_CHROMATICITY_DISTANCE = 0.05
MAX_SAME_BRIGHTNESS_RATIO = 2.0
BLACK_LEVEL = 0.05  # It is added to colors, so that noise does not decide the chromaticity of a dark one.


def classify_bottom(
    surface: SceneSurface, opening: np.ndarray, walls: np.ndarray, inner_walls: np.ndarray, base: float
) -> Bottom:
    """Decide whether a hollow object has a floor, or the support shows through it.

    It is open if the surface inside has the height and the color of the support around it, and not the
    color of the walls. Masks are no evidence, since they often leave out the inside of a cup too.

    Args:
        surface: The fused surface.
        opening: (N, 2) points that cover the space between the walls, seen from above.
        walls: (M, 2) points that cover the walls, seen from above.
        inner_walls: (K, 3) observed points on the inner side of the walls.
        base: The height of what the object stands on.
    """
    level = np.flatnonzero(surface.normals[:, 2] > MIN_LEVEL_NORMAL_Z)
    places, heights = surface.vertices[level, :2], surface.vertices[:, 2] - base
    inside = level[distance_outside_hull(convex_hull_2d(opening), places) < -surface.tolerance]
    gaps = distance_outside_hull(convex_hull_2d(walls), places) / surface.tolerance
    around = level[(gaps > SURROUNDINGS_TOLERANCES[0]) & (gaps < SURROUNDINGS_TOLERANCES[1])]
    around = around[np.abs(heights[around]) < surface.clearances[around]]
    if len(inside) < MIN_VERTICES:
        return "unknown"
    if len(around) < MIN_VERTICES:
        return "closed" if np.median(heights[inside]) > surface.margin else "unknown"
    if np.median(heights[inside]) - np.median(heights[around]) > MIN_FLOOR_TOLERANCES * surface.tolerance:
        return "closed"
    lower_walls = inner_walls[inner_walls[:, 2] <= np.median(inner_walls[:, 2])]
    inside_color, support_color, wall_color = (
        np.median(surface.mesh.colors[rows], axis=0) + BLACK_LEVEL
        for rows in (inside, around, KDTree(surface.vertices).query(lower_walls)[1])
    )
    is_like_walls = _are_colors_alike(inside_color, wall_color)
    if _are_colors_alike(inside_color, support_color):
        return "unknown" if is_like_walls else "open"
    is_shaded_support = _are_colors_alike(
        inside_color * support_color.sum() / inside_color.sum(), support_color
    )
    is_shaded_support &= bool(inside_color.sum() < support_color.sum())
    return "unknown" if is_shaded_support and not is_like_walls else "closed"


def make_assumed_floor_warning(name: str) -> BuildWarning:
    text = (
        f"{name} was given a floor, but the scan does not show whether it has one. If it is an open ring, "
        "scan it from above on a surface of another colour."
    )
    return BuildWarning("assumed_floor", text, name)


def _are_colors_alike(first: np.ndarray, second: np.ndarray) -> bool:
    darker, brighter = sorted([first.sum(), second.sum()])
    distance = np.linalg.norm(first / first.sum() - second / second.sum())
    return bool(distance < MAX_SAME_CHROMATICITY_DISTANCE and brighter < MAX_SAME_BRIGHTNESS_RATIO * darker)
