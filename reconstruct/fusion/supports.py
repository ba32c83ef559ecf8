"""Find what objects rest on: the main support, and further level surfaces such as a shelf."""

from collections.abc import Sequence

import numpy as np

from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull, enclosing_rectangle
from reconstruct.fusion.meshes import label_components
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface, group_by_label
from reconstruct.fusion.support_outline import fit_supports
from reconstruct.scans.depth import PosedDepth
from reconstruct.scene.manifest import Support, Workspace

MAIN_THICKNESS_M = 0.05
SHELF_THICKNESS_M = 0.012  # A shelf may have objects beneath it.
MAX_SHELVES = 8
MIN_SHELF_SIDE_M = 0.1
MIN_SHELF_FILL = 0.6  # The share of its enclosing rectangle that was seen.
MIN_LEVEL_NORMAL_Z = np.cos(np.radians(15))
MIN_SHELF_CLEARANCES = 3.0  # A lower surface is a part of the main support that the sensor bent.
MAX_SHELF_RANGE = 2.0  # From the origin, in camera distances.


def find_supports(
    surface: SceneSurface,
    fixed: np.ndarray,
    feet: Sequence[np.ndarray],
    workspace: Workspace,
    views: Sequence[PosedDepth],
) -> list[Support]:
    """Return the main support, then other tables at its height, and then the shelves.

    Args:
        surface: The fused surface.
        fixed: A (V,) mask of the vertices that belong to no object.
        feet: The (N, 3) underside of each object that stands on something fixed. Each gets a support.
        workspace: The extent of the main support if none of it was seen.
        views: The frames, which show where a support ends.
    """
    ground = surface.vertices[surface.support] if surface.support.any() else [workspace.low, workspace.high]
    low_feet = [foot for foot in feet if not foot[0, 2]]
    tops = np.concatenate([ground, *_find_other_tables(surface, fixed, low_feet)])
    main, *others = fit_supports(tops, low_feet, 0.0, MAIN_THICKNESS_M, views, surface.tolerance)
    for points, loads, height in _find_shelves(surface, fixed, [foot for foot in feet if foot[0, 2]]):
        others += fit_supports(points, loads, height, SHELF_THICKNESS_M, views, surface.tolerance)
    named = (each.model_copy(update={"name": f"support_{number}"}) for number, each in enumerate(others, 2))
    return [main, *named]


def _find_other_tables(
    surface: SceneSurface, fixed: np.ndarray, feet: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return the points of each surface that is level with the main support, apart from it, and loaded."""
    level = fixed & ~surface.support & (surface.normals[:, 2] > MIN_LEVEL_NORMAL_Z)
    level &= np.abs(surface.vertices[:, 2]) <= surface.clearances
    tables = []
    for rows in group_by_label(label_components(surface.mesh.faces, level), MIN_VERTICES):
        hull = convex_hull_2d(surface.vertices[rows, :2])
        if any(distance_outside_hull(hull, foot[:, :2]).min() < surface.tolerance for foot in feet):
            tables.append(surface.vertices[rows])
    return tables


def _find_shelves(
    surface: SceneSurface, fixed: np.ndarray, feet: Sequence[np.ndarray]
) -> list[tuple[np.ndarray, list[np.ndarray], float]]:
    """Return the points, loads and height of each level surface that is large or carries one of `feet`."""
    vertices, tolerance = surface.vertices, surface.tolerance
    level = fixed & (surface.normals[:, 2] > MIN_LEVEL_NORMAL_Z)
    level &= np.abs(vertices[:, 2]) > MIN_SHELF_CLEARANCES * surface.clearances
    patches = group_by_label(label_components(surface.mesh.faces, level), MIN_VERTICES)
    shelves, waiting = list[tuple[np.ndarray, list[np.ndarray], float]](), dict(enumerate(feet))
    for rows in sorted(patches, key=len, reverse=True):
        points, height = vertices[rows], float(np.median(vertices[rows, 2]))
        center, sides, _ = enclosing_rectangle(points[:, :2])
        loads = [
            waiting.pop(number)
            for number, foot in list(waiting.items())
            if abs(foot[0, 2] - height) < tolerance
            and distance_outside_hull(convex_hull_2d(points[:, :2]), foot[:, :2]).min() < tolerance
        ]
        is_flat = np.quantile(np.abs(points[:, 2] - height), 0.9) < tolerance
        is_large = sides[1] > MIN_SHELF_SIDE_M and surface.areas[rows].sum() > MIN_SHELF_FILL * sides.prod()
        is_near = np.linalg.norm(center) < MAX_SHELF_RANGE * surface.camera_distance
        if loads or (is_flat and is_large and is_near and len(shelves) < MAX_SHELVES):
            shelves.append((points, loads, height))
    return shelves + [(foot[:0], [foot], float(foot[0, 2])) for foot in waiting.values()]
