"""Fill what a scan did not see: continue its support, floor and walls, and enclose them in a room."""

from collections.abc import Sequence

import numpy as np

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.splats.fill.continuation import SeenPlane
from reconstruct.splats.fill.coverage import Coverage, Viewpoint
from reconstruct.splats.fill.enclosure import Box, Panorama, make_enclosure
from reconstruct.splats.fill.planes import find_floor_height, find_walls
from reconstruct.splats.fill.tiling import intersect_half_spaces

# Tiles are sized for an eye this far above the middle of the workspace, in typical depths.
EYE_HEIGHT_DEPTHS = 0.7
SUPPORT_TILE_RAD, FLOOR_TILE_RAD, WALL_TILE_RAD = 0.02, 0.035, 0.04

TABLE_HEIGHT_M = 0.75  # Assumed if the scan shows a table's edge but no floor.
TABLE_EXTENSION_M = 0.6  # Where no edge was seen, a table ends this far beyond its seen part.
MAX_TABLE_AREA_M2 = 5.0  # A larger support is the floor.
MAX_SEAT_DROP_M = 0.5
LEVEL_BAND_DEPTHS = 0.1  # Points this near a level plane are not used for walls or their colors.
BACKING_DEPTH_M = 0.6  # The least distance from the floor to the enclosure's bottom.
SUPPORT_CLEARANCE_M = 0.15  # Around a camera or a robot's base that is lower than the support.
MIN_CLEARED_DEPTH_M = 0.02


def fill_unseen(
    background: Gaussians, viewpoints: Sequence[Viewpoint], focus: np.ndarray, keep_clear: np.ndarray
) -> Gaussians:
    """Return inferred splats that complete a background, so that no camera in the room sees a void.

    Args:
        background: The static splats, in the scene frame, with the main support at z = 0.
        viewpoints: The scan's cameras. Nothing is placed in front of what they see of `background`.
        focus: The middle of the workspace, near which the splats are finest.
        keep_clear: The (N, 3) positions of objects, cameras and the robot, which no wall separates.
    """
    rng, coverage = np.random.default_rng(0), Coverage(background, viewpoints)
    splats, points, depth = background.with_degree(0).to("cpu"), coverage.points, coverage.typical_depth
    eye = np.array([*focus[:2], EYE_HEIGHT_DEPTHS * depth])
    inside = np.vstack([eye, coverage.eyes, keep_clear])

    support = SeenPlane(np.eye(4), splats, coverage)
    is_table = len(support.edges) > 0 and support.area < MAX_TABLE_AREA_M2
    floor = _find_floor(splats, coverage) if is_table or not support.area else support
    floor_height = None if floor is None else float(floor.scene_from_plane[2, 3])

    band = LEVEL_BAND_DEPTHS * depth
    is_upright = (np.abs(points[:, 2]) > band) & (points[:, 2] > (floor_height or -np.inf) + band)
    walls = [SeenPlane(pose, splats, coverage) for pose in find_walls(points[is_upright], depth, inside)]
    walls = [wall for wall in walls if wall.area]
    wall_poses = [wall.scene_from_plane for wall in walls]
    normals = [*(pose[:2, 2] for pose in wall_poses), *support.edges[:, :2], (1.0, 0.0)]
    yaw = float(np.arctan2(normals[0][1], normals[0][0]))
    lowest = -TABLE_HEIGHT_M if floor_height is None else floor_height - BACKING_DEPTH_M
    box = Box.around(points, inside, lowest, yaw)

    def continue_plane(
        plane: SeenPlane, edges: np.ndarray, others: list[np.ndarray], angle: float
    ) -> Gaussians:
        bounds = np.vstack([edges, intersect_half_spaces(plane.scene_from_plane, [*box.faces, *others])])
        return plane.continue_within(bounds, inside, angle, rng)

    ground = [] if floor is None else [floor.scene_from_plane]
    parts = [continue_plane(wall, wall.edges, wall_poses + ground, WALL_TILE_RAD) for wall in walls]
    if support.area:
        edges = _clear_low_points(support.outline, inside)
        if is_table:
            edges = np.vstack([edges, support.edges, _assume_table_edges(support)])
        parts.append(continue_plane(support, edges, wall_poses if is_table else [], SUPPORT_TILE_RAD))
    if floor is not None and floor is not support:
        parts.append(continue_plane(floor, np.zeros((0, 3)), [], FLOOR_TILE_RAD))

    gray = np.full(3, np.quantile(coverage.colors.mean(axis=1), 0.8) if len(points) else 0.5).clip(0.3, 0.75)
    # What stands on the support says little about the room behind it.
    is_around = is_upright & (np.linalg.norm(points[:, :2] - focus[:2], axis=1) > 0.5 * depth)
    is_below = points[:, 2] < (-band if is_table else band)
    center = coverage.eyes.mean(axis=0)
    around = Panorama(points[is_around], coverage.colors[is_around], center, gray)
    below = Panorama(points[is_below], coverage.colors[is_below], center, 0.7 * gray)
    parts.append(make_enclosure(box, floor_height, around, below, inside, rng))
    return concatenate(parts).mark_inferred().to(background.device)


def _find_floor(splats: Gaussians, coverage: Coverage) -> SeenPlane | None:
    """Return the floor under a table, if the scan saw it. A high surface that ends is a seat or a shelf."""
    height = find_floor_height(coverage.points, coverage.typical_depth)
    if height is None:
        return None
    floor = SeenPlane(make_pose(None, (0, 0, height)), splats, coverage)
    return floor if floor.area and (height < -MAX_SEAT_DROP_M or not len(floor.edges)) else None


def _assume_table_edges(support: SeenPlane) -> np.ndarray:
    """Return the half-planes of a rectangle around the seen part, parallel to its longest seen edge."""
    yaw = np.arctan2(support.edges[0, 1], support.edges[0, 0])
    normals = np.array([rotation_about_z(yaw + turn * np.pi / 2)[:2, 0] for turn in range(4)])
    return np.column_stack([normals, (normals @ support.outline.T).max(axis=1) + TABLE_EXTENSION_M])


def _clear_low_points(outline: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return half-planes that end the support before any of `points` that are lower than it."""
    edges = []
    for place in points[points[:, 2] < -MIN_CLEARED_DEPTH_M, :2]:
        away = place - outline[np.linalg.norm(outline - place, axis=1).argmin()]
        normal = away / max(float(np.linalg.norm(away)), 1e-9)
        edges.append((*normal, normal @ place - SUPPORT_CLEARANCE_M))
    return np.reshape(edges, (-1, 3))
