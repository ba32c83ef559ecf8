"""The line segments that mark a selected object, a cut through it and a robot's reach."""

from itertools import combinations, product

import numpy as np

from simbridge.sim.robot import SimulatedRobot

CIRCLE_SEGMENTS = 72
MARGIN_M = 0.004  # Lines keep this far from a surface, whose splats would hide them.


def outline_box(bounds: np.ndarray) -> np.ndarray:
    """Return the (12, 2, 3) edges of a box around (2, 3) bounds."""
    corners = np.array(list(product(*(bounds + np.array([[-MARGIN_M], [MARGIN_M]])).T)))
    return np.array([pair for pair in combinations(corners, 2) if np.count_nonzero(pair[0] - pair[1]) == 1])


def outline_cut(bounds: np.ndarray, axis: int, at: float) -> np.ndarray:
    """Return the (4, 2, 3) edges of a rectangle around that box, in the plane of a cut."""
    edges = outline_box(bounds + np.array([[-MARGIN_M], [MARGIN_M]]))
    rectangle = edges[(edges[..., axis] < bounds[0, axis]).all(axis=1)]
    rectangle[..., axis] = at
    return np.asarray(rectangle)


def outline_reach(robot: SimulatedRobot) -> np.ndarray:
    """Return the (N, 2, 3) segments of the two circles between which an arm works, in the scene frame."""
    angles = np.linspace(0, 2 * np.pi, CIRCLE_SEGMENTS + 1)
    circle = np.column_stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)])
    segments = np.stack([circle[:-1], circle[1:]], axis=1)
    center = (*robot.scene_from_base[:2, 3], robot.ground_height + MARGIN_M)
    return np.concatenate([center + radius * segments for radius in robot.model.reach])
