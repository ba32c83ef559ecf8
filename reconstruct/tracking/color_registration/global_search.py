"""Coarse grid searches for the color camera, which give Gauss-Newton its starting points.

One cross-correlates depth contours with photo edges. The other uses photo-consistency, for flat scenes.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import cv2
import numpy as np
from scipy import fft

from reconstruct.core.transforms import make_pose, transform_points
from reconstruct.scans.edges import encode_double_angles
from reconstruct.tracking.color_registration.camera_model import ColorCamera
from reconstruct.tracking.color_registration.samples import FramePair, FrameSample

FOCAL_STEP = 1.035
FOCAL_SCALES = FOCAL_STEP ** np.arange(-20, 21)  # The scales run from 0.5 to 2.
MAX_SHIFT = 0.16  # The largest shift tried, as a fraction of the photo's longest side.
# The two cameras of a sensor lie side by side along one axis of the image.
BASELINES_M = (-0.075, -0.05, -0.025, 0.025, 0.05, 0.075)
LAGS_FRAMES = (-2.0, -1.0, -0.5, -0.25, 0.25, 0.5, 1.0, 2.0)
BLUR_PX = 1.0
MAX_TESTED_PEAKS = 2
MAX_SAMPLES = 8

SCALE_STRIDE = 2
SHIFT_STEPS = 17  # The number of shifts tried along each axis.
POINTS_PER_PAIR = 300
MAX_PAIRS = 4
MIN_SEEN_SHARE = 0.3
# A camera that only rolls fits every focal length equally, so this penalty favors the stated one.
SCALE_PENALTY = 0.2
MAX_MISMATCH_RATIO = 0.6  # A fit must cut the stated camera's mismatch to this, or Gauss-Newton takes over.


def search_by_contours(samples: Sequence[FrameSample]) -> list[ColorCamera]:
    """Return the color cameras that best align depth contours with photo edges, to within a few pixels.

    Every focal length is tried with every image shift, then the best results with baselines and time lags.
    """
    correlator = _Correlator(samples[:: -(-len(samples) // MAX_SAMPLES)])
    scores = np.array([correlator.find_best_shift(ColorCamera(scale))[0] for scale in FOCAL_SCALES])
    padded = np.pad(scores, 1, constant_values=-np.inf)
    peaks = np.flatnonzero((scores >= padded[:-2]) & (scores >= padded[2:]))
    offsets = [np.eye(4)] + [make_pose(None, size * axis) for size in BASELINES_M for axis in np.eye(3)[:2]]
    is_moving = any(sample.motion.velocity.any() for sample in samples)
    cameras = []
    for peak in peaks[np.argsort(-scores[peaks])[:MAX_TESTED_PEAKS]]:
        camera = ColorCamera(float(FOCAL_SCALES[peak]))
        if is_moving:
            camera = correlator.choose_best([replace(camera, lag_frames=lag) for lag in (0.0, *LAGS_FRAMES)])
        camera = correlator.choose_best([replace(camera, color_from_depth=offset) for offset in offsets])
        scales = camera.focal_scale * FOCAL_STEP ** np.arange(-2, 2.1, 0.5)
        camera = correlator.choose_best([replace(camera, focal_scale=float(scale)) for scale in scales])
        cameras.append(replace(camera, principal_shift=correlator.find_best_shift(camera)[1]))
    return cameras


def search_by_photos(pairs: Sequence[FramePair]) -> ColorCamera | None:
    """Grid-search focal length and principal point for photo-consistency. Return a clear winner or None.

    The pairs' motions are held fixed, and the color and depth cameras are assumed to coincide.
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


class _Correlator:
    """Scores every shift of depth contours against photo edges by FFT. The photos must have one size."""

    def __init__(self, samples: Sequence[FrameSample]) -> None:
        self._samples = samples
        height, width, _ = samples[0].levels[0].edges.shape
        self._reach = int(MAX_SHIFT * max(height, width))
        self._shape = tuple(fft.next_fast_len(side + 2 * self._reach) for side in (height, width))
        fields = (cv2.GaussianBlur(sample.levels[0].edges, (0, 0), BLUR_PX) for sample in samples)
        self._spectra = [fft.fft2(field.view(np.complex64)[..., 0], self._shape) for field in fields]
        self._angles = [encode_double_angles(sample.contours.normals) @ (1, 1j) for sample in samples]

    def choose_best(self, cameras: Sequence[ColorCamera]) -> ColorCamera:
        return max(cameras, key=lambda camera: self.find_best_shift(camera)[0])

    def find_best_shift(self, camera: ColorCamera) -> tuple[float, np.ndarray]:
        """Return the best contour-to-edge correlation under `camera`, and its principal point shift."""
        total = np.zeros(self._shape, np.complex64)
        for sample, spectrum, angles in zip(self._samples, self._spectra, self._angles, strict=True):
            pixels = np.rint(sample.project_contours(camera, 0).pixels).astype(int) + self._reach
            inside = ((pixels >= 0) & (pixels < self._shape[::-1])).all(axis=1)
            drawn = np.zeros(self._shape, np.complex64)
            np.add.at(drawn, (pixels[inside, 1], pixels[inside, 0]), angles[inside].astype(np.complex64))
            total += spectrum * fft.fft2(drawn, overwrite_x=True).conj()
        # The contours were drawn `reach` pixels from their places, so a shift of zero is at `-reach`.
        span = 2 * self._reach + 1
        scores = np.roll(fft.ifft2(total).real, (span - 1, span - 1), axis=(0, 1))[:span, :span]
        y, x = np.unravel_index(scores.argmax(), scores.shape)
        focal_lengths = self._samples[0].levels[0].intrinsics.diagonal()[:2]
        return float(scores[y, x]), (np.array([x, y]) - self._reach) / focal_lengths


def _measure_mismatches(pair: FramePair, zooms: np.ndarray) -> np.ndarray:
    """Return one minus the normalized cross-correlation of the photos, for each (scale, x shift, y shift)."""
    points = pair.points[:POINTS_PER_PAIR]
    target_points = transform_points(pair.target_from_source, points)
    source = _sample_shades(pair.source, points, zooms)
    shades = np.stack([source, _sample_shades(pair.target, target_points, zooms)])
    seen = np.isfinite(shades).all(axis=0)
    shades = np.where(seen, shades, 0)
    shades = seen * (shades - shades.sum(axis=2, keepdims=True) / np.maximum(seen.sum(axis=1)[:, None], 1))
    correlations = shades.prod(axis=0).sum(axis=1) / (np.linalg.norm(shades, axis=2).prod(axis=0) + 1e-9)
    return np.where(seen.mean(axis=1) > MIN_SEEN_SHARE, 1 - correlations, 1.0)


def _sample_shades(sample: FrameSample, points: np.ndarray, zooms: np.ndarray) -> np.ndarray:
    """Return the (zooms, points) log brightness where points project in the coarsest photo, NaN outside."""
    level = sample.levels[0]
    rays = zooms[:, None, :1] * (points[:, :2] / points[:, 2:]) + zooms[:, None, 1:]
    pixels = (rays * level.intrinsics.diagonal()[:2] + level.intrinsics[:2, 2]).astype(np.float32)
    shade = np.ascontiguousarray(level.shading[..., 0])
    return cv2.remap(shade, pixels[..., 0], pixels[..., 1], cv2.INTER_LINEAR, borderValue=np.nan)
