"""Outlines of points in a plane."""

import cv2
import numpy as np
from scipy.spatial import ConvexHull


def convex_hull_2d(points: np.ndarray) -> ConvexHull:
    """The convex hull of (N, 2) points, which may be few or in a line. Its `volume` is its area."""
    return ConvexHull(np.concatenate([points + nudge for nudge in 1e-6 * np.array([(0, 0), (1, 0), (0, 1)])]))


def distance_outside_hull(hull: ConvexHull, points: np.ndarray) -> np.ndarray:
    """How far points lie beyond a hull's farthest side; negative inside it."""
    distances = np.full(len(points), -np.inf)
    for sides in np.array_split(hull.linearize, len(hull.linearize) // 32 + 1):
        distances = np.maximum(distances, (points @ sides[:, :-1].T + sides[:, -1]).max(axis=1))
    return distances


def enclosing_rectangle(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The least rectangle around points: its centre, its sides (longer first) and the longer one's angle."""
    centre, sides, degrees = cv2.minAreaRect(points.astype(np.float32))
    angle = np.radians(degrees if sides[0] >= sides[1] else degrees + 90)
    return np.array(centre), np.sort(sides)[::-1], float((angle + np.pi / 2) % np.pi - np.pi / 2)
