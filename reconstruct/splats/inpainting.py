"""Estimate the support's colors under an object, smoothly.

The estimate tells the support's splats from the object's, and stands in for the hidden support during
training. `background_inpainting.py` then replaces it with texture.
"""

import numpy as np
from scipy import ndimage
from scipy.spatial import Delaunay

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import look_at
from reconstruct.scene.splat_operations import make_disc_splats

DISC_SPACING_VOXELS = 1.5
MAX_BODY_DISCS = 6000  # The discs are no denser than this many would be on the whole object.

CONTEXT_MARGINS = 3.0  # Colors are sampled up to this many margins around the object,
CONTEXT_HEIGHTS = 1.5  # or this many times its height if that is farther.
PATCH_DEPTH_VOXELS = 0.25  # The inpainted discs lie this far under the support's surface.


def _choose_disc_spacing(body: SurfacePoints, voxel: float) -> float:
    budget_spacing = body.spacing * max(np.sqrt(len(body.points) / MAX_BODY_DISCS), 1)
    return max(DISC_SPACING_VOXELS * voxel, budget_spacing)


class SupportInpainting:
    """The support's inpainted colors under and around an object, as (N, 3) `colors` at (N, 2) `places`.

    The support's splats, `ground`, are rendered from above. Their colors are diffused into the area within
    `margin` of the object's footprint.
    """

    def __init__(self, body: SurfacePoints, ground: Gaussians, voxel: float, margin: float) -> None:
        self._height = body.base_height - PATCH_DEPTH_VOXELS * voxel
        self._spacing = _choose_disc_spacing(body, voxel)
        low, high = body.points.min(axis=0), body.points.max(axis=0)
        around = max(CONTEXT_MARGINS * margin, CONTEXT_HEIGHTS * (high - low)[2])
        width, height = np.ceil(((high - low)[:2] + 2 * around) / self._spacing).astype(int) + 4
        altitude = 20 * self._spacing * max(width, height)  # So far up that the view is nearly parallel.
        intrinsics = make_centered_intrinsics(altitude / self._spacing, width, height)
        middle = (low + high)[:2] / 2
        camera = look_at((*middle, body.base_height + altitude), (*middle, body.base_height), up=(0, 1, 0))
        above = render(ground.with_degree(0), Views.from_poses(intrinsics, camera, width, height))
        opacity, color = above.opacity[0].numpy(), above.color[0].permute(1, 2, 0).numpy()

        pixels = np.dstack(np.meshgrid(np.arange(width), np.arange(height)))
        places = middle + (pixels - intrinsics[:2, 2]) * (self._spacing, -self._spacing)
        gaps = body.footprint_distances(places, margin)
        known = opacity * (opacity > 0.5) * np.isinf(gaps)
        filled = _inpaint_image(color / np.maximum(opacity, 1e-3)[..., None], known)
        self.places = places.reshape(-1, 2)
        self.colors = filled.reshape(-1, 3).clip(0, 1)
        self._gaps = gaps.ravel()
        self._holes = _find_holes(opacity > 0.7, np.isfinite(gaps)).ravel()

    def splats(self, rim: float) -> Gaussians:
        """Return inpainted disc splats for the object's footprint, a margin `rim`, and adjoining holes."""
        rows = (self._gaps < rim + self._spacing) | self._holes
        points = np.column_stack([self.places[rows], np.full(rows.sum(), self._height)])
        normals = np.tile((0.0, 0.0, 1.0), (len(points), 1))
        return make_disc_splats(points, normals, self.colors[rows], 0.75 * self._spacing)


def _find_holes(covered: np.ndarray, foot: np.ndarray) -> np.ndarray:
    """Return a mask of the uncovered pixels that adjoin `foot` and lie within the support's convex hull."""
    solid = ndimage.binary_opening(covered, iterations=2)  # This removes stray splats.
    rim = np.argwhere(solid & ~ndimage.binary_erosion(solid))
    if len(rim) < 8:
        return np.zeros_like(covered)
    pixels = np.moveaxis(np.indices(covered.shape), 0, -1)
    within = Delaunay(rim, qhull_options="QJ").find_simplex(pixels) >= 0
    within = ndimage.binary_erosion(within, iterations=2)
    return ndimage.binary_dilation(ndimage.binary_propagation(foot, mask=within & ~covered) & within & ~foot)


def _inpaint_image(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Fill an image from its `known` pixels by multi-scale normalized convolution, favoring near pixels."""
    layers = np.dstack([image * known[..., None], known]).astype(float)
    total = 1e-12 * np.array([0.5, 0.5, 0.5, 1.0])
    for sigma in 2.0 ** np.arange(1, np.log2(max(known.shape))):
        total = total + ndimage.gaussian_filter(layers, (sigma, sigma, 0), mode="constant") / sigma
    return np.broadcast_to(total[..., :3] / total[..., 3:], image.shape)
