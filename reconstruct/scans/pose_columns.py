"""Find which columns of a pose log hold the position and the rotation, and in which units."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose
from reconstruct.core.units import METERS_PER_UNIT, RADIANS_PER_UNIT, split_unit
from reconstruct.runtime.text import read_text
from reconstruct.scans.timeline import make_valid_pose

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
# The first that is complete is used. A quaternion is listed as x, y, z, w, and q0 is the scalar part.
ROTATION_COLUMNS = (
    ("qx", "qy", "qz", "qw"),
    ("q1", "q2", "q3", "q0"),
    ("rx", "ry", "rz"),
    ("roll", "pitch", "yaw"),
)


@dataclass(frozen=True)
class PoseColumns:
    """The header of a pose log."""

    headings: Sequence[str]
    first_row: int  # Counts the lines that `read_lines` returns.
    indices: Mapping[str, int]  # By the names in `COLUMN_PATTERNS`.
    rotation: Sequence[str]

    @property
    def key_kind(self) -> str | None:
        """Whether rows are identified by "time", by "frame", or only by their order."""
        return next((name for name in ("time", "frame") if name in self.indices), None)

    def read_keys(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.indices[self.key_kind] if self.key_kind else 0]

    def read_poses(self, rows: np.ndarray) -> list[np.ndarray]:
        """A 4x4 matrix in metres for each row. It is all zeros where the row holds no valid pose."""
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


def find_pose_columns(path: Path) -> PoseColumns | None:
    """Find the header among a log's first lines, where it may also be a comment.

    Returns:
        The columns, or None if no line names a position and a rotation.

    Raises:
        InputError: The headings leave the order of the quaternion open.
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
    """Where only spaces separate the headings, a unit in brackets stays with the heading before it."""
    separator = r"[,;\t]" if re.search(r"[,;\t]", line.strip()) else r"\s+(?![\s(\[])"
    return [heading.strip(' "') for heading in re.split(separator, line.rstrip(",; \t"))]


def _make_pose(position: np.ndarray, rotation: np.ndarray, is_euler: bool) -> np.ndarray:
    """Three angles are ROS's roll, pitch and yaw, or a rotation vector as Universal Robots' arms log it."""
    if len(rotation) == 4:
        pose = make_valid_pose(position, rotation)
        return np.zeros((4, 4)) if pose is None else pose
    if not (np.abs([*position, *rotation]) < MAX_POSE_VALUE).all():
        return np.zeros((4, 4))
    turn = Rotation.from_euler("xyz", rotation) if is_euler else Rotation.from_rotvec(rotation)
    return make_pose(turn.as_matrix(), position)
