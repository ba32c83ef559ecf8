"""Fit a color camera to depth contours and photo-consistency, and cross-validate it on other frames."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from reconstruct.tracking.color_registration.camera_model import LAG, PARAMETER_COUNT, ColorCamera
from reconstruct.tracking.color_registration.global_search import search_by_contours, search_by_photos
from reconstruct.tracking.color_registration.samples import FramePair, FrameSample

# A round is a level of the photo pyramid, the radius in pixels of the search for edges, and a count of steps.
COARSE_ROUNDS = ((0, 3, 3), (1, 5, 3), (1, 3, 3))
FINE_ROUNDS = ((1, 3, 3), (2, 4, 3), (2, 3, 3))
PHOTOMETRIC_ROUNDS = ((0, 2, 5), (1, 3, 4), (2, 3, 3))
# Standard deviations of a Gaussian prior. It settles what the frames cannot tell apart, such as a small
# rotation and a shift of the principal point. The cameras of a sensor lie in one plane, and face one way.
PRIOR_SIGMAS = np.array([0.04, 0.04, 0.004, 0.01, 0.01, 0.01, 0.5, 0.04, 0.04, 1.0])
FATTENING_PRIOR_SIGMA = 0.01  # The prior on the dilation of outlines in depth, in focal lengths.
MIN_EDGE_STRENGTH = 0.1
MIN_EDGE_SCATTER_PX = 0.3
POINTS_PER_INDEPENDENT_ERROR = 25  # Neighbors along a contour share their errors.
MIN_MATCHES = 10
MOTION_STEPS = 4

# Scores come from `score_camera`: up to 0.1 for a camera that is far off, and 0.12 to 0.45 for a correct one.
# Above this score, no global search is needed.
SHARP_SCORE = 0.3
MIN_CONTOUR_POINTS = 60
MIN_DISPLACEMENT = 1 / 640  # A correction under this fraction of the photo's longest side is not made.
MIN_IMPROVED_FRACTION = 0.75  # This fraction of the validation frames or pairs must improve.
MAX_MISMATCH_RATIO = 0.8
MIN_PAIRS = 3
TILES_ACROSS = 6
# Color is unrelated to depth if this many contour points score no better than chance, on photos with edges.
CHANCE_SCORE = 0.05
MIN_POINTS_FOR_REFUSAL = 2000
MIN_MEAN_EDGE_STRENGTH = 0.05


class Margin(NamedTuple):
    """The ratio and the difference by which a color camera must raise the contour score to be accepted."""

    ratio: float
    difference: float

    def is_met(self, before: float, after: float) -> bool:
        return after > max(self.ratio * before, max(before, 0) + self.difference)


ACROSS_FRAMES_MARGIN = Margin(1.3, 0.05)  # Fits to registered real scans gain up to 1.17 times, and 0.02.
WITHIN_FRAME_MARGIN = Margin(1.6, 0.1)  # Tiles of one image share long edges, so they are weaker evidence.


class Fold(NamedTuple):
    samples: list[FrameSample]
    make_pairs: Callable[[], list[FramePair]]  # Pairs are slow to make, and often not needed.


def estimate_across_frames(fitted: Fold, unseen: Fold) -> ColorCamera | None:
    """Fit a color camera to `fitted`. Return None unless it beats the scan's calibration on `unseen`."""
    stated = ColorCamera()
    camera = _fit_to_contours(fitted.samples, stated)
    if improves_contours(camera, stated, unseen.samples, ACROSS_FRAMES_MARGIN):
        return camera
    if score_camera(stated, fitted.samples) > SHARP_SCORE and not _differs(camera, stated, fitted.samples):
        return None
    # A scene with few contours, such as flat things on a table, shows its error only between frames.
    pairs = fitted.make_pairs()
    if not pairs:
        return None
    has_contours = score_camera(camera, unseen.samples) > score_camera(stated, unseen.samples)
    distant = None if has_contours else search_by_photos(pairs)
    refined = _fit_to_photos(camera if has_contours else stated, fitted.samples, pairs, unseen)
    if refined is None and distant is not None:
        return _fit_to_photos(distant, fitted.samples, fitted.make_pairs(), unseen)
    return refined


def estimate_within_frame(sample: FrameSample, current: ColorCamera) -> ColorCamera | None:
    """Fit a color camera to a single frame. Return None unless it is clearly better than `current`.

    The contours are split into a checkerboard of tiles, for two-fold cross-validation.
    """
    tiles = (sample.contours.pixels * TILES_ACROSS // max(sample.depth.shape)).sum(axis=1)
    halves = [sample.with_contours(tiles % 2 == parity) for parity in (0, 1)]
    for fitted, unseen in (halves, halves[::-1]):
        camera = _fit_to_contours([fitted], current)
        if not improves_contours(camera, current, [unseen], WITHIN_FRAME_MARGIN):
            return None
    return fit_camera(camera, [sample], [], COARSE_ROUNDS)


def polish_camera(
    camera: ColorCamera, samples: Sequence[FrameSample], pairs: Sequence[FramePair]
) -> ColorCamera:
    """Refit a color camera to all samples and pairs. Drop a time lag that hardly moves the image."""
    camera = fit_camera(camera, samples, pairs, FINE_ROUNDS)
    if camera.lag_frames and not _differs(camera, replace(camera, lag_frames=0.0), samples):
        camera = fit_camera(camera, samples, pairs, FINE_ROUNDS[-1:], with_lag=False)
    return camera


def fit_camera(
    camera: ColorCamera,
    samples: Sequence[FrameSample],
    pairs: Sequence[FramePair],
    rounds: Sequence[tuple[int, int, int]],
    *,
    with_lag: bool = True,
) -> ColorCamera:
    """Refine a color camera by Gauss-Newton, and update the pairs' relative poses in place.

    The poses are eliminated by Schur complement. One more unknown is how far the depth sensor dilates object
    outlines, which would otherwise bias the camera toward the side on which most contours lie.
    """
    prior = np.append(PRIOR_SIGMAS, FATTENING_PRIOR_SIGMA) ** -2.0
    free = np.ones(len(prior), bool)
    if not with_lag:
        free[LAG] = False
        camera = replace(camera, lag_frames=0.0)
    fattening = 0.0
    cam, motion = slice(PARAMETER_COUNT), slice(PARAMETER_COUNT, None)
    for level, radius, steps in rounds:
        textured = [pair.select_textured(camera, level) for pair in pairs]
        for _ in range(steps):
            hessian, gradient = np.diag(prior), prior * np.append(camera.parameters(), fattening)
            for sample in samples:
                terms = _build_edge_equations(sample, camera, fattening, level, radius)
                hessian += terms[0]
                gradient += terms[1]
            eliminated = []
            for pair, points in zip(pairs, textured, strict=True):
                full, slope = pair.build_equations(camera, points, level)
                coupling = np.column_stack([full[motion, cam], slope[motion]])
                solved = np.linalg.solve(full[motion, motion], coupling)
                hessian[cam, cam] += full[cam, cam] - full[cam, motion] @ solved[:, :-1]
                gradient[cam] += slope[cam] - full[cam, motion] @ solved[:, -1]
                eliminated.append(solved)
            step = np.zeros(len(prior))
            step[free] = -np.linalg.solve(hessian[np.ix_(free, free)], gradient[free])
            camera = camera.apply_step(step[cam])
            fattening += step[-1]
            for pair, solved in zip(pairs, eliminated, strict=True):
                pair.move(-solved @ np.append(step[cam], 1))
    return camera


def measure_photo_mismatch(camera: ColorCamera, pair: FramePair) -> float:
    """Return a frame pair's photometric mismatch under `camera`, after refitting their relative pose."""
    pair = replace(pair)  # The copy's motion is changed below.
    motion = slice(PARAMETER_COUNT, None)
    for level in (0, 1):
        points = pair.select_textured(camera, level)
        for _ in range(MOTION_STEPS):
            hessian, gradient = pair.build_equations(camera, points, level)
            pair.move(-np.linalg.solve(hessian[motion, motion], gradient[motion]))
    return pair.measure_mismatch(camera, 1)


def _build_edge_equations(
    sample: FrameSample, camera: ColorCamera, fattening: float, level: int, radius: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Hessian and gradient that pull each depth contour point to the photo's nearby edge."""
    projection, normals = sample.project_contours(camera, level), sample.contours.normals
    focal_length = projection.focal_lengths[0]
    offsets = np.arange(-radius - 1.0, radius + 2)
    responses = sample.edge_responses(projection.pixels - fattening * focal_length * normals, level, offsets)
    before, middle, after = responses[:, :-2], responses[:, 1:-1], responses[:, 2:]
    is_peak = (middle >= before) & (middle > after) & (middle > MIN_EDGE_STRENGTH)
    merits = is_peak * middle * np.exp(-((offsets[1:-1] / radius) ** 2))
    matched = np.flatnonzero(is_peak.any(axis=1))
    if len(matched) < MIN_MATCHES:
        return np.zeros((PARAMETER_COUNT + 1,) * 2), np.zeros(PARAMETER_COUNT + 1)
    columns = merits[matched].argmax(axis=1)
    left, peak, right = (part[matched, columns] for part in (before, middle, after))
    residuals = -offsets[1:-1][columns] - (right - left) / (2 * (2 * peak - left - right))
    jacobian = np.column_stack([projection.jacobian(normals)[matched], np.full(len(matched), -focal_length)])
    sigma = max(1.48 * float(np.median(np.abs(residuals))), MIN_EDGE_SCATTER_PX)
    weights = 2 * peak / (1 + (residuals / (2 * sigma)) ** 2) / (POINTS_PER_INDEPENDENT_ERROR * sigma**2)
    weighted = jacobian.T * weights
    return weighted @ jacobian, weighted @ residuals


def _fit_to_photos(
    start: ColorCamera, samples: Sequence[FrameSample], pairs: Sequence[FramePair], unseen: Fold
) -> ColorCamera | None:
    """Refine a camera by photo-consistency, or return None if it does not improve the `unseen` frames."""
    stated, camera = ColorCamera(), fit_camera(start, samples, pairs, PHOTOMETRIC_ROUNDS)
    if improves_contours(camera, stated, unseen.samples, ACROSS_FRAMES_MARGIN):
        return camera
    if score_camera(camera, unseen.samples) < score_camera(stated, unseen.samples):
        return None
    is_better = _differs(camera, stated, unseen.samples) and _improves_photos(camera, unseen.make_pairs())
    return camera if is_better else None


def score_camera(camera: ColorCamera, samples: Sequence[FrameSample]) -> float:
    """Return the photos' mean edge strength under the depth contours, or 0 with too few contour points."""
    scores = np.concatenate([sample.score_contours(camera) for sample in samples])
    return float(scores.mean()) if len(scores) >= MIN_CONTOUR_POINTS else 0.0


def is_unregistered(samples: Sequence[FrameSample]) -> bool:
    """Tell whether, under the stated calibration, the photos clearly lack edges at the depth contours."""
    if sum(len(sample.contours.depths) for sample in samples) < MIN_POINTS_FOR_REFUSAL:
        return False
    strength = np.mean([np.linalg.norm(sample.levels[0].edges, axis=2).mean() for sample in samples])
    return bool(strength > MIN_MEAN_EDGE_STRENGTH) and score_camera(ColorCamera(), samples) < CHANCE_SCORE


def improves_contours(
    camera: ColorCamera, current: ColorCamera, samples: Sequence[FrameSample], margin: Margin
) -> bool:
    """Tell whether `camera` beats `current` in contour score, by `margin` overall and in most frames."""
    if not margin.is_met(score_camera(current, samples), score_camera(camera, samples)):
        return False
    gains = np.array([score_camera(camera, [sample]) - score_camera(current, [sample]) for sample in samples])
    is_general = (gains > 0).sum() >= MIN_IMPROVED_FRACTION * np.count_nonzero(gains)
    return bool(is_general) and _differs(camera, current, samples)


def _fit_to_contours(samples: Sequence[FrameSample], current: ColorCamera) -> ColorCamera:
    if sum(len(sample.contours.depths) for sample in samples) < MIN_CONTOUR_POINTS:
        return current
    is_near = score_camera(current, samples) > SHARP_SCORE
    starts = [current] if is_near else [current, *search_by_contours(samples)]
    cameras = [fit_camera(start, samples, [], COARSE_ROUNDS) for start in starts]
    return max(cameras, key=lambda camera: score_camera(camera, samples))


def _differs(camera: ColorCamera, other: ColorCamera, samples: Sequence[FrameSample]) -> bool:
    displacements = [sample.measure_displacement(camera, other) for sample in samples]
    return bool(np.mean(displacements) > MIN_DISPLACEMENT)


def _improves_photos(camera: ColorCamera, pairs: Sequence[FramePair]) -> bool:
    fitted = np.array([measure_photo_mismatch(camera, pair) for pair in pairs])
    stated = np.array([measure_photo_mismatch(ColorCamera(), pair) for pair in pairs])
    ratios = fitted / (stated + 1e-3)
    ratios = ratios[np.isfinite(ratios)]
    if len(ratios) < MIN_PAIRS:
        return False
    return bool(np.median(ratios) < MAX_MISMATCH_RATIO and (ratios < 1).mean() >= MIN_IMPROVED_FRACTION)
