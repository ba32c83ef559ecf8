"""Options that supply what a scan's files omit or state wrongly."""

import math
from dataclasses import dataclass
from os import PathLike
from typing import TypedDict

import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error

# For each axis convention, the matrix whose columns are OpenCV's camera axes expressed in it.
AXES = {
    "opencv": np.eye(4),
    "opengl": np.diag([1.0, -1.0, -1.0, 1.0]),
    "ros": np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]]),
}
WORLD_FROM_CAMERA, CAMERA_FROM_WORLD, TRACK = "world-from-camera", "camera-from-world", "track"
BY_CONTENT, AS_STATED = "content", "stated"
LENGTH_UNITS_M = {"m": 1.0, "cm": 0.01, "mm": 0.001}

Location = str | PathLike[str]
Intrinsics = Location | tuple[float, float, float, float] | list[float] | np.ndarray


class ScanKeywords(TypedDict, total=False):
    """The keyword arguments of `read_scan`. Each is also a command-line flag (docs/scans.md)."""

    intrinsics: Intrinsics | None
    depth_unit: str | float | None
    pose_unit: str | float | None
    axes: str | None
    poses: str | None
    tool_poses: Location | None
    hand_eye: Location | None
    color_topic: str | None
    depth_topic: str | None
    world_frame: str | None
    depth_intrinsics: Intrinsics | None
    pose_topic: str | None
    sensor: str | None
    pairs: str | None


@dataclass(frozen=True, eq=False)
class ScanOptions:
    """The validated keywords of `read_scan`."""

    intrinsics: Intrinsics | None = None
    depth_unit: str | float | None = None
    pose_unit: str | float | None = None
    axes: str | None = None
    poses: str | None = None
    tool_poses: Location | None = None
    hand_eye: Location | None = None
    color_topic: str | None = None
    depth_topic: str | None = None
    world_frame: str | None = None
    depth_intrinsics: Intrinsics | None = None
    pose_topic: str | None = None
    sensor: str | None = None
    pairs: str | None = None
    has_known_object: bool = False  # Not a flag: the caller checks the scale against something in the scan.

    def __post_init__(self) -> None:
        if self.axes not in (None, *AXES):
            raise unknown_name_error("--axes", str(self.axes), AXES)
        if self.poses not in (None, WORLD_FROM_CAMERA, CAMERA_FROM_WORLD, TRACK):
            raise unknown_name_error(
                "--poses", str(self.poses), (WORLD_FROM_CAMERA, CAMERA_FROM_WORLD, TRACK)
            )
        if self.pairs not in (None, BY_CONTENT, AS_STATED):
            raise unknown_name_error("--pairs", str(self.pairs), (BY_CONTENT, AS_STATED))
        parse_length_unit(self.depth_unit)
        parse_length_unit(self.pose_unit)


def parse_length_unit(unit: str | float | None) -> float | None:
    """Return the length in meters of a unit such as "mm", 0.0002 or "1/5000"."""
    if unit is None:
        return None
    numerator, _, denominator = str(unit).strip().lower().partition("/")
    try:
        length = (LENGTH_UNITS_M.get(numerator) or float(numerator)) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        length = math.nan
    if not 1e-9 < length < 1e6:
        raise InputError(f"{unit!r} is not a unit. Give m, cm, mm, or a length in meters such as 0.0002.")
    return length


def format_length_unit(length: float) -> str:
    """Format a length in meters as text that `parse_length_unit` accepts."""
    names = (name for name, known in LENGTH_UNITS_M.items() if math.isclose(known, length))
    return next(names, f"{length:.4g}")
