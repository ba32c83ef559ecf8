"""Compute the shape that remains of an object when a part of it is extracted."""

import numpy as np
import shapely
import torch
from scipy.spatial import KDTree

from reconstruct.bodies.solids import Solid
from reconstruct.bodies.voxel_grid import VoxelGrid
from reconstruct.fusion.meshes import label_components
from reconstruct.fusion.raycasting import Raycaster
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface, group_by_label
from reconstruct.fusion.visibility import FreeSpace
from reconstruct.scene.triangles import Triangles
from reconstruct.segmentation.instances import Instance
from simbridge.editing.extraction.rescan import Rescan
from simbridge.editing.extraction.selection import RIM_VOXELS

SURFACE_SLACK_VOXELS = 1.5
MIN_PIECE_SHARE = 0.03
MIN_TIPPING_ANGLE_RAD = np.radians(15)
LEDGE_WIDTH_M = 0.025  # The object beneath another is sought this far around the upper one's footprint.


def find_remainder(
    surface: SceneSurface, own: np.ndarray, selected: np.ndarray, mesh: Triangles
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of an object's vertices that remain when the selected ones are removed.

    Args:
        surface: The fused surface.
        own: A (V,) mask of the object's vertices.
        selected: A (V,) mask of the vertices to remove.
        mesh: The object's closed mesh, in the scene frame.

    Returns:
        The core (without small fragments or vertices near the selection), and the core plus its border.
    """
    vertices, rim = surface.vertices, RIM_VOXELS * surface.voxel
    rest = own & surface.raised & ~selected
    rest[rest] = Raycaster([mesh]).signed_distances(vertices[rest]) < SURFACE_SLACK_VOXELS * surface.voxel
    clear = rest.copy()
    clear[rest] = KDTree(vertices[selected]).query(vertices[rest])[0] > rim
    min_size = max(MIN_VERTICES, round(MIN_PIECE_SHARE * clear.sum()))
    pieces = group_by_label(label_components(surface.mesh.faces, clear), min_size)
    core = np.concatenate([np.zeros(0, int), *pieces])
    rest[rest] = KDTree(vertices[core]).query(vertices[rest])[0] < rim
    return core, np.flatnonzero(rest)


def are_stacked(first: Instance, second: Instance, voxel: float) -> bool:
    """Return whether either object stands on the other, with over half of its footprint supported."""
    for lower, upper in ((first, second), (second, first)):
        outline = shapely.multipoints(upper.points[:, :2]).convex_hull
        below = lower.points[lower.points[:, 2] < np.quantile(upper.points[:, 2], 0.02) + voxel, :2]
        near = below[shapely.contains_xy(outline.buffer(LEDGE_WIDTH_M), *below.T)]
        if len(near) and shapely.multipoints(near).convex_hull.intersection(outline).area > outline.area / 2:
            return True
    return False


def cut_away(
    mesh: Triangles, taken: Triangles, rows: np.ndarray, rescan: Rescan, floor: float, device: torch.device
) -> Solid | None:
    """Subtract an extracted part from an object's shape. Return the remainder, or None if it is empty.

    The remainder may be several objects, and shape completion would fill the gaps between them. It therefore
    keeps its shape, except near the part, where only the volume under its own surface stays.

    Args:
        mesh: The object's closed mesh, in the scene frame like the other arguments.
        taken: The closed mesh of the part.
        rows: The indices of the fused surface's vertices that remain.
        rescan: The rendered views and the fused surface.
        floor: The height of the object's underside.
        device: The device for the voxel grid.
    """
    surface = rescan.surface
    grid = VoxelGrid(mesh.vertices, floor, surface.resolution, device)
    columns = grid.positions[:, :, 0, :2]
    to_rest = KDTree(surface.vertices[rows, :2]).query(columns)[0]
    to_taken = KDTree(taken.vertices[:, :2]).query(columns)[0]
    stray = np.minimum(to_rest - surface.voxel, to_rest + RIM_VOXELS * surface.voxel - to_taken)
    field = np.maximum(Raycaster([mesh]).signed_distances(grid.positions), stray[..., None])
    if _would_tip(field < 0, grid):  # The part held it up, so its guessed underside was too narrow.
        extruded = np.minimum.accumulate(field[..., ::-1], axis=2)[..., ::-1]
        hidden = (extruded < grid.voxel) & (extruded < field)
        hidden[hidden] = ~FreeSpace(rescan.views, surface.margin).contains(grid.positions[hidden])
        field[hidden] = extruded[hidden]
    near = field < 2 * grid.voxel
    field[near] = np.maximum(field[near], -Raycaster([taken]).signed_distances(grid.positions[near]))
    extracted = grid.extract(field)
    return None if extracted is None else Solid(extracted[1], extracted[0], grid.voxel, None)


def _would_tip(solid: np.ndarray, grid: VoxelGrid) -> bool:
    """Tell whether the centroid of the voxel mask `solid` is near or past its support polygon's edge."""
    if not solid.any():
        return False
    center = grid.positions[solid].mean(axis=0)
    bottom = grid.positions[:, :, grid.floor_layer]
    foot = shapely.multipoints(bottom[solid[:, :, grid.floor_layer], :2]).convex_hull
    margin = np.tan(MIN_TIPPING_ANGLE_RAD) * (center[2] - bottom[0, 0, 2]) + grid.voxel
    return not foot.contains(shapely.Point(center[:2]).buffer(margin))
