"""Find what a scan's cameras saw of the background, and what the objects hid from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Rendering, Views
from reconstruct.core.pinhole import make_pixel_rays, scale_camera
from reconstruct.fusion.visibility import project_to_pixels
from reconstruct.scans.validation import sample_indices
from reconstruct.scans.views import get_view_color
from reconstruct.scene.manifest import Camera

MAX_OCCLUSION_VIEWS = 36
OCCLUSION_SIDE_PX = 240
RELATIVE_DEPTH_MARGIN = 0.03  # Renders place a surface to within this share of its depth.


class ScanCamera(NamedTuple):
    intrinsics: np.ndarray
    world_from_camera: np.ndarray
    shape: tuple[int, ...]  # The image's height and width.

    @classmethod
    def from_views(cls, views: Sequence[DepthView]) -> list[Self]:
        """Return the cameras of the views that have color."""
        photos = [(*get_view_color(view), view.world_from_camera) for view in views if view.color is not None]
        return [cls(intrinsics, pose, color.shape[:2]) for color, intrinsics, pose in photos]

    @classmethod
    def from_stored(cls, cameras: Sequence[Camera]) -> list[Self]:
        return [
            cls(np.array(c.intrinsics), np.array(c.mount_from_camera), (c.height, c.width)) for c in cameras
        ]

    def resize(self, longest_side: int) -> "ScanCamera":
        shape, intrinsics = scale_camera(self.shape, self.intrinsics, longest_side / max(self.shape))
        return ScanCamera(intrinsics, self.world_from_camera, shape)

    def make_rays(self) -> np.ndarray:
        """Return the (H, W, 3) step in the scene frame that takes each pixel's ray one meter deeper."""
        return make_pixel_rays(self.intrinsics, self.shape) @ self.world_from_camera[:3, :3].T

    def render(self, splats: Gaussians, labels: np.ndarray | None = None) -> Rendering:
        """Render splats that are in the scene frame. The image's `ids` are the splats' integer `labels`."""
        labels = np.zeros(len(splats), np.int32) if labels is None else labels.astype(np.int32)
        poses = np.tile(np.eye(4), (labels.max(initial=0) + 1, 1, 1))
        views = Views.from_poses(self.intrinsics, self.world_from_camera, self.shape[1], self.shape[0], poses)
        return render(splats, views, torch.from_numpy(labels))


@dataclass(frozen=True)
class RenderedView:
    camera: ScanCamera
    depth: np.ndarray  # (H, W), and 0 where no surface is.
    owners: np.ndarray  # (H, W): the body at that depth, which is 0 for the background.

    @property
    def intrinsics(self) -> np.ndarray:
        return self.camera.intrinsics

    @property
    def world_from_camera(self) -> np.ndarray:
        return self.camera.world_from_camera


class Sightings(NamedTuple):
    """For each point, the number of views that saw it, that saw past it, and in which an object hid it."""

    seen: np.ndarray
    passed: np.ndarray
    covered: np.ndarray

    @property
    def hidden(self) -> np.ndarray:
        return (self.covered > 0) & (self.seen == 0) & (self.passed == 0)


class Occlusion:
    """Renders of the scene as it was scanned, from an evenly spread subset of the scan's cameras."""

    def __init__(self, splats: Gaussians, owners: np.ndarray, cameras: Sequence[ScanCamera]) -> None:
        self.views = []
        plain = splats.with_degree(0)
        for index in sample_indices(len(cameras), MAX_OCCLUSION_VIEWS) if cameras else ():
            camera = cameras[index].resize(OCCLUSION_SIDE_PX)
            rendering = camera.render(plain, owners)
            self.views.append(RenderedView(camera, rendering.depth[0].numpy(), rendering.ids[0].numpy()))

    def count_sightings(self, points: np.ndarray, owner: int = 0) -> Sightings:
        """Count the views of (..., 3) points on the surface of the body `owner`."""
        flat = points.reshape(-1, 3)
        counts = np.zeros((3, len(flat)), np.int16)
        for view in self.views:
            x, y, depths, inside = project_to_pixels(flat, view)
            surface, owners = view.depth[y, x], view.owners[y, x]
            gaps = np.where(inside & (surface > 0), surface / np.maximum(depths, 1e-6) - 1, np.nan)
            counts[0] += (np.abs(gaps) <= RELATIVE_DEPTH_MARGIN) & (owners == owner)
            counts[1] += gaps > RELATIVE_DEPTH_MARGIN
            counts[2] += (gaps <= RELATIVE_DEPTH_MARGIN) & (owners != owner) & (owners > 0)
        return Sightings(*counts.reshape(3, *points.shape[:-1]))
