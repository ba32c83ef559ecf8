"""Fit the color map (a 3x3 matrix, an offset and a gamma) from a scene's renders to a camera's images."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.optimize import least_squares

from reconstruct.core.errors import InputError
from reconstruct.scene.manifest import ColorMap

SMOOTHING_PX = 2.0  # A render is blurrier than a photo, and may be misaligned by a pixel.
MAX_FIT_PIXELS = 6000
MIN_FIT_PIXELS = 300
UNCLIPPED_LEVELS = (3, 252)
HOLD_OUT_BLOCK_PX = 40  # One image block in four is held out to measure the error.
CAUCHY_SCALE = 0.02  # The scale of the robust loss, for colors from 0 to 1.
# Regularization weights. When the images have few colors, they keep the channels unmixed and black at black.
MIXING_COST = 0.1
OFFSET_COST = 0.1
POWER_COST = 0.003


@dataclass(frozen=True)
class ColorFit:
    color_map: ColorMap
    # Mean absolute errors in levels of 255, on pixels that the fit did not use.
    error_before: float
    error_after: float


def fit_color_map(renders: Sequence[np.ndarray], photos: Sequence[np.ndarray]) -> ColorFit:
    """Fit a color map by robust least squares to (H, W, 3) uint8 renders and photos of the same views."""
    source, target, held_out = map(np.concatenate, zip(*map(_sample_pixels, renders, photos), strict=True))
    if min(held_out.sum(), (~held_out).sum()) < MIN_FIT_PIXELS:
        raise InputError("The frames are nearly all black or white. Take them at the policy's exposure.")
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~held_out))[:MAX_FIT_PIXELS]
    mixing = ~np.eye(3, dtype=bool).ravel()

    def apply_map(params: np.ndarray, colors: np.ndarray) -> np.ndarray:
        return (colors @ params[:9].reshape(3, 3).T + params[9:12]).clip(1e-4) ** np.exp(params[12])

    def compute_residuals(params: np.ndarray) -> np.ndarray:
        errors = (apply_map(params, source[rows]) - target[rows]).ravel() / CAUCHY_SCALE
        robust = CAUCHY_SCALE * np.sign(errors) * np.sqrt(np.log1p(errors**2) / len(errors))
        penalties = [MIXING_COST * params[:9][mixing], OFFSET_COST * params[9:12], POWER_COST * params[12]]
        return np.hstack([robust, *penalties])

    gains = np.median(target[rows], axis=0) / np.median(source[rows], axis=0).clip(1e-3)
    params = least_squares(compute_residuals, np.hstack([np.diag(gains).ravel(), np.zeros(4)]), max_nfev=60).x
    matrix = params[:9].reshape(3, 3)
    color_map = ColorMap(matrix=matrix.tolist(), offset=params[9:12].tolist(), power=np.exp(params[12]))
    before = 255 * np.abs(source[held_out] - target[held_out]).mean()
    after = 255 * np.abs(apply_map(params, source[held_out]) - target[held_out]).mean()
    return ColorFit(color_map, float(before), float(after))


def _sample_pixels(render: np.ndarray, photo: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the unclipped pixels' (N, 3) render and photo colors, and an (N,) mask of those held out."""
    source = cv2.GaussianBlur(render / np.float32(255), (0, 0), SMOOTHING_PX)
    target = cv2.GaussianBlur(photo / np.float32(255), (0, 0), SMOOTHING_PX)
    clipped = np.array(((photo < UNCLIPPED_LEVELS[0]) | (photo > UNCLIPPED_LEVELS[1])).any(axis=2), np.uint8)
    usable = cv2.dilate(clipped, np.ones((5, 5), np.uint8)) == 0
    down, across = np.indices(usable.shape) // HOLD_OUT_BLOCK_PX
    return source[usable].astype(float), target[usable].astype(float), ((down + 2 * across) % 4 == 0)[usable]
