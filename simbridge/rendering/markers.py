"""Green marks that show a camera where the goal is. Nothing collides with them.

They are traced ray by ray over the finished view. Splats are blended in the order of their centres, so a
mark made of splats would be striped by those of the surface that it lies on.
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

# The depth of a scanned surface is rough, so the background hides a mark only from this far in front of it.
BACKGROUND_TOLERANCE_M = 0.03

BALL_RADIUS_M = 0.012
SOFT_EDGE_PX = 2  # How many pixels beyond its outline a mark may tint.


@dataclass(frozen=True)
class Marker(ABC):
    radius: float
    rim_shade: ClassVar[float] = 0.0  # How much darker it is at its edge.

    @abstractmethod
    def trace(self, rays: Any, center: Any, up: Any) -> tuple[Any, Any]:
        """The depth of the mark along each ray, and how far each passes from its centre.

        All three are (3, N) in the camera's frame, and rays have z = 1.
        """

    def paint(self, views: View[Any], intrinsics: np.ndarray, camera_from_goal: np.ndarray) -> None:
        """Add the mark to a batch of V views, in place. `camera_from_goal` is (V, 4, 4)."""
        xp, (_, height, width) = get_array_module(views.depth), views.depth.shape
        (fx, _, cx), (_, fy, cy) = intrinsics[:2].tolist()
        x, y, z = camera_from_goal[:, :3, 3].T
        across = self._covered(x, z, np.arange(width) - cx, fx)
        down = self._covered(y, z, np.arange(height) - cy, fy)
        if not (across.any(axis=1) & down.any(axis=1)).any():
            return
        near_mark = as_array_like(views.depth, down)[:, :, None] & as_array_like(views.depth, across)[:, None]
        (pixels,) = xp.where(near_mark.reshape(-1))
        view, row, column = at = pixels // (height * width), pixels // width % height, pixels % width
        row, column = (xp.asarray(index, dtype=xp.float64) for index in (row, column))
        rays = xp.stack([(column - cx) / fx, (row - cy) / fy, xp.ones_like(row)])
        up, center = as_array_like(views.depth, camera_from_goal[:, :3, 2:].T.copy())[:, :, view]
        depth, miss = self.trace(rays, center, up)

        rgb, drawn_depth = views.rgb[at], views.depth[at]
        behind = xp.where(views.ids[at] == BACKGROUND_INDEX, depth - BACKGROUND_TOLERANCE_M, depth)
        shows = (depth > MIN_MARKER_DEPTH_M) & ((drawn_depth == 0) | (drawn_depth >= behind))
        cover = ((self.radius - miss) * fx / depth.clip(min=MIN_MARKER_DEPTH_M) + 0.5).clip(0, 1) * shows
        shade = 1 - self.rim_shade * (miss / self.radius).clip(max=1) ** 2
        mixed = rgb + cover[:, None] * (shade[:, None] * as_array_like(rgb, MARKER_RGB) - rgb)
        views.rgb[at] = xp.asarray(mixed.round(), dtype=xp.uint8)
        views.depth[at] = xp.where(cover > 0.5, xp.asarray(depth, dtype=xp.float32), drawn_depth)

    def _covered(self, side: np.ndarray, ahead: np.ndarray, offsets: np.ndarray, focal: float) -> np.ndarray:
        """(V, lines): which rows, or which columns, pass through the ball around the mark in each view."""
        slopes, side, ahead = offsets / focal, side[:, None], ahead[:, None]
        reach = self.radius + SOFT_EDGE_PX * np.maximum(ahead + self.radius, 0) / focal
        return (np.abs(side - slopes * ahead) < reach * np.hypot(slopes, 1)) & (ahead > -reach)


class BallMarker(Marker):
    rim_shade = 0.3

    def trace(self, rays: Any, center: Any, up: Any) -> tuple[Any, Any]:
        squared_lengths = _dot(rays, rays)
        nearest = _dot(rays, center) / squared_lengths
        miss = _length(rays * nearest - center)
        return nearest - ((self.radius**2 - miss**2).clip(min=0) / squared_lengths) ** 0.5, miss


class DiskMarker(Marker):
    """A level, filled circle, seen from above."""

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
    """`Marker.paint`, from (V, 4, 4) camera poses and (V, 3) goals."""
    if marker is not None:
        goal_from_camera = scene_from_camera.copy()
        goal_from_camera[:, :3, 3] -= np.asarray(goals)
        marker.paint(views, intrinsics, np.linalg.inv(goal_from_camera))


def _dot(a: Any, b: Any) -> Any:
    """Written out, because a library's sum may round differently with the size of the batch."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _length(vectors: Any) -> Any:
    return _dot(vectors, vectors) ** 0.5
