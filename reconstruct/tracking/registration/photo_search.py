"""A coarse, global search for the color camera by photo-consistency, for scenes without depth contours."""

from collections.abc import Sequence
from itertools import product

import cv2
import numpy as np

from reconstruct.core.transforms import transform_points
from reconstruct.tracking.registration.model import ColorCamera
from reconstruct.tracking.registration.pairs import FramePair
from reconstruct.tracking.registration.samples import FrameSample
from reconstruct.tracking.registration.search import FOCAL_SCALES, MAX_SHIFT

SCALE_STRIDE = 2
SHIFT_STEPS = 17  # Along each axis.
POINTS_PER_PAIR, MAX_PAIRS = 300, 4
MIN_SEEN_SHARE = 0.3
# A camera that only turns about its axis fits every focal length, and keeps the stated one.
SCALE_PENALTY = 0.2
MAX_MISMATCH_RATIO = 0.6  # Against the stated camera. A smaller gain is left to Gauss-Newton.


def search_by_photos(pairs: Sequence[FramePair]) -> ColorCamera | None:
    """Return the focal length and shift under which the photos agree best, if that is clearly not as stated.

    The pairs' motions are taken as they are, and the two cameras as being in one place.
    """
    level = pairs[0].source.levels[0]
    reach = MAX_SHIFT * max(level.shading.shape) / level.intrinsics[0, 0]
    shifts = np.linspace(-reach, reach, SHIFT_STEPS)
    zooms = np.array([(1, 0, 0), *product(FOCAL_SCALES[::SCALE_STRIDE], shifts, shifts)], np.float32)
    mismatches = np.mean([_measure_mismatches(pair, zooms) for pair in pairs[:MAX_PAIRS]], axis=0)
    if mismatches.min() > MAX_MISMATCH_RATIO * mismatches[0]:
        return None
    scale, *shift = zooms[np.argmin(mismatches + SCALE_PENALTY * np.abs(np.log(zooms[:, 0])))].tolist()
    return ColorCamera(scale, np.array(shift))


def _measure_mismatches(pair: FramePair, zooms: np.ndarray) -> np.ndarray:
    """Return one minus the normalized cross-correlation of the photos, for each (scale, x shift, y shift)."""
    points = pair.points[:POINTS_PER_PAIR]
    carried = transform_points(pair.target_from_source, points)
    shades = np.stack(
        [_sample_shades(pair.source, points, zooms), _sample_shades(pair.target, carried, zooms)]
    )
    seen = np.isfinite(shades).all(axis=0)
    shades = np.where(seen, shades, 0)
    shades = seen * (shades - shades.sum(axis=2, keepdims=True) / np.maximum(seen.sum(axis=1)[:, None], 1))
    correlations = shades.prod(axis=0).sum(axis=1) / (np.linalg.norm(shades, axis=2).prod(axis=0) + 1e-9)
    return np.where(seen.mean(axis=1) > MIN_SEEN_SHARE, 1 - correlations, 1.0)


def _sample_shades(sample: FrameSample, points: np.ndarray, zooms: np.ndarray) -> np.ndarray:
    """Return the (zooms, points) brightness of the smallest photo, and NaN outside it."""
    level = sample.levels[0]
    rays = zooms[:, None, :1] * (points[:, :2] / points[:, 2:]) + zooms[:, None, 1:]
    pixels = (rays * level.intrinsics.diagonal()[:2] + level.intrinsics[:2, 2]).astype(np.float32)
    shade = np.ascontiguousarray(level.shading[..., 0])
    return cv2.remap(shade, pixels[..., 0], pixels[..., 1], cv2.INTER_LINEAR, borderValue=np.nan)
