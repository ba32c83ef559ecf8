"""Plan top-down antipodal grasps for a parallel gripper: across an object's body, or on a wall or a rim.

The object is a cloud of surface points with z up, standing on z = 0, with its center of mass on the z axis.
For each yaw of the gripper and each depth, the points in the fingers' path are projected onto the closing
axis. Any span of points with room for a finger on both sides is a candidate.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement, product

import numpy as np

from reconstruct.core.transforms import rotation_about_z
from simbridge.core.poses import make_downward_pose
from simbridge.robots.model import Gripper

GRASP_YAWS_RAD = np.radians(np.arange(0, 180, 10))
GRASP_OFFSETS_M = np.linspace(-0.04, 0.04, 9)  # Offsets of the fingers' path from the center of mass.
GRASP_DEPTHS_M = (0.038, 0.026, 0.016, 0.009)  # Fingertip depths below the highest point in that path.

GROUND_CLEARANCE_M = 0.004
PALM_CLEARANCE_M = 0.004
MIN_FINGER_CLEARANCE_M = 0.0025
AMPLE_FINGER_CLEARANCE_M = 0.014

MAX_SURFACE_SLOPE = 0.9  # A surface that is more inclined to the fingers is squeezed out of them.
MIN_GRASPED_POINTS = 12
DUPLICATE_DISTANCE_M, DUPLICATE_YAW_RAD = 0.012, np.radians(15)  # Grasps within both are duplicates.
MAX_GRASPS = 30


@dataclass(frozen=True)
class Grasp:
    position: tuple[float, float, float]  # The end effector's position, in the frame of the points.
    yaw: float
    opening: float
    cost: float

    def pose(self) -> np.ndarray:
        return make_downward_pose(self.position, self.yaw)


def find_grasps(points: np.ndarray, gripper: Gripper) -> list[Grasp]:
    """Return distinct grasps of the (N, 3) surface points, in order of increasing cost."""
    candidates: list[Grasp] = []
    for yaw in GRASP_YAWS_RAD:
        rotated = points @ rotation_about_z(yaw)
        rotated = rotated[np.argsort(rotated[:, 1], kind="stable")]
        for offset in GRASP_OFFSETS_M:
            candidates += _find_line_grasps(rotated, gripper, float(yaw), float(offset))
    distinct: list[Grasp] = []
    for grasp in sorted(candidates, key=lambda grasp: grasp.cost):
        if not any(_is_duplicate(grasp, other) for other in distinct):
            distinct.append(grasp)
        if len(distinct) == MAX_GRASPS:
            break
    return distinct


def _find_line_grasps(points: np.ndarray, gripper: Gripper, yaw: float, offset: float) -> Iterator[Grasp]:
    """Yield the grasps along the line x = `offset`. `points` are in the gripper's axes, and sorted by y."""
    sideways = np.abs(points[:, 0] - offset)
    path = points[sideways < gripper.finger_width / 2] - (offset, 0, 0)
    if len(path) < MIN_GRASPED_POINTS:
        return
    under_palm = points[sideways < gripper.palm_size[0] / 2]
    for tip in sorted({max(GROUND_CLEARANCE_M, path[:, 2].max() - depth) for depth in GRASP_DEPTHS_M}):
        too_high = under_palm[under_palm[:, 2] > tip + gripper.finger_length - PALM_CLEARANCE_M, 1]
        for held, room in _find_graspable_spans(path[path[:, 2] > tip], gripper):
            middle, width = (held[0, 1] + held[-1, 1]) / 2, held[-1, 1] - held[0, 1]
            if (np.abs(too_high - middle) < gripper.palm_size[1] / 2).any():
                continue
            slope = _measure_slope(held)
            if slope > MAX_SURFACE_SLOPE:
                continue
            # Each cost term is near 1 where it alone would make the grasp unreliable.
            lever = abs(offset) / 0.03 + abs(middle) / 0.06
            shallow = max(0.0, 1 - np.ptp(held[:, 2]) / 0.025)
            tight = 1 - room / AMPLE_FINGER_CLEARANCE_M
            x, y, z = rotation_about_z(yaw) @ (offset, middle, tip + gripper.tip)
            yield Grasp((x, y, z), yaw, width + 2 * room, 2 * slope + lever + shallow + 0.5 * tight)


def _find_graspable_spans(path: np.ndarray, gripper: Gripper) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each span of `path` that fits between the fingers, with the clearance on either side of it."""
    if len(path) < MIN_GRASPED_POINTS:
        return
    gaps = np.diff(path[:, 1], prepend=-np.inf, append=np.inf) - gripper.finger_thickness
    edges = np.flatnonzero(gaps > 2 * MIN_FINGER_CLEARANCE_M)
    for first, last in combinations_with_replacement(range(len(edges) - 1), 2):
        begin, end = edges[first], edges[last + 1]
        spare = gripper.max_opening - (path[end - 1, 1] - path[begin, 1])
        room = min(spare / 2, gaps[begin] / 2, gaps[end] / 2, AMPLE_FINGER_CLEARANCE_M)
        if room >= MIN_FINGER_CLEARANCE_M and end - begin >= MIN_GRASPED_POINTS:
            yield path[begin:end], float(room)


def _measure_slope(held: np.ndarray) -> float:
    """Return the grasped surfaces' slope against the finger pads, as the norm of its x and z components."""
    slopes = []
    for axis, side in product((0, 2), (0, -1)):
        along = held[:, axis]
        lower = along < (along.min() + along.max()) / 2
        if lower.all() or not lower.any():
            return np.inf
        slopes.append(abs(held[lower, 1][side] - held[~lower, 1][side]) / (np.ptp(along) / 2))
    return float(np.hypot(np.mean(slopes[:2]), np.mean(slopes[2:])))


def _is_duplicate(one: Grasp, other: Grasp) -> bool:
    near = np.linalg.norm(np.subtract(one.position, other.position)) < DUPLICATE_DISTANCE_M
    return bool(near and abs(np.sin(one.yaw - other.yaw)) < np.sin(DUPLICATE_YAW_RAD))
