"""Least squares on the angles of short stretches of logs, each run open loop, and its uncertainties."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse
from scipy.optimize import least_squares
from scipy.special import stdtrit

from reconstruct.scene.manifest import Motors, PhysicalValue
from simbridge.core.proportions import TAIL_PROBABILITY
from simbridge.randomization.parameters import DOMAIN_PARAMETERS
from simbridge.sysid.actuator_model import (
    DELAY_INDEX,
    LIMIT_INDICES,
    MAX_DELAY_S,
    PARAMETER_NAMES,
    MotionWindows,
    RobotTestbed,
    compute_parameter_scales,
    compute_sensitivities,
    count_lead_steps,
    limit_command_speed,
    simulate_response,
)
from simbridge.sysid.logs import JointLog
from simbridge.sysid.validation import Estimate

WINDOW_S = 3.0
MAX_WINDOWS = 240  # Of one rate. More add time and little else.
MAX_EVALUATIONS = 30
FINITE_DIFFERENCE_STEP = 0.002

# A real robot's errors are alike for about this long, so more samples in it are no more evidence.
CORRELATION_TIME_S = 0.3
NOISE_FLOOR_RAD = 1e-4
MAX_WINDOW_GROUPS = 12  # Of neighbouring stretches, whose disagreement gives the uncertainty.
OUTLIER_ERROR_RATIO = 2.0  # A stretch with this many times the usual error counts half.

# Joints that are rated alike are taken to have these nearly alike, within this share of the typical size.
# Logs with little change of load fit as well either way, but only so do the values hold at other loads.
SHARED_PARAMETERS, SHARED_PARAMETER_SPREAD = ("friction_rad", "friction_rad_per_nm", "droop_rad_per_nm"), 0.2

MAX_DEVIATION_SHARE = 0.3  # A deviation of this share of a value, or of its typical size if that is more.
# The same for half a value's 95% interval, which a short log widens by much more than its deviation.
MAX_HALF_WIDTH_SHARE = 0.85
# The noise is estimated from every sample, so it has more degrees of freedom than a short log has groups.
MIN_NOISE_DEGREES_OF_FREEDOM = 4
SIGNIFICANT_ERROR_RATIO = (
    1.05  # A limit is kept only if its joint's squared error is this much larger without it.
)


class MotorProblem:
    """The unknowns are the values in units of their typical sizes, with one delay for all joints."""

    def __init__(self, rig: RobotTestbed, logs: Sequence[JointLog]) -> None:
        by_shape = defaultdict(list)
        for log in logs:
            by_shape[float(f"{log.rate:.3g}"), min(len(log.angles), round(WINDOW_S * log.rate))].append(log)
        self._parts = [_cut_windows(rig, alike, steps) for (_, steps), alike in by_shape.items()]
        self.logged = np.any([log.logged for log in logs], axis=0)
        self.sizes = compute_parameter_scales(
            np.max([np.abs(part.loads).max(axis=(0, 1)) for part, _, _ in self._parts], axis=0)
        )
        self._index = np.arange(self.sizes.size).reshape(self.sizes.shape)
        self._index[:, DELAY_INDEX] = 0
        self._seconds = sum(angles[..., 0].size / part.rate for part, angles, _ in self._parts)
        count = sum(angles.shape[1] for _, angles, _ in self._parts)
        self.groups = min(MAX_WINDOW_GROUPS, count)
        self._group_of = np.arange(count) * self.groups // count
        self._kinship = _build_similarity_prior(rig, self.sizes, self.logged)
        self._logs, self._noise = logs, np.ones(len(self.sizes))

    def guess_initial_values(self) -> np.ndarray:
        """The best of a few delays and lags, with limits just inside what was seen, so that they can move."""
        guess = np.zeros_like(self.sizes)
        guess[:, [PARAMETER_NAMES.index("settle_s"), PARAMETER_NAMES.index("friction_rad")]] = 0.01, 0.001
        tried = np.repeat(guess[None], 20, axis=0)
        tried[..., :2] = np.array([*product((0.005, 0.03, 0.08, 0.16, 0.3), (0.005, 0.03, 0.08, 0.2))])[
            :, None
        ]
        guess = tried[self.compute_squared_errors(tried).sum(-1).argmin()]
        for order, column in enumerate(LIMIT_INDICES, start=1):
            span = [max(1, round(0.04 * log.rate)) for log in self._logs]  # Over which noise does not matter.
            rates = [
                np.diff(log.angles[::n], order, axis=0) * (log.rate / n) ** order
                for log, n in zip(self._logs, span, strict=True)
            ]
            guess[:, column] = np.maximum(np.quantile(np.abs(np.concatenate(rates)), 0.995, axis=0), 0.05)
        return np.asarray(guess)

    def compute_squared_errors(self, values: np.ndarray) -> np.ndarray:
        """(sets, joints): their means."""
        totals = sum(
            (((simulate_response(part, values) - angles[:, None]) * weights) ** 2).sum(axis=(0, 2))
            for part, angles, weights in self._parts
        )
        return np.asarray(totals * CORRELATION_TIME_S / self._seconds)

    def fits_as_well(
        self, one: np.ndarray, other: np.ndarray, slack: float = SIGNIFICANT_ERROR_RATIO
    ) -> np.ndarray:
        """For each joint, whether `one` fits about as well as `other`, or better."""
        errors = self.compute_squared_errors(np.stack([one, other]))
        return np.asarray(errors[0] < slack * errors[1] + NOISE_FLOOR_RAD**2)

    def compute_peak_speeds(self, values: np.ndarray) -> np.ndarray:
        """Of each joint, as the model moves it."""
        peaks = [
            np.abs(np.diff(simulate_response(part, values[None]), axis=0)).max(axis=(0, 1, 2)) * part.rate
            for part, _, _ in self._parts
        ]
        return np.asarray(np.max(peaks, axis=0))

    def downweight_outliers(self, values: np.ndarray) -> None:
        """Stretches that fit far worse than most count for less. The arm may have touched something."""
        errors = [
            ((simulate_response(part, values[None])[:, 0] - angles) ** 2).mean(0)
            for part, angles, _ in self._parts
        ]
        usual = np.quantile(np.concatenate(errors), 0.75, axis=0) + NOISE_FLOOR_RAD**2
        self._parts = [
            (part, angles, weights / np.sqrt(1 + own / (OUTLIER_ERROR_RATIO**2 * usual)))
            for (part, angles, weights), own in zip(self._parts, errors, strict=True)
        ]

    def solve(self, values: np.ndarray, fixed: np.ndarray | bool = False) -> np.ndarray:
        """Limits at 0 stay there. A weak pull towards a flawless motor settles what the logs leave open."""
        self._noise = np.sqrt(self.compute_squared_errors(values[None])[0]) + NOISE_FLOOR_RAD
        is_limit = np.isin(np.arange(len(PARAMETER_NAMES)), LIMIT_INDICES)
        free = np.unique(self._index[~(is_limit & (values == 0) | fixed)])
        if not len(free):
            return values
        start = (values / self.sizes).ravel()
        centre = (start.reshape(values.shape) * is_limit).ravel()[free]
        bounds = np.array([DOMAIN_PARAMETERS[name].bounds for name in PARAMETER_NAMES], float)
        bounds[DELAY_INDEX, 1], bounds[LIMIT_INDICES, 0] = MAX_DELAY_S * 0.99, 0.01
        low, high = ((end / self.sizes).ravel()[free] for end in bounds.T)

        def spread(unknowns: np.ndarray) -> np.ndarray:
            flat = start.copy()
            flat[free] = unknowns
            return np.asarray(flat[self._index] * self.sizes)

        priors = sparse.vstack([sparse.eye(len(free)), self._kinship[:, free]])
        wanted = np.append(centre, -self._kinship @ np.where(np.isin(np.arange(len(start)), free), 0, start))
        found = least_squares(
            lambda unknowns: np.append(self._compute_residuals(spread(unknowns)), priors @ unknowns - wanted),
            np.clip(start[free], low, high),
            lambda unknowns: sparse.vstack([self._compute_jacobian(spread(unknowns))[:, free], priors]),
            (low, high),
            x_scale="jac",
            ftol=1e-4,
            max_nfev=MAX_EVALUATIONS,
        )
        return spread(found.x)

    def compute_half_widths(self, values: np.ndarray) -> np.ndarray:
        """Half those of the 95% intervals. They are infinite where the logs do not determine the value."""
        at_worst, of_noise, disagreement = self._estimate_deviations(values)
        scales = np.maximum(self.sizes, np.abs(values))
        freedom = max(self.groups - 1, 1)
        # One group cannot disagree with another, so nothing would check the noise's narrower interval.
        noise_freedom = max(freedom, MIN_NOISE_DEGREES_OF_FREEDOM) if self.groups > 1 else freedom
        noise_factor, factor = stdtrit([noise_freedom, freedom], 1 - TAIL_PROBABILITY)
        widths = np.maximum(noise_factor * of_noise, factor * disagreement) * self.sizes
        known = np.maximum(at_worst, disagreement) * self.sizes < MAX_DEVIATION_SHARE * scales
        return np.where(known & (widths < MAX_HALF_WIDTH_SHARE * scales), widths, np.inf)

    def _estimate_deviations(self, values: np.ndarray) -> np.ndarray:
        """(3, joints, values), in typical sizes.

        From errors that last `CORRELATION_TIME_S`, from errors that last as these do, and from how the stretches
        disagree. Encoder noise does not last at all, so the first would be four times too large for it.
        """
        self._noise = np.sqrt(self.compute_squared_errors(values[None])[0]) + NOISE_FLOOR_RAD
        jacobian, residuals = self._compute_jacobian(values), self._compute_residuals(values)
        covariance = np.linalg.inv((jacobian.T @ jacobian).toarray() + np.eye(self.sizes.size))
        groups, lasting, first = [], [], 0
        each = np.split(residuals, np.cumsum([angles.size for _, angles, _ in self._parts])[:-1])
        for (part, angles, _), errors in zip(self._parts, each, strict=True):
            shares = _measure_correlated_share(
                errors.reshape(angles.shape), round(CORRELATION_TIME_S * part.rate)
            )
            lasting.append(np.broadcast_to(shares, angles.shape).ravel())
            own = self._group_of[first : first + angles.shape[1], None]
            groups.append(np.broadcast_to(own, angles.shape).ravel())
            first += angles.shape[1]
        group_of = np.concatenate(groups)
        pulls = np.array([jacobian.T @ (residuals * (group_of == group)) for group in range(self.groups)])
        disagreement = ((pulls @ covariance) ** 2).sum(0) * self.groups / max(self.groups - 1, 1)
        spread = (jacobian.T @ jacobian.multiply(np.concatenate(lasting)[:, None])).toarray()
        of_noise = covariance @ (spread + np.eye(self.sizes.size)) @ covariance
        return np.asarray(np.sqrt([np.diag(covariance), np.diag(of_noise), disagreement])[:, self._index])

    def _compute_residuals(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [
                ((simulate_response(part, values[None])[:, 0] - angles) * weights / self._noise).ravel()
                for part, angles, weights in self._parts
            ]
        )

    def _compute_jacobian(self, values: np.ndarray) -> sparse.csr_array:
        slopes = []
        for part, _, weights in self._parts:
            own = np.moveaxis(compute_sensitivities(part, values, self.sizes, FINITE_DIFFERENCE_STEP), 1, -1)
            own[..., LIMIT_INDICES] *= (
                values[:, LIMIT_INDICES] > 0
            )  # Or a step would make no limit a very low one.
            slopes.append((own * (weights / self._noise)[..., None]).reshape(-1, *self.sizes.shape))
        data = np.concatenate(slopes)
        columns = np.broadcast_to(self._index, data.shape).ravel()
        starts = np.arange(0, data.size + 1, len(PARAMETER_NAMES))
        return sparse.csr_array((data.ravel(), columns, starts), (len(starts) - 1, self.sizes.size))


def _measure_correlated_share(errors: np.ndarray, steps: int) -> np.ndarray:
    """For each joint, the share of its errors' variance that is left in their means over `steps`."""
    means = sliding_window_view(errors, min(max(steps, 1), len(errors)), axis=0).mean(-1)
    return np.asarray(((means**2).mean((0, 1)) + 1e-12) / ((errors**2).mean((0, 1)) + 1e-12))


def _build_similarity_prior(rig: RobotTestbed, sizes: np.ndarray, logged: np.ndarray) -> np.ndarray:
    """Takes the unknowns to each `SHARED_PARAMETERS` value's distance from the mean of the joints rated alike."""
    ratings = np.array([(joint.max_effort, joint.max_speed) for joint in rig.kinematics.joints])
    rows = []
    for joint, column in product(np.flatnonzero(logged), map(PARAMETER_NAMES.index, SHARED_PARAMETERS)):
        kin = (ratings == ratings[joint]).all(axis=1) & logged
        row = np.zeros_like(sizes)
        row[:, column] = (np.arange(len(kin)) == joint) - kin / kin.sum()
        rows.append((row * sizes).ravel() / (SHARED_PARAMETER_SPREAD * sizes[kin, column].min()))
    return np.array(rows)


def _cut_windows(
    rig: RobotTestbed, logs: Sequence[JointLog], steps: int
) -> tuple[MotionWindows, np.ndarray, np.ndarray]:
    """Stretches of logs that have one rate, their measured angles, and each joint's weight in each."""
    rate = logs[0].rate
    lead, pieces = count_lead_steps(rate), []
    for log in logs:
        path = limit_command_speed(
            log.commands.clip(rig.kinematics.low, rig.kinematics.high), log.angles[0], rig.max_speeds, rate
        )
        path, speeds = np.pad(path, ((lead, 0), (0, 0)), "edge"), np.gradient(log.angles, axis=0) * rate
        speeds[0] = 0
        for first in np.linspace(0, len(log.angles) - steps, round(len(log.angles) / steps)).astype(int):
            stretch = path[first : first + lead + steps], log.angles[first : first + steps]
            pieces.append((*stretch, speeds[first], log.logged))
    kept = np.unique(np.linspace(0, len(pieces) - 1, MAX_WINDOWS).round().astype(int))
    paths, angles, speeds, logged = (
        np.array(field) for field in zip(*(pieces[i] for i in kept), strict=True)
    )
    paths, angles = (np.ascontiguousarray(array.swapaxes(0, 1)) for array in (paths, angles))
    stretches = MotionWindows(rate, paths, rig.compute_gravity_torques(angles), angles[0], speeds)
    return stretches, angles, logged / np.sqrt(CORRELATION_TIME_S * rate)


MIN_COMMAND_TRAVEL_RAD = 0.005  # A joint whose goal stays within this was not moved.
CONTRADICTION_ERROR_RATIO = (
    2.0  # Earlier values that leave this many times a joint's squared error no longer hold.
)
# A top speed is believed only if the joint would go this many times as fast without it. One just above the
# goals' own speed often fits a little better, by trimming overshoot, and would slow every faster motion.
MIN_UNLIMITED_SPEED_RATIO = 1.15
NEGLIGIBLE_ERROR_RAD = 0.001  # What leaving out a joint's undetermined values may add to its error.
LAG_INDEX, TOP_SPEED_INDEX = PARAMETER_NAMES.index("lag_s"), PARAMETER_NAMES.index("top_speed_rad_s")


@dataclass(frozen=True)
class MotorFit:
    delay: Estimate
    joints: dict[str, dict[str, Estimate]]  # A limit that the logs never met is 0, and undetermined.
    kept: list[str]  # The keys of earlier values that these logs did not improve on.
    idle: list[str]  # Joints of which the logs show nothing new. Theirs are the earlier values, or else 0.
    # The keys of values that the logs determine only together, such as friction and its growth with a load
    # that hardly varies. Each has no interval, but the joint fits clearly worse without it.
    combined: list[str]

    def by_key(self) -> dict[str, Estimate]:
        return {DOMAIN_PARAMETERS["delay_s"].key(""): self.delay} | {
            DOMAIN_PARAMETERS[name].key(joint): estimate
            for joint, own in self.joints.items()
            for name, estimate in own.items()
        }


def fit_motors(rig: RobotTestbed, logs: Sequence[JointLog], earlier: Motors | None = None) -> MotorFit:
    """An `earlier` identified value stays, unless the logs determine it better or contradict it."""
    problem, names = MotorProblem(rig, logs), rig.kinematics.names
    values = problem.solve(problem.guess_initial_values())
    problem.downweight_outliers(values)
    values = problem.solve(values)
    for column in LIMIT_INDICES:
        without = values.copy()
        without[:, column] = 0
        needless = problem.fits_as_well(without, values)
        if column == TOP_SPEED_INDEX:
            needless |= problem.compute_peak_speeds(without) < MIN_UNLIMITED_SPEED_RATIO * values[:, column]
        values = np.where(needless[:, None], without, values)
    values = problem.solve(values)
    widths = problem.compute_half_widths(values)

    old, old_widths = _motors_to_arrays(earlier, names)
    known = np.isfinite(old_widths)
    moved = np.any([np.ptp(log.commands, axis=0) > MIN_COMMAND_TRAVEL_RAD for log in logs], axis=0)
    idle = ~moved | (known[:, LAG_INDEX] & np.isinf(widths[:, LAG_INDEX]))
    kept = known & (old_widths < widths) & (np.abs(values - old) <= np.hypot(old_widths, widths))
    for column in (
        LIMIT_INDICES if known[:, LIMIT_INDICES].any() else ()
    ):  # Or the joint has now gone beyond it.
        limited = values.copy()
        limited[:, column] = old[:, column]
        kept[:, column] &= problem.fits_as_well(limited, values)
    resting = idle[:, None] & (np.arange(len(PARAMETER_NAMES)) != DELAY_INDEX)
    surprises = np.abs(values - old) / np.hypot(old_widths, widths)
    values, fixed = _reconcile_with_earlier(
        problem, np.where(resting, old, values), old, kept & ~resting, resting, surprises
    )
    widths = np.where(fixed, old_widths, widths)

    def estimate(joint: int, column: int) -> Estimate:
        width = float(widths[joint, column])
        return Estimate(float(values[joint, column]), width if np.isfinite(width) else None)

    joints = {
        name: {
            setting: estimate(joint, column)
            for column, setting in enumerate(PARAMETER_NAMES)
            if column != DELAY_INDEX
        }
        for joint, name in enumerate(names)
        if problem.logged[joint] or known[joint, LAG_INDEX]
    }
    combined = _find_combined(problem, values, np.isinf(widths) & ~fixed, np.where(known, 0, old))

    def list_keys(chosen: np.ndarray) -> list[str]:
        keys = [
            DOMAIN_PARAMETERS[PARAMETER_NAMES[column]].key("" if column == DELAY_INDEX else names[joint])
            for joint, column in np.argwhere(chosen)
        ]
        return list(dict.fromkeys(keys))

    idle_names = [names[joint] for joint in np.flatnonzero(idle)]
    return MotorFit(
        estimate(0, DELAY_INDEX), joints, list_keys(fixed & known), idle_names, list_keys(combined)
    )


def _find_combined(
    problem: MotorProblem, values: np.ndarray, is_open: np.ndarray, defaults: np.ndarray
) -> np.ndarray:
    """Which of the values without an interval cannot go back to their defaults at a negligible cost.

    They are tried all at once, since they may cancel each other, and then one by one.
    """
    allowed = (
        SIGNIFICANT_ERROR_RATIO * problem.compute_squared_errors(values[None])[0] + NEGLIGIBLE_ERROR_RAD**2
    )
    needed = is_open & (values != defaults)
    is_delay = np.arange(len(PARAMETER_NAMES)) == DELAY_INDEX
    for columns in (np.ones_like(is_delay), ~is_delay, *np.eye(len(PARAMETER_NAMES), dtype=bool)[::-1]):
        tried = needed & columns
        if tried.any():
            fits = problem.compute_squared_errors(np.where(tried, defaults, values)[None])[0] <= allowed
            if tried[:, DELAY_INDEX].any():  # All joints share the delay.
                fits[:] = fits.all()
            dropped = tried & fits[:, None]
            values, needed = np.where(dropped, defaults, values), needed & ~dropped
    return np.asarray(needed)


def _reconcile_with_earlier(
    problem: MotorProblem,
    fitted: np.ndarray,
    old: np.ndarray,
    kept: np.ndarray,
    resting: np.ndarray,
    surprises: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The values with the `kept` ones as they were and the rest fitted to suit, and which stay as they were.

    Values make up for each other, so a short log can allow each old one and yet rule them out together.
    Those that it finds most surprising are then given up, until the joints fit again.
    """
    moving, kept = ~resting.any(axis=1), kept.copy()
    while kept[moving].any():
        values = problem.solve(np.where(kept, old, fitted), kept | resting)
        spoilt = moving & kept.any(axis=1) & ~problem.fits_as_well(values, fitted, CONTRADICTION_ERROR_RATIO)
        if not spoilt.any():
            return values, kept | resting
        columns = np.where(kept, surprises, -1)[spoilt].argmax(axis=1)
        if DELAY_INDEX in columns:  # It is every joint's, so the others may fit again without it.
            kept[:, DELAY_INDEX] = False
        else:
            kept[np.flatnonzero(spoilt), columns] = False
    return fitted, resting


def _motors_to_arrays(motors: Motors | None, joints: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """(joints, values), and their uncertainties, which are infinite for those that are assumed."""
    unknown = PhysicalValue[float](value=0.0)
    rows = [{"delay_s": motors.delay_s} | motors.joints.get(joint, {}) if motors else {} for joint in joints]
    held = [[row.get(name, unknown) for name in PARAMETER_NAMES] for row in rows]
    widths = [
        [np.inf if each.source == "assumed" else each.uncertainty or 0.0 for each in row] for row in held
    ]
    return np.array([[each.value for each in row] for row in held]), np.array(widths)
