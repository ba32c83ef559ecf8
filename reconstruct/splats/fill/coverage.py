"""Find the surfaces and the empty space that a scan saw, from small renders of its splats."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_pixel_rays, scale_camera
from reconstruct.core.transforms import invert, transform_points

MAX_VIEWS = 24
RENDER_SIDE_PX = 128
MIN_SEEN_OPACITY = 0.9
# A surface lies behind a plane only if it is this far behind it, as a share of its distance from the camera.
DEPTH_NOISE_SHARE = 0.04


class Viewpoint(NamedTuple):
    """A pinhole camera of the scan, in the scene frame."""

    intrinsics: np.ndarray
    scene_from_camera: np.ndarray
    shape: tuple[int, ...]  # The image's height and width.


class _Image(NamedTuple):
    pixel_from_scene: np.ndarray  # (3, 4)
    eye: np.ndarray
    points: np.ndarray  # (H, W, 3)
    colors: np.ndarray  # (H, W, 3)
    depth: np.ndarray  # (H, W), and 0 where the scan saw nothing


class Coverage:
    """The (N, 3) `points` and `colors` that the scan's viewpoints see of the splats."""

    def __init__(self, splats: Gaussians, viewpoints: Sequence[Viewpoint]) -> None:
        chosen = np.unique(np.linspace(0, len(viewpoints) - 1, MAX_VIEWS).round().astype(int))
        self._images = [_render_image(splats, viewpoints[index]) for index in chosen]
        self.eyes = np.array([viewpoint.scene_from_camera[:3, 3] for viewpoint in viewpoints])
        self.points = np.concatenate([image.points[image.depth > 0] for image in self._images])
        self.colors = np.concatenate([image.colors[image.depth > 0] for image in self._images])
        depths = np.concatenate([image.depth[image.depth > 0] for image in self._images])
        self.typical_depth = float(np.quantile(depths, 0.25)) if len(depths) else 1.0

    def find_seen_through(self, scene_from_plane: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return a mask of the (N, 2) places on a plane through which some view saw a surface behind it."""
        origin, normal = scene_from_plane[:3, 3], scene_from_plane[:3, 2]
        points = places @ scene_from_plane[:3, :2].T + origin
        seen_through = np.zeros(len(places), bool)
        for image in self._images:
            side = np.sign((image.eye - origin) @ normal)
            heights = side * ((image.points - origin) @ normal)
            is_behind = (image.depth > 0) & (heights < -DEPTH_NOISE_SHARE * image.depth)
            if not is_behind.any():
                continue
            x, y, z = image.pixel_from_scene[:, :3] @ points.T + image.pixel_from_scene[:, 3:]
            column, row = (np.rint(value / z.clip(1e-6)) for value in (x, y))
            height, width = is_behind.shape
            inside = np.flatnonzero((z > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height))
            seen_through[inside] |= is_behind[row[inside].astype(int), column[inside].astype(int)]
        return seen_through


def _render_image(splats: Gaussians, viewpoint: Viewpoint) -> _Image:
    scale = RENDER_SIDE_PX / max(viewpoint.shape[:2])
    (height, width), intrinsics = scale_camera(viewpoint.shape, viewpoint.intrinsics, scale)
    pose = viewpoint.scene_from_camera
    image = render(splats, Views.from_poses(intrinsics, pose, width, height))
    opacity = image.opacity[0].cpu().numpy()
    depth = image.depth[0].cpu().numpy().clip(0) * (opacity > MIN_SEEN_OPACITY)
    colors = image.color[0].permute(1, 2, 0).cpu().numpy() / np.maximum(opacity, 1e-3)[..., None]
    points = transform_points(pose, make_pixel_rays(intrinsics, depth.shape) * depth[..., None])
    return _Image(intrinsics @ invert(pose)[:3], pose[:3, 3], points, colors.clip(0, 1), depth)
