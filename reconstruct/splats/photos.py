"""Colour frames in the form that the rasteriser and the losses take, and drawings in that of frames."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Views
from reconstruct.scans.depth import resampled
from reconstruct.scans.thumbnails import Glance, glance_of
from reconstruct.scans.views import color_of, resized


@dataclass(frozen=True)
class Photo:
    intrinsics: np.ndarray
    world_from_camera: np.ndarray
    camera: Views
    color: Tensor  # (1, 3, H, W) in [0, 1]
    depth: Tensor  # (1, H, W), on the colour's pixels; 0 where unknown


def photos_of(views: Sequence[DepthView], device: torch.device, scale: float = 1.0) -> list[Photo]:
    """Those of the views that have colour."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # NumPy and Pillow release the GIL.
        return list(pool.map(lambda view: _photo(view, device, scale), _with_color(views)))


class Album:
    """`photos_of` that keeps its last answer, since on a GPU a photo takes longer to make than ten steps."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._scale = device, 0.0
        # Holding a view keeps its id from being used again.
        self._made: dict[int, tuple[DepthView, Photo]] = {}

    def get_photos(self, views: Sequence[DepthView], scale: float) -> list[Photo]:
        if scale != self._scale:
            self._scale, self._made = scale, {}
        new = [view for view in _with_color(views) if id(view) not in self._made]
        for view, photo in zip(new, photos_of(new, self._device, scale), strict=True):
            self._made[id(view)] = view, photo
        return [self._made[id(view)][1] for view in _with_color(views)]


def drawn(
    splats: Gaussians,
    pose: np.ndarray,
    intrinsics: np.ndarray,
    shape: tuple[int, ...],
    background: Sequence[float] = (0, 0, 0),
) -> Glance:
    """The splats as a frame that a scan's frames can be compared with."""
    image = render(splats, Views.from_poses(intrinsics, pose, shape[1], shape[0]), background=background)
    color = (255 * image.color[0].clamp(0, 1)).round().byte().permute(1, 2, 0).contiguous()
    return glance_of(image.depth[0].cpu().numpy(), intrinsics, color.cpu().numpy(), None, max(shape))


def mean_color(views: Sequence[DepthView]) -> list[float]:
    means = [view.color[::4, ::4].mean(axis=(0, 1)) for view in views if view.color is not None]
    return [float(channel) / 255 for channel in np.mean(means, axis=0)]


def _with_color(views: Sequence[DepthView]) -> list[DepthView]:
    return [view for view in views if view.color is not None]


def _photo(view: DepthView, device: torch.device, scale: float) -> Photo:
    color, intrinsics = resized(*color_of(view), scale)
    depth = resampled(view.depth, view.intrinsics, intrinsics, color.shape)
    camera = Views.from_poses(intrinsics, view.world_from_camera, color.shape[1], color.shape[0]).to(device)
    images = (color.transpose(2, 0, 1) / np.float32(255), depth)
    tensors = (torch.from_numpy(np.ascontiguousarray(image, np.float32))[None].to(device) for image in images)
    return Photo(intrinsics, view.world_from_camera, camera, *tensors)
