"""Settle how a scan is read: as its format says, in the one other way that clearly fits, or not at all."""

from dataclasses import replace
from itertools import product

import numpy as np

from reconstruct.errors import InputError
from reconstruct.pinholes import rescaled
from reconstruct.scans.calibrations import off_centre
from reconstruct.scans.checks import depth_figures, travel
from reconstruct.scans.depth_scale import DEPTH_UNITS, check_depth_unit
from reconstruct.scans.lenses import Optics
from reconstruct.scans.limits import PLAUSIBLE_MEDIAN_DEPTH_M, POSSIBLE_MEDIAN_DEPTH_M
from reconstruct.scans.options import AXES, DIRECT, INVERSE, UNITS, ScanOptions, metres
from reconstruct.scans.readings import Reading
from reconstruct.scans.scan import Scan
from reconstruct.scans.strays import without_repeats, without_strays
from reconstruct.scans.trials import RigTrials, Trials

# Scores, as `Trials` gives them. Three real scans have 0.46 to 0.65, and at most 0.14 with the wrong axes or
# direction. With their poses disturbed by 2 cm and 2 degrees they have 0.11 to 0.24.
FITS_WELL, FITS, MAY_FIT, LEAST = 0.55, 0.3, 0.2, 0.08
FEATURELESS = 0.9  # Frames that agree this well wherever they were taken cannot judge a reading.
# Ratios of two scores' odds.
CLEARLY, LIKELY, SLIGHTLY = 2.0, 1.45, 1.2

FACTORS = 1.04 ** np.array([*range(-120, -12, 3), *range(-12, 12), *range(12, 121, 3)])
FOCAL_FACTORS = FACTORS[(FACTORS > 0.4) & (FACTORS < 2.5)]
SAME_FACTOR = 1.09  # Real scans fit best within 5% of their true scale and focal length.
OFF_CENTRE = 0.1
FINE_FACTORS = 1.005 ** np.arange(-16, 17)
# The poses' scale is suspected if the depth is usual as stored, and would not be likely at that scale.
USUAL_MEDIAN_DEPTH_M, LIKELY_MEDIAN_DEPTH_M = (0.25, 1.5), (0.18, 2.5)
MIN_BASELINE = 0.02  # As a share of depth. A shorter path of the camera says nothing about the unit of depth.
POSE_OFFSETS = (-2, -1, 1, 2)  # In frames.

UNFIT = (
    "Give --poses track to ignore the poses. If you know how they are stored, say so with --poses, --axes, "
    "--pose-unit, --depth-unit and --intrinsics. A quaternion is read as qx qy qz qw unless a header names "
    "its columns."
)


def settled(scan: Scan, usual: Reading, options: ScanOptions) -> Scan:
    """`scan` has its poses as stored, and `usual` is what its format says of them."""
    if (stored := scan.poses) is not None:
        scan = without_repeats(scan, stored)
    if (unit := metres(options.depth_unit)) is not None:
        scan = replace(scan, stored=[replace(frame, depth_unit=unit) for frame in scan.stored])
    usual = replace(
        usual,
        poses=options.poses if options.poses in (DIRECT, INVERSE) else usual.poses,
        axes=options.axes or usual.axes,
        pose_unit=metres(options.pose_unit) or usual.pose_unit,
    )
    median = depth_figures(scan, 5).median
    if (stored := scan.poses) is not None and len(scan) > 1:
        candidates = _candidates(scan, usual, options, median)
        trials = _choose_trials(scan, stored, candidates)
        if not (scan.trusts_pairs or scan.has_few_views) and (
            offset := _find_pose_offset(trials, candidates)
        ):
            scan, stored = _shift_poses(scan, stored, offset)
            trials = Trials(scan, stored)
        reading, warnings = _judge(scan, trials, candidates, options, median)
    else:
        reading, warnings = _unchecked(scan, usual)
    scan = scan.warned(*warnings)
    depth = median * reading.depth_scale
    if not _within(depth, POSSIBLE_MEDIAN_DEPTH_M) and options.depth_unit is None:
        raise InputError(
            f"The median depth in {scan.path} would be {depth:.3g} m, which no depth camera gives. Say what "
            "one step of its depth is with --depth-unit, and if the poses are not in metres give --pose-unit."
        )
    scan = reading.applied_to(scan)
    has_baseline = scan.poses is not None and travel(scan.poses) > MIN_BASELINE * depth
    is_unit_stated = options.depth_unit is not None or usual.is_depth_unit_stated
    are_poses_metric = reading.pose_unit in (usual.pose_unit, *UNITS.values())  # Else the depth scaled them.
    if not ((has_baseline and are_poses_metric) or is_unit_stated or options.has_known_object):
        check_depth_unit(scan)
    return without_strays(scan, depth)


def _find_pose_offset(trials: Trials, readings: list[Reading]) -> int:
    """Return how many frames later each frame's pose is stored, if that clearly fits better. Or return 0."""
    if trials.scores(readings[:1])[0] >= FITS_WELL or (stated := trials.scores(readings).max()) >= FITS_WELL:
        return 0
    shifted = {offset: trials.scores(readings, offset).max() for offset in POSE_OFFSETS}
    best = max(shifted, key=shifted.__getitem__)
    return best if shifted[best] >= FITS and _lead(shifted[best], stated) > CLEARLY else 0


def _shift_poses(scan: Scan, stored: np.ndarray, offset: int) -> tuple[Scan, np.ndarray]:
    poses = {index: stored[index + offset] for index in range(len(scan)) if 0 <= index + offset < len(scan)}
    warning = (
        f"Each frame fits the pose that is stored {abs(offset)} {'after' if offset > 0 else 'before'} its "
        "own, and is given that one. Frames that are then without a pose are left out."
    )
    return scan.posed(poses).warned(warning), np.array(list(poses.values()))


def _within(value: float, limits: tuple[float, float]) -> bool:
    return limits[0] <= value <= limits[1]


def _centring(optics: Optics) -> float:
    """How much larger the images are than those that would have the principal point in their middle."""
    if off_centre(optics.intrinsics(), optics.size) < OFF_CENTRE:
        return 1.0
    ratio = float(np.mean(np.divide(optics.size, 2) / (optics.intrinsics()[:2, 2] + 0.5)))
    return max(round(ratio * 12), 1) / 12  # Halves, thirds and quarters.


def _unchecked(scan: Scan, usual: Reading) -> tuple[Reading, list[str]]:
    """Without poses to compare, only the principal point can tell of a fault."""
    optics = scan.stored[0].depth_optics
    if off_centre(optics.intrinsics(), optics.size) < OFF_CENTRE:
        return usual, []
    scale, problem = _centring(optics), "The principal point is far from the middle of the images"
    if off_centre(rescaled(optics.intrinsics(), scale, scale), optics.size) > OFF_CENTRE / 3:
        return usual, [f"{problem}. Unless they were cropped, check --intrinsics."]
    warning = f"{problem}, so it is read with the intrinsics scaled by {scale:.3g}."
    return replace(usual, image_scale=scale), [warning]


def _candidates(scan: Scan, usual: Reading, options: ScanOptions, median: float) -> list[Reading]:
    """The usual reading comes first. What the user has stated is not varied."""
    frame, mounted = scan.stored[0], not np.array_equal(usual.hand_eye, np.eye(4))
    depth_scales = [u / frame.depth_unit for u in DEPTH_UNITS if options.depth_unit is None]
    depth_scales = [
        s for s in depth_scales if not np.isclose(s, 1) and _within(s * median, PLAUSIBLE_MEDIAN_DEPTH_M)
    ]
    if _within(usual.depth_scale * median, POSSIBLE_MEDIAN_DEPTH_M) or not depth_scales:
        depth_scales.insert(0, usual.depth_scale)
    # Frames show only the ratio of the two units. Of pairs with one ratio, the least unusual is kept.
    by_ratio: dict[float, tuple[float, float]] = {}
    pairs = product(depth_scales, [usual.pose_unit, *(UNITS.values() if options.pose_unit is None else ())])

    def oddness(pair: tuple[float, float]) -> tuple[bool, int]:
        changes = (pair[0] != usual.depth_scale) + (pair[1] != usual.pose_unit)
        return not _within(pair[0] * median, PLAUSIBLE_MEDIAN_DEPTH_M), changes

    for scale, pose_unit in sorted(pairs, key=oddness):
        by_ratio.setdefault(round(float(np.log(scale / pose_unit)), 3), (pose_unit, scale))
    choices = product(
        [usual.poses] if options.poses else (DIRECT, INVERSE),
        [usual.axes] if options.axes else AXES,
        by_ratio.values(),
        (False, True) if mounted else (False,),
        dict.fromkeys((1.0, _centring(frame.depth_optics))),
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


def _choose_trials(scan: Scan, stored: np.ndarray, readings: list[Reading]) -> Trials:
    """A few views that agree under no reading may just be far apart, and see different sides of things."""
    trials = Trials(scan, stored)
    if scan.has_few_views and len(scan.viewpoints) > 1 and trials.scores(readings).max() < FITS:
        return RigTrials(scan, stored)
    return trials


def _judge(
    scan: Scan, trials: Trials, readings: list[Reading], options: ScanOptions, median: float
) -> tuple[Reading, list[str]]:
    """The reading to take, and warnings. Refuses a scan that no one reading clearly fits."""
    usual, scores = readings[0], _scores(trials, readings, readings[0])
    blind = scores[0] > FITS and trials.unmoved_score() >= max(scores.max(), FEATURELESS)
    best = _likeliest(readings, scores, blind=blind)
    reading, score, warnings = readings[best], scores[best], list[str]()
    changed = not _is_twin(reading, usual)
    turned = np.array([_geometry(other) != _geometry(reading) for other in readings])
    if changed:
        _refuse_a_tie(scan, readings, scores, turned)
    if not blind:
        ratio, warnings = _check_scale_and_focus(scan, trials, reading, options, changed=changed)
        if ratio is not None or (changed and reading.depth_scale != usual.depth_scale):
            reading = _settle_scale(scan, trials, reading, usual, ratio, options, median)
            changed = not _is_twin(reading, usual)
        if ratio is not None:
            score = trials.scores([reading])[0]
    if reading != usual:
        why = (
            f"That way its frames agree at {score:.0%} of the points tried, and as stored at {scores[0]:.0%}."
            if changed
            else "Its depth would otherwise be unlikely for a workspace."
        )
        flags = reading.flags_from(usual, scan.stored[0].depth_unit)
        warnings.insert(0, f"The scan is read with {flags}. {why}")
    stands_out = score > LEAST and _lead(score, scores[turned].max(initial=0)) > CLEARLY
    if score < MAY_FIT and not stands_out:
        warnings.append(_poor_fit(scan, score, options))
    return reading, warnings


def _likeliest(readings: list[Reading], scores: np.ndarray, *, blind: bool) -> int:
    """The index of the best if that is clearly better than the usual one, which is first."""
    best = int(scores.argmax())
    if blind or scores[best] < FITS or _lead(scores[best], scores[0]) < CLEARLY:
        # The usual reading may have a twin in other units, which fits as well and has a likelier depth.
        return max(index for index, reading in enumerate(readings) if _is_twin(reading, readings[0]))
    return best


def _refuse_a_tie(scan: Scan, readings: list[Reading], scores: np.ndarray, turned: np.ndarray) -> None:
    """`turned` marks the readings that differ from the best in more than their units."""
    rivals = np.where(turned, CLEARLY**0.5, SLIGHTLY) > _lead(scores.max(), scores)
    if rivals.sum() > 1:
        ranked = (readings[index] for index in np.argsort(-scores * rivals)[:2])
        ways = " and with ".join(other.flags_from(readings[0], scan.stored[0].depth_unit) for other in ranked)
        raise InputError(
            f"The frames of {scan.path} disagree as stored. They agree with {ways}. Give the right one."
        )


def _poor_fit(scan: Scan, score: float, options: ScanOptions) -> str:
    """A warning if the user has said how the poses are stored, and else a refusal."""
    problem = (
        f"agree at only {score:.0%} of the points tried, and no other reading of the poses clearly fits."
    )
    if options.poses is None and options.axes is None:
        raise InputError(f"The frames of {scan.path} {problem} {UNFIT}")
    return f"The frames {problem}"


def _check_scale_and_focus(
    scan: Scan, trials: Trials, reading: Reading, options: ScanOptions, *, changed: bool
) -> tuple[float | None, list[str]]:
    """Return the factor by which depth is clearly too small for the poses, if it is, and warnings.

    Refuses a scan whose frames clearly need another focal length.
    """
    tried = [(factor, 1.0) for factor in FACTORS] + [(1.0, factor) for factor in FOCAL_FACTORS]
    scores = _scores(
        trials,
        [replace(reading, depth_scale=reading.depth_scale * s, focal_scale=f) for s, f in tried],
        reading,
    )
    (scale, focal), best = tried[scores.argmax()], scores.max()
    lead = _lead(best, scores[tried.index((1.0, 1.0))])
    if focal < 1 and best < FITS_WELL:  # A shorter lens also flatters rough poses.
        lead **= 0.5
    if best < FITS or lead < SLIGHTLY or 1 / SAME_FACTOR < scale * focal < SAME_FACTOR:
        return None, []
    frame = scan.stored[0]
    if focal == 1:
        scale = _refine_scale(trials, reading, scale)
        stated = options.depth_unit is not None and options.pose_unit is not None
        if not stated and (lead >= LIKELY or changed):
            return scale, []
        finding, fix = f"its depth times {scale:.2f}", _advise_on_scale(scan, reading, scale)
    else:
        stated = options.intrinsics is not None or options.depth_intrinsics is not None
        finding = f"a focal length {focal:.2f} times the one given"
        fx = focal * reading.image_scale * frame.color_optics.focal_and_centre[0]
        depth_fx = focal * reading.image_scale * frame.depth_optics.focal_and_centre[0]
        fix = f"--intrinsics (fx is about {fx:.0f}), or for depth alone --depth-intrinsics ({depth_fx:.0f})"
    if stated or (lead < LIKELY and not changed):
        return None, [f"The scan fits its poses better with {finding}. Check {fix}."]
    raise InputError(f"{scan.path} fits its poses only with {finding}. Give {fix}, or --poses track.")


def _refine_scale(trials: Trials, reading: Reading, scale: float) -> float:
    """Return the middle of the scales near `scale` that score about as well as the best."""
    factors = scale * FINE_FACTORS
    scores = trials.scores([replace(reading, depth_scale=reading.depth_scale * factor) for factor in factors])
    weights = np.maximum(scores - 0.95 * scores.max(), 0)
    return float(np.average(factors, weights=weights + 1e-12))


def _settle_scale(
    scan: Scan,
    trials: Trials,
    reading: Reading,
    usual: Reading,
    ratio: float | None,
    options: ScanOptions,
    median: float,
) -> Reading:
    """Decide whether the depth or the poses are to be scaled, since the frames show only their ratio.

    The frames agree under `reading` with its depth multiplied by `ratio`, or as it is if that is None.
    """
    scale = reading.depth_scale * (ratio or 1.0) / usual.depth_scale
    kept, scaled = median * usual.depth_scale, median * usual.depth_scale * scale
    is_depth_sure = options.depth_unit is not None or usual.is_depth_unit_stated
    is_depth_likely = is_depth_sure or _within(kept, USUAL_MEDIAN_DEPTH_M)
    are_poses_unlikely = not _within(scaled, LIKELY_MEDIAN_DEPTH_M)
    if options.pose_unit is not None or not is_depth_likely:
        scales_poses = False
    elif ratio is None:  # Another usual unit of depth fits too.
        scales_poses = usual.has_arbitrary_scale and (
            is_depth_sure or not _within(scaled, USUAL_MEDIAN_DEPTH_M)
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


def _advise_on_scale(scan: Scan, reading: Reading, scale: float) -> str:
    depth_unit = scan.stored[0].depth_unit * reading.depth_scale * scale
    return (
        f"--depth-unit (about {depth_unit:.3g}) if the poses are right, "
        f"or --pose-unit (about {reading.pose_unit / scale:.3g}) if the depth is"
    )


def _scores(trials: Trials, readings: list[Reading], usual: Reading) -> np.ndarray:
    """On a bare table, frames agree best if the camera is said to stand still. So a reading that shortens
    its path gets 0, unless it beats the one with no path at all."""
    stills = list(dict.fromkeys(_standing_still(reading) for reading in readings))
    scores, floors = trials.scores(readings), dict(zip(stills, trials.scores(stills), strict=True))
    shorter = np.array(
        [r.pose_unit / r.depth_scale < 0.99 * usual.pose_unit / usual.depth_scale for r in readings]
    )
    leads = _lead(scores, np.array([floors[_standing_still(reading)] for reading in readings]))
    return np.where(shorter & (leads < SLIGHTLY), 0, scores)


def _standing_still(reading: Reading) -> Reading:
    return replace(reading, pose_unit=0.0, depth_scale=1.0, focal_scale=1.0)


def _geometry(reading: Reading) -> tuple[object, ...]:
    return (
        reading.poses,
        reading.axes,
        reading.hand_eye_inverted,
        reading.hand_eye_ignored,
        reading.image_scale,
    )


def _is_twin(reading: Reading, other: Reading) -> bool:
    ours, theirs = (each.depth_scale / each.pose_unit for each in (reading, other))
    return _geometry(reading) == _geometry(other) and abs(ours / theirs - 1) < 1e-3


def _lead(score: float | np.ndarray, others: np.ndarray) -> np.ndarray:
    """The ratio of the odds. The margin keeps two nearly perfect scores, or two hopeless ones, level."""
    return (score + 0.01) / (1.05 - score) * (1.05 - others) / (others + 0.01)
