"""Tell which part of a fitted correction is a frame's real fault.

A sensor's distortion and a surface's shine also make frames disagree, in ways that follow the viewpoint.
Correcting that trend bent a scan whose poses came from motion capture, and doubled its depth error.
"""

from itertools import product

import numpy as np

GP_LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)  # As `view_gaps` measures them.
GP_NOISE_RATIOS = (
    0.01,
    0.03,
    0.1,
    0.3,
    1.0,
    3.0,
    10.0,
    1e6,
)  # The variance of a frame's own part, over the trend's.
MIN_CORRECTION_RATIO = (
    2.5  # A correction under this many times the measurements' own disagreement is not made.
)
# Where the frames' own faults are many times that, they would leak into the trend, so between these two
# multiples all caution is given up. Three real scans have 0.5 to 1.5.
ROUGHNESS_RANGE = (1.8, 2.2)


class CorrectionFilter:
    """From the (N, D) corrections of N views, their (N, N) gaps, and what the fit left of each measurement.

    The trend is the mean of the Gaussian process that best predicts each view from the others. Only up to a
    length of `most` is it put down to the sensor.
    """

    def __init__(self, corrections: np.ndarray, gaps: np.ndarray, left: np.ndarray, most: float) -> None:
        fits = []
        for length, noise in product(GP_LENGTH_SCALES, GP_NOISE_RATIOS):
            inverse = np.linalg.inv(_matern_kernel(gaps / length) + noise * np.eye(len(gaps)))
            weights = inverse @ corrections
            fits.append((np.square(weights / inverse.diagonal()[:, None]).sum(), length, weights))
        _, self._length, self._weights = min(fits, key=lambda fit: fit[0])
        self._most, self._caution = most, 1.0
        self._doubt = MIN_CORRECTION_RATIO * np.median(np.linalg.norm(left, axis=1)) if len(left) else 0.0
        roughness = np.median(_row_norms(self._remove_trend(corrections, gaps))) / (self._doubt + 1e-12)
        self._caution = float(np.interp(roughness, ROUGHNESS_RANGE, (1, 0)))

    def __call__(self, corrections: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """What to apply of (..., D) corrections, for views with these (..., N) gaps to the first ones."""
        own = self._remove_trend(corrections, gaps)
        return own * (1 - (self._caution * self._doubt / (_row_norms(own) + 1e-12)) ** 2).clip(0)

    def _remove_trend(self, corrections: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        trend = _matern_kernel(gaps / self._length) @ self._weights
        return corrections - self._caution * trend * self._most / np.maximum(_row_norms(trend), self._most)


def _matern_kernel(gaps: np.ndarray) -> np.ndarray:
    return (1 + gaps) * np.exp(-gaps)


def _row_norms(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=-1, keepdims=True)
