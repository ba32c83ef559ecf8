"""Visibility tests against depth frames: projection, free-space voting, and removal of moving things."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.depth import PosedDepth
from reconstruct.scans.validation import sample_indices
from reconstruct.scans.views import PhotoView

MAX_VOTING_VIEWS = 16
MIN_VIEWS_FOR_TWO_VOTES = 6  # With this many views, one alone does not make a point free.

MOTION_CELLS_ACROSS = 80
MOTION_MARGIN_DEPTHS, MAX_MOTION_RANGE_DEPTHS = 0.05, 1.5  # These are multiples of the typical depth.
MIN_MOTION_VOTES = 2
MIN_MOVING_IMAGE_SHARE = 0.01
MAX_DROPPED_PHOTO_SHARE = 0.5  # If more of the photos show motion, all of them are kept.


def project_to_pixels(
    points: np.ndarray, view: PosedDepth
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each point's column, row and depth, and whether it is in the image.

    Columns and rows are clipped to the image, so they can always be used as indices.
    """
    matrix = view.intrinsics @ view.world_from_camera[:3, :3].T
    x, y, depths = (matrix @ (points - view.world_from_camera[:3, 3]).T).astype(np.float32)
    scale = 1 / np.maximum(depths, 1e-6)
    x, y = np.rint(x * scale), np.rint(y * scale)
    height, width = view.depth.shape
    inside = (depths > 0) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return x.clip(0, width - 1).astype(np.intp), y.clip(0, height - 1).astype(np.intp), depths, inside


class FreeSpace:
    """A free-space test: a point is free if more frames saw through it than saw a surface at it.

    An evenly spread subset of `views` votes. A frame sees through a point if its depth is more than `margin`
    meters behind that point.
    """

    def __init__(self, views: Sequence[DepthView], margin: float) -> None:
        self.margin = margin
        self._views = [_erode_depth(views[index]) for index in sample_indices(len(views), MAX_VOTING_VIEWS)]

    def count_votes(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Count the views that saw through each of (N, 3) points, and those that saw a surface there."""
        behind, at = np.zeros((2, len(points)), np.int16)
        for view in self._views:
            x, y, depths, inside = project_to_pixels(points, view)
            gaps = np.where(inside, view.depth[y, x] - depths, -np.inf)
            behind += gaps > self.margin
            at += np.abs(gaps) <= self.margin
        return behind, at

    def is_occluded(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the (N, 3) points that no view saw, because another surface was in front."""
        hidden = np.zeros(len(points), bool)
        for view in self._views:
            x, y, depths, inside = project_to_pixels(points, view)
            hidden |= inside & (view.depth[y, x] > 0) & (view.depth[y, x] < depths - 2 * self.margin)
        return hidden & (np.sum(self.count_votes(points), axis=0) == 0)

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the (N, 3) points that lie in free space."""
        behind, at = self.count_votes(points)
        return behind > np.maximum(at, len(self._views) >= MIN_VIEWS_FOR_TWO_VOTES)


def _erode_depth(view: DepthView) -> DepthView:
    """Return the view with a 3x3 minimum filter on its depth, so that edges carve no false free space."""
    nearest = cv2.erode(np.where(view.depth > 0, view.depth, np.inf).astype(np.float32), np.ones((3, 3)))
    return replace(view, depth=np.where(view.depth > 0, nearest, 0))


def remove_transients(
    views: Sequence[DepthView], typical_depth: float
) -> tuple[list[DepthView], list[DepthView], list[BuildWarning]]:
    """Erase the depth of moving things, such as a hand, and set aside the photos that show them.

    A surface counts as moving if most other frames see through it. Return the views, the views of the photos
    that were set aside, and any warning. Every photo of something moving has the mask `moving`.
    """
    free_space = FreeSpace(views, MOTION_MARGIN_DEPTHS * typical_depth)
    masks = [_find_moving_pixels(view, free_space, typical_depth) for view in views]
    photos = [mask is not None for view, mask in zip(views, masks, strict=True) if view.color is not None]
    drops_photos = np.mean(photos) <= MAX_DROPPED_PHOTO_SHARE
    cleaned, set_aside = [], list[DepthView]()
    for view, mask in zip(views, masks, strict=True):
        if mask is not None:
            view = replace(PhotoView(**vars(view)), depth=view.depth * ~mask, moving=mask)
            if drops_photos and view.color is not None:
                set_aside.append(view)
                view = replace(view, color=None)
        cleaned.append(view)
    count = sum(mask is not None for mask in masks)
    if not count:
        return cleaned, [], []
    text = (
        f"Something moved in {count} of {len(views)} keyframes, such as a hand or a person. "
        "It is left out of the scene. Keep the workspace still and clear while you scan."
    )
    return cleaned, set_aside, [BuildWarning("scene_motion", text)]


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
