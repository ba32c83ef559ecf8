"""The rasterizer's anti-aliasing filter in PyTorch. The kernels have it in csrc/common/project.h.

It is the 2D filter of Mip-Splatting (Yu et al. 2024): a splat is widened by a Gaussian of the pixel's size,
and its opacity falls by the ratio of its areas before and after. Two corrections keep a surface equally
opaque however small its splats are in the image.

- Splats that share a pixel multiply their transmittances, so the quantity to conserve is the integral of
  -log(1 - alpha). For a Gaussian that is its area times the dilogarithm of its opacity o, which is close to
  o (1 + 0.6 o^2). With the plain ratio, a distant surface of opaque discs lets 9% of the light through.
- Alpha below MIN_ALPHA is dropped, which leaves a Gaussian the integral of its area times (o - MIN_ALPHA).
  That difference is therefore what is scaled. With the plain ratio, the smallest splats vanish.
"""

from torch import Tensor

# These constants must match those in csrc/common/splat.h.
FILTER_VARIANCE_PX2 = 0.1
OVERLAP_GAIN = 0.6
MIN_ALPHA = 1 / 255


def filter_opacities(opacities: Tensor, area_ratios: Tensor) -> Tensor:
    """Return the peak alphas of splats that the filter has widened to 1 / `area_ratios` times their area."""
    gains = 1 + OVERLAP_GAIN * opacities**2 * (1 - area_ratios)
    return MIN_ALPHA + (opacities - MIN_ALPHA) * area_ratios * gains
