"""Check the depth unit from the depth images alone, for a scan whose poses cannot confirm it."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from reconstruct.core.errors import InputError
from reconstruct.scans.images import read_depth
from reconstruct.scans.limits import PLAUSIBLE_MEDIAN_DEPTH_M
from reconstruct.scans.options import format_length_unit
from reconstruct.scans.scan import Scan
from reconstruct.scans.validation import sample_indices

# Common depth units in meters: m, cm, mm, Intel's L515, TUM, Replica, and Intel's D405.
DEPTH_UNITS = (1.0, 0.01, 0.001, 0.00025, 0.0002, 1 / 6553.5, 0.0001)
EVIDENCE_FRAMES = 5

# Distances to the subject, which is whatever lies in the middle of the images.
TYPICAL_DISTANCE_M = (0.25, 1.2)
LIKELIEST_DISTANCE_M = 0.55
ALTERNATIVE_DISTANCE_M = (0.15, 1.5)  # Another unit is plausible if it puts the subject in this range.
MIN_ALTERNATIVE_RATIO = 3.0
MIN_SUSPECT_DISTANCE_M = 1.0  # Beyond this, quantization or noise alone can cast doubt on the unit.

# A stereo or structured-light camera's depths step by z^2 / Q, where Q is the focal length times the baseline
# times the steps in a pixel of disparity. A Kinect has 348 m, and a RealSense D435 600 to 1,050 m, or 1,950 m
# for a D455. A wrong unit multiplies Q as it does the depths.
MAX_CONFIRMING_Q_M, MAX_POSSIBLE_Q_M = 1250.0, 2300.0
MIN_DISPARITY_LEVELS = 12
MIN_LEVEL_PIXELS = 5
MIN_PLATEAU_SHARE = 0.02

# Millimeters that were converted to a finer unit take only multiples of one of these factors.
CONVERSION_FACTORS = (10.0, 8.0, 6.5535, 5.0, 4.0)
MIN_CONVERTED_LEVELS = 30

# The part of a camera's noise that does not grow with distance is at most about 1.5 mm.
MAX_NOISE_FLOOR_M = 0.0017
NOISE_BINS, MIN_NOISE_PIXELS, MIN_NOISE_DEPTH_RATIO = 6, 3000, 1.3


class DepthEvidence(NamedTuple):
    """Measurements that hint at the true depth unit. Lengths are in meters under the assumed unit."""

    distance: float
    disparity_q: float | None
    conversion_factor: float | None
    noise_floor: float | None


def check_depth_unit(scan: Scan) -> None:
    """Refuse a scan whose depth unit is doubtful, giving the evidence and the likely alternatives."""
    frames = [scan.stored[index] for index in sample_indices(len(scan), EVIDENCE_FRAMES)]
    unit = frames[0].depth_unit
    evidence = measure_evidence([read_depth(frame.images)[0] * frame.depth_unit for frame in frames], unit)
    distance = evidence.distance
    alternatives = [
        other
        for other in DEPTH_UNITS
        if max(other / unit, unit / other) >= MIN_ALTERNATIVE_RATIO
        and ALTERNATIVE_DISTANCE_M[0] <= distance * other / unit <= ALTERNATIVE_DISTANCE_M[1]
    ]
    if (reason := _find_doubt(evidence, has_alternative=bool(alternatives))) is None:
        return
    if evidence.conversion_factor is not None:
        alternatives = [unit / evidence.conversion_factor]
    alternatives.sort(key=lambda other: abs(np.log(distance * other / unit / LIKELIEST_DISTANCE_M)))
    choices = ", ".join(
        f"{format_length_unit(other)} ({distance * other / unit:.2f} m)" for other in [*alternatives, unit]
    )
    raise InputError(
        f"The scale of {scan.path} is doubtful: read as {format_length_unit(unit)}, its subject is "
        f"{distance:.2f} m away, {reason}. Give the unit that matches the real distance: "
        f"--depth-unit {choices}."
    )


def measure_evidence(depths: list[np.ndarray], unit: float) -> DepthEvidence:
    """Gather evidence on the unit from depth images in meters, whose stored values step by `unit`."""
    known = np.concatenate([depth[depth > 0] for depth in depths])
    middles = [
        depth[len(depth) // 4 : -len(depth) // 4, depth.shape[1] // 4 : -depth.shape[1] // 4]
        for depth in depths
    ]
    middle = np.concatenate([depth[depth > 0] for depth in middles])
    levels, counts = np.unique(known, return_counts=True)
    levels = levels[counts >= MIN_LEVEL_PIXELS].astype(float)
    return DepthEvidence(
        distance=float(np.median(middle if len(middle) else known)),
        disparity_q=_estimate_disparity_q(levels, min(unit, 0.001)) if _has_plateaus(depths) else None,
        conversion_factor=_find_conversion_factor(levels),
        noise_floor=_estimate_noise_floor(depths),
    )


def _find_doubt(evidence: DepthEvidence, *, has_alternative: bool) -> str | None:
    """Return why the depth unit is doubtful, as the end of an error's sentence, or None if it is not."""
    distance, q, factor, noise = evidence
    if factor is not None and distance / factor >= PLAUSIBLE_MEDIAN_DEPTH_M[0]:
        return f"and all depths are multiples of {factor:g} mm"
    if distance >= MIN_SUSPECT_DISTANCE_M and q is not None:
        if q <= MAX_CONFIRMING_Q_M:
            return None
        if q > MAX_POSSIBLE_Q_M:
            return "and its disparity steps are finer than a depth camera's at that distance"
    is_unusual = not TYPICAL_DISTANCE_M[0] <= distance <= TYPICAL_DISTANCE_M[1]
    is_plausible = PLAUSIBLE_MEDIAN_DEPTH_M[0] <= distance <= PLAUSIBLE_MEDIAN_DEPTH_M[1]
    if (is_unusual and has_alternative) or not is_plausible:
        return f"which is {'far' if distance > LIKELIEST_DISTANCE_M else 'near'} for a workspace"
    is_suspect = has_alternative and distance >= MIN_SUSPECT_DISTANCE_M
    if is_suspect and noise is not None and noise > MAX_NOISE_FLOOR_M:
        return f"and {1000 * noise:.1f} mm of its noise does not grow with distance"
    return None


def _has_plateaus(depths: list[np.ndarray]) -> bool:
    """Tell whether neighboring pixels often have equal depth in both x and y, as quantized depth does.

    This keeps a rendered plane, whose rows are also evenly spaced in inverse depth, from passing for stereo.
    """
    known = sum(np.count_nonzero(depth) for depth in depths)
    return all(
        sum(np.count_nonzero((image[1:] == image[:-1]) & (image[1:] > 0)) for image in images)
        > MIN_PLATEAU_SHARE * known
        for images in (depths, [depth.T for depth in depths])
    )


def _estimate_disparity_q(levels: np.ndarray, step: float) -> float | None:
    """Return Q if depth z is quantized in steps of z^2 / Q, as by a stereo camera, or else None."""
    gaps, products = np.diff(levels), levels[:-1] * levels[1:]
    resolved = gaps > 2.5 * step
    if resolved.sum() < MIN_DISPARITY_LEVELS:
        return None
    q = float(np.median((products / gaps)[resolved]))
    # Test on every gap that this Q would resolve. Rare depths of a camera without steps fail here.
    expected = products / q
    tested = expected > 2.5 * step
    fits = np.abs(gaps - expected)[tested] < np.maximum(0.1 * expected[tested], 0.75 * step)
    if fits.sum() < MIN_DISPARITY_LEVELS or fits.mean() < 0.7:
        return None
    # Gaps that are all alike, over a short range of depths, are those of any coarse unit.
    return q if np.ptp(gaps[tested][fits]) > 1.5 * step else None


def _find_conversion_factor(levels: np.ndarray) -> float | None:
    if len(levels) < MIN_CONVERTED_LEVELS:
        return None
    for factor in CONVERSION_FACTORS:
        steps = 1000 * levels / factor
        on_grid = np.abs(steps - steps.round()) * factor < 0.51
        if on_grid.mean() > 0.99:
            return factor
    return None


def _estimate_noise_floor(depths: list[np.ndarray]) -> float | None:
    """Fit a + b z^2 to the pixel-to-pixel depth noise, and return the constant term a in meters."""
    centers, residuals = [], []
    for depth in depths:
        rows = depth[:: len(depth) // 120 + 1]
        left, center, right = rows[:, :-2], rows[:, 1:-1], rows[:, 2:]
        residual = np.abs(left + right - 2 * center)
        smooth = (np.minimum(left, right) > 0) & (residual < 0.03 * center)
        centers.append(center[smooth])
        residuals.append(residual[smooth])
    z, residual = np.concatenate(centers), np.concatenate(residuals)
    if len(z) < MIN_NOISE_PIXELS:
        return None
    near = np.argsort(z)[: int(0.75 * len(z))]  # The background says little about the noise floor.
    bins = np.array_split(near, NOISE_BINS)
    distances = np.array([z[rows].mean() for rows in bins], float)
    if distances[-1] < MIN_NOISE_DEPTH_RATIO * distances[0]:
        return None
    # The second difference of white noise has a mean absolute value of sqrt(12 / pi) deviations.
    deviations = np.array([residual[rows].mean() for rows in bins], float) / np.sqrt(12 / np.pi)
    return float(nnls(np.column_stack([np.ones(NOISE_BINS), distances**2]), deviations)[0][0])
