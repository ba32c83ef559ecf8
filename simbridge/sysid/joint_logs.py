"""Logs of what a robot's joints were told and what they did."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.units import METERS_PER_UNIT, RADIANS_PER_UNIT
from reconstruct.runtime.progress import report_if_slow
from simbridge.robots.kinematics import MAX_LIMIT_EXCESS_RAD, Kinematics
from simbridge.sysid.log_samples import MAX_OUTLIER_SHARE, LogSamples, find_column, find_time_column
from simbridge.tables.grids import list_headings
from simbridge.tables.rows import TableLayout, join_first, read_rows, to_column_name

logger = logging.getLogger(__name__)

JOINT_LOG_LAYOUT = TableLayout(
    "t in seconds, and for each joint cmd_<joint>, its goal, and q_<joint>, its measured angle",
    "t and cmd_<joint>",
    lambda columns: bool(find_time_column(columns)) and any(c.startswith("cmd_") for c in columns),
    keeps_overfull_rows=True,
)

MAX_LOG_RATE_HZ = 240.0  # A faster log is thinned to this.
MAX_PAUSE_S = 0.5  # After a longer pause, a log is taken to begin again.
MIN_JOINT_LOG_S = 1.0


@dataclass(frozen=True)
class JointLog:
    """At an even rate, as (steps, joints). A row's command was sent when its angles were read."""

    rate: float
    commands: np.ndarray
    angles: np.ndarray
    logged: np.ndarray  # Which joints the file has. The others are taken to be at rest.

    def crop(self, steps: slice) -> Self:
        return type(self)(self.rate, self.commands[steps], self.angles[steps], self.logged)


def read_joint_logs(path: Path, kinematics: Kinematics, degrees: bool = False) -> list[JointLog]:
    """One for each stretch without a pause. Bad rows are skipped, and counted in a warning."""
    rows, names = read_rows(path, JOINT_LOG_LAYOUT), list(map(to_column_name, kinematics.names))
    columns = {
        f"{prefix}_{name}": match
        for name, joint in zip(names, kinematics.joints, strict=True)
        for prefix in ("cmd", "q")
        if (match := find_column(rows[0].cells, f"{prefix}_{name}", _get_joint_units(joint.kind)))
    }
    logged = np.array([f"cmd_{name}" in columns and f"q_{name}" in columns for name in names])
    if not logged.any():
        found = list_headings([list(rows[0].headings.values())])
        raise InputError(
            f"{path} has cmd_ and q_ columns for none of the robot's joints, which are "
            f"{', '.join(kinematics.names)}. Its columns are {found}. "
            "Rename them, or give the scene its robot with `simbridge edit`."
        )
    _warn_of_missing_joints(path, columns, names)
    samples, both = LogSamples(rows), np.tile(kinematics.rest, (2, len(rows), 1))
    with report_if_slow(f"Checking {path}"):
        for (side, prefix), index in product(enumerate(("cmd", "q")), np.flatnonzero(logged)):
            joint, (column, unit) = kinematics.joints[index], columns[f"{prefix}_{names[index]}"]
            default_unit = np.pi / 180 if degrees and joint.kind != "prismatic" else 1.0
            values = samples.read_numbers(column) * (unit or default_unit)
            outside = (values < joint.low - MAX_LIMIT_EXCESS_RAD) | (
                values > joint.high + MAX_LIMIT_EXCESS_RAD
            )
            fix = f"The joint's range is {joint.low:.3g} to {joint.high:.3g}. Give radians, or add --degrees."
            samples.skip(outside, "beyond a joint's range", column, fix, MAX_OUTLIER_SHARE)
            both[side, :, index] = values
        times = samples.read_times([np.arange(len(rows))])
    samples.report(path)
    good = np.flatnonzero(samples.is_good)
    logs, short = [], []
    for stretch in (
        np.split(good, np.flatnonzero(np.diff(times[good]) > MAX_PAUSE_S) + 1) if len(good) else []
    ):
        if np.ptp(times[stretch]) >= MIN_JOINT_LOG_S:
            since_start = times[stretch] - times[stretch[0]]
            logs.append(JointLog(*_resample_evenly(since_start, *both[:, stretch]), logged))
        else:
            short.append(f"{np.ptp(times[stretch]):.2f} s from {rows[stretch[0]].place}")
    if not logs:
        raise InputError(
            f"{path} has no stretch of {MIN_JOINT_LOG_S:g} s without a pause. Give t in seconds."
        )
    if short:
        logger.warning(
            "Left out for lasting under %g s between pauses: %s.", MIN_JOINT_LOG_S, join_first(short)
        )
    return logs


def _get_joint_units(joint_kind: str) -> dict[str, float]:
    return METERS_PER_UNIT if joint_kind == "prismatic" else RADIANS_PER_UNIT


def _warn_of_missing_joints(path: Path, columns: Collection[str], joints: Sequence[str]) -> None:
    """A joint that is left out is taken to be at rest, which also changes the loads on the others."""
    pairs = [(f"cmd_{joint}", f"q_{joint}") for joint in joints]
    halves = [
        f"{one} but no {other}"
        for pair in pairs
        for one, other in (pair, pair[::-1])
        if one in columns and other not in columns
    ]
    if halves:
        logger.warning(
            "%s has %s. Such a joint is not fitted, and is taken to be at rest. Check the columns' names.",
            path,
            join_first(halves),
        )
    absent = [joint for joint, pair in zip(joints, pairs, strict=True) if not {*pair} & {*columns}]
    if absent:
        logger.warning(
            "%s has no columns for these joints, so they are taken to be at rest: %s.",
            path,
            join_first(absent),
        )


def _resample_evenly(
    times: np.ndarray, commands: np.ndarray, angles: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    steps = np.diff(times)
    rate = min(MAX_LOG_RATE_HZ, 1 / float(steps[steps < 1.5 * np.median(steps)].mean()))
    even = times[0] + np.arange(int(np.ptp(times) * rate + 1e-6) + 1) / rate
    # A command holds until the next. The allowance keeps a clock's jitter from making it a step late.
    held = np.searchsorted(times, even + 0.5 * min(1 / rate, np.median(steps)), side="right") - 1
    return rate, commands[held], np.column_stack([np.interp(even, times, column) for column in angles.T])
