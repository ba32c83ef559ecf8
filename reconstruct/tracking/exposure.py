"""Each frame's exposure and white balance, as the logarithm of a gain for red, green and blue."""

from collections.abc import Sequence

import cv2
import numpy as np

from reconstruct.scans.pyramid import DEPTH_TOLERANCE, PyramidLevel, transform_level_points

USABLE_LEVELS = (12, 245)  # Beyond these a channel is noise, or is clipped.
MIN_GAIN_POINTS = 50
# Shiny surfaces change with the view too. This pull towards no gain keeps that from adding up along a path.
GAIN_RIDGE = 0.02
# From here up a darkened photo bends back to white, since what was clipped was brighter still.
HIGHLIGHT_LEVEL = 235


def measure_relative_gain(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> np.ndarray | None:
    """(3,): how much brighter the target shows the same points."""
    points = transform_level_points(source, target_from_source)
    _, _, pixels, depth = target.project(points)
    colors = np.stack([source.colors, target.thumbnail.rgba.reshape(-1, 4)[pixels]])
    usable = ((colors[..., :3] > USABLE_LEVELS[0]) & (colors[..., :3] < USABLE_LEVELS[1])).all(axis=(0, 2))
    usable &= (colors[..., 3] == 255).all(axis=0) & (np.abs(points[2] - depth) < DEPTH_TOLERANCE * depth)
    if usable.sum() < MIN_GAIN_POINTS:
        return None
    ours, theirs = colors[:, usable, :3].astype(float)
    ratios = np.log(theirs / ours)
    strays = np.abs(ratios - np.median(ratios, axis=0)).max(axis=1)
    kept = strays <= np.quantile(strays, 0.7)
    return np.log(theirs[kept].sum(axis=0) / ours[kept].sum(axis=0))


def fit_gains(count: int, steps: Sequence[tuple[int, int, np.ndarray]]) -> np.ndarray:
    """(count, 3), with a mean of 0. A step is a source, a target and their `measure_relative_gain`."""
    normal, sums = GAIN_RIDGE * np.eye(count), np.zeros((count, 3))
    for source, target, gain in steps:
        normal[np.ix_((source, target), (source, target))] += ((1, -1), (-1, 1))
        sums[[source, target]] += (-gain, gain)
    return np.linalg.solve(normal, sums)


def remove_gain(color: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """The (H, W, 3) uint8 photo as the scan's mean exposure would have taken it."""
    levels = np.arange(256.0)[:, None]
    clipped = ((levels - HIGHLIGHT_LEVEL) / (255 - HIGHLIGHT_LEVEL)).clip(0) ** 2
    evened = levels * np.exp(-gain)
    table = evened + clipped * (levels - evened).clip(0)
    return cv2.LUT(color, table.round().clip(0, 255).astype(np.uint8)[None])
