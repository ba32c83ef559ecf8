"""Green markers that show the goal in camera images. They have no collision shape.

They are ray traced over the rendered view. Splats are blended in the depth order of their centers, so a
marker made of splats would be striped by the surface that it lies on.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from reconstruct.scene.entities import BACKGROUND_INDEX
from simbridge.rendering.images import View, as_array_like, get_array_module

MARKER_RGB = np.array([25.0, 230.0, 65.0])
MIN_MARKER_DEPTH_M = 0.01

# Scanned depth is noisy, so the background hides a marker only if it is this far in front of it.
BACKGROUND_TOLERANCE_M = 0.03

BALL_RADIUS_M = 0.012
SOFT_EDGE_PX = 2  # A marker's antialiased edge extends this far beyond its outline.


@dataclass(frozen=True)
class Marker(ABC):
    radius: float
    rim_shade: ClassVar[float] = 0.0  # How much darker it is at its edge.

    @abstractmethod
    def trace(self, rays: Any, center: Any, up: Any) -> tuple[Any, Any]:
        """Return the marker's depth along each ray, and the ray's distance from the marker's center.

        The arguments have shape (3, N) and are in the camera's frame. The rays have z = 1.
        """

    def paint(self, views: View[Any], intrinsics: np.ndarray, camera_from_goal: np.ndarray) -> None:
        """Draw the marker into a batch of V views, in place. `camera_from_goal` is (V, 4, 4)."""
        xp, (_, height, width) = get_array_module(views.depth), views.depth.shape
        (fx, _, cx), (_, fy, cy) = intrinsics[:2].tolist()
        x, y, z = camera_from_goal[:, :3, 3].T
        across = self._find_covered_lines(x, z, np.arange(width) - cx, fx)
        down = self._find_covered_lines(y, z, np.arange(height) - cy, fy)
        if not (across.any(axis=1) & down.any(axis=1)).any():
            return
        near_mark = as_array_like(views.depth, down)[:, :, None] & as_array_like(views.depth, across)[:, None]
        (pixels,) = xp.where(near_mark.reshape(-1))
        view, row, column = indices = pixels // (height * width), pixels // width % height, pixels % width
        row, column = (xp.asarray(index, dtype=xp.float64) for index in (row, column))
        rays = xp.stack([(column - cx) / fx, (row - cy) / fy, xp.ones_like(row)])
        up, center = as_array_like(views.depth, camera_from_goal[:, :3, 2:].T.copy())[:, :, view]
        depth, distance = self.trace(rays, center, up)

        rgb, drawn_depth = views.rgb[indices], views.depth[indices]
        behind = xp.where(views.ids[indices] == BACKGROUND_INDEX, depth - BACKGROUND_TOLERANCE_M, depth)
        is_visible = (depth > MIN_MARKER_DEPTH_M) & ((drawn_depth == 0) | (drawn_depth >= behind))
        alpha = ((self.radius - distance) * fx / depth.clip(min=MIN_MARKER_DEPTH_M) + 0.5).clip(
            0, 1
        ) * is_visible
        shade = 1 - self.rim_shade * (distance / self.radius).clip(max=1) ** 2
        mixed = rgb + alpha[:, None] * (shade[:, None] * as_array_like(rgb, MARKER_RGB) - rgb)
        views.rgb[indices] = xp.asarray(mixed.round(), dtype=xp.uint8)
        views.depth[indices] = xp.where(alpha > 0.5, xp.asarray(depth, dtype=xp.float32), drawn_depth)

    def _find_covered_lines(
        self, side: np.ndarray, ahead: np.ndarray, offsets: np.ndarray, focal: float
    ) -> np.ndarray:
        """Return a (V, lines) mask of the rows or columns that cross the marker's bounding sphere."""
        slopes, side, ahead = offsets / focal, side[:, None], ahead[:, None]
        reach = self.radius + SOFT_EDGE_PX * np.maximum(ahead + self.radius, 0) / focal
        return (np.abs(side - slopes * ahead) < reach * np.hypot(slopes, 1)) & (ahead > -reach)


class BallMarker(Marker):
    rim_shade = 0.3

    def trace(self, rays: Any, center: Any, up: Any) -> tuple[Any, Any]:
        squared_lengths = _dot(rays, rays)
        nearest = _dot(rays, center) / squared_lengths
        distance = _length(rays * nearest - center)
        return nearest - ((self.radius**2 - distance**2).clip(min=0) / squared_lengths) ** 0.5, distance


class DiskMarker(Marker):
    """A horizontal disk, which is visible from above."""

    def trace(self, rays: Any, center: Any, up: Any) -> tuple[Any, Any]:
        depth = _dot(center, up) / _dot(rays, up).clip(max=-1e-9)
        return depth, _length(rays * depth - center)


def paint_goals(
    marker: Marker | None,
    views: View[Any],
    intrinsics: np.ndarray,
    scene_from_camera: np.ndarray,
    goals: ArrayLike,
) -> None:
    """Draw the marker into V views in place, given (V, 4, 4) camera poses and (V, 3) goal positions."""
    if marker is not None:
        goal_from_camera = scene_from_camera.copy()
        goal_from_camera[:, :3, 3] -= np.asarray(goals)
        marker.paint(views, intrinsics, np.linalg.inv(goal_from_camera))


def _dot(a: Any, b: Any) -> Any:
    """Take dot products term by term, since a library's sum may round differently at each batch size."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _length(vectors: Any) -> Any:
    return _dot(vectors, vectors) ** 0.5
