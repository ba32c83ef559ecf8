"""Extend an image smoothly from its known pixels, by the push-pull algorithm."""

import cv2
import numpy as np


def extend_colors(image: np.ndarray, known: np.ndarray, sigma: float) -> np.ndarray:
    """Return a float32 (H, W, 3) image: the `known` pixels blurred by `sigma`, and continued everywhere.

    Without any known pixel, the result is zero.
    """
    weights = known.astype(np.float32)[..., None]
    levels = [cv2.GaussianBlur(np.dstack([image.astype(np.float32) * weights, weights]), (0, 0), sigma)]
    while max(levels[-1].shape[:2]) > 1:
        levels.append(cv2.pyrDown(levels[-1]))
    colors = levels[-1][..., :3] / np.maximum(levels[-1][..., 3:], 1e-12)
    for level in reversed(levels[:-1]):
        coarse = cv2.pyrUp(colors, dstsize=level.shape[1::-1])
        sums, weight = level[..., :3], level[..., 3:]
        trust = np.minimum(4 * weight, 1)
        colors = trust * sums / np.maximum(weight, 1e-12) + (1 - trust) * coarse
    return np.asarray(colors)
