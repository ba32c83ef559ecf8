"""Decide whether the depth frames saw through a point, which makes it free space."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from cuda_kernels.tsdf import DepthView
from reconstruct.fusion.projection import project_to_pixels
from reconstruct.scans.validation import sample_indices

MAX_VOTING_VIEWS = 16
MIN_VIEWS_FOR_TWO_VOTES = 6  # With this many views, one alone does not make a point free.


class FreeSpace:
    """A point is free if more frames measured a surface behind it than at it.

    Args:
        views: Posed depth frames, of which an evenly spread subset is used.
        margin: How far behind a point a surface must be to count, in meters.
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
        """Return a mask of the (N, 3) points that are free."""
        behind, at = self.count_votes(points)
        return behind > np.maximum(at, len(self._views) >= MIN_VIEWS_FOR_TWO_VOTES)


def _erode_depth(view: DepthView) -> DepthView:
    """Give each pixel the nearest known depth around it, so that rounding at an edge frees nothing."""
    nearest = cv2.erode(np.where(view.depth > 0, view.depth, np.inf).astype(np.float32), np.ones((3, 3)))
    return replace(view, depth=np.where(view.depth > 0, nearest, 0))
