"""An orthophoto of a level surface: its renders from the scan's own cameras, warped onto its plane.

Splats look right only from where they were trained, which is seldom straight above.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from cuda_kernels.gaussians import Gaussians
from reconstruct.scans.validation import sample_indices
from reconstruct.scene.splat_operations import evaluate_harmonics
from reconstruct.splats.markings import EDGE_PX, find_markings
from reconstruct.splats.occlusion import RELATIVE_DEPTH_MARGIN, Occlusion, RenderedView
from reconstruct.splats.quilting import blur_known, fill_smoothly
from reconstruct.splats.top_view import TopImage, TopView

MAX_WARPED_VIEWS, RENDER_SIDE_PX = 16, 640
MIN_OPACITY = 0.8  # A pixel with less is not covered.
HEIGHT_SIGMA_PX = 8.0
DETAIL_POWER = (
    6  # A view's detail counts by this power of its resolution, since averaging many views blurs it.
)
TOP_VIEW_RESOLUTION = 1e-9  # The view from above counts only where no camera saw the surface.

# Gloss is what a view adds to the mean color. It is found in coarse cells, and smoothed over several of them.
GLOSS_CELL_PX, GLOSS_SIGMA_CELLS, FRUSTUM_SIGMA_CELLS = 4, 1.5, 3.0
GLOSS_RIDGE = 0.003


class _WarpedView(NamedTuple):
    color: np.ndarray  # (H, W, 3)
    resolution: np.ndarray  # (H, W): how finely the view shows each pixel, or 0 if it does not.
    in_frustum: np.ndarray  # (H, W) bool


class Orthophoto:
    """The (H, W, 3) `points` and mean `color` of a surface, for each pixel of a top view.

    Args:
        view: The pixels.
        ground: The surface's splats, which belong to the body `owner`.
        top: Their image from above, which shows the surface at the `known` pixels.
        occlusion: The scan's views of the whole scene.
    """

    def __init__(
        self,
        view: TopView,
        ground: Gaussians,
        top: TopImage,
        known: np.ndarray,
        occlusion: Occlusion,
        owner: int,
    ) -> None:
        markings = find_markings(fill_smoothly(top.color, known), known)  # A slot or a cable is not level.
        level = known & ~ndimage.binary_dilation(markings, iterations=EDGE_PX)
        self.points = view.points + blur_known(top.heights[..., None], level, HEIGHT_SIGMA_PX) * (0, 0, 1)
        self._cells = (-(-view.shape[1] // GLOSS_CELL_PX), -(-view.shape[0] // GLOSS_CELL_PX))
        indices = sample_indices(len(occlusion.views), MAX_WARPED_VIEWS) if occlusion.views else []
        self._eyes = np.reshape([occlusion.views[i].world_from_camera[:3, 3] for i in indices], (-1, 3))
        warped = [_warp_render(self.points, ground, occlusion.views[index], owner) for index in indices]
        self._seen = [self._shrink(other.resolution > 0) for other in warped]
        self._in_frustum = [self._shrink(other.in_frustum) for other in warped]

        resolutions = np.array(
            [*(other.resolution for other in warped), np.full(view.shape, TOP_VIEW_RESOLUTION)], np.float32
        )
        resolutions /= resolutions.max(axis=0)
        mean = _average([*(other.color for other in warped), top.color], resolutions)
        self._glosses, details = [], []
        for other, seen in zip(warped, self._seen, strict=True):
            sums = self._shrink((other.color - mean) * (other.resolution > 0)[..., None])
            self._glosses.append(
                blur_known(sums / np.maximum(seen, 1e-6)[..., None], seen, GLOSS_SIGMA_CELLS)
            )
            details.append(other.color - cv2.resize(self._glosses[-1], view.shape[::-1]))
        self.color = _average([*details, top.color], resolutions.clip(1e-3) ** DETAIL_POWER)

    def fit_gloss(self, known: np.ndarray, pixels: np.ndarray, count: int) -> np.ndarray:
        """Interpolate each view's gloss from the `known` pixels, and fit spherical harmonics to the views.

        Return (N, 1 + count, 3) for the (N, 2) `pixels`: a color to add, then `count` higher harmonics.
        """
        if not len(self._eyes):
            return np.zeros((len(pixels), 1 + count, 3))
        places = ((pixels + 0.5) * np.divide(self._cells[::-1], known.shape) - 0.5).T
        cells = np.zeros(self._cells[::-1], bool)
        cells[*np.rint(places).astype(int)] = True
        cells = ndimage.maximum_filter(cells, 3)
        clean = self._shrink(known) ** 4  # A cell on the border counts little.
        pairs = zip(self._glosses, self._seen, strict=True)
        glosses = np.stack([blur_known(gloss, seen * clean, 1)[cells] for gloss, seen in pairs], axis=1)
        weights = [cv2.GaussianBlur(share, (0, 0), FRUSTUM_SIGMA_CELLS)[cells] for share in self._in_frustum]
        directions = self._shrink(self.points)[cells][:, None] - self._eyes
        directions /= np.linalg.norm(directions, axis=2, keepdims=True)
        basis = np.ones((*directions.shape[:2], 1 + count))
        basis[..., 1:] = evaluate_harmonics(directions.reshape(-1, 3)).reshape(*directions.shape[:2], -1)[
            ..., :count
        ]
        weighted = basis.mT * np.transpose(weights)[:, None]
        fitted = np.zeros((*cells.shape, 1 + count, 3))
        ridge = GLOSS_RIDGE * len(self._eyes) * np.eye(1 + count)
        fitted[cells] = np.linalg.solve(weighted @ basis + ridge, weighted @ glosses)
        planes = fitted.reshape(*cells.shape, -1).transpose(2, 0, 1)
        values = [ndimage.map_coordinates(plane, places, order=1, mode="nearest") for plane in planes]
        return np.transpose(values).reshape(len(pixels), 1 + count, 3)

    def _shrink(self, image: np.ndarray) -> np.ndarray:
        return cv2.resize(image.astype(np.float32), self._cells, interpolation=cv2.INTER_AREA)


def _average(images: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    return np.einsum("vijk,vij->ijk", images, weights / weights.sum(axis=0))


def _warp_render(points: np.ndarray, ground: Gaussians, view: RenderedView, owner: int) -> _WarpedView:
    """Render `ground` from a view's camera, and sample the image at (H, W, 3) points that nothing hides."""
    camera = view.camera.resize(RENDER_SIDE_PX)
    rendering = camera.render(ground)
    offsets = (points - camera.world_from_camera[:3, 3]).astype(np.float32)
    local = offsets @ (camera.world_from_camera[:3, :3] @ camera.intrinsics.T).astype(np.float32)
    depth = np.maximum(local[..., 2], 1e-6)
    x, y = local[..., 0] / depth, local[..., 1] / depth
    rgba = cv2.remap(
        cv2.merge([*rendering.color[0].numpy(), rendering.opacity[0].numpy()]), x, y, cv2.INTER_CUBIC
    )
    in_frustum = (
        (x > 0) & (y > 0) & (x < camera.shape[1] - 1) & (y < camera.shape[0] - 1) & (local[..., 2] > 0)
    )
    is_other = (view.owners != owner) & (view.owners > 0)
    front = cv2.erode(np.where(view.depth > 0, view.depth, np.float32(1e9)) * ~is_other, np.ones((3, 3)))
    front = cv2.resize(front, camera.shape[::-1], interpolation=cv2.INTER_NEAREST)
    is_clear = cv2.remap(front, x, y, cv2.INTER_NEAREST) > (1 - 2 * RELATIVE_DEPTH_MARGIN) * depth
    seen = in_frustum & is_clear & (rgba[..., 3] > MIN_OPACITY)
    resolution = np.maximum(-offsets[..., 2], 0) / np.einsum("ijk,ijk->ij", offsets, offsets)
    return _WarpedView(rgba[..., :3] / np.maximum(rgba[..., 3:], 1e-3), seen * resolution, in_frustum)
