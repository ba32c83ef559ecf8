"""Choose the color frames to segment, and render the fused surface into them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.fusion.raycasting import Raycaster
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.scans.depth import project_normalized, resample_nearest
from reconstruct.scans.views import get_view_color, resize_color

MAX_IMAGE_SIDE = 640
MAX_SAMPLES = 2000


@dataclass(frozen=True)
class Keyframe:
    """A color frame with the fused surface ray-cast into it. All its images have the same size."""

    color: np.ndarray  # (H, W, 3) uint8
    intrinsics: np.ndarray
    world_from_camera: np.ndarray
    depth: np.ndarray  # The depth of the fused surface, and 0 where there is none.
    vertex_ids: np.ndarray  # The surface's vertex at each pixel, and -1 where there is none.
    sensor_depth: np.ndarray  # The frame's own depth.

    def lookup(self, values: np.ndarray, missing: float) -> np.ndarray:
        """Render (V,) per-vertex values as an image, with `missing` where there is no surface."""
        return np.where(self.vertex_ids >= 0, values[self.vertex_ids], missing)


def render_keyframes(surface: SceneSurface, views: Sequence[DepthView]) -> list[Keyframe]:
    """Ray-cast the surface into each view's color image."""
    raycaster = Raycaster([surface.mesh])
    keyframes = []
    for view in views:
        color, intrinsics = get_view_color(view)
        color, intrinsics = resize_color(color, intrinsics, min(MAX_IMAGE_SIDE / max(color.shape), 1.0))
        depth, vertex_ids = raycaster.render(intrinsics, view.world_from_camera, color.shape)
        sensor_depth = resample_nearest(view.depth, view.intrinsics, intrinsics, color.shape)
        keyframes.append(Keyframe(color, intrinsics, view.world_from_camera, depth, vertex_ids, sensor_depth))
    return keyframes


def choose_views(views: Sequence[DepthView], points: np.ndarray, count: int) -> list[DepthView]:
    """Choose `count` color views by farthest-point sampling of direction, favoring views of `points`."""
    views = [view for view in views if view.color is not None]
    if len(views) <= count:
        return views
    points = points[:: len(points) // MAX_SAMPLES + 1]
    offsets = (np.abs(project_normalized(points, view)[0]) for view in views)
    shown = np.array([(offset < 0.48).all(axis=1).mean() for offset in offsets])
    directions = np.array([view.world_from_camera[:3, 3] for view in views]) - np.median(points, axis=0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    distances = np.full(len(views), 2.0)
    chosen = list[int]()
    for _ in range(count):
        scores = (distances + 1e-3) * (shown + 1e-3) ** 2
        scores[chosen] = -1
        chosen.append(int(scores.argmax()))
        distances = np.minimum(distances, np.linalg.norm(directions - directions[chosen[-1]], axis=1))
    return [views[index] for index in sorted(chosen)]
