"""Frames at a working size, in the form that fusion and training take."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from cuda_kernels.tsdf import DepthView
from reconstruct.core.pinhole import scale_camera
from reconstruct.scans import depth as depths
from reconstruct.scans.pyramid import Thumbnail, make_thumbnail
from reconstruct.scans.scan import Frame

MAX_DEPTH_SIDE_PX = 848
REFERENCE_WIDTH_PX = 640


def make_depth_view(frame: Frame, pose: np.ndarray, typical_depth: float, longest_side: int) -> DepthView:
    """With its depth cleaned, and each pixel weighted."""
    scale = min(MAX_DEPTH_SIDE_PX / max(frame.depth.shape), 1.0)
    shape, intrinsics = scale_camera(frame.depth.shape, frame.depth_intrinsics, scale)
    depth = depths.clean_depth(
        depths.resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, shape), intrinsics
    )
    weights = depths.compute_fusion_weights(depth, intrinsics, typical_depth)
    if frame.confidence is not None:
        # A phone marks dark and distant surfaces as doubtful, yet they may be all that it has of the table.
        weights *= np.maximum(
            depths.resample_nearest(frame.confidence, frame.depth_intrinsics, intrinsics, shape), 0.1
        )
    if frame.color is None:
        return DepthView(depth, intrinsics, pose, weights)
    color = resize_color(frame.color, frame.color_intrinsics, min(longest_side / max(frame.color.shape), 1.0))
    return DepthView(depth, intrinsics, pose, weights, *color)


def make_reference_view(frame: Frame, pose: np.ndarray) -> DepthView:
    """A held-out frame as it is measured against: its depth untouched, on the colour's pixels."""
    assert frame.color is not None
    color, intrinsics = resize_color(
        frame.color, frame.color_intrinsics, REFERENCE_WIDTH_PX / frame.color.shape[1]
    )
    depth = depths.resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, color.shape)
    return DepthView(depth, intrinsics, pose, depth > 0, color)


def make_view_thumbnail(view: DepthView, longest_side: int) -> Thumbnail:
    return make_thumbnail(view.depth, view.intrinsics, view.color, view.color_intrinsics, longest_side)


def transform_views(views: Sequence[DepthView], new_from_old: np.ndarray) -> list[DepthView]:
    return [replace(view, world_from_camera=new_from_old @ view.world_from_camera) for view in views]


def get_view_color(view: DepthView) -> tuple[np.ndarray, np.ndarray]:
    """The colour image of a view that has one, and its intrinsics."""
    assert view.color is not None
    return view.color, view.intrinsics if view.color_intrinsics is None else view.color_intrinsics


def resize_color(color: np.ndarray, intrinsics: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    shape, new_intrinsics = scale_camera(color.shape, intrinsics, scale)
    method = Image.Resampling.BOX if scale < 1 else Image.Resampling.BILINEAR
    return np.array(Image.fromarray(color).resize(shape[::-1], method)), new_intrinsics
