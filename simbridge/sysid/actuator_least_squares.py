"""Least squares on the angles of short stretches of logs, each run open loop, and its uncertainties."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse
from scipy.optimize import least_squares
from scipy.special import stdtrit

from simbridge.core.proportions import TAIL_PROBABILITY
from simbridge.randomization.parameters import DOMAIN_PARAMETERS
from simbridge.sysid.actuator_response import (
    DELAY_INDEX,
    LIMIT_INDICES,
    MAX_DELAY_S,
    PARAMETER_NAMES,
    MotionWindows,
    compute_parameter_scales,
    compute_sensitivities,
    count_lead_steps,
    limit_command_speed,
    simulate_response,
)
from simbridge.sysid.joint_logs import JointLog
from simbridge.sysid.robot_bench import RobotTestbed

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
