"""Check the scale of the depth and the focal length against the poses, and decide which scale is wrong."""

from dataclasses import replace

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.convention_scores import (
    FIT_SCORE,
    GOOD_FIT_SCORE,
    LIKELY_ODDS_RATIO,
    SLIGHT_ODDS_RATIO,
    ConventionScorer,
    compute_odds_ratio,
    score_conventions,
)
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.scan import Scan
from reconstruct.scans.validation import measure_path_extent

SCALE_FACTORS = 1.04 ** np.array([*range(-120, -12, 3), *range(-12, 12), *range(12, 121, 3)])
FOCAL_FACTORS = SCALE_FACTORS[(SCALE_FACTORS > 0.4) & (SCALE_FACTORS < 2.5)]
MAX_IGNORED_FACTOR = 1.09  # Real scans fit best within 5% of their true scale and focal length.
FINE_FACTORS = 1.005 ** np.arange(-16, 17)
# The poses' scale is suspected if the depth is usual as stored, and would not be likely at that scale.
TYPICAL_MEDIAN_DEPTH_M, LIKELY_MEDIAN_DEPTH_M = (0.25, 1.5), (0.18, 2.5)
MIN_BASELINE_RATIO = (
    0.02  # As a share of depth. A shorter path of the camera says nothing about the unit of depth.
)


def _check_scale_and_focal_length(
    scan: Scan,
    trials: ConventionScorer,
    reading: ScanConvention,
    options: ScanOptions,
    median: float,
    *,
    changed: bool,
) -> tuple[float | None, list[BuildWarning]]:
    """Return the factor by which depth is clearly too small for the poses, if it is, and warnings.

    Refuses a scan whose frames clearly need another focal length.
    """
    tried = [(factor, 1.0) for factor in SCALE_FACTORS] + [(1.0, factor) for factor in FOCAL_FACTORS]
    scores = score_conventions(
        trials,
        [replace(reading, depth_scale=reading.depth_scale * s, focal_scale=f) for s, f in tried],
        reading,
    )
    (scale, focal), best = tried[scores.argmax()], scores.max()
    lead = compute_odds_ratio(best, scores[tried.index((1.0, 1.0))])
    if focal < 1 and best < GOOD_FIT_SCORE:  # A shorter lens also flatters rough poses.
        lead **= 0.5
    if (
        best < FIT_SCORE
        or lead < SLIGHT_ODDS_RATIO
        or 1 / MAX_IGNORED_FACTOR < scale * focal < MAX_IGNORED_FACTOR
    ):
        return None, []
    frame = scan.stored[0]
    if focal == 1:
        scale = _refine_scale(trials, reading, scale)
        if _is_within_pose_error(scan, reading, scale, median):
            return None, []
        stated = options.depth_unit is not None and options.pose_unit is not None
        if not stated and (lead >= LIKELY_ODDS_RATIO or changed):
            return scale, []
        finding, fix = f"its depth times {scale:.2f}", _advise_on_scale(scan, reading, scale)
    else:
        stated = options.intrinsics is not None or options.depth_intrinsics is not None
        finding = f"a focal length {focal:.2f} times the one given"
        fx = focal * reading.image_scale * frame.color_optics.focal_and_center[0]
        depth_fx = focal * reading.image_scale * frame.depth_optics.focal_and_center[0]
        fix = f"--intrinsics (fx is about {fx:.0f}), or for depth alone --depth-intrinsics ({depth_fx:.0f})"
    if stated or (lead < LIKELY_ODDS_RATIO and not changed):
        return None, [
            BuildWarning("calibration", f"The scan fits its poses better with {finding}. Check {fix}.")
        ]
    raise InputError(f"{scan.path} fits its poses only with {finding}. Give {fix}, or --poses track.")


def _is_within_pose_error(scan: Scan, reading: ScanConvention, scale: float, median: float) -> bool:
    """Tell whether scaling the depth would change the camera's path, relative to it, too little to measure.

    Over a centimeter, a tracker's usual error of a few millimeters looks like a scale that is off by a third.
    """
    assert scan.poses is not None
    baseline = measure_path_extent(reading.world_from_cameras(scan.poses)) / (median * reading.depth_scale)
    return abs(baseline / scale - baseline) < MIN_BASELINE_RATIO


def _refine_scale(trials: ConventionScorer, reading: ScanConvention, scale: float) -> float:
    """Return the middle of the scales near `scale` that score about as well as the best."""
    factors = scale * FINE_FACTORS
    scores = trials.score([replace(reading, depth_scale=reading.depth_scale * factor) for factor in factors])
    weights = np.maximum(scores - 0.95 * scores.max(), 0)
    return float(np.average(factors, weights=weights + 1e-12))


def _resolve_scale(
    scan: Scan,
    trials: ConventionScorer,
    reading: ScanConvention,
    usual: ScanConvention,
    ratio: float | None,
    options: ScanOptions,
    median: float,
) -> ScanConvention:
    """Decide whether the depth or the poses are to be scaled, since the frames show only their ratio.

    The frames agree under `reading` with its depth multiplied by `ratio`, or as it is if that is None.
    """
    scale = reading.depth_scale * (ratio or 1.0) / usual.depth_scale
    kept, scaled = median * usual.depth_scale, median * usual.depth_scale * scale
    is_depth_sure = options.depth_unit is not None or usual.is_depth_unit_stated
    is_depth_likely = is_depth_sure or _is_within(kept, TYPICAL_MEDIAN_DEPTH_M)
    are_poses_unlikely = not _is_within(scaled, LIKELY_MEDIAN_DEPTH_M)
    if options.pose_unit is not None or not is_depth_likely:
        scales_poses = False
    elif ratio is None:  # Another usual unit of depth fits too.
        scales_poses = usual.has_arbitrary_scale and (
            is_depth_sure or not _is_within(scaled, TYPICAL_MEDIAN_DEPTH_M)
        )
    else:
        scales_poses = usual.has_arbitrary_scale or are_poses_unlikely or options.depth_unit is not None
    if scales_poses:
        scale *= _refine_scale(trials, reading, 1.0) if ratio is None else 1.0
        return replace(reading, depth_scale=usual.depth_scale, pose_unit=reading.pose_unit / scale)
    if ratio is None and not (is_depth_likely and are_poses_unlikely and options.pose_unit is None):
        return reading
    advice = _advise_on_scale(scan, replace(reading, depth_scale=usual.depth_scale), scale)
    raise InputError(
        f"{scan.path} fits its poses only with its depth times {scale:.3g}. Its median depth is "
        f"{kept:.2f} m if the depth is right, and {scaled:.2f} m if the poses are. Give {advice}, "
        "or --poses track."
    )


def _advise_on_scale(scan: Scan, reading: ScanConvention, scale: float) -> str:
    depth_unit = scan.stored[0].depth_unit * reading.depth_scale * scale
    return (
        f"--depth-unit (about {depth_unit:.3g}) if the poses are right, "
        f"or --pose-unit (about {reading.pose_unit / scale:.3g}) if the depth is"
    )


def _is_within(value: float, limits: tuple[float, float]) -> bool:
    return limits[0] <= value <= limits[1]
