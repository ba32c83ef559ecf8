"""Convert frames to the depth views that TSDF fusion and splat training use."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from cuda_kernels.tsdf import DepthView
from reconstruct.core.pinhole import scale_camera
from reconstruct.scans.depth import clean_depth, compute_fusion_weights, resample_nearest
from reconstruct.scans.pyramid import Thumbnail, make_thumbnail
from reconstruct.scans.scan import Frame

MAX_DEPTH_SIDE_PX = 848
REFERENCE_WIDTH_PX = 640


def make_depth_view(frame: Frame, pose: np.ndarray, typical_depth: float, longest_side: int) -> DepthView:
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
    return DepthView(depth, intrinsics, pose, weights, *color)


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


def resize_color(color: np.ndarray, intrinsics: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    shape, new_intrinsics = scale_camera(color.shape, intrinsics, scale)
    method = Image.Resampling.BOX if scale < 1 else Image.Resampling.BILINEAR
    return np.array(Image.fromarray(color).resize(shape[::-1], method)), new_intrinsics
