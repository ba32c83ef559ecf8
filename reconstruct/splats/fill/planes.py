"""Find the floor and the walls among a scan's points, by a Hough transform.

A plane is a 4x4 `scene_from_plane`, whose z axis points into the room. Lengths are in typical depths.
"""

import numpy as np

from reconstruct.core.transforms import make_pose

CELL_DEPTHS = 0.06  # Points are thinned to one per cell of this size, so that their count measures area.
MAX_RANGE_DEPTHS = 12.0
MIN_FLOOR_DROP_DEPTHS = 0.25
MIN_FLOOR_CELLS = 100

MAX_WALLS = 4
WALL_BEARINGS_RAD = np.radians(np.arange(0, 180, 2))
MIN_WALL_CELLS = 150
MIN_WALL_SIZE_M = (0.6, 0.15)  # Anything narrower may be a box or a monitor.
MIN_WALL_TOP_M = 0.25
MAX_FURNITURE_HEIGHT_M = 0.5  # A lower plane that hardly rises above the support may be a row of chairs.
MIN_WALL_DENSITY = 0.4  # The share of its bounding rectangle that a wall's seen part covers.
MIN_WALL_CLEARANCE_M = 0.05


def thin_points(points: np.ndarray, cell: float) -> np.ndarray:
    """Return the indices of one point in each occupied cell of a voxel grid."""
    keys = np.floor(points / cell).astype(np.int64) @ (1, 1 << 20, 1 << 40)
    return np.unique(keys, return_index=True)[1]


def find_floor_height(points: np.ndarray, typical_depth: float) -> float | None:
    """Return the height of the largest level surface below the support, or None if the scan shows none."""
    cell = CELL_DEPTHS * typical_depth
    heights = np.sort(points[thin_points(points, cell), 2])
    heights = heights[heights < -MIN_FLOOR_DROP_DEPTHS * typical_depth]
    counts = np.searchsorted(heights, heights + 2 * cell) - np.arange(len(heights))
    if counts.max(initial=0) < MIN_FLOOR_CELLS:
        return None
    first = counts.argmax()
    return float(np.median(heights[first : first + counts[first]]))


def find_walls(points: np.ndarray, typical_depth: float, inside: np.ndarray) -> list[np.ndarray]:
    """Return the large vertical planes among `points` that have all (N, 3) `inside` points on one side."""
    cell, center = CELL_DEPTHS * typical_depth, inside[:, :2].mean(axis=0)
    points = points[np.linalg.norm(points[:, :2] - center, axis=1) < MAX_RANGE_DEPTHS * typical_depth]
    points = points[thin_points(points, cell)]
    normals = np.column_stack([np.cos(WALL_BEARINGS_RAD), np.sin(WALL_BEARINGS_RAD)])
    walls: list[np.ndarray] = []
    for _ in range(2 * MAX_WALLS):
        if len(points) < MIN_WALL_CELLS or len(walls) == MAX_WALLS:
            break
        bins = np.floor(normals @ (points[:, :2] - center).T / cell).astype(int)
        first = bins.min()
        votes = np.array([np.bincount(row - first, minlength=bins.max() - first + 2) for row in bins])
        votes = votes[:, :-1] + votes[:, 1:]
        bearing, offset = np.unravel_index(votes.argmax(), votes.shape)
        members = points[np.isin(bins[bearing] - first, (offset, offset + 1))]
        if len(members) < MIN_WALL_CELLS:
            break
        wall = _fit_wall(members, center)
        is_clear = ((inside - wall[:3, 3]) @ wall[:3, 2]).min() > MIN_WALL_CLEARANCE_M
        if is_clear and _is_wall_like(members @ wall[:3, :2], cell):
            walls.append(wall)
        points = points[np.abs((points - wall[:3, 3]) @ wall[:3, 2]) > 3 * cell]
    return walls


def make_wall_pose(origin: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return the vertical plane through `origin` with a horizontal unit `normal`. Its y axis points up."""
    x, y = normal[:2]
    return make_pose(np.column_stack([(-y, x, 0), (0, 0, 1), (x, y, 0)]), origin)


def _fit_wall(members: np.ndarray, center: np.ndarray) -> np.ndarray:
    origin = members.mean(axis=0)
    normal = np.linalg.eigh(np.cov(members[:, :2].T))[1][:, 0]
    return make_wall_pose(origin, normal if normal @ (center - origin[:2]) > 0 else -normal)


def _is_wall_like(places: np.ndarray, cell: float) -> bool:
    """Tell whether (N, 2) places, given along a plane and up from the support, are large and solid."""
    low, high = np.quantile(places, (0.05, 0.95), axis=0)
    size = high - low
    is_tall = high[1] > MIN_WALL_TOP_M or size[1] > MAX_FURNITURE_HEIGHT_M
    area = len(np.unique(np.floor(places / cell), axis=0)) * cell**2
    return bool(is_tall and (size > MIN_WALL_SIZE_M).all() and area > MIN_WALL_DENSITY * size.prod())
