"""Logs of an object that was slid, dropped or tossed onto a level surface, and then left alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.errors import InputError
from reconstruct.physics.settling import GRAVITY
from simbridge.calibration.timing import TIME_COLUMNS, times_of
from simbridge.tables.rows import Layout, Row, read_rows

RUN_COLUMNS = ("run", "toss", "trial", "episode")
XYZW = ("qx", "qy", "qz", "qw")
LAYOUT = Layout(
    "run, t in seconds, x, y and z in metres, and qw, qx, qy and qz",
    "t, x, y and z",
    lambda columns: any(name in columns for name in TIME_COLUMNS) and {*"xyz"} <= {*columns},
    lambda columns: {*XYZW} <= {*columns},
)

FEWEST_ROWS = 5
FIRST_SECONDS = 0.03  # Over which the first velocity is found, where it is not logged.
FASTEST = 20.0  # Metres a second.
LEAST_FALL, SLOWEST_TOSS = 0.02, 0.15  # Metres, and metres a second sideways.


@dataclass(frozen=True)
class Run:
    """Velocities are the first ones, in the axes of the log's world, whose z is up."""

    times: np.ndarray
    positions: np.ndarray
    rotations: np.ndarray  # (N, 3, 3)
    velocity: np.ndarray
    spin: np.ndarray
    acceleration: np.ndarray

    @cached_property
    def fall(self) -> float:
        return float((np.maximum.accumulate(self.positions[:, 2]) - self.positions[:, 2]).max())

    @cached_property
    def kind(self) -> Literal["slide", "drop", "toss"]:
        if self.fall <= LEAST_FALL:
            return "slide"
        return "drop" if np.hypot(*self.velocity[:2]) < SLOWEST_TOSS else "toss"


def read_runs(path: Path) -> list[Run]:
    by_name = defaultdict(list)
    for row in read_rows(path, LAYOUT):
        by_name[next((row[column] for column in RUN_COLUMNS if row[column]), path.name)].append(row)
    return [_run(name, rows) for name, rows in by_name.items()]


def _run(name: str, rows: Sequence[Row]) -> Run:
    def columns(names: Sequence[str], of: Sequence[Row] = rows) -> np.ndarray:
        return np.array([[row.number(column) for column in names] for row in of])

    def first(pattern: str) -> np.ndarray | None:
        names = [pattern.format(axis) for axis in "xyz"]
        return columns(names, rows[:1])[0] if all(rows[0][column] for column in names) else None

    if len(rows) < FEWEST_ROWS:
        raise InputError(f"{rows[0].place}: the run {name!r} has under {FEWEST_ROWS} rows. Take it out.")
    times, positions, xyzws = times_of(rows), columns("xyz"), columns(XYZW)
    if (skewed := np.abs(np.linalg.norm(xyzws, axis=1) - 1) > 0.05).any():
        raise rows[skewed.argmax()].refusal("qw", "With qx, qy and qz it must make a unit quaternion.")
    if (
        speed := np.median(np.linalg.norm(np.diff(positions[:6], axis=0), axis=1) / np.diff(times[:6]))
    ) > FASTEST:
        raise InputError(f"{rows[0].place}: the object starts at {speed:.0f} m/s. Give metres and seconds.")
    if np.median(np.diff(times)) > 0.2:
        raise InputError(
            f"{rows[0].place}: the rows are over 0.2 s apart. Give t in seconds, at 30 Hz or more."
        )
    turns, own_spin = Rotation.from_quat(xyzws), first("w{}_body")
    spin = first("w{}") if own_spin is None else turns[0].apply(own_spin)
    return from_poses(times, positions, turns, first("v{}"), spin)


def from_poses(
    times: np.ndarray,
    positions: np.ndarray,
    turns: Rotation,
    velocity: np.ndarray | None = None,
    spin: np.ndarray | None = None,
) -> Run:
    """Velocities that are not given come from the first poses. An early impact is no acceleration."""
    early = slice(max(3, np.searchsorted(times, FIRST_SECONDS) + 1))
    bend, slope, _ = np.polyfit(times[early], positions[early], 2)
    if velocity is None:
        velocity = slope
    if spin is None:
        spin = np.polyfit(times[early], (turns[early] * turns[0].inv()).as_rotvec(), 1)[0]
    return Run(times, positions, turns.as_matrix(), velocity, spin, (2 * bend).clip(-GRAVITY, GRAVITY))
