"""Find the shadows and reflected color that objects leave on the surface around them."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from reconstruct.splats.markings import EDGE_PX, find_markings
from reconstruct.splats.quilting import blur_known, fill_smoothly

BLUR_VOXELS = 1.5
PALETTE_SAMPLES, PALETTE_QUANTILE = 80, 0.1
PALETTE_SAMPLES_PER_MARGIN = 6
CONTROL_MARGINS, CONTROL_QUANTILE = 1.5, 0.6
CHROMA_WEIGHT = 2.5  # A surface's own texture varies mostly in brightness.
MIN_FAINT_CONTRAST, MIN_STRONG_CONTRAST = 0.012, 0.07
# An object brightens a surface by more than this only in a narrow fringe. Elsewhere, a lamp or the sun does.
MAX_GLOW, FRINGE_VOXELS = 0.03, 4.0


class Stains(NamedTuple):
    strong: np.ndarray  # (H, W) bool: the pixels whose own texture is lost.
    tints: np.ndarray  # (H, W, 3): the color that fainter stains add.


def find_stains(
    image: np.ndarray, known: np.ndarray, hole: np.ndarray, nearness: np.ndarray, margin: float, voxel: float
) -> Stains:
    """Find the stains that adjoin a hole: colors that are rare in the nearest surface beyond a margin.

    A pattern or a strip of tape continues beyond the margin, so it does not count as a stain.

    Args:
        image: The (H, W, 3) surface from above.
        known: A mask of the pixels that show the surface.
        hole: A mask of the pixels that the objects hide.
        nearness: Each pixel's distance from the objects, as a multiple of the margin.
        margin: The smallest margin, in pixels.
        voxel: The voxel size, in pixels.
    """
    markings = ndimage.binary_dilation(find_markings(fill_smoothly(image, known), known), iterations=EDGE_PX)
    known = known & ~ndimage.binary_propagation(markings & (nearness > 1), mask=markings)
    sigma = BLUR_VOXELS * voxel
    colors = blur_known(image, known, sigma)
    glows = (colors - fill_smoothly(colors, known & (nearness > 1))).mean(axis=2)
    lit = (glows > MAX_GLOW) & (ndimage.distance_transform_edt(~hole) > FRINGE_VOXELS * voxel)
    contrasts = _measure_rarity(colors, known & (nearness <= 1), known & (nearness > 1), margin) * ~lit
    # The same test, farther out, tells how rare the surface's own colors can be.
    control = known & (nearness > 1) & (nearness <= CONTROL_MARGINS)
    usual = _measure_rarity(colors, control, known & (nearness > CONTROL_MARGINS), margin)[control]
    tolerance = np.quantile(usual, CONTROL_QUANTILE) if len(usual) else 0.0

    def select_adjoining(min_contrast: float) -> np.ndarray:
        stains = ndimage.binary_propagation(hole, mask=hole | (contrasts > min_contrast + tolerance)) & ~hole
        return known & ndimage.binary_dilation(stains, iterations=int(sigma) + 1)

    faint = select_adjoining(MIN_FAINT_CONTRAST)
    tints = (colors - fill_smoothly(colors, known & ~faint)) * faint[..., None]
    # Far from the objects, a change of brightness alone is more likely the surface's own shading.
    tints -= tints.mean(axis=2, keepdims=True) * (2 * nearness[..., None] - 1).clip(0, 1).astype(np.float32)
    return Stains(select_adjoining(MIN_STRONG_CONTRAST), tints)


def _measure_rarity(colors: np.ndarray, tested: np.ndarray, clean: np.ndarray, margin: float) -> np.ndarray:
    """Return how far each `tested` pixel's color is from the most similar of the nearest `clean` pixels."""
    step = max(round(margin / PALETTE_SAMPLES_PER_MARGIN), 1)
    samples, pixels = step * np.argwhere(clean[::step, ::step]), 2 * np.argwhere(tested[::2, ::2])
    rarity = np.zeros(tested.shape)
    if len(samples) >= PALETTE_SAMPLES and len(pixels):
        gray = colors.mean(axis=2, keepdims=True)
        colors = gray + CHROMA_WEIGHT * (colors - gray)
        palettes = colors[*samples.T][KDTree(samples).query(pixels, PALETTE_SAMPLES)[1]]
        differences = np.linalg.norm(palettes - colors[*pixels.T][:, None], axis=2)
        rarity[*pixels.T] = np.quantile(differences, PALETTE_QUANTILE, axis=1)
    return ndimage.maximum_filter(rarity, 3)
