"""Convert color frames to tensors for the rasterizer and the losses, and render splats as frames."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Views
from reconstruct.scans.depth import resample_nearest
from reconstruct.scans.pyramid import Thumbnail, make_thumbnail
from reconstruct.scans.views import PhotoView, get_view_color, resize_color

# Sensors widen foreground objects, so depth this close to a step is not trusted. It is in focal lengths.
DEPTH_EDGE_RADIUS = 0.008
MIN_DEPTH_STEP, MAX_SURFACE_SLOPE = 0.01, 3.0  # A step is relative to depth, beyond what a slope explains.


@dataclass(frozen=True)
class Photo:
    intrinsics: np.ndarray
    world_from_camera: np.ndarray
    camera: Views
    color: Tensor  # (1, 3, H, W) in [0, 1]
    depth: Tensor  # (1, H, W), resampled to the color image, and 0 where unknown or beside an edge
    moving: np.ndarray | None = None  # (H, W): the pixels that show something moving


def make_photos(views: Sequence[DepthView], device: torch.device, scale: float = 1.0) -> list[Photo]:
    """Convert the views that have color to tensors on `device`, resized by `scale`."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # NumPy and Pillow release the GIL.
        return list(pool.map(lambda view: make_photo(view, device, scale), _select_color_views(views)))


class PhotoCache:
    """A cache of views converted to `Photo` tensors, which holds only those of the most recent request."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._scale = device, 0.0
        # The keys are the ids of views. Holding each view keeps its id from being reused.
        self._photos: dict[int, tuple[DepthView, Photo]] = {}

    def get_photos(self, views: Sequence[DepthView], scale: float) -> list[Photo]:
        wanted = {id(view) for view in views if scale == self._scale}
        self._scale, self._photos = scale, {key: self._photos[key] for key in wanted & self._photos.keys()}
        new = [view for view in _select_color_views(views) if id(view) not in self._photos]
        for view, photo in zip(new, make_photos(new, self._device, scale), strict=True):
            self._photos[id(view)] = view, photo
        return [self._photos[id(view)][1] for view in _select_color_views(views)]


def render_thumbnail(
    splats: Gaussians,
    pose: np.ndarray,
    intrinsics: np.ndarray,
    shape: tuple[int, ...],
    background: Sequence[float] = (0, 0, 0),
) -> Thumbnail:
    """Render the splats as a thumbnail that can be compared with the thumbnails of a scan's frames."""
    image = render(splats, Views.from_poses(intrinsics, pose, shape[1], shape[0]), background=background)
    color = (255 * image.color[0].clamp(0, 1)).round().byte().permute(1, 2, 0).contiguous()
    return make_thumbnail(image.depth[0].cpu().numpy(), intrinsics, color.cpu().numpy(), None, max(shape))


def compute_mean_color(views: Sequence[DepthView]) -> list[float]:
    means = [view.color[::4, ::4].mean(axis=(0, 1)) for view in views if view.color is not None]
    return [float(channel) / 255 for channel in np.mean(means, axis=0)]


def _select_color_views(views: Sequence[DepthView]) -> list[DepthView]:
    return [view for view in views if view.color is not None]


def make_photo(view: DepthView, device: torch.device, scale: float = 1.0) -> Photo:
    color, intrinsics = resize_color(*get_view_color(view), scale)
    depth = _drop_depth_edges(
        resample_nearest(view.depth, view.intrinsics, intrinsics, color.shape), intrinsics
    )
    camera = Views.from_poses(intrinsics, view.world_from_camera, color.shape[1], color.shape[0]).to(device)
    images = (color.transpose(2, 0, 1) / np.float32(255), depth)
    colors, depths = (
        torch.from_numpy(np.ascontiguousarray(image, np.float32))[None].to(device) for image in images
    )
    moving = None
    if isinstance(view, PhotoView) and view.moving is not None:
        moving = resample_nearest(view.moving, view.intrinsics, intrinsics, color.shape)
    return Photo(intrinsics, view.world_from_camera, camera, colors, depths, moving)


def _drop_depth_edges(depth: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    width = 2 * round(DEPTH_EDGE_RADIUS * intrinsics[0, 0]) + 1
    nearest = cv2.erode(np.where(depth > 0, depth, np.inf).astype(np.float32), np.ones((width, width)))
    farthest = cv2.dilate(depth.astype(np.float32), np.ones((width, width)))
    max_ratio = 1 + MIN_DEPTH_STEP + MAX_SURFACE_SLOPE * width / intrinsics[0, 0]
    return np.asarray(depth * (farthest / max_ratio < nearest))
