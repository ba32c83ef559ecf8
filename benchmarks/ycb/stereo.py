"""The faults of an active stereo camera, at the magnitudes of a RealSense D435 with depth aligned to color.

Noise and bias are added to disparity, so in depth they grow with the square of the distance.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from benchmarks.ycb.rendering import IdealView

SIZE = (640, 480)
FOCAL_LENGTH_PX, FOCAL_LENGTH_SD_PX, PRINCIPAL_POINT_SD_PX = 615.0, 6.0, 5.0

IMAGER_OFFSETS_M = (0.015, 0.065)  # The two infrared imagers' positions along the color camera's x axis.
DISPARITY_AT_1_M_PX = 425 * 0.05  # The imagers' focal length times their baseline.
MAX_DEPTH_M = 3.0

# 0.1 pixels of disparity are 1.7 mm of depth at 0.6 m.
NOISE_SD_PX, NOISE_CORRELATION_PX = 0.08, 3.0  # Drawn again for each frame.
RIPPLE_SD_PX, RIPPLE_CORRELATION_PX = 0.05, 25.0  # The same in every frame of one camera.
BIAS_SD_PX = 0.1  # One value for each camera.

MIN_EDGE_STEP = 0.015  # A step between neighboring pixels of this share of their depth is an edge.
MAX_FATTENING_PX = 4  # The foreground spreads over an edge by 0 to 4 pixels, 2 on average.
WINDOW_SD_PX = 1.2  # The matching window smooths disparity, which leaves flying pixels and skirts.
MIN_INCIDENCE = np.cos(np.radians(80))
# These z-scores turn 2% of all pixels, and half of the pixels on edges, into holes.
HOLE_SCORE, EDGE_HOLE_SCORE = 2.05, 0.0

LENS_BLUR_PX = 0.65
COLOR_NOISE_LEVELS = 2.0  # Out of 255.


@dataclass(frozen=True)
class StereoCamera:
    """One camera, with its own intrinsics and its own systematic disparity error."""

    intrinsics: np.ndarray
    disparity_error: np.ndarray  # (H, W) in pixels.

    @classmethod
    def draw(cls, random: np.random.Generator) -> Self:
        """Sample a camera's intrinsics and disparity error."""
        focal = random.normal(FOCAL_LENGTH_PX, FOCAL_LENGTH_SD_PX)
        cx, cy = random.normal(np.subtract(SIZE, 1) / 2, PRINCIPAL_POINT_SD_PX)
        error = random.normal(0, BIAS_SD_PX) + RIPPLE_SD_PX * _sample_noise_field(
            RIPPLE_CORRELATION_PX, random
        )
        return cls(np.array([[focal, 0, cx], [0, focal, cy], [0, 0, 1]]), error)

    def measure_depth(self, view: IdealView, occluded: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Return uint16 depth in millimeters, 0 in holes. `occluded` marks pixels an imager cannot see."""
        true = (DISPARITY_AT_1_M_PX / view.depth).astype(np.float32)
        fattened = _fatten_foreground(true, random)
        disparity = cv2.GaussianBlur(fattened, (0, 0), WINDOW_SD_PX)
        is_flying = np.abs(disparity - fattened) > MIN_EDGE_STEP * fattened
        disparity = (
            disparity + self.disparity_error + NOISE_SD_PX * _sample_noise_field(NOISE_CORRELATION_PX, random)
        )

        is_hole = (occluded | (view.incidence < MIN_INCIDENCE)) & (fattened == true)
        is_hole |= _sample_noise_field(4.0, random) > np.where(is_flying, EDGE_HOLE_SCORE, HOLE_SCORE)
        is_hole |= view.depth > MAX_DEPTH_M
        return np.where(is_hole, 0, 1000 * DISPARITY_AT_1_M_PX / disparity).round().astype(np.uint16)


def measure_color(view: IdealView, random: np.random.Generator) -> np.ndarray:
    """Return uint8 color, with lens blur and sensor noise."""
    color: np.ndarray = 255 * cv2.GaussianBlur(view.color, (0, 0), LENS_BLUR_PX)
    color += COLOR_NOISE_LEVELS * random.standard_normal(color.shape, np.float32)
    return color.round().clip(0, 255).astype(np.uint8)


def _fatten_foreground(disparity: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Spread the near side of each depth edge over the far side, by a width that varies along the edge."""
    farthest = cv2.erode(disparity, np.ones((3, 3), np.uint8))
    rims = np.where(disparity - farthest > MIN_EDGE_STEP * disparity, disparity, 0)
    widths = (MAX_FATTENING_PX / 2 + _sample_noise_field(8.0, random)).round()
    fattened = disparity
    for radius in range(1, MAX_FATTENING_PX + 1):
        spread = cv2.dilate(rims, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2))
        is_covered = (widths >= radius) & (spread > (1 + MIN_EDGE_STEP) * disparity)
        fattened = np.where(is_covered, spread, fattened)
    return fattened


def _sample_noise_field(correlation_px: float, random: np.random.Generator) -> np.ndarray:
    """Sample an image of Gaussian-filtered noise with mean 0 and standard deviation 1."""
    step = max(1, int(correlation_px / 1.5))
    coarse = random.standard_normal((SIZE[1] // step, SIZE[0] // step), np.float32)
    field = cv2.resize(cv2.GaussianBlur(coarse, (0, 0), correlation_px / step), SIZE)
    return (field - field.mean()) / field.std()
