"""Fit the map from the scene's renders to a real camera's colours."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.optimize import least_squares

from reconstruct.core.errors import InputError
from reconstruct.scene.manifest import ColorMap

SMOOTHING_PX = 2.0  # A render is softer than a photo, and may be a pixel off.
MAX_FIT_PIXELS, MIN_FIT_PIXELS = 6000, 300
UNCLIPPED_LEVELS = (3, 252)
HOLD_OUT_BLOCK_PX = 40  # One block in four is kept from the fit, to measure it on.
CAUCHY_SCALE = 0.02
# Where the frames have few colours, these keep the channels apart and black at black.
MIXING_COST, OFFSET_COST, POWER_COST = 0.1, 0.1, 0.003


@dataclass(frozen=True)
class ColorFit:
    color_map: ColorMap
    # Mean absolute errors in levels of 255, on pixels that the fit did not use.
    error_before: float
    error_after: float


def fit_color_map(renders: Sequence[np.ndarray], photos: Sequence[np.ndarray]) -> ColorFit:
    """From (H, W, 3) uint8 images of the same views."""
    ours, theirs, spare = (
        np.concatenate(column) for column in zip(*map(_sample_pixels, renders, photos), strict=True)
    )
    if min(spare.sum(), (~spare).sum()) < MIN_FIT_PIXELS:
        raise InputError(
            "Nearly all of the frames is black or white. Take them at the exposure that the policy uses."
        )
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~spare))[:MAX_FIT_PIXELS]
    mixing = ~np.eye(3, dtype=bool).ravel()

    def mapped(numbers: np.ndarray, colors: np.ndarray) -> np.ndarray:
        return (colors @ numbers[:9].reshape(3, 3).T + numbers[9:12]).clip(1e-4) ** np.exp(numbers[12])

    def misfits(numbers: np.ndarray) -> np.ndarray:
        errors = (mapped(numbers, ours[rows]) - theirs[rows]).ravel() / CAUCHY_SCALE
        robust = CAUCHY_SCALE * np.sign(errors) * np.sqrt(np.log1p(errors**2) / len(errors))
        return np.hstack(
            [robust, MIXING_COST * numbers[:9][mixing], OFFSET_COST * numbers[9:12], POWER_COST * numbers[12]]
        )

    gains = np.median(theirs[rows], axis=0) / np.median(ours[rows], axis=0).clip(1e-3)
    numbers = least_squares(misfits, np.hstack([np.diag(gains).ravel(), np.zeros(4)]), max_nfev=60).x
    color_map = ColorMap(
        matrix=numbers[:9].reshape(3, 3).tolist(), offset=numbers[9:12].tolist(), power=np.exp(numbers[12])
    )
    before, after = (
        255 * np.abs(each - theirs[spare]).mean() for each in (ours[spare], mapped(numbers, ours[spare]))
    )
    return ColorFit(color_map, float(before), float(after))


def _sample_pixels(render: np.ndarray, photo: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ours, theirs = (
        cv2.GaussianBlur(each / np.float32(255), (0, 0), SMOOTHING_PX) for each in (render, photo)
    )
    clipped = np.array(((photo < UNCLIPPED_LEVELS[0]) | (photo > UNCLIPPED_LEVELS[1])).any(axis=2), np.uint8)
    usable = cv2.dilate(clipped, np.ones((5, 5), np.uint8)) == 0
    down, across = np.indices(usable.shape) // HOLD_OUT_BLOCK_PX
    return ours[usable].astype(float), theirs[usable].astype(float), ((down + 2 * across) % 4 == 0)[usable]
