"""How blurred a photo is."""

import cv2
import numpy as np

BLUR_SIDE_PX = 640  # Blur is in pixels of an image with this longest side.
FINE_SIGMA_PX, COARSE_SIGMA_PX = 1.0, 3.0  # Two smoothings, in pixels. The first takes out noise.
EDGE_PIXEL_SHARE = 0.02  # The share of pixels, in each direction, that are taken as edges.
MIN_EDGE_GRADIENT = 1.5  # In levels of 255 a pixel. Below this a direction has no edges.
MAX_MEASURED_BLUR_PX = 10.0
# A photo is blurred if it passes this many pixels, and this many times the scan's median.
MAX_SHARP_BLUR_PX, MAX_BLUR_TO_MEDIAN_RATIO = 1.6, 2.3


def measure_blur(color: np.ndarray) -> float:
    """The width of its sharpest edges, as a Gaussian's deviation, in the direction where that is largest.

    Smoothing flattens a sharp edge more than a blurred one, whatever its contrast.
    """
    grey, scale = cv2.cvtColor(color, cv2.COLOR_RGB2GRAY), BLUR_SIDE_PX / max(color.shape)
    if scale < 1:
        size = [max(round(side * scale), 1) for side in grey.shape[::-1]]
        grey = cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
    slopes = []
    for sigma in (FINE_SIGMA_PX, COARSE_SIGMA_PX):
        smooth = cv2.GaussianBlur(grey.astype(np.float32), (0, 0), sigma)
        slopes.append(
            [cv2.Sobel(smooth, -1, *order, scale=1 / 8)[::2, ::2].ravel() for order in ((1, 0), (0, 1))]
        )
    (across, down), (coarse_across, coarse_down), widths = slopes[0], slopes[1], [0.0]
    for angle in np.arange(4) * np.pi / 4:
        x, y = np.float32(np.cos(angle)), np.float32(np.sin(angle))
        fine = np.abs(x * across + y * down)
        fine *= fine**2 > 0.8 * (across**2 + down**2)  # A streak along an edge leaves it sharp.
        edges = np.argpartition(fine, -(count := max(int(EDGE_PIXEL_SHARE * len(fine)), 1)))[-count:]
        edges = edges[fine[edges] > MIN_EDGE_GRADIENT]
        ratios = fine[edges] / (np.abs(x * coarse_across[edges] + y * coarse_down[edges]) + 1e-6)
        ratios = ratios[ratios > 1]  # The rest lie beside an edge, and not on it.
        if len(ratios) > count / 4:
            squared = np.quantile(ratios, 0.7) ** 2
            widths.append(
                np.sqrt(
                    np.clip(
                        (COARSE_SIGMA_PX**2 - squared * FINE_SIGMA_PX**2) / (squared - 1),
                        0,
                        MAX_MEASURED_BLUR_PX**2,
                    )
                )
            )
    return float(max(widths))


def flag_blurred(blurs: np.ndarray) -> np.ndarray:
    return (
        blurs > max(MAX_SHARP_BLUR_PX, MAX_BLUR_TO_MEDIAN_RATIO * float(np.median(blurs)))
        if len(blurs)
        else blurs > 0
    )
