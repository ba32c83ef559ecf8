"""Refine a color camera by Gauss-Newton, on contour-to-edge distances and photo-consistency together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reconstruct.tracking.registration.model import LAG, PARAMETER_COUNT, ColorCamera
from reconstruct.tracking.registration.pairs import FramePair
from reconstruct.tracking.registration.samples import FrameSample

# A round is a level of the photo pyramid, the radius in pixels of the search for edges, and a count of steps.
COARSE_ROUNDS = ((0, 3, 3), (1, 5, 3), (1, 3, 3))
FINE_ROUNDS = ((1, 3, 3), (2, 4, 3), (2, 3, 3))
PHOTOMETRIC_ROUNDS = ((0, 2, 5), (1, 3, 4), (2, 3, 3))
# Standard deviations of a Gaussian prior. It settles what the frames cannot tell apart, such as a small
# rotation and a shift of the principal point. The cameras of a sensor lie in one plane, and face one way.
PRIOR_SIGMAS = np.array([0.04, 0.04, 0.004, 0.01, 0.01, 0.01, 0.5, 0.04, 0.04, 1.0])
FATTENING_PRIOR_SIGMA = 0.01  # In focal lengths.
MIN_EDGE_STRENGTH = 0.1
MIN_EDGE_SCATTER_PX = 0.3
POINTS_PER_INDEPENDENT_ERROR = 25  # Neighbors along a contour share their errors.
MIN_MATCHES = 10
MOTION_STEPS = 4


def fit_camera(
    camera: ColorCamera,
    samples: Sequence[FrameSample],
    pairs: Sequence[FramePair],
    rounds: Sequence[tuple[int, int, int]],
    *,
    with_lag: bool = True,
) -> ColorCamera:
    """Return the refined camera. The pairs' motions are refined in place, and eliminated by Schur complement.

    One more unknown is how far the depth sensor fattens objects, which would otherwise pull the camera
    towards the side on which most contours lie.
    """
    prior = np.append(PRIOR_SIGMAS, FATTENING_PRIOR_SIGMA) ** -2.0
    free = np.ones(len(prior), bool)
    if not with_lag:
        free[LAG] = False
        camera = replace(camera, lag_frames=0.0)
    fattening = 0.0
    own, rest = slice(PARAMETER_COUNT), slice(PARAMETER_COUNT, None)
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
                solved = np.linalg.solve(full[rest, rest], np.column_stack([full[rest, own], slope[rest]]))
                hessian[own, own] += full[own, own] - full[own, rest] @ solved[:, :-1]
                gradient[own] += slope[own] - full[own, rest] @ solved[:, -1]
                eliminated.append(solved)
            step = np.zeros(len(prior))
            step[free] = -np.linalg.solve(hessian[np.ix_(free, free)], gradient[free])
            camera = camera.apply_step(step[own])
            fattening += step[-1]
            for pair, solved in zip(pairs, eliminated, strict=True):
                pair.move(-solved @ np.append(step[own], 1))
    return camera


def measure_photo_mismatch(camera: ColorCamera, pair: FramePair) -> float:
    """Return the pair's mismatch under this camera, at the motion that suits the camera best."""
    pair, rest = replace(pair), slice(PARAMETER_COUNT, None)
    for level in (0, 1):
        points = pair.select_textured(camera, level)
        for _ in range(MOTION_STEPS):
            hessian, gradient = pair.build_equations(camera, points, level)
            pair.move(-np.linalg.solve(hessian[rest, rest], gradient[rest]))
    return pair.measure_mismatch(camera, 1)


def _build_edge_equations(
    sample: FrameSample, camera: ColorCamera, fattening: float, level: int, radius: int
) -> tuple[np.ndarray, np.ndarray]:
    """Match each contour point to the strongest parallel edge along its normal, nearer ones preferred."""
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
    scatter = max(1.48 * float(np.median(np.abs(residuals))), MIN_EDGE_SCATTER_PX)
    weights = 2 * peak / (1 + (residuals / (2 * scatter)) ** 2) / (POINTS_PER_INDEPENDENT_ERROR * scatter**2)
    weighted = jacobian.T * weights
    return weighted @ jacobian, weighted @ residuals
