"""Logs of an object that was slid, dropped or tossed onto a level surface, and then left alone."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.errors import InputError
from reconstruct.core.units import METERS_PER_UNIT, RADIANS_PER_UNIT
from reconstruct.physics.settling import GRAVITY_M_S2
from simbridge.sysid.log_samples import LogSamples, find_column, find_time_column
from simbridge.tables.rows import Row, TableLayout, join_first, read_rows

logger = logging.getLogger(__name__)

RUN_COLUMNS = ("run", "toss", "trial", "episode")
QUATERNION_COLUMNS = (("qx", "qy", "qz", "qw"), ("q1", "q2", "q3", "q0"))  # Each with its scalar part last.
SPEED_UNITS = {f"{unit}/s": size for unit, size in METERS_PER_UNIT.items()}
SPIN_UNITS = {f"{unit}/s": size for unit, size in RADIANS_PER_UNIT.items()}


def _find_quaternion(columns: Collection[str]) -> tuple[str, ...] | None:
    return next((names for names in QUATERNION_COLUMNS if {*names} <= {*columns}), None)


def _is_motion_header(columns: Collection[str]) -> bool:
    return bool(find_time_column(columns)) and all(find_column(columns, x, METERS_PER_UNIT) for x in "xyz")


MOTION_LOG_LAYOUT = TableLayout(
    "run, t in seconds, x, y and z in metres, and qw, qx, qy and qz (or q0 to q3, with qw as q0)",
    "t, x, y and z",
    _is_motion_header,
    lambda columns: _find_quaternion(columns) is not None,
    keeps_overfull_rows=True,
)

MIN_RUN_ROWS = 5
INITIAL_VELOCITY_WINDOW_S = 0.03  # Over which the first velocity is found, where it is not logged.
MAX_OBJECT_SPEED_M_S = 20.0  # Metres a second.
MIN_FALL_M, MIN_TOSS_SPEED_M_S = 0.02, 0.15  # Metres, and metres a second sideways.


@dataclass(frozen=True)
class ObjectRun:
    """Velocities are the first ones, in the axes of the log's world, whose z is up."""

    times: np.ndarray
    positions: np.ndarray
    rotations: np.ndarray  # (N, 3, 3)
    velocity: np.ndarray
    angular_velocity: np.ndarray
    acceleration: np.ndarray

    @cached_property
    def fall_height(self) -> float:
        return float((np.maximum.accumulate(self.positions[:, 2]) - self.positions[:, 2]).max())

    @cached_property
    def kind(self) -> Literal["slide", "drop", "toss"]:
        if self.fall_height <= MIN_FALL_M:
            return "slide"
        return "drop" if np.hypot(*self.velocity[:2]) < MIN_TOSS_SPEED_M_S else "toss"


def read_object_runs(path: Path) -> list[ObjectRun]:
    """Bad rows, and runs that are left with too few, are skipped and counted in a warning."""
    rows = read_rows(path, MOTION_LOG_LAYOUT)
    by_name = defaultdict(list)
    for index, row in enumerate(rows):
        by_name[next((row[column] for column in RUN_COLUMNS if row[column]), path.name)].append(index)
    samples, quaternion = LogSamples(rows), _find_quaternion(rows[0].cells) or QUATERNION_COLUMNS[0]
    axes = [find_column(rows[0].cells, axis, METERS_PER_UNIT) or (axis, None) for axis in "xyz"]
    positions = np.column_stack([samples.read_numbers(column) * (unit or 1.0) for column, unit in axes])
    xyzws = np.column_stack([samples.read_numbers(column) for column in quaternion])
    is_skewed = np.abs(np.linalg.norm(xyzws, axis=1) - 1) > 0.05
    fix = f"With {', '.join(quaternion[:3])} it must make a unit quaternion."
    samples.skip(is_skewed, "without a unit quaternion", quaternion[3], fix)
    times = samples.read_times([np.array(indices) for indices in by_name.values()])
    samples.report(path)
    runs, short = [], []
    for name, indices in by_name.items():
        good = [index for index in indices if samples.is_good[index]]
        if len(good) >= MIN_RUN_ROWS:
            runs.append(_parse_run(rows[good[0]], times[good] - times[good[0]], positions[good], xyzws[good]))
        else:
            short.append(f"{name!r} ({rows[indices[0]].place})")
    if not runs:
        raise InputError(
            f"Every run has under {MIN_RUN_ROWS} rows: {join_first(short)}. Name each in a `run` column."
        )
    if short:
        logger.warning("Runs left out for having under %d good rows: %s.", MIN_RUN_ROWS, join_first(short))
    return runs


def _parse_run(first_row: Row, times: np.ndarray, positions: np.ndarray, xyzws: np.ndarray) -> ObjectRun:
    def read_vector(pattern: str, units: dict[str, float]) -> np.ndarray | None:
        found = [find_column(first_row.cells, pattern.format(axis), units) or ("", None) for axis in "xyz"]
        vector = np.array([first_row.read_number_or_nan(column) * (unit or 1.0) for column, unit in found])
        return None if np.isnan(vector).any() or not all(column for column, _ in found) else vector

    speed = np.median(np.linalg.norm(np.diff(positions[:6], axis=0), axis=1) / np.diff(times[:6]))
    if speed > MAX_OBJECT_SPEED_M_S:
        raise InputError(f"{first_row.place}: the object starts at {speed:.0f} m/s. Give metres and seconds.")
    if np.median(np.diff(times)) > 0.2:
        raise InputError(
            f"{first_row.place}: the rows are over 0.2 s apart. Give t in seconds, at 30 Hz or more."
        )
    turns, own_spin = Rotation.from_quat(xyzws), read_vector("w{}_body", SPIN_UNITS)
    spin = read_vector("w{}", SPIN_UNITS) if own_spin is None else turns[0].apply(own_spin)
    return make_object_run(times, positions, turns, read_vector("v{}", SPEED_UNITS), spin)


def make_object_run(
    times: np.ndarray,
    positions: np.ndarray,
    turns: Rotation,
    velocity: np.ndarray | None = None,
    spin: np.ndarray | None = None,
) -> ObjectRun:
    """Velocities that are not given come from the first poses. An early impact is no acceleration."""
    early = slice(max(3, np.searchsorted(times, INITIAL_VELOCITY_WINDOW_S) + 1))
    bend, slope, _ = np.polyfit(times[early], positions[early], 2)
    if velocity is None:
        velocity = slope
    if spin is None:
        spin = np.polyfit(times[early], (turns[early] * turns[0].inv()).as_rotvec(), 1)[0]
    return ObjectRun(
        times, positions, turns.as_matrix(), velocity, spin, (2 * bend).clip(-GRAVITY_M_S2, GRAVITY_M_S2)
    )
