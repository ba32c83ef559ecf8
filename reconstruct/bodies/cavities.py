"""Hollow out containers whose inside was partly seen, and decide whether each has a bottom."""

from typing import Literal

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from reconstruct.bodies.voxel_grid import VoxelGrid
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
BLACK_LEVEL = 0.05  # Added to colors, so that noise does not decide the chromaticity of a dark color.

MIN_ENCLOSING_SIDES = 4  # Walls lie in this many of the six axis directions: a ring has 4, a cup 5.
# Shares of the envelope's volume. A cavity with walls all around it may be small, as where only the top of a
# cup's inside was seen. One that is open to a side must be large, or it is the bend of a banana.
MIN_RINGED_SHARE, MIN_CAVITY_SHARE = 0.06, 0.3
MIN_OPEN_SHARE = 0.55  # A ring whose hole is less of its footprint, like a roll of tape, gets no floor.
FLOOR_REACH = 0.5  # The floor spans what the walls enclose up to this share of their height.
GAP_VOXELS = 3
MIN_CAVITY_RADIUS_M = 0.006  # A shallower hollow is a dent or a recessed lid.


def hollow_container(
    field: np.ndarray,
    envelope: np.ndarray,
    surface_distances: np.ndarray,
    inner_points: np.ndarray,
    grid: VoxelGrid,
    min_wall: float,
    base: float,
    surface: SceneSurface,
) -> tuple[np.ndarray, bool] | None:
    """Extend an observed cavity through the hidden inside, leaving walls as thick as the observed ones.

    Args:
        field: The object's signed distance field, in which unobserved space is solid.
        envelope: The signed distance field of the object's convex envelope.
        surface_distances: Each voxel's distance to the observed surface, which the cavity does not cross.
        inner_points: Observed points that face the middle of the object.
        grid: The grid of these fields.
        min_wall: The thickness of a wall that was seen from one side only.
        base: The height of what the object stands on.
        surface: The fused surface, which may show the support inside an open ring.

    Returns:
        The new field and whether its floor is only assumed, or None if the object is not hollow.
    """
    cavity = _find_cavity(field, envelope, grid.voxel)
    if not cavity.any() or not len(inner_points):
        return None
    wall = max(float(np.quantile(-grid.sample(envelope, inner_points), 0.4)), min_wall)
    emptiness = np.minimum(-envelope - wall, surface_distances - max(min_wall, 0.6 * wall))
    # The cavity spreads only through wide passages, so it does not leak through a hole in an observed floor.
    reached = ndimage.binary_propagation(cavity, mask=cavity | (emptiness > min_wall))
    near = ndimage.distance_transform_edt(~reached, grid.voxel) < 2 * min_wall + grid.voxel
    field = np.where(near, np.maximum(field, emptiness), field)
    floored = _add_floor(field, envelope, grid, min_wall, base)
    columns, heights = grid.positions[:, :, 0, :2], grid.positions[0, 0, :, 2] - base
    # Where the floor was hidden, the cavity has left a floor that is as thick as the walls.
    distances = _find_opening(field, heights, wall + grid.voxel, grid.voxel)
    if distances is None:  # A low object has no walls above that thickness.
        distances = _find_opening(field, heights, min_wall, grid.voxel)
    if distances is None:
        return floored, False
    opening, walls = columns[distances < 0], columns[(field < 0).any(axis=2)]
    bottom = classify_bottom(surface, opening, walls, inner_points, base)
    if bottom == "open":
        through = np.where(distances < grid.voxel, grid.voxel / 2 - distances, -np.inf)
        return np.maximum(field, through[..., None]), False
    has_floor = np.mean((floored[distances < 0][:, heights > 0] < 0).any(axis=1)) > 0.5
    return floored, bottom == "unknown" and bool(has_floor)


def _add_floor(
    field: np.ndarray, envelope: np.ndarray, grid: VoxelGrid, thickness: float, base: float
) -> np.ndarray:
    """Give a thin-walled container a floor, which depth cannot tell from the support beneath it."""
    heights = grid.positions[0, 0, :, 2] - base
    distances = _find_opening(field, heights, thickness, grid.voxel)
    if distances is None:
        return field
    slab = np.maximum(heights - thickness, distances[..., None] - grid.voxel - thickness / 2)
    return np.minimum(field, np.maximum(envelope, slab))


def _find_opening(field: np.ndarray, heights: np.ndarray, lowest: float, voxel: float) -> np.ndarray | None:
    """Return the 2D signed distance to the opening that the walls above height `lowest` enclose, or None."""
    top = heights[(field < 0).any(axis=(0, 1))].max(initial=0)
    walls = (field[:, :, (heights > lowest) & (heights < FLOOR_REACH * top)] < 0).any(axis=2)
    closed = ndimage.binary_dilation(walls, iterations=GAP_VOXELS)
    holes, count = ndimage.label(ndimage.binary_fill_holes(closed) & ~closed)
    if not count:
        return None
    hole = holes == np.bincount(holes.ravel())[1:].argmax() + 1
    steps = ndimage.distance_transform_edt(~hole) - GAP_VOXELS
    opening = steps < 1
    is_wide = np.count_nonzero(opening) >= MIN_OPEN_SHARE * np.count_nonzero(walls | opening)
    return steps * voxel if is_wide else None


def _find_cavity(field: np.ndarray, envelope: np.ndarray, voxel: float) -> np.ndarray:
    """Return a mask of the wide, empty voxels that the object surrounds. A solid object has none."""
    solid, volume = field < 0, np.count_nonzero(envelope < 0)
    before = np.array([np.logical_or.accumulate(solid, axis) for axis in range(3)])
    after = np.array([np.flip(np.cumsum(np.flip(solid, axis), axis), axis) > 0 for axis in range(3)])
    cavity = ~solid & (envelope < 0) & (before.sum(axis=0) + after.sum(axis=0) >= MIN_ENCLOSING_SIDES)
    if cavity.any():
        wide = ndimage.distance_transform_edt(cavity, voxel) > MIN_CAVITY_RADIUS_M
        cavity = ndimage.binary_propagation(wide, mask=cavity)
    ringed = cavity & ((before & after).sum(axis=0) >= 2)
    return cavity & (ringed.sum() > MIN_RINGED_SHARE * volume or cavity.sum() > MIN_CAVITY_SHARE * volume)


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
    level_points, heights = surface.vertices[level, :2], surface.vertices[:, 2] - base
    inside = level[distance_outside_hull(convex_hull_2d(opening), level_points) < -surface.tolerance]
    gaps = distance_outside_hull(convex_hull_2d(walls), level_points) / surface.tolerance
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
    brightened = inside_color * support_color.sum() / inside_color.sum()
    is_shadow = inside_color.sum() < support_color.sum() and _are_colors_alike(brightened, support_color)
    return "unknown" if is_shadow and not is_like_walls else "closed"


def make_assumed_floor_warning(name: str) -> BuildWarning:
    text = (
        f"{name} was given a floor, but the scan does not show whether it has one. If it is an open ring, "
        "scan it from above on a surface of another color."
    )
    return BuildWarning("assumed_floor", text, name)


def _are_colors_alike(first: np.ndarray, second: np.ndarray) -> bool:
    darker, brighter = sorted([first.sum(), second.sum()])
    distance = np.linalg.norm(first / first.sum() - second / second.sum())
    return bool(distance < MAX_SAME_CHROMATICITY_DISTANCE and brighter < MAX_SAME_BRIGHTNESS_RATIO * darker)
