"""Fit an upright primitive to the silhouettes of an object that gave no usable depth.

A visual hull from cameras above the object has a pointed roof. A primitive that matches the same outlines
does not.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from scipy.optimize import least_squares

from reconstruct.core.transforms import invert, rotation_about_z, transform_points
from reconstruct.fusion.footprints import enclosing_rectangle
from reconstruct.segmentation.silhouettes import Silhouette

RING_ANGLES = np.arange(32) * np.pi / 16
RING_DIRECTIONS = np.column_stack([np.cos(RING_ANGLES), np.sin(RING_ANGLES)])
MAX_OUTLINE_RESIDUAL = (
    0.05  # The median distance between the outlines, as a share of the object's smaller dimension.
)
MIN_CONVEXITY = 0.85  # A mask's share of its convex hull.


def fit_primitive(silhouettes: Sequence[Silhouette], hull_points: np.ndarray) -> np.ndarray | None:
    """Return points whose convex hull is the cone, box or ball that matches the silhouettes, if one does."""
    outlines = [np.argwhere(each.distances < 0)[:, ::-1] for each in silhouettes]
    convexities = [len(pixels) / cv2.contourArea(cv2.convexHull(pixels)) for pixels in outlines]
    if np.median(convexities) < MIN_CONVEXITY:
        return None
    measured = [(pixels @ RING_DIRECTIONS.T).max(axis=0) + 0.5 for pixels in outlines]
    (x, y), (length, width), yaw = enclosing_rectangle(hull_points[:, :2])
    height = hull_points[:, 2].max()
    scale = min(width, height)

    def residuals(values: np.ndarray, shape: Callable[..., np.ndarray]) -> np.ndarray:
        points, gaps = shape(*values[2:]) + np.array([*values[:2], 0]), []
        for silhouette, support in zip(silhouettes, measured, strict=True):
            local = transform_points(invert(silhouette.world_from_camera), points)
            pixels = local / local[:, 2:] @ silhouette.intrinsics[:2].T
            meters_per_pixel = local[:, 2].mean() / silhouette.intrinsics[0, 0]
            gaps.append(((pixels @ RING_DIRECTIONS.T).max(axis=0) - support) * meters_per_pixel)
        return np.concatenate(gaps)

    starts: list[tuple[Callable[..., np.ndarray], tuple[float, ...]]] = [
        (_sample_truncated_cone, (width / 2, width / 2, height)),
        (_sample_box, (length, width, height, yaw)),
        (_sample_sphere, (width / 2,)),
    ]
    fits = [
        (least_squares(residuals, (x, y, *start), loss="soft_l1", f_scale=scale / 50, args=(shape,)), shape)
        for shape, start in starts
    ]
    fit, shape = min(fits, key=lambda each: each[0].cost)
    if np.median(np.abs(fit.fun)) > MAX_OUTLINE_RESIDUAL * scale:
        return None
    return shape(*fit.x[2:]) + np.array([*fit.x[:2], 0])


def _sample_ring(radius: float, height: float) -> np.ndarray:
    return np.column_stack([abs(radius) * RING_DIRECTIONS, np.full(len(RING_DIRECTIONS), abs(height))])


def _sample_truncated_cone(bottom_radius: float, top_radius: float, height: float) -> np.ndarray:
    return np.vstack([_sample_ring(bottom_radius, 0), _sample_ring(top_radius, height)])


def _sample_box(length: float, width: float, height: float, yaw: float) -> np.ndarray:
    corners = np.indices((2, 2, 2)).reshape(3, -1).T - (0.5, 0.5, 0)
    return corners * np.abs([length, width, height]) @ rotation_about_z(yaw).T


def _sample_sphere(radius: float) -> np.ndarray:
    return np.vstack(
        [_sample_ring(radius * np.sin(angle), radius * (1 - np.cos(angle))) for angle in RING_ANGLES[:17]]
    )
