"""Read poses from text, JSON or NumPy files, as one matrix or a log, and match a log's rows to frames."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose, orthonormalize_pose
from reconstruct.core.units import METERS_PER_UNIT, RADIANS_PER_UNIT, split_unit
from reconstruct.runtime.text import read_text
from reconstruct.scans.files import (
    get_array,
    get_numbers,
    parse_float,
    parse_json,
    read_field_rows,
    read_numbers,
)
from reconstruct.scans.frame_names import MIN_MILLISECOND_STEP
from reconstruct.scans.images import ImageFile, list_arrays, read_archived_array
from reconstruct.scans.listing import FrameEntry
from reconstruct.scans.timeline import Trajectory, make_valid_pose

MAX_TITLE_LINES = 10
MAX_POSE_VALUE = 1e9

_POSITION = r"(t|p|p_[a-z]+_[a-z]|(.*_)?(pos|position|translation|trans)|tcp|tool|ee|cam|camera)?_?"
_QUATERNION = r"(q|r|q_[a-z]+|(.*_)?(quat|quaternion|orientation|rotation|rot))_?"
COLUMN_PATTERNS = {
    "time": r"t|time|stamp|time_?stamp|times",
    "frame": r"frame(_?(id|index|number))?|index",
    **{axis: _POSITION + axis for axis in "xyz"},
    **{f"q{axis}": _QUATERNION + axis for axis in "xyzw"},
    **{f"q{index}": f"q_?{index}" for index in range(5)},
    **{f"r{axis}": f"r_?{axis}" for axis in "xyz"},
    **{angle: angle for angle in ("roll", "pitch", "yaw")},
}
# The first complete set of columns is used. Quaternions are listed as x, y, z, w, and q0 is the scalar part.
ROTATION_COLUMNS = (
    ("qx", "qy", "qz", "qw"),
    ("q1", "q2", "q3", "q0"),
    ("rx", "ry", "rz"),
    ("roll", "pitch", "yaw"),
)

POSE_LOG_LAYOUT = "rows of 'time x y z qx qy qz qw', or a 4x4 matrix for each frame"
POSE_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
# The keys under which JSON and `.npz` files hold a pose, or a list of them.
POSE_KEY = (
    r"(cam(era)?_?)?(poses?|extrinsics?|trajectory|transforms?(_matrix)?|matrix|c2ws?|(cam(era)?)?_?(to_|2)world)"
    r"|frames|arr_0"
)
POSITION_KEY = r"t|xyz|pos|position|trans|translation"
ROTATION_KEY = r"r|q|rot|rotation(_matrix)?|orientation|quat|quaternion"
FRAME_KEY = r"(frame|image)?_?(id|index|number)|frame|(file|image|depth|colou?r|rgb)?_?(file)?_?(name|path)?"
MAX_JSON_NESTING = 3
TIMED_ROW_WIDTHS = (8, 13, 17)
ROW_WIDTHS = (7, 12, 16, *TIMED_ROW_WIDTHS)
MIN_TIMED_SHARE = 0.9
TIME_UNITS = (1.0, 1e-3, 1e-6, 1e-9)

# A key for each pose, whether the keys are a "time" or a "frame", and the poses.
PoseLog = tuple[np.ndarray, str | None, list[np.ndarray]]


@dataclass(frozen=True)
class PoseColumns:
    """The columns of a pose log that hold the position, the rotation and the time or frame number."""

    headings: Sequence[str]
    first_row: int  # An index into the rows that `read_field_rows` returns.
    indices: Mapping[str, int]  # By the names in `COLUMN_PATTERNS`.
    rotation: Sequence[str]

    @property
    def key_kind(self) -> str | None:
        """The kind of key that identifies each row: "time", "frame", or None if the rows have no key."""
        return next((name for name in ("time", "frame") if name in self.indices), None)

    def read_keys(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.indices[self.key_kind] if self.key_kind else 0]

    def read_poses(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return a 4x4 pose in meters for each row, or all zeros where the row holds no valid pose."""
        positions = self._read_scaled(rows, "xyz", METERS_PER_UNIT)
        rotations = self._read_scaled(rows, self.rotation, RADIANS_PER_UNIT)
        is_euler = self.rotation[0] == "roll"
        has_unit = any(self._get_unit(name) for name in self.rotation)
        if is_euler and not has_unit and (np.abs(rotations) > 2 * np.pi + 0.01).any():
            rotations = np.radians(rotations)
        return [_make_pose(*both, is_euler) for both in zip(positions, rotations, strict=True)]

    def _get_unit(self, name: str) -> str:
        return split_unit(self.headings[self.indices[name]])[1]

    def _read_scaled(self, rows: np.ndarray, names: Sequence[str], scales: Mapping[str, float]) -> np.ndarray:
        factors = [scales.get(self._get_unit(name), 1.0) for name in names]
        return np.asarray(rows[:, [self.indices[name] for name in names]] * factors)


def parse_pose_matrix(numbers: np.ndarray) -> np.ndarray:
    """Make a 4x4 pose from 16 or 12 numbers, or from `x y z qx qy qz qw`. Other input gives all zeros."""
    if len(numbers) in (12, 16):
        matrix = np.append(numbers, (0, 0, 0, 1))[:16].reshape(4, 4)
        return matrix.T if matrix[3, :3].any() and not matrix[:3, 3].any() else matrix  # Stored by columns.
    pose = make_valid_pose(numbers[:3], numbers[3:]) if len(numbers) == 7 else None
    return np.zeros((4, 4)) if pose is None else pose


def read_pose(path: Path | None) -> np.ndarray | None:
    try:
        if path is not None and path.suffix.lower() == ".npy":
            return parse_pose_matrix(ImageFile(path).pixels().astype(float).ravel())
        if path is not None and path.suffix.lower() == ".json":
            return _convert_record(parse_json(path))
        return None if path is None else parse_pose_matrix(read_numbers(path))
    except (ValueError, TypeError):
        return np.zeros((4, 4))


def read_pose_log(path: Path) -> PoseLog:
    """Return a pose file's keys, key kind and poses. The list of poses is empty for an unknown layout."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _read_json_log(parse_json(path))
    if suffix == ".npy":
        return _read_array_log(ImageFile(path).pixels())
    if suffix == ".npz":
        names = list_arrays(path)
        names = [name for name in names if re.fullmatch(POSE_KEY, name.lower())] or names
        return _read_array_log(read_archived_array(path, names[0]) if len(names) == 1 else np.zeros(0))
    return _read_text_log(path)


def assign_logged_poses(
    entries: list[FrameEntry], path: Path, others: Collection[int] = ()
) -> list[FrameEntry]:
    """Return the entries with the poses of a log, matched by time, by frame number or else by order.

    `others` are the numbers of further frames that exist but have no depth image.
    """
    keys, kind, matrices = read_pose_log(path)
    if not matrices:
        first_line = read_text(path).strip().partition("\n")[0].strip()
        raise InputError(
            f"{path} holds no poses that can be read. It starts with {first_line!r:.200}. "
            f"Write {POSE_LOG_LAYOUT}."
        )
    times = [entry.time for entry in entries if entry.time is not None]
    numbers = [entry.number for entry in entries]
    poses: list[np.ndarray | None] = []
    if kind == "time" and len(times) == len(entries):
        poses = _interpolate_at_times(keys, matrices, times)
    elif kind == "frame" and len(keys) == len(numbers) and np.ptp(np.sort(keys) - numbers) == 0:
        poses = [matrices[row] for row in np.argsort(keys)]  # The two counters may start apart.
    elif kind == "frame" or (kind == "time" and np.isin(numbers, keys).all()):
        by_number = dict(zip(keys.tolist(), matrices, strict=True))
        poses = [by_number.get(number) for number in numbers]
    elif kind == "time" and len(matrices) != len(entries):
        poses = _interpolate_at_milliseconds(keys, matrices, numbers)
    if not any(pose is not None for pose in poses):
        if kind == "time" and np.isfinite(keys).all():
            matrices = [matrices[row] for row in np.argsort(keys, kind="stable")]
        known = sorted({*numbers, *others}) or [0]
        if len(matrices) == len(entries):
            poses = list(matrices)
        elif len(matrices) == len(known):
            poses = [matrices[row] for row in np.searchsorted(known, numbers)]
        # Some frames were removed. If they may be numbered from 1, the first and the last must remain.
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


def find_pose_columns(path: Path) -> PoseColumns | None:
    """Find the header among a log's first lines, where it may also be a comment.

    Returns:
        The columns, or None if no line names a position and a rotation.

    Raises:
        InputError: The headings do not say whether the quaternion's scalar is first or last.
    """
    lines = [line for line in read_text(path).splitlines() if line.strip(",; \t")]
    rows_above = 0
    for line in lines[:MAX_TITLE_LINES]:
        rows_above += not line.lstrip().startswith("#")
        headings = _split_headings(line.lstrip("#% "))
        names = [split_unit(heading)[0] for heading in headings]
        indices = {
            name: index
            for name, pattern in COLUMN_PATTERNS.items()
            for index, heading in enumerate(names)
            if re.fullmatch(pattern, heading)
        }
        if not indices.keys() >= set("xyz"):
            continue
        for rotation in ROTATION_COLUMNS:
            if indices.keys() >= set(rotation):
                return PoseColumns(headings, rows_above, indices, rotation)
        if indices.keys() >= {"q1", "q2", "q3", "q4"}:
            raise InputError(
                f"{path} has the columns {', '.join(headings)}, which do not say whether the quaternion's "
                "scalar part is q1 or q4. Name the four columns qw, qx, qy and qz."
            )
    return None


def _split_headings(line: str) -> list[str]:
    """Split a header line. A unit in brackets stays with its heading, even where spaces separate them."""
    separator = r"[,;\t]" if re.search(r"[,;\t]", line.strip()) else r"\s+(?![\s(\[])"
    return [heading.strip(' "') for heading in re.split(separator, line.rstrip(",; \t"))]


def _make_pose(position: np.ndarray, rotation: np.ndarray, is_euler: bool) -> np.ndarray:
    """Make a pose from a quaternion, ROS's roll, pitch and yaw, or a Universal Robots rotation vector."""
    if len(rotation) == 4:
        pose = make_valid_pose(position, rotation)
        return np.zeros((4, 4)) if pose is None else pose
    if not (np.abs([*position, *rotation]) < MAX_POSE_VALUE).all():
        return np.zeros((4, 4))
    orientation = Rotation.from_euler("xyz", rotation) if is_euler else Rotation.from_rotvec(rotation)
    return make_pose(orientation.as_matrix(), position)


def _interpolate_at_milliseconds(
    keys: np.ndarray, matrices: list[np.ndarray], numbers: list[int]
) -> list[np.ndarray | None]:
    """Interpolate poses, reading frame `numbers` as milliseconds. Return [] if those do not span the log."""
    span = (numbers[-1] - numbers[0]) / 1000
    spans_log = any(span <= unit * np.ptp(keys) < 2 * span for unit in TIME_UNITS)
    if not spans_log or np.diff(numbers).min(initial=1e9) < MIN_MILLISECOND_STEP:
        return []
    poses = _interpolate_at_times(keys, matrices, [number / 1000 for number in numbers])
    return poses if np.mean([pose is not None for pose in poses]) >= MIN_TIMED_SHARE else []


def _interpolate_at_times(
    keys: np.ndarray, matrices: list[np.ndarray], times: list[float]
) -> list[np.ndarray | None]:
    rows = np.array(
        [
            [key, *matrix[:3, 3], *Rotation.from_matrix(matrix[:3, :3]).as_quat()]
            for key, matrix in zip(keys, matrices, strict=True)
            if np.isfinite(key) and orthonormalize_pose(matrix) is not None
        ]
    ).reshape(-1, 8)
    if len(rows):
        rows[:, 0] *= min(TIME_UNITS, key=lambda unit: abs(unit * np.median(rows[:, 0]) - np.median(times)))
    trajectory = Trajectory(rows)
    return [trajectory.interpolate(time) for time in times]


def _read_array_log(array: np.ndarray) -> PoseLog:
    if array.dtype.kind not in "fiu" or not array.size:
        return np.zeros(0), None, []
    is_one_pose = array.ndim < 2 or array.shape in ((4, 4), (3, 4))
    rows = array.reshape(1 if is_one_pose else len(array), -1).astype(float)
    return _split_rows(rows) if rows.shape[1] in ROW_WIDTHS else (np.zeros(0), None, [])


def _read_json_log(record: Any) -> PoseLog:
    """Read a pose log from a JSON list, or a dict by frame. Either may be under a key such as "poses"."""
    record = _find_value(record, POSE_KEY) or record
    if (single := _convert_record(record)).any():
        return np.zeros(1), None, [single]
    if isinstance(record, dict):
        names = sorted(record, key=lambda name: [int(digits[:18]) for digits in re.findall(r"\d+", name)])
        matrices = [_convert_record(record[name]) for name in names]
        return _key_by_frame(names, matrices)
    items = record if isinstance(record, list) else []
    matrices = [_convert_record(item) for item in items]
    times = [get_array(item, "timestamp") if isinstance(item, dict) else None for item in items]
    if items and all(time is not None for time in times):
        return np.array(times, float), "time", matrices
    return _key_by_frame([str(_find_value(item, FRAME_KEY)) for item in items], matrices)


def _key_by_frame(names: list[str], matrices: list[np.ndarray]) -> PoseLog:
    """Key the poses by the frame numbers in their names, or by order if a number is missing or repeats."""
    numbers = [re.fullmatch(r"\D*(\d{1,9})\D*", name.rpartition("/")[2]) for name in names]
    keys = np.array([float(match[1]) for match in numbers if match])
    are_unique = len(set(keys)) == len(names)
    return (keys, "frame", matrices) if are_unique else (np.zeros(len(names)), None, matrices)


def _find_value(record: Any, pattern: str) -> Any:
    """Return the value of a dict's first key that matches the regular expression `pattern`, or None."""
    items = record.items() if isinstance(record, dict) else ()
    return next((value for key, value in items if re.fullmatch(pattern, key.lower())), None)


def _convert_record(record: Any) -> np.ndarray:
    """Convert a pose in parsed JSON to a 4x4 matrix, or all zeros if it is invalid."""
    for _ in range(MAX_JSON_NESTING):
        if (inner := _find_value(record, POSE_KEY)) is not None:
            record = inner
    numbers = _join_parts(record) if isinstance(record, dict) else get_array([record], 0, -1)
    return parse_pose_matrix(np.zeros(0) if numbers is None else numbers)


def _join_parts(record: dict[str, Any]) -> np.ndarray | None:
    """Return the numbers of a pose that is given as named values, or as a position and a rotation."""
    if (numbers := get_numbers(record, *POSE_COLUMNS)) is not None:
        return numbers
    parts = ((_find_value(record, POSITION_KEY), "xyz"), (_find_value(record, ROTATION_KEY), "xyzw"))
    position, rotation = (
        get_numbers(part, *axes) if isinstance(part, dict) else get_array([part], 0, -1)
        for part, axes in parts
    )
    if position is None or rotation is None or len(position) != 3:
        return None
    if len(rotation) == 9:
        return np.column_stack([rotation.reshape(3, 3), position]).ravel()
    return np.concatenate([position, rotation]) if len(rotation) == 4 else None


def _read_text_log(path: Path) -> PoseLog:
    lines = read_field_rows(path)
    columns = find_pose_columns(path)
    if columns is None:
        return _parse_headerless_log(_keep_numeric_lines(lines))
    rows = _make_table(_keep_numeric_lines(lines[columns.first_row :]), len(columns.headings))
    return columns.read_keys(rows), columns.key_kind, columns.read_poses(rows)


def _parse_headerless_log(lines: list[list[str]]) -> PoseLog:
    """Parse a log without a header, inferring its layout from the number of columns."""
    width = int(np.median([len(line) for line in lines])) if lines else 0
    if width == 4:  # Matrices on four lines. Open3D puts a line of three numbers before each.
        rows = _make_table([line for line in lines if len(line) != 3], 4)
        rows = rows[: len(rows) // 4 * 4].reshape(-1, 16)
        return rows[:, 0], None, [parse_pose_matrix(row) for row in rows]
    return _split_rows(_make_table(lines, width)) if width in ROW_WIDTHS else (np.zeros(0), None, [])


def _split_rows(rows: np.ndarray) -> PoseLog:
    timed = rows.shape[1] in TIMED_ROW_WIDTHS
    return rows[:, 0], "time" if timed else None, [parse_pose_matrix(row[int(timed) :]) for row in rows]


def _keep_numeric_lines(lines: list[list[str]]) -> list[list[str]]:
    """Return the lines that hold numbers, dropping titles. A row of NaN marks a lost pose, and is kept."""
    return [line for line in lines if set(line) == {"nan"} or not np.isnan([*map(parse_float, line)]).all()]


def _make_table(lines: list[list[str]], width: int) -> np.ndarray:
    """Convert lines to a float array, padding short lines with NaN so that no row is lost."""
    rows = [[parse_float(field) for field in [*line, *[""] * width][:width]] for line in lines]
    return np.array(rows).reshape(-1, width)
