"""Infer a scan's pose direction, axes and units from how well its frames agree under each candidate.

The format's default is kept unless exactly one other convention clearly fits. If none fits, the scan is
refused.
"""

from dataclasses import replace
from itertools import product

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import scale_intrinsics
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.calibration import CameraOptics, measure_center_offset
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
# The poses' scale is suspect if the stored depth is typical, but would be unlikely at that scale.
TYPICAL_MEDIAN_DEPTH_M, LIKELY_MEDIAN_DEPTH_M = (0.25, 1.5), (0.18, 2.5)
MIN_BASELINE_RATIO = 0.02  # The shortest camera path, as a share of depth, that can confirm a unit.

MIN_SUSPECT_OFFSET = 0.1
POSE_OFFSETS = (-2, -1, 1, 2)  # In frames.

POOR_FIT_ADVICE = (
    "Give --poses track to ignore the poses. If you know how they are stored, say so with --poses, --axes, "
    "--pose-unit, --depth-unit and --intrinsics. A quaternion is read as qx qy qz qw unless a header names "
    "its columns."
)


def resolve_convention(scan: Scan, default: ScanConvention, options: ScanOptions) -> Scan:
    """Convert a scan to meters and OpenCV axes, inferring its convention if `default` does not fit."""
    if (stored := scan.poses) is not None:
        scan = drop_frozen_poses(scan, stored)
    if (unit := parse_length_unit(options.depth_unit)) is not None:
        scan = replace(scan, stored=[replace(frame, depth_unit=unit) for frame in scan.stored])
    default = replace(
        default,
        poses=options.poses if options.poses in (WORLD_FROM_CAMERA, CAMERA_FROM_WORLD) else default.poses,
        axes=options.axes or default.axes,
        pose_unit=parse_length_unit(options.pose_unit) or default.pose_unit,
    )
    median = measure_depth_stats(scan, 5).median
    if (stored := scan.poses) is not None and len(scan) > 1:
        candidates = _list_candidates(scan, default, options, median)
        scorer = _choose_scorer(scan, stored, candidates)
        may_be_shifted = not (scan.trusts_pairs or scan.has_few_views)
        if may_be_shifted and (offset := _find_pose_offset(scorer, candidates)):
            scan, stored = _shift_poses(scan, stored, offset)
            scorer = ConventionScorer(scan, stored)
        convention, warnings = _choose_convention(scan, scorer, candidates, options, median)
    else:
        convention, warnings = _check_principal_point(scan, default)
    scan = scan.with_warnings(*warnings)
    depth = median * convention.depth_scale
    if not _is_within(depth, POSSIBLE_MEDIAN_DEPTH_M) and options.depth_unit is None:
        raise InputError(
            f"The median depth in {scan.path} would be {depth:.3g} m, which no depth camera gives. Say what "
            "one step of its depth is with --depth-unit, and if the poses are not in meters give --pose-unit."
        )
    scan = convention.apply_to(scan)
    has_baseline = scan.poses is not None and measure_path_extent(scan.poses) > MIN_BASELINE_RATIO * depth
    is_unit_stated = options.depth_unit is not None or default.is_depth_unit_stated
    # Any other pose unit was derived from the depth, and so cannot confirm it.
    are_poses_metric = convention.pose_unit in (default.pose_unit, *LENGTH_UNITS_M.values())
    if not ((has_baseline and are_poses_metric) or is_unit_stated or options.has_known_object):
        check_depth_unit(scan)
    return drop_outlier_poses(scan, depth)


def _find_pose_offset(scorer: ConventionScorer, conventions: list[ScanConvention]) -> int:
    """Return the shift in frames between images and poses that clearly fits better than none, or 0."""
    default_fits = scorer.score(conventions[:1])[0] >= GOOD_FIT_SCORE
    if default_fits or (stated := scorer.score(conventions).max()) >= GOOD_FIT_SCORE:
        return 0
    shifted = {offset: scorer.score(conventions, offset).max() for offset in POSE_OFFSETS}
    best = max(shifted, key=shifted.__getitem__)
    is_clear = shifted[best] >= FIT_SCORE and compute_odds_ratio(shifted[best], stated) > CLEAR_ODDS_RATIO
    return best if is_clear else 0


def _shift_poses(scan: Scan, stored: np.ndarray, offset: int) -> tuple[Scan, np.ndarray]:
    poses = {index: stored[index + offset] for index in range(len(scan)) if 0 <= index + offset < len(scan)}
    warning = BuildWarning(
        "poses_corrected",
        f"Each frame fits the pose that is stored {abs(offset)} {'after' if offset > 0 else 'before'} its "
        "own, and is given that one. Frames that are then without a pose are left out.",
    )
    return scan.with_frame_poses(poses).with_warnings(warning), np.array(list(poses.values()))


def _estimate_image_scale(optics: CameraOptics) -> float:
    """Return the scale factor for the intrinsics that moves their principal point to the image center."""
    if measure_center_offset(optics.intrinsics(), optics.size) < MIN_SUSPECT_OFFSET:
        return 1.0
    ratio = float(np.mean(np.divide(optics.size, 2) / (optics.intrinsics()[:2, 2] + 0.5)))
    return max(round(ratio * 12), 1) / 12  # Twelfths include halves, thirds and quarters.


def _check_principal_point(scan: Scan, default: ScanConvention) -> tuple[ScanConvention, list[BuildWarning]]:
    """Return the convention and warnings for a scan without poses, rescaling off-center intrinsics."""
    optics = scan.stored[0].depth_optics
    if measure_center_offset(optics.intrinsics(), optics.size) < MIN_SUSPECT_OFFSET:
        return default, []
    scale = _estimate_image_scale(optics)
    problem = "The principal point is far from the middle of the images"
    rescaled = scale_intrinsics(optics.intrinsics(), scale, scale)
    if measure_center_offset(rescaled, optics.size) > MIN_SUSPECT_OFFSET / 3:
        text = f"{problem}. Unless they were cropped, check --intrinsics."
        return default, [BuildWarning("calibration", text)]
    text = f"{problem}, so it is read with the intrinsics scaled by {scale:.3g}."
    return replace(default, image_scale=scale), [BuildWarning("calibration", text)]


def _list_candidates(
    scan: Scan, default: ScanConvention, options: ScanOptions, median: float
) -> list[ScanConvention]:
    """List the conventions to try, with the default first. Options that the user gave are not varied."""
    frame = scan.stored[0]
    has_hand_eye = not np.array_equal(default.hand_eye, np.eye(4))
    depth_scales = [u / frame.depth_unit for u in DEPTH_UNITS if options.depth_unit is None]
    depth_scales = [
        s for s in depth_scales if not np.isclose(s, 1) and _is_within(s * median, PLAUSIBLE_MEDIAN_DEPTH_M)
    ]
    if _is_within(default.depth_scale * median, POSSIBLE_MEDIAN_DEPTH_M) or not depth_scales:
        depth_scales.insert(0, default.depth_scale)
    # Frames reveal only the ratio of the two units. For each ratio, the least unusual pair is kept.
    by_ratio: dict[float, tuple[float, float]] = {}
    pose_units = [default.pose_unit, *(LENGTH_UNITS_M.values() if options.pose_unit is None else ())]

    def rank_unusual(pair: tuple[float, float]) -> tuple[bool, int]:
        changes = (pair[0] != default.depth_scale) + (pair[1] != default.pose_unit)
        return not _is_within(pair[0] * median, PLAUSIBLE_MEDIAN_DEPTH_M), changes

    for scale, pose_unit in sorted(product(depth_scales, pose_units), key=rank_unusual):
        by_ratio.setdefault(round(float(np.log(scale / pose_unit)), 3), (pose_unit, scale))
    choices = product(
        [default.poses] if options.poses else (WORLD_FROM_CAMERA, CAMERA_FROM_WORLD),
        [default.axes] if options.axes else AXES,
        by_ratio.values(),
        (False, True) if has_hand_eye else (False,),
        dict.fromkeys((1.0, _estimate_image_scale(frame.depth_optics))),
    )
    others = [
        replace(default, poses=p, axes=a, pose_unit=u, depth_scale=s, hand_eye_inverted=h, image_scale=i)
        for p, a, (u, s), h, i in choices
    ]
    if default.is_hand_eye_guessed:  # A matrix from TF is never inverted, and includes the axes.
        others = [
            replace(other, hand_eye_inverted=False, hand_eye_ignored=other.hand_eye_inverted)
            for other in others
            if other.hand_eye_inverted or other.axes == default.axes
        ]
    return list(dict.fromkeys([default, *others]))


def _choose_scorer(scan: Scan, stored: np.ndarray, conventions: list[ScanConvention]) -> ConventionScorer:
    """Return a `ConventionScorer`, or a `RigConventionScorer` if a scan of few views fits no convention."""
    scorer = ConventionScorer(scan, stored)
    if scan.has_few_views and len(scan.viewpoints) > 1 and scorer.score(conventions).max() < FIT_SCORE:
        return RigConventionScorer(scan, stored)
    return scorer


def _choose_convention(
    scan: Scan,
    scorer: ConventionScorer,
    conventions: list[ScanConvention],
    options: ScanOptions,
    median: float,
) -> tuple[ScanConvention, list[BuildWarning]]:
    """Return the convention to use and any warnings. Refuse a scan that no single convention clearly fits."""
    default = conventions[0]
    scores = score_conventions(scorer, conventions, default)
    is_featureless = scores[0] > FIT_SCORE and scorer.score_identity() >= max(scores.max(), FEATURELESS_SCORE)
    best = _find_likeliest(conventions, scores, is_featureless=is_featureless)
    convention = conventions[best]
    score = scores[best]
    warnings = list[BuildWarning]()
    changed = not _is_equivalent(convention, default)
    other_geometry = np.array([_get_geometry_key(c) != _get_geometry_key(convention) for c in conventions])
    if changed:
        _refuse_tie(scan, conventions, scores, other_geometry)
    if not is_featureless:
        ratio, warnings = _check_scale_and_focal_length(
            scan, scorer, convention, options, median, changed=changed
        )
        if ratio is not None or (changed and convention.depth_scale != default.depth_scale):
            convention = _resolve_scale(scan, scorer, convention, default, ratio, options, median)
            changed = not _is_equivalent(convention, default)
        if ratio is not None:
            score = scorer.score([convention])[0]
    if convention != default:
        why = (
            f"That way its frames agree at {score:.0%} of the points tried, and as stored at {scores[0]:.0%}."
            if changed
            else "Its depth would otherwise be unlikely for a workspace."
        )
        flags = convention.format_flags(default, scan.stored[0].depth_unit)
        warnings.insert(0, BuildWarning("convention", f"The scan is read with {flags}. {why}"))
    lead = compute_odds_ratio(score, scores[other_geometry].max(initial=0))
    stands_out = score > MIN_FIT_SCORE and lead > CLEAR_ODDS_RATIO
    if score < WEAK_FIT_SCORE and not stands_out:
        warnings.append(_report_poor_fit(scan, score, options))
    return convention, warnings


def _find_likeliest(conventions: list[ScanConvention], scores: np.ndarray, *, is_featureless: bool) -> int:
    """Return the best convention's index if it clearly beats the default, or else the default's index."""
    best = int(scores.argmax())
    lead = compute_odds_ratio(scores[best], scores[0])
    if is_featureless or scores[best] < FIT_SCORE or lead < CLEAR_ODDS_RATIO:
        # An equivalent of the default in other units fits as well, and has a more plausible depth.
        return max(index for index, other in enumerate(conventions) if _is_equivalent(other, conventions[0]))
    return best


def _refuse_tie(
    scan: Scan, conventions: list[ScanConvention], scores: np.ndarray, other_geometry: np.ndarray
) -> None:
    """Refuse a scan that two conventions fit about equally well.

    `other_geometry` flags the conventions that differ from the best one in more than their units.
    """
    needed_lead = np.where(other_geometry, CLEAR_ODDS_RATIO**0.5, SLIGHT_ODDS_RATIO)
    tied = needed_lead > compute_odds_ratio(scores.max(), scores)
    if tied.sum() > 1:
        ranked = (conventions[index] for index in np.argsort(-scores * tied)[:2])
        ways = " and with ".join(c.format_flags(conventions[0], scan.stored[0].depth_unit) for c in ranked)
        raise InputError(
            f"The frames of {scan.path} disagree as stored. They agree with {ways}. Give the right one."
        )


def _report_poor_fit(scan: Scan, score: float, options: ScanOptions) -> BuildWarning:
    """Refuse a scan whose frames disagree, or only return a warning if the user gave --poses or --axes."""
    problem = f"agree at only {score:.0%} of the points tried, and no other pose convention clearly fits."
    if options.poses is None and options.axes is None:
        raise InputError(f"The frames of {scan.path} {problem} {POOR_FIT_ADVICE}")
    return BuildWarning("frames_disagree", f"The frames {problem}")


def _check_scale_and_focal_length(
    scan: Scan,
    scorer: ConventionScorer,
    convention: ScanConvention,
    options: ScanOptions,
    median: float,
    *,
    changed: bool,
) -> tuple[float | None, list[BuildWarning]]:
    """Search for a depth scale or a focal length under which the frames agree better with the poses.

    Return the scale factor that the depth needs, or None, and warnings. Refuse a scan that clearly needs
    another focal length.
    """
    tried = [(factor, 1.0) for factor in SCALE_FACTORS] + [(1.0, factor) for factor in FOCAL_FACTORS]
    variants = [replace(convention, depth_scale=convention.depth_scale * s, focal_scale=f) for s, f in tried]
    scores = score_conventions(scorer, variants, convention)
    (scale, focal), best = tried[scores.argmax()], scores.max()
    lead = compute_odds_ratio(best, scores[tried.index((1.0, 1.0))])
    if focal < 1 and best < GOOD_FIT_SCORE:  # A shorter focal length also hides errors in the poses.
        lead **= 0.5
    is_negligible = 1 / MAX_IGNORED_FACTOR < scale * focal < MAX_IGNORED_FACTOR
    if best < FIT_SCORE or lead < SLIGHT_ODDS_RATIO or is_negligible:
        return None, []
    frame = scan.stored[0]
    if focal == 1:
        scale = _refine_scale(scorer, convention, scale)
        if _is_within_pose_error(scan, convention, scale, median):
            return None, []
        stated = options.depth_unit is not None and options.pose_unit is not None
        if not stated and (lead >= LIKELY_ODDS_RATIO or changed):
            return scale, []
        finding, fix = f"its depth times {scale:.2f}", _advise_on_scale(scan, convention, scale)
    else:
        stated = options.intrinsics is not None or options.depth_intrinsics is not None
        finding = f"a focal length {focal:.2f} times the one given"
        fx = focal * convention.image_scale * frame.color_optics.focal_and_center[0]
        depth_fx = focal * convention.image_scale * frame.depth_optics.focal_and_center[0]
        fix = f"--intrinsics (fx is about {fx:.0f}), or for depth alone --depth-intrinsics ({depth_fx:.0f})"
    if stated or (lead < LIKELY_ODDS_RATIO and not changed):
        text = f"The scan fits its poses better with {finding}. Check {fix}."
        return None, [BuildWarning("calibration", text)]
    raise InputError(f"{scan.path} fits its poses only with {finding}. Give {fix}, or --poses track.")


def _is_within_pose_error(scan: Scan, convention: ScanConvention, scale: float, median: float) -> bool:
    """Tell whether the depth scale error `scale` is small enough to be explained by noise in the poses.

    If the camera moves only 1 cm, a usual tracking error of 3 mm looks like a scale error of a third.
    """
    assert scan.poses is not None
    extent = measure_path_extent(convention.world_from_cameras(scan.poses))
    baseline = extent / (median * convention.depth_scale)
    return abs(baseline / scale - baseline) < MIN_BASELINE_RATIO


def _refine_scale(scorer: ConventionScorer, convention: ScanConvention, scale: float) -> float:
    """Refine a depth scale factor: return the weighted mean of the best-scoring factors near `scale`."""
    factors = scale * FINE_FACTORS
    scores = scorer.score([replace(convention, depth_scale=convention.depth_scale * s) for s in factors])
    weights = np.maximum(scores - 0.95 * scores.max(), 0)
    return float(np.average(factors, weights=weights + 1e-12))


def _resolve_scale(
    scan: Scan,
    scorer: ConventionScorer,
    convention: ScanConvention,
    default: ScanConvention,
    ratio: float | None,
    options: ScanOptions,
    median: float,
) -> ScanConvention:
    """Return the convention with its depth or its poses rescaled so they agree, or refuse an unclear scan.

    `ratio` is the factor on the depth of `convention` that makes the frames agree, or None if they already
    do.
    """
    scale = convention.depth_scale * (ratio or 1.0) / default.depth_scale
    stored_m, scaled_m = median * default.depth_scale, median * default.depth_scale * scale
    is_depth_sure = options.depth_unit is not None or default.is_depth_unit_stated
    is_depth_likely = is_depth_sure or _is_within(stored_m, TYPICAL_MEDIAN_DEPTH_M)
    are_poses_unlikely = not _is_within(scaled_m, LIKELY_MEDIAN_DEPTH_M)
    if options.pose_unit is not None or not is_depth_likely:
        scales_poses = False
    elif ratio is None:  # Another common depth unit fits too.
        scales_poses = default.has_arbitrary_scale and (
            is_depth_sure or not _is_within(scaled_m, TYPICAL_MEDIAN_DEPTH_M)
        )
    else:
        scales_poses = default.has_arbitrary_scale or are_poses_unlikely or options.depth_unit is not None
    if scales_poses:
        scale *= _refine_scale(scorer, convention, 1.0) if ratio is None else 1.0
        return replace(convention, depth_scale=default.depth_scale, pose_unit=convention.pose_unit / scale)
    if ratio is None and not (is_depth_likely and are_poses_unlikely and options.pose_unit is None):
        return convention
    advice = _advise_on_scale(scan, replace(convention, depth_scale=default.depth_scale), scale)
    raise InputError(
        f"{scan.path} fits its poses only with its depth times {scale:.3g}. Its median depth is "
        f"{stored_m:.2f} m if the depth is right, and {scaled_m:.2f} m if the poses are. Give {advice}, "
        "or --poses track."
    )


def _advise_on_scale(scan: Scan, convention: ScanConvention, scale: float) -> str:
    depth_unit = scan.stored[0].depth_unit * convention.depth_scale * scale
    return (
        f"--depth-unit (about {depth_unit:.3g}) if the poses are right, "
        f"or --pose-unit (about {convention.pose_unit / scale:.3g}) if the depth is"
    )


def _is_within(value: float, limits: tuple[float, float]) -> bool:
    return limits[0] <= value <= limits[1]


def _get_geometry_key(c: ScanConvention) -> tuple[object, ...]:
    """Return the parts of a convention other than its units."""
    return (c.poses, c.axes, c.hand_eye_inverted, c.hand_eye_ignored, c.image_scale)


def _is_equivalent(convention: ScanConvention, other: ScanConvention) -> bool:
    ours, theirs = (item.depth_scale / item.pose_unit for item in (convention, other))
    return _get_geometry_key(convention) == _get_geometry_key(other) and abs(ours / theirs - 1) < 1e-3
