"""A guess at the colour of the support where an object hides it."""

import numpy as np
from scipy import ndimage

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.pinholes import centred
from reconstruct.skin import Skin
from reconstruct.transforms import look_at

RING = 3.0  # How far around the object the support is looked at, in units of the margin.


def support_colors(
    skin: Skin, ground: Gaussians, spacing: float, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """(N, 2) places on a grid under and around an object, and their (N, 3) colours.

    These spread inward from the splats `ground`, seen from above, beyond `margin` from the object's foot.
    """
    low, high = skin.points[:, :2].min(axis=0), skin.points[:, :2].max(axis=0)
    width, height = np.ceil((high - low + 2 * RING * margin) / spacing).astype(int) + 4
    altitude = 20 * spacing * max(width, height)  # So far up that the view is nearly parallel.
    intrinsics = centred(altitude / spacing, width, height)
    middle = (low + high) / 2
    camera = look_at((*middle, altitude), (*middle, 0), up=(0, 1, 0))
    above = render(ground.with_degree(0), Views.of(intrinsics, camera, width, height))
    opacity, color = above.opacity[0].numpy(), above.color[0].permute(1, 2, 0).numpy()

    pixels = np.dstack(np.meshgrid(np.arange(width), np.arange(height)))
    places = middle + (pixels - intrinsics[:2, 2]) * (spacing, -spacing)
    known = opacity * (opacity > 0.5) * np.isinf(skin.gaps_to_foot(places, margin))
    filled = _spread_inward(color / np.maximum(opacity, 1e-3)[..., None], known)
    return places.reshape(-1, 2), filled.reshape(-1, 3).clip(0, 1)


def _spread_inward(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each pixel becomes a mean of the `known` ones, the nearer counting for far more."""
    layers = np.dstack([image * known[..., None], known]).astype(float)
    total = 1e-12 * np.array([0.5, 0.5, 0.5, 1.0])
    for sigma in 2.0 ** np.arange(1, np.log2(max(known.shape))):
        total = total + ndimage.gaussian_filter(layers, (sigma, sigma, 0), mode="constant") / sigma
    return np.broadcast_to(total[..., :3] / total[..., 3:], image.shape)
