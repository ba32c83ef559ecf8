"""Poses in text files: one matrix, or a log with a row for each moment."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.errors import InputError
from reconstruct.scans.files import number_in, read_lines, read_numbers, read_text
from reconstruct.scans.images import ImageFile
from reconstruct.scans.listing import Entry
from reconstruct.scans.timeline import Trajectory, pose_of
from reconstruct.transforms import made_rigid, rigid

ROWS = "rows of 'time x y z qx qy qz qw', or a 4x4 matrix for each frame"
COLUMNS = {
    "time": r"t|time|stamp|timestamp|time_?s",
    "frame": r"frame(_?(id|index|number))?|index",
    **{axis: rf"(t|p|pos|position|translation)?[._]?{axis}" for axis in "xyz"},
    **{f"q{axis}": rf"(q|quat|orientation|rotation)[._]?{axis}" for axis in "xyzw"},
    **{f"r{axis}": f"r{axis}" for axis in "xyz"},
}
POSE_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
TURN_COLUMNS = ("x", "y", "z", "rx", "ry", "rz")
TIME_UNITS = (1.0, 1e-3, 1e-6, 1e-9)

# A key for each pose, whether the keys are a "time" or a "frame", and the poses.
Log = tuple[np.ndarray, str | None, list[np.ndarray]]


def matrix_of(numbers: np.ndarray) -> np.ndarray:
    """From 16 or 12 numbers, or `x y z qx qy qz qw`. Anything else gives an invalid matrix."""
    if len(numbers) in (12, 16):
        matrix = np.append(numbers, (0, 0, 0, 1))[:16].reshape(4, 4)
        return matrix.T if matrix[3, :3].any() and not matrix[:3, 3].any() else matrix  # Stored by columns.
    pose = pose_of(numbers[:3], numbers[3:]) if len(numbers) == 7 else None
    return np.zeros((4, 4)) if pose is None else pose


def read_pose(path: Path | None) -> np.ndarray | None:
    try:
        if path is not None and path.suffix.lower() == ".npy":
            return matrix_of(ImageFile(path).pixels().astype(float).ravel())
        return None if path is None else matrix_of(read_numbers(path))
    except (ValueError, TypeError):
        return np.zeros((4, 4))


def posed_from_log(entries: list[Entry], path: Path, others: Collection[int] = ()) -> list[Entry]:
    """The entries with the poses of a log, matched by time, by frame number or else by order.

    `others` are further numbers that frames are known to have, though they lack depth.
    """
    keys, kind, matrices = _read_log(path)
    if not matrices:
        raise InputError(f"{path} holds no poses that can be read. Write {ROWS}.")
    times = [entry.time for entry in entries if entry.time is not None]
    numbers = [entry.number for entry in entries]
    poses: list[np.ndarray | None] = []
    if kind == "time" and len(times) == len(entries):
        poses = _at_times(keys, matrices, times)
    elif kind == "frame" or (kind == "time" and np.isin(numbers, keys).all()):
        by_number = dict(zip(keys.tolist(), matrices, strict=True))
        poses = [by_number.get(number) for number in numbers]
    if not any(pose is not None for pose in poses):
        known = sorted({*numbers, *others}) or [0]
        if len(matrices) == len(entries):
            poses = list(matrices)
        elif len(matrices) == len(known):
            poses = [matrices[row] for row in np.searchsorted(known, numbers)]
        # Frames were removed. Where they may have been counted from 1, the two ends must be there.
        elif kind is None and (
            len(matrices) == known[-1] - known[0] + 1 or (known[0] == 0 and len(matrices) > known[-1])
        ):
            poses = [matrices[number - known[0]] for number in numbers]
        else:
            raise InputError(
                f"{path} has {len(matrices)} poses for {len(entries)} frames, and no times on the frames' "
                "clock. If it is cut short, copy it again. Or give a pose for each frame, or --poses track."
            )
    return [replace(entry, pose=pose, pose_file=path) for entry, pose in zip(entries, poses, strict=True)]


def _at_times(keys: np.ndarray, matrices: list[np.ndarray], times: list[float]) -> list[np.ndarray | None]:
    rows = np.array(
        [
            [key, *matrix[:3, 3], *Rotation.from_matrix(matrix[:3, :3]).as_quat()]
            for key, matrix in zip(keys, matrices, strict=True)
            if np.isfinite(key) and made_rigid(matrix) is not None
        ]
    ).reshape(-1, 8)
    if len(rows):
        rows[:, 0] *= min(TIME_UNITS, key=lambda unit: abs(unit * np.median(rows[:, 0]) - np.median(times)))
    trajectory = Trajectory(rows)
    return [trajectory.at(time) for time in times]


def _read_log(path: Path) -> Log:
    lines = read_lines(path)
    comments = [
        line.lstrip("# \t").replace(",", " ").split()
        for line in read_text(path).splitlines()[:5]
        if line[:1] == "#"
    ]
    for first_row, header in [*enumerate(lines[:5], start=1), *((0, comment) for comment in comments)]:
        places = {
            name: place
            for name, pattern in COLUMNS.items()
            for place, title in enumerate(header)
            if re.fullmatch(pattern, title.lower())
        }
        for columns in (names for names in (POSE_COLUMNS, TURN_COLUMNS) if places.keys() >= set(names)):
            rows = _table(_with_numbers(lines[first_row:]), len(header))
            kind = next((name for name in ("time", "frame") if name in places), None)
            table = rows[:, [places[name] for name in columns]]
            matrices = [matrix_of(row) if columns == POSE_COLUMNS else _turned(row) for row in table]
            return rows[:, places[kind] if kind else 0], kind, matrices
    return _untitled(_with_numbers(lines))


def _untitled(lines: list[list[str]]) -> Log:
    """Without a header, the width of the rows says what they hold."""
    width = int(np.median([len(line) for line in lines])) if lines else 0
    if width == 4:  # Matrices on four lines. Open3D puts a line of three numbers before each.
        rows = _table([line for line in lines if len(line) != 3], 4)
        rows = rows[: len(rows) // 4 * 4].reshape(-1, 16)
        return rows[:, 0], None, [matrix_of(row) for row in rows]
    if width not in (7, 8, 12, 13, 16, 17):
        return np.zeros(0), None, []
    rows, timed = _table(lines, width), width in (8, 13, 17)
    return rows[:, 0], "time" if timed else None, [matrix_of(row[int(timed) :]) for row in rows]


def _with_numbers(lines: list[list[str]]) -> list[list[str]]:
    """Without titles and rows of units. A row of NaN is a lost pose, and stays."""
    return [line for line in lines if set(line) == {"nan"} or not np.isnan([*map(number_in, line)]).all()]


def _turned(row: np.ndarray) -> np.ndarray:
    """From a place and a rotation vector, as Universal Robots' arms log them."""
    return (
        rigid(Rotation.from_rotvec(row[3:]).as_matrix(), row[:3])
        if (np.abs(row) < 1e9).all()
        else np.zeros((4, 4))
    )


def _table(lines: list[list[str]], width: int) -> np.ndarray:
    """A line that is cut short keeps its place, so that those after it still meet their frames."""
    rows = [[number_in(field) for field in [*line, *[""] * width][:width]] for line in lines]
    return np.array(rows).reshape(-1, width)
