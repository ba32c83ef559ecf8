"""Convert frames to the depth views that TSDF fusion and splat training use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import Image

from cuda_kernels.tsdf import DepthView
from reconstruct.core.pinhole import scale_camera
from reconstruct.scans.depth import clean_depth, compute_fusion_weights, resample_nearest
from reconstruct.scans.pyramid import Thumbnail, make_thumbnail
from reconstruct.scans.scan import Frame

MAX_DEPTH_SIDE_PX = 848
REFERENCE_WIDTH_PX = 640
MAX_FULL_PHOTO_SCALE = 3  # A full-size photo is at most this many times as wide as the reduced one.
FULL_PHOTO_JPEG_QUALITY = 97


@dataclass(frozen=True)
class FullPhoto:
    """A photo at the camera's resolution. It is held as a JPEG, since a build keeps one for each keyframe."""

    jpeg: np.ndarray
    intrinsics: np.ndarray

    def decode(self) -> np.ndarray:
        return np.asarray(cv2.imdecode(self.jpeg, cv2.IMREAD_COLOR))


@dataclass(frozen=True)
class PhotoView(DepthView):
    """A view with the further data that splat training uses."""

    full_photo: FullPhoto | None = None  # None if `color` was not reduced.
    moving: np.ndarray | None = None  # A mask of the depth pixels that show something moving.


def make_depth_view(
    frame: Frame, pose: np.ndarray, typical_depth: float, longest_side: int, *, keep_full_photo: bool = True
) -> DepthView:
    """Convert a frame to a downscaled `DepthView`, with cleaned depth and per-pixel fusion weights."""
    scale = min(MAX_DEPTH_SIDE_PX / max(frame.depth.shape), 1.0)
    shape, intrinsics = scale_camera(frame.depth.shape, frame.depth_intrinsics, scale)
    depth = clean_depth(resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, shape), intrinsics)
    weights = compute_fusion_weights(depth, intrinsics, typical_depth)
    if frame.confidence is not None:
        # Phones give dark and distant surfaces no confidence, yet those may be all there is of the table.
        confidence = resample_nearest(frame.confidence, frame.depth_intrinsics, intrinsics, shape)
        weights *= np.maximum(confidence, 0.1)
    if frame.color is None:
        return DepthView(depth, intrinsics, pose, weights)
    color = resize_color(frame.color, frame.color_intrinsics, min(longest_side / max(frame.color.shape), 1.0))
    full_photo = _compress_full_photo(frame, longest_side) if keep_full_photo else None
    return PhotoView(depth, intrinsics, pose, weights, *color, full_photo)


def _compress_full_photo(frame: Frame, longest_side: int) -> FullPhoto | None:
    if frame.color is None or max(frame.color.shape) <= longest_side:
        return None
    scale = min(MAX_FULL_PHOTO_SCALE * longest_side / max(frame.color.shape), 1.0)
    color, intrinsics = resize_color(frame.color, frame.color_intrinsics, scale)
    options = (cv2.IMWRITE_JPEG_QUALITY, FULL_PHOTO_JPEG_QUALITY)
    return FullPhoto(cv2.imencode(".jpg", color, options)[1], intrinsics)


def make_reference_view(frame: Frame, pose: np.ndarray) -> DepthView:
    """Make the ground truth for a held-out frame: its photo, and its uncleaned depth on the same pixels."""
    assert frame.color is not None
    scale = REFERENCE_WIDTH_PX / frame.color.shape[1]
    color, intrinsics = resize_color(frame.color, frame.color_intrinsics, scale)
    depth = resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, color.shape)
    return DepthView(depth, intrinsics, pose, depth > 0, color)


def make_view_thumbnail(view: DepthView, longest_side: int) -> Thumbnail:
    return make_thumbnail(view.depth, view.intrinsics, view.color, view.color_intrinsics, longest_side)


def transform_views(views: Sequence[DepthView], new_from_old: np.ndarray) -> list[DepthView]:
    return [replace(view, world_from_camera=new_from_old @ view.world_from_camera) for view in views]


def get_view_color(view: DepthView) -> tuple[np.ndarray, np.ndarray]:
    """Return a view's color image, which must exist, and the intrinsics of that image."""
    assert view.color is not None
    return view.color, view.intrinsics if view.color_intrinsics is None else view.color_intrinsics


def resize_color(
    color: np.ndarray, intrinsics: np.ndarray, scale: float, *, cubic: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    shape, new_intrinsics = scale_camera(color.shape, intrinsics, scale)
    enlarging = Image.Resampling.BICUBIC if cubic else Image.Resampling.BILINEAR
    method = Image.Resampling.BOX if scale < 1 else enlarging
    return np.array(Image.fromarray(color).resize(shape[::-1], method)), new_intrinsics
