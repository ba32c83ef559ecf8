"""Remove what moved during the scan, such as a hand, from the frames that show it."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.free_space import FreeSpace

MOTION_CELLS_ACROSS = 80
MOTION_MARGIN_DEPTHS, MAX_MOTION_RANGE_DEPTHS = 0.05, 1.5  # In typical depths.
MIN_MOTION_VOTES = 2
MIN_MOVING_IMAGE_SHARE = 0.01
MAX_DROPPED_PHOTO_SHARE = (
    0.5  # If a larger share of the photos show motion, the scene needs them all the same.
)


def remove_transients(
    views: Sequence[DepthView], typical_depth: float
) -> tuple[list[DepthView], list[BuildWarning]]:
    """Erase depth that most other frames see through, and drop the photos in which that happens.

    Returns:
        The views, and a warning if anything moved.
    """
    free_space = FreeSpace(views, MOTION_MARGIN_DEPTHS * typical_depth)
    masks = [_find_moving_pixels(view, free_space, typical_depth) for view in views]
    photos = [mask is not None for view, mask in zip(views, masks, strict=True) if view.color is not None]
    drops_photos = np.mean(photos) <= MAX_DROPPED_PHOTO_SHARE
    cleaned = []
    for view, mask in zip(views, masks, strict=True):
        if mask is not None:
            view = replace(view, depth=view.depth * ~mask, color=None if drops_photos else view.color)
        cleaned.append(view)
    count = sum(mask is not None for mask in masks)
    if not count:
        return cleaned, []
    return cleaned, [
        BuildWarning(
            "scene_motion",
            f"Something moved in {count} of {len(views)} keyframes, such as a hand or a person. "
            "It is left out of the geometry. Keep the workspace still and clear while you scan.",
        )
    ]


def _find_moving_pixels(view: DepthView, free_space: FreeSpace, typical_depth: float) -> np.ndarray | None:
    step = max(view.depth.shape[1] // MOTION_CELLS_ACROSS, 1)
    depth = view.depth[::step, ::step]
    near = (depth > 0) & (depth < MAX_MOTION_RANGE_DEPTHS * typical_depth)
    points = (make_pixel_rays(view.intrinsics / [[step], [step], [1]], depth.shape) * depth[..., None])[near]
    behind, at = free_space.count_votes(transform_points(view.world_from_camera, points))
    moving = np.zeros(depth.shape, np.uint8)
    moving[near] = (behind >= MIN_MOTION_VOTES) & (behind > at)
    blobs = cv2.morphologyEx(moving, cv2.MORPH_OPEN, np.ones((3, 3)))  # Pose errors mark only thin edges.
    if blobs.mean() < MIN_MOVING_IMAGE_SHARE:
        return None
    grown = cv2.dilate(blobs, np.ones((5, 5)))
    return cv2.resize(grown, view.depth.shape[::-1], interpolation=cv2.INTER_NEAREST) > 0
