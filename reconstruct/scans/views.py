"""Frames at a working size, in the form that fusion and training take."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from cuda_kernels.tsdf import DepthView
from reconstruct.core.pinhole import scaled
from reconstruct.scans import depth as depths
from reconstruct.scans.scan import Frame
from reconstruct.scans.thumbnails import Glance, glance_of

LONGEST_DEPTH_SIDE = 848
REFERENCE_WIDTH = 640


def view_of(frame: Frame, pose: np.ndarray, typical_depth: float, longest_side: int) -> DepthView:
    """With its depth cleaned, and each pixel weighted."""
    scale = min(LONGEST_DEPTH_SIDE / max(frame.depth.shape), 1.0)
    shape, intrinsics = scaled(frame.depth.shape, frame.depth_intrinsics, scale)
    depth = depths.cleaned(
        depths.resampled(frame.depth, frame.depth_intrinsics, intrinsics, shape), intrinsics
    )
    weights = depths.trust(depth, intrinsics, typical_depth)
    if frame.confidence is not None:
        # A phone marks dark and distant surfaces as doubtful, yet they may be all that it has of the table.
        weights *= np.maximum(
            depths.resampled(frame.confidence, frame.depth_intrinsics, intrinsics, shape), 0.1
        )
    if frame.color is None:
        return DepthView(depth, intrinsics, pose, weights)
    color = resized(frame.color, frame.color_intrinsics, min(longest_side / max(frame.color.shape), 1.0))
    return DepthView(depth, intrinsics, pose, weights, *color)


def reference_of(frame: Frame, pose: np.ndarray) -> DepthView:
    """A held-out frame as it is measured against: its depth untouched, on the colour's pixels."""
    assert frame.color is not None
    color, intrinsics = resized(frame.color, frame.color_intrinsics, REFERENCE_WIDTH / frame.color.shape[1])
    depth = depths.resampled(frame.depth, frame.depth_intrinsics, intrinsics, color.shape)
    return DepthView(depth, intrinsics, pose, depth > 0, color)


def glance_of_view(view: DepthView, longest_side: int) -> Glance:
    return glance_of(view.depth, view.intrinsics, view.color, view.color_intrinsics, longest_side)


def moved(views: Sequence[DepthView], new_from_old: np.ndarray) -> list[DepthView]:
    return [replace(view, world_from_camera=new_from_old @ view.world_from_camera) for view in views]


def color_of(view: DepthView) -> tuple[np.ndarray, np.ndarray]:
    """The colour image of a view that has one, and its intrinsics."""
    assert view.color is not None
    return view.color, view.intrinsics if view.color_intrinsics is None else view.color_intrinsics


def resized(color: np.ndarray, intrinsics: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    shape, new_intrinsics = scaled(color.shape, intrinsics, scale)
    method = Image.Resampling.BOX if scale < 1 else Image.Resampling.BILINEAR
    return np.array(Image.fromarray(color).resize(shape[::-1], method)), new_intrinsics
