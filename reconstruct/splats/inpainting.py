"""A guess at the support where an object hides it: under the object, and behind it."""

import numpy as np
from scipy import ndimage
from scipy.spatial import Delaunay

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import look_at
from reconstruct.scene.splat_operations import interpolate_colors, make_disc_splats
from reconstruct.splats.initialization import average_by_cell

DISC_SPACING_VOXELS, LINING_DEPTH_VOXELS = 1.5, 0.75  # In fusion's voxels.
MAX_LINING_DISCS = 6000


def _choose_disc_spacing(skin: SurfacePoints, voxel: float) -> float:
    return max(
        DISC_SPACING_VOXELS * voxel, skin.spacing * max(np.sqrt(len(skin.points) / MAX_LINING_DISCS), 1)
    )


def make_lining(skin: SurfacePoints, own: Gaussians, voxel: float) -> Gaussians:
    """In the colours of the nearest of its `own` splats."""
    spacing = _choose_disc_spacing(skin, voxel)
    points, normals = average_by_cell(skin.points, skin.normals, np.full(len(skin.points), spacing))[:2]
    return make_disc_splats(
        points - LINING_DEPTH_VOXELS * voxel * normals,
        normals,
        interpolate_colors(own, points),
        0.55 * spacing,
    )


CONTEXT_MARGINS = 3.0  # How far around the object the support is looked at, in units of the margin,
CONTEXT_HEIGHTS = 1.5  # and in units of the object's height.
PATCH_DEPTH_VOXELS = 0.25  # Under the support's surface, in fusion's voxels.


class SupportInpainting:
    """(N, 2) `places` on a grid under and around an object, and their (N, 3) `colors`.

    These spread inward from the splats `ground`, seen from above, beyond `margin` from the object's foot.
    """

    def __init__(self, skin: SurfacePoints, ground: Gaussians, voxel: float, margin: float) -> None:
        self._height, self._spacing = (
            skin.base_height - PATCH_DEPTH_VOXELS * voxel,
            _choose_disc_spacing(skin, voxel),
        )
        low, high = skin.points.min(axis=0), skin.points.max(axis=0)
        around = max(CONTEXT_MARGINS * margin, CONTEXT_HEIGHTS * (high - low)[2])
        width, height = np.ceil(((high - low)[:2] + 2 * around) / self._spacing).astype(int) + 4
        altitude = 20 * self._spacing * max(width, height)  # So far up that the view is nearly parallel.
        intrinsics, middle = (
            make_centered_intrinsics(altitude / self._spacing, width, height),
            (low + high)[:2] / 2,
        )
        camera = look_at((*middle, skin.base_height + altitude), (*middle, skin.base_height), up=(0, 1, 0))
        above = render(ground.with_degree(0), Views.from_poses(intrinsics, camera, width, height))
        opacity, color = above.opacity[0].numpy(), above.color[0].permute(1, 2, 0).numpy()

        pixels = np.dstack(np.meshgrid(np.arange(width), np.arange(height)))
        places = middle + (pixels - intrinsics[:2, 2]) * (self._spacing, -self._spacing)
        gaps = skin.footprint_distances(places, margin)
        known = opacity * (opacity > 0.5) * np.isinf(gaps)
        filled = _inpaint_image(color / np.maximum(opacity, 1e-3)[..., None], known)
        self.places = places.reshape(-1, 2)
        self.colors = filled.reshape(-1, 3).clip(0, 1)
        self._gaps = gaps.ravel()
        self._holes = _find_holes(opacity > 0.7, np.isfinite(gaps)).ravel()

    def splats(self, rim: float) -> Gaussians:
        """Discs up to `rim` from the object's foot, and in the holes of the support that adjoin it."""
        rows = (self._gaps < rim + self._spacing) | self._holes
        points = np.column_stack([self.places[rows], np.full(rows.sum(), self._height)])
        return make_disc_splats(
            points, np.tile((0.0, 0.0, 1.0), (len(points), 1)), self.colors[rows], 0.75 * self._spacing
        )


def _find_holes(covered: np.ndarray, foot: np.ndarray) -> np.ndarray:
    """They end where the support does, as far as its outline can tell."""
    solid = ndimage.binary_opening(covered, iterations=2)  # Without stray splats.
    rim = np.argwhere(solid & ~ndimage.binary_erosion(solid))
    if len(rim) < 8:
        return np.zeros_like(covered)
    within = (
        Delaunay(rim, qhull_options="QJ").find_simplex(np.moveaxis(np.indices(covered.shape), 0, -1)) >= 0
    )
    within = ndimage.binary_erosion(within, iterations=2)
    return ndimage.binary_dilation(ndimage.binary_propagation(foot, mask=within & ~covered) & within & ~foot)


def _inpaint_image(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each pixel becomes a mean of the `known` ones, the nearer counting for far more."""
    layers = np.dstack([image * known[..., None], known]).astype(float)
    total = 1e-12 * np.array([0.5, 0.5, 0.5, 1.0])
    for sigma in 2.0 ** np.arange(1, np.log2(max(known.shape))):
        total = total + ndimage.gaussian_filter(layers, (sigma, sigma, 0), mode="constant") / sigma
    return np.broadcast_to(total[..., :3] / total[..., 3:], image.shape)
