"""Fit the motor model to logs, keeping what earlier logs determined better."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reconstruct.scene.manifest import Motors, PhysicalValue
from simbridge.randomization.parameters import DOMAIN_PARAMETERS
from simbridge.sysid.actuator_least_squares import SIGNIFICANT_ERROR_RATIO, MotorProblem
from simbridge.sysid.actuator_response import (
    DELAY_INDEX,
    LIMIT_INDICES,
    PARAMETER_NAMES,
)
from simbridge.sysid.estimates import Estimate
from simbridge.sysid.joint_logs import JointLog
from simbridge.sysid.robot_bench import RobotTestbed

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
