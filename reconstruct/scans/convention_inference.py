"""Settle how a scan is read: as its format says, in the one other way that clearly fits, or not at all."""

from dataclasses import replace
from itertools import product

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import scale_intrinsics
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.calibration import CameraOptics, measure_principal_point_offset
from reconstruct.scans.conventions import (
    CLEAR_ODDS_RATIO,
    FEATURELESS_SCORE,
    FIT_SCORE,
    GOOD_FIT_SCORE,
    LIKELY_ODDS_RATIO,
    MIN_FIT_SCORE,
    SLIGHT_ODDS_RATIO,
    WEAK_FIT_SCORE,
    ConventionScorer,
    RigConventionScorer,
    ScanConvention,
    compute_odds_ratio,
    score_conventions,
)
from reconstruct.scans.depth_scale import DEPTH_UNITS, check_depth_unit
from reconstruct.scans.limits import PLAUSIBLE_MEDIAN_DEPTH_M, POSSIBLE_MEDIAN_DEPTH_M
from reconstruct.scans.options import (
    AXES,
    CAMERA_FROM_WORLD,
    LENGTH_UNITS_M,
    WORLD_FROM_CAMERA,
    ScanOptions,
    parse_length_unit,
)
from reconstruct.scans.scan import Scan
from reconstruct.scans.validation import (
    drop_frozen_poses,
    drop_outlier_poses,
    measure_depth_stats,
    measure_path_extent,
)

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


MAX_CENTERED_OFFSET = 0.1
POSE_OFFSETS = (-2, -1, 1, 2)  # In frames.

POOR_FIT_ADVICE = (
    "Give --poses track to ignore the poses. If you know how they are stored, say so with --poses, --axes, "
    "--pose-unit, --depth-unit and --intrinsics. A quaternion is read as qx qy qz qw unless a header names "
    "its columns."
)


def resolve_convention(scan: Scan, usual: ScanConvention, options: ScanOptions) -> Scan:
    """`scan` has its poses as stored, and `usual` is what its format says of them."""
    if (stored := scan.poses) is not None:
        scan = drop_frozen_poses(scan, stored)
    if (unit := parse_length_unit(options.depth_unit)) is not None:
        scan = replace(scan, stored=[replace(frame, depth_unit=unit) for frame in scan.stored])
    usual = replace(
        usual,
        poses=options.poses if options.poses in (WORLD_FROM_CAMERA, CAMERA_FROM_WORLD) else usual.poses,
        axes=options.axes or usual.axes,
        pose_unit=parse_length_unit(options.pose_unit) or usual.pose_unit,
    )
    median = measure_depth_stats(scan, 5).median
    if (stored := scan.poses) is not None and len(scan) > 1:
        candidates = _list_candidates(scan, usual, options, median)
        trials = _choose_scorer(scan, stored, candidates)
        if not (scan.trusts_pairs or scan.has_few_views) and (
            offset := _find_pose_offset(trials, candidates)
        ):
            scan, stored = _shift_poses(scan, stored, offset)
            trials = ConventionScorer(scan, stored)
        reading, warnings = _choose_convention(scan, trials, candidates, options, median)
    else:
        reading, warnings = _check_principal_point(scan, usual)
    scan = scan.with_warnings(*warnings)
    depth = median * reading.depth_scale
    if not _is_within(depth, POSSIBLE_MEDIAN_DEPTH_M) and options.depth_unit is None:
        raise InputError(
            f"The median depth in {scan.path} would be {depth:.3g} m, which no depth camera gives. Say what "
            "one step of its depth is with --depth-unit, and if the poses are not in metres give --pose-unit."
        )
    scan = reading.apply_to(scan)
    has_baseline = scan.poses is not None and measure_path_extent(scan.poses) > MIN_BASELINE_RATIO * depth
    is_unit_stated = options.depth_unit is not None or usual.is_depth_unit_stated
    are_poses_metric = reading.pose_unit in (
        usual.pose_unit,
        *LENGTH_UNITS_M.values(),
    )  # Else the depth scaled them.
    if not ((has_baseline and are_poses_metric) or is_unit_stated or options.has_known_object):
        check_depth_unit(scan)
    return drop_outlier_poses(scan, depth)


def _find_pose_offset(trials: ConventionScorer, readings: list[ScanConvention]) -> int:
    """Return how many frames later each frame's pose is stored, if that clearly fits better. Or return 0."""
    if (
        trials.score(readings[:1])[0] >= GOOD_FIT_SCORE
        or (stated := trials.score(readings).max()) >= GOOD_FIT_SCORE
    ):
        return 0
    shifted = {offset: trials.score(readings, offset).max() for offset in POSE_OFFSETS}
    best = max(shifted, key=shifted.__getitem__)
    return (
        best
        if shifted[best] >= FIT_SCORE and compute_odds_ratio(shifted[best], stated) > CLEAR_ODDS_RATIO
        else 0
    )


def _shift_poses(scan: Scan, stored: np.ndarray, offset: int) -> tuple[Scan, np.ndarray]:
    poses = {index: stored[index + offset] for index in range(len(scan)) if 0 <= index + offset < len(scan)}
    warning = BuildWarning(
        "poses_corrected",
        f"Each frame fits the pose that is stored {abs(offset)} {'after' if offset > 0 else 'before'} its "
        "own, and is given that one. Frames that are then without a pose are left out.",
    )
    return scan.with_frame_poses(poses).with_warnings(warning), np.array(list(poses.values()))


def _estimate_image_scale(optics: CameraOptics) -> float:
    """How much larger the images are than those that would have the principal point in their middle."""
    if measure_principal_point_offset(optics.intrinsics(), optics.size) < MAX_CENTERED_OFFSET:
        return 1.0
    ratio = float(np.mean(np.divide(optics.size, 2) / (optics.intrinsics()[:2, 2] + 0.5)))
    return max(round(ratio * 12), 1) / 12  # Halves, thirds and quarters.


def _check_principal_point(scan: Scan, usual: ScanConvention) -> tuple[ScanConvention, list[BuildWarning]]:
    """Without poses to compare, only the principal point can tell of a fault."""
    optics = scan.stored[0].depth_optics
    if measure_principal_point_offset(optics.intrinsics(), optics.size) < MAX_CENTERED_OFFSET:
        return usual, []
    scale, problem = _estimate_image_scale(optics), "The principal point is far from the middle of the images"
    if (
        measure_principal_point_offset(scale_intrinsics(optics.intrinsics(), scale, scale), optics.size)
        > MAX_CENTERED_OFFSET / 3
    ):
        return usual, [
            BuildWarning("calibration", f"{problem}. Unless they were cropped, check --intrinsics.")
        ]
    warning = BuildWarning(
        "calibration", f"{problem}, so it is read with the intrinsics scaled by {scale:.3g}."
    )
    return replace(usual, image_scale=scale), [warning]


def _list_candidates(
    scan: Scan, usual: ScanConvention, options: ScanOptions, median: float
) -> list[ScanConvention]:
    """The usual reading comes first. What the user has stated is not varied."""
    frame, mounted = scan.stored[0], not np.array_equal(usual.hand_eye, np.eye(4))
    depth_scales = [u / frame.depth_unit for u in DEPTH_UNITS if options.depth_unit is None]
    depth_scales = [
        s for s in depth_scales if not np.isclose(s, 1) and _is_within(s * median, PLAUSIBLE_MEDIAN_DEPTH_M)
    ]
    if _is_within(usual.depth_scale * median, POSSIBLE_MEDIAN_DEPTH_M) or not depth_scales:
        depth_scales.insert(0, usual.depth_scale)
    # Frames show only the ratio of the two units. Of pairs with one ratio, the least unusual is kept.
    by_ratio: dict[float, tuple[float, float]] = {}
    pairs = product(
        depth_scales, [usual.pose_unit, *(LENGTH_UNITS_M.values() if options.pose_unit is None else ())]
    )

    def oddness(pair: tuple[float, float]) -> tuple[bool, int]:
        changes = (pair[0] != usual.depth_scale) + (pair[1] != usual.pose_unit)
        return not _is_within(pair[0] * median, PLAUSIBLE_MEDIAN_DEPTH_M), changes

    for scale, pose_unit in sorted(pairs, key=oddness):
        by_ratio.setdefault(round(float(np.log(scale / pose_unit)), 3), (pose_unit, scale))
    choices = product(
        [usual.poses] if options.poses else (WORLD_FROM_CAMERA, CAMERA_FROM_WORLD),
        [usual.axes] if options.axes else AXES,
        by_ratio.values(),
        (False, True) if mounted else (False,),
        dict.fromkeys((1.0, _estimate_image_scale(frame.depth_optics))),
    )
    others = [
        replace(usual, poses=p, axes=a, pose_unit=u, depth_scale=s, hand_eye_inverted=h, image_scale=i)
        for p, a, (u, s), h, i in choices
    ]
    if usual.is_hand_eye_guessed:  # It comes from TF, so it is not inverted, and it includes the axes.
        others = [
            replace(other, hand_eye_inverted=False, hand_eye_ignored=other.hand_eye_inverted)
            for other in others
            if other.hand_eye_inverted or other.axes == usual.axes
        ]
    return list(dict.fromkeys([usual, *others]))


def _choose_scorer(scan: Scan, stored: np.ndarray, readings: list[ScanConvention]) -> ConventionScorer:
    """A few views that agree under no reading may just be far apart, and see different sides of things."""
    trials = ConventionScorer(scan, stored)
    if scan.has_few_views and len(scan.viewpoints) > 1 and trials.score(readings).max() < FIT_SCORE:
        return RigConventionScorer(scan, stored)
    return trials


def _choose_convention(
    scan: Scan, trials: ConventionScorer, readings: list[ScanConvention], options: ScanOptions, median: float
) -> tuple[ScanConvention, list[BuildWarning]]:
    """The reading to take, and warnings. Refuses a scan that no one reading clearly fits."""
    usual, scores = readings[0], score_conventions(trials, readings, readings[0])
    blind = scores[0] > FIT_SCORE and trials.score_identity() >= max(scores.max(), FEATURELESS_SCORE)
    best = _find_likeliest(readings, scores, blind=blind)
    reading, score, warnings = readings[best], scores[best], list[BuildWarning]()
    changed = not _is_equivalent(reading, usual)
    turned = np.array([_get_geometry_key(other) != _get_geometry_key(reading) for other in readings])
    if changed:
        _refuse_tie(scan, readings, scores, turned)
    if not blind:
        ratio, warnings = _check_scale_and_focal_length(
            scan, trials, reading, options, median, changed=changed
        )
        if ratio is not None or (changed and reading.depth_scale != usual.depth_scale):
            reading = _resolve_scale(scan, trials, reading, usual, ratio, options, median)
            changed = not _is_equivalent(reading, usual)
        if ratio is not None:
            score = trials.score([reading])[0]
    if reading != usual:
        why = (
            f"That way its frames agree at {score:.0%} of the points tried, and as stored at {scores[0]:.0%}."
            if changed
            else "Its depth would otherwise be unlikely for a workspace."
        )
        flags = reading.format_flags(usual, scan.stored[0].depth_unit)
        warnings.insert(0, BuildWarning("convention", f"The scan is read with {flags}. {why}"))
    stands_out = (
        score > MIN_FIT_SCORE and compute_odds_ratio(score, scores[turned].max(initial=0)) > CLEAR_ODDS_RATIO
    )
    if score < WEAK_FIT_SCORE and not stands_out:
        warnings.append(_report_poor_fit(scan, score, options))
    return reading, warnings


def _find_likeliest(readings: list[ScanConvention], scores: np.ndarray, *, blind: bool) -> int:
    """The index of the best if that is clearly better than the usual one, which is first."""
    best = int(scores.argmax())
    if blind or scores[best] < FIT_SCORE or compute_odds_ratio(scores[best], scores[0]) < CLEAR_ODDS_RATIO:
        # The usual reading may have a twin in other units, which fits as well and has a likelier depth.
        return max(index for index, reading in enumerate(readings) if _is_equivalent(reading, readings[0]))
    return best


def _refuse_tie(scan: Scan, readings: list[ScanConvention], scores: np.ndarray, turned: np.ndarray) -> None:
    """`turned` marks the readings that differ from the best in more than their units."""
    rivals = np.where(turned, CLEAR_ODDS_RATIO**0.5, SLIGHT_ODDS_RATIO) > compute_odds_ratio(
        scores.max(), scores
    )
    if rivals.sum() > 1:
        ranked = (readings[index] for index in np.argsort(-scores * rivals)[:2])
        ways = " and with ".join(
            other.format_flags(readings[0], scan.stored[0].depth_unit) for other in ranked
        )
        raise InputError(
            f"The frames of {scan.path} disagree as stored. They agree with {ways}. Give the right one."
        )


def _report_poor_fit(scan: Scan, score: float, options: ScanOptions) -> BuildWarning:
    """A warning if the user has said how the poses are stored, and else a refusal."""
    problem = (
        f"agree at only {score:.0%} of the points tried, and no other reading of the poses clearly fits."
    )
    if options.poses is None and options.axes is None:
        raise InputError(f"The frames of {scan.path} {problem} {POOR_FIT_ADVICE}")
    return BuildWarning("frames_disagree", f"The frames {problem}")


def _get_geometry_key(reading: ScanConvention) -> tuple[object, ...]:
    return (
        reading.poses,
        reading.axes,
        reading.hand_eye_inverted,
        reading.hand_eye_ignored,
        reading.image_scale,
    )


def _is_equivalent(reading: ScanConvention, other: ScanConvention) -> bool:
    ours, theirs = (each.depth_scale / each.pose_unit for each in (reading, other))
    return _get_geometry_key(reading) == _get_geometry_key(other) and abs(ours / theirs - 1) < 1e-3
