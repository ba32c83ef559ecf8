"""Estimate and remove each frame's exposure and white balance, modeled as a log gain per RGB channel."""

from collections.abc import Sequence

import cv2
import numpy as np

from reconstruct.scans.pyramid import DEPTH_TOLERANCE, PyramidLevel, transform_level_points

USABLE_LEVELS = (12, 245)  # Darker values are noise, and brighter ones may be clipped.
MIN_GAIN_POINTS = 50
# Specular surfaces also change with the view. A ridge penalty keeps that from accumulating along a path.
GAIN_RIDGE = 0.02
# Above this level a darkened photo blends back to white, since clipped pixels were brighter still.
HIGHLIGHT_LEVEL = 235


def measure_relative_gain(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> np.ndarray | None:
    """Return the (3,) log ratio of target to source color at shared points, or None if there are too few."""
    points = transform_level_points(source, target_from_source)
    _, _, pixels, depth = target.project(points)
    colors = np.stack([source.colors, target.thumbnail.rgba.reshape(-1, 4)[pixels]])
    usable = ((colors[..., :3] > USABLE_LEVELS[0]) & (colors[..., :3] < USABLE_LEVELS[1])).all(axis=(0, 2))
    usable &= (colors[..., 3] == 255).all(axis=0) & (np.abs(points[2] - depth) < DEPTH_TOLERANCE * depth)
    if usable.sum() < MIN_GAIN_POINTS:
        return None
    source_rgb, target_rgb = colors[:, usable, :3].astype(float)
    ratios = np.log(target_rgb / source_rgb)
    deviations = np.abs(ratios - np.median(ratios, axis=0)).max(axis=1)
    inliers = deviations <= np.quantile(deviations, 0.7)
    return np.log(target_rgb[inliers].sum(axis=0) / source_rgb[inliers].sum(axis=0))


def fit_gains(count: int, steps: Sequence[tuple[int, int, np.ndarray]]) -> np.ndarray:
    """Fit (count, 3) zero-mean log gains to (source, target, relative gain) triples, by ridge regression."""
    normal, sums = GAIN_RIDGE * np.eye(count), np.zeros((count, 3))
    for source, target, gain in steps:
        normal[np.ix_((source, target), (source, target))] += ((1, -1), (-1, 1))
        sums[[source, target]] += (-gain, gain)
    return np.linalg.solve(normal, sums)


def remove_gain(color: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Divide the log `gain` out of an (H, W, 3) uint8 photo, which gives it the scan's mean exposure."""
    levels = np.arange(256.0)[:, None]
    clipped = ((levels - HIGHLIGHT_LEVEL) / (255 - HIGHLIGHT_LEVEL)).clip(0) ** 2
    corrected = levels * np.exp(-gain)
    table = corrected + clipped * (levels - corrected).clip(0)
    return cv2.LUT(color, table.round().clip(0, 255).astype(np.uint8)[None])
