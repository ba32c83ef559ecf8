"""Recognize a frame that shows only a repeating pattern, such as a checkered mat.

Such a frame aligns equally well under motions that differ by a period, so alignment alone cannot place it.
"""

from functools import lru_cache

import cv2
import numpy as np
from scipy import ndimage, signal

from reconstruct.scans.pyramid import PyramidLevel

MAX_RELIEF_SHARE = 0.05  # With more points off the dominant plane, geometry alone determines the pose.
GRID_SIDE = 128
MIN_CORRELATION = 0.8
MIN_OVERLAP = 0.3
MIN_CONTRAST = 0.03  # The least standard deviation of log brightness that can show a pattern.


@lru_cache(maxsize=1)  # The tracker and relocalization both ask about the same frame.
def measure_period(level: PyramidLevel) -> float | None:
    """Return the period in meters of a flat view's texture, by autocorrelation, or None if it has none."""
    points = level.points[:, ~level.is_off_plane].T
    if len(points) < GRID_SIDE or level.is_off_plane.mean() > MAX_RELIEF_SHARE:
        return None
    shade, spacing = _rectify(level, points)
    known = np.isfinite(shade).astype(np.float32)
    shade = np.nan_to_num(shade)
    lighting, weight = (cv2.GaussianBlur(image, (0, 0), GRID_SIDE / 8) for image in (shade, known))
    texture = known * (shade - lighting / np.maximum(weight, 1e-6))
    variance = np.sum(texture**2) / max(known.sum(), 1)
    if variance < MIN_CONTRAST**2:
        return None
    products, overlaps = (signal.correlate(image, image, method="fft") for image in (texture, known))
    repeats = (overlaps > MIN_OVERLAP * known.sum()) & (products > MIN_CORRELATION * variance * overlaps)
    peaks = ndimage.label(repeats, np.ones((3, 3)))[0]
    middle = GRID_SIDE - 1
    shifts = np.argwhere(repeats & (peaks != peaks[middle, middle])) - middle
    return float(spacing * np.linalg.norm(shifts, axis=1).min()) if len(shifts) else None


def _rectify(level: PyramidLevel, points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a frame's log brightness on a square grid in the plane of `points`, and the grid's spacing."""
    center = points.mean(axis=0)
    axes = np.linalg.svd(points - center, full_matrices=False)[2][:2]
    reach = np.quantile(np.abs((points - center) @ axes.T), 0.95)
    steps = np.linspace(-reach, reach, GRID_SIDE)
    grid = center + np.stack(np.meshgrid(steps, steps), axis=-1) @ axes
    u, v, _, depth = level.project(np.moveaxis(grid, -1, 1).astype(np.float32))
    shade = cv2.remap(level.shading, u, v, cv2.INTER_LINEAR)[..., 0]
    return np.where(depth > 0, shade, np.nan), float(steps[1] - steps[0])
