"""Convex hulls and minimum-area rectangles of points in a plane."""

import cv2
import numpy as np
from scipy.spatial import ConvexHull


def convex_hull_2d(points: np.ndarray) -> ConvexHull:
    """Return the convex hull of (N, 2) points, even if they are few or collinear. `volume` is its area."""
    return ConvexHull(np.concatenate([points + nudge for nudge in 1e-6 * np.array([(0, 0), (1, 0), (0, 1)])]))


def distance_outside_hull(hull: ConvexHull, points: np.ndarray) -> np.ndarray:
    """Return each point's largest signed distance to the faces of a convex hull, negative inside."""
    distances = np.full(len(points), -np.inf)
    for sides in np.array_split(hull.equations, len(hull.equations) // 32 + 1):
        distances = np.maximum(distances, (points @ sides[:, :-1].T + sides[:, -1]).max(axis=1))
    return distances


def enclosing_rectangle(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the center, sides (longer first) and yaw of the smallest rectangle around (N, 2) points."""
    center, sides, degrees = cv2.minAreaRect(points.astype(np.float32))
    angle = np.radians(degrees if sides[0] >= sides[1] else degrees + 90)
    return np.array(center), np.sort(sides)[::-1], float((angle + np.pi / 2) % np.pi - np.pi / 2)
