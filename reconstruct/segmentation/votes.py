"""The mask that each view puts over each vertex of the surface."""

from collections.abc import Sequence

import numpy as np

from reconstruct.fusion.projection import project_to_pixels
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.segmentation.mask_selection import MaskedKeyframe

HIDDEN, UNMASKED = -1, 0
DEPTH_TOLERANCE_VOXELS = 2.0
MIN_VISIBLE_COSINE = 0.1
MIN_VISIBLE_SHARE = 0.15  # A view shows a cluster if it shows this share of its vertices.
MIN_CONTAINED_SHARE = 0.8


class MaskVotes:
    """`labels` is (views, V): each vertex's mask label, or `UNMASKED`, or `HIDDEN` if the view misses it."""

    def __init__(
        self, surface: SceneSurface, candidates: np.ndarray, views: Sequence[MaskedKeyframe]
    ) -> None:
        self.views = views
        shape = (len(views), len(surface.vertices))
        self.labels, self._covering = np.full(shape, HIDDEN, np.int16), np.full(shape, HIDDEN, np.int16)
        rows, tolerance = np.flatnonzero(candidates), DEPTH_TOLERANCE_VOXELS * surface.voxel
        points, normals = surface.vertices[rows], surface.normals[rows]
        for number, view in enumerate(views):
            keyframe = view.keyframe
            x, y, depths, inside = project_to_pixels(points, keyframe)
            to_camera = keyframe.world_from_camera[:3, 3] - points
            facing = np.einsum("ij,ij->i", to_camera, normals) > MIN_VISIBLE_COSINE * depths
            visible = inside & facing & (np.abs(keyframe.depth[y, x] - depths) < tolerance)
            self.labels[number, rows] = np.where(visible, view.labels[y, x], HIDDEN)
            self._covering[number, rows] = np.where(inside, view.labels[y, x], HIDDEN)

    def count_showing(self, rows: np.ndarray) -> int:
        """Return the number of views that show the vertices `rows`."""
        return int(np.sum(np.mean(self.labels[:, rows] != HIDDEN, axis=1) > MIN_VISIBLE_SHARE))

    def is_left_out(self, rows: np.ndarray) -> bool:
        """Return whether views show the vertices `rows`, and mostly leave them out of every mask."""
        labels = self.labels[:, rows]
        return bool(np.sum(labels == UNMASKED) > 2 * np.sum(labels > UNMASKED) + 0.1 * len(rows))

    def count_joint_views(self, first: np.ndarray, second: np.ndarray) -> tuple[int, int]:
        """Return how many views put two clusters in one mask, and how many put them in two."""
        masks = [self._find_main_masks(rows) for rows in (first, second)]
        both = (masks[0] > 0) & (masks[1] > 0)
        return int(np.sum(both & (masks[0] == masks[1]))), int(np.sum(both & (masks[0] != masks[1])))

    def are_two_sides(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Return whether no view sets two clusters apart, and each lies behind the other's masks.

        Cameras on opposite sides of an object see no surface in common, so its two sides never share a mask.
        """
        joint, separate = self.count_joint_views(first, second)
        if separate > joint:
            return False
        masks = [self._find_main_masks(rows) for rows in (first, second)]
        judged = False
        for own_masks, other in zip(masks, (second, first), strict=True):
            covering = self._covering[own_masks > 0][:, other]
            if not covering.size:
                continue
            # Another mask in front may hide a part of it.
            hidden = (self.labels[own_masks > 0][:, other] == HIDDEN) & (covering != UNMASKED)
            inside = covering == own_masks[own_masks > 0, None]
            if np.mean(inside | hidden) < MIN_CONTAINED_SHARE or inside.mean() < MIN_CONTAINED_SHARE / 2:
                return False
            judged = True
        return judged

    def _find_main_masks(self, rows: np.ndarray) -> np.ndarray:
        """Return, for each view, the mask that covers most of a cluster, or 0 if the view hardly shows it."""
        main = np.zeros(len(self.labels), int)
        for number, labels in enumerate(self.labels[:, rows]):
            counts = np.bincount(labels[labels > UNMASKED], minlength=1)
            main[number] = counts.argmax() if counts.max() > MIN_VISIBLE_SHARE * len(rows) else 0
        return main
