"""Joint angles as a user gives them: a list of numbers, or a table with a row for each frame."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.scans.files import parse_float, read_field_rows
from reconstruct.scene.urdf import Urdf
from simbridge.robots.kinematics import MAX_LIMIT_EXCESS_RAD

logger = logging.getLogger(__name__)

FRAME_COLUMNS = ("frame", "frame_id", "frame_index", "index", "view")
IGNORED_COLUMNS = ("nan", "t", "time", "stamp", "timestamp")  # The first is one with no name.

Posture = dict[str, float]


def read_postures(given: str, tree: Urdf, degrees: bool = False) -> dict[int | None, Posture]:
    """By frame number. A table without those has its rows under None, -1, -2 and so on, in that order."""
    fields = given.replace(",", " ").split()
    inline = bool(fields) and np.isfinite([*map(parse_float, fields)]).all()
    source, lines = ("--joints", [fields]) if inline else (given, read_field_rows(Path(given).expanduser()))
    header = (
        lines.pop(0) if lines and any(np.isnan(parse_float(f)) and f != "nan" for f in lines[0]) else None
    )
    names = header or tree.free_joints[: len(lines[0]) if lines else 0]
    for name in names:
        if name not in tree.joints and name.lower() not in FRAME_COLUMNS + IGNORED_COLUMNS:
            raise InputError(f"{source}: {unknown_name_error('joint', name, tree.free_joints)}")
    wanted = names or tree.free_joints
    if not lines or any(len(line) != len(names) for line in lines):
        raise InputError(f"{source} needs rows of {len(wanted)} numbers, for: {', '.join(wanted)}.")
    if missing := [name for name in tree.free_joints if name not in names]:
        logger.warning("%s does not give %s, which is taken to be 0.", source, ", ".join(missing))
    postures: dict[int | None, Posture] = {}
    for row, line in enumerate(lines):
        values = dict(zip(names, map(parse_float, line), strict=True))
        frame = next((value for name, value in values.items() if name.lower() in FRAME_COLUMNS), np.nan)
        key = int(frame) if np.isfinite(frame) else (-row or None)
        if key in postures:
            raise InputError(f"{source} lists frame {key} twice. Give one row for each frame.")
        postures[key] = {
            n: _check_joint_position(tree, n, values[n], degrees, source)
            for n in tree.free_joints
            if n in values
        }
    return postures


def assign_postures_to_frames(
    postures: dict[int | None, Posture], numbers: Sequence[int]
) -> list[Posture | None]:
    """One row serves every frame. A frame that a numbered table leaves out gets None."""
    if None not in postures:
        found = [postures.get(number) for number in numbers]
        if not any(posture is not None for posture in found):
            raise InputError(
                f"--joints has none of the frames' numbers, which run from {min(numbers)} to {max(numbers)}."
            )
        return found
    if len(postures) not in (1, len(numbers)):
        raise InputError(
            f"--joints has {len(postures)} rows for {len(numbers)} frames. Add a `frame` column."
        )
    return [*postures.values()] * (len(numbers) // len(postures))


def _check_joint_position(tree: Urdf, name: str, value: float, degrees: bool, source: str) -> float:
    joint = tree.joints[name]
    turns = joint.kind != "prismatic"
    position = np.radians(value) if degrees and turns else value
    slack = MAX_LIMIT_EXCESS_RAD * (1 if turns else joint.high - joint.low)
    if not joint.low - slack <= position <= joint.high + slack:
        advice = "Give radians, or add --degrees." if turns else "Give metres."
        raise InputError(
            f"{source} has {name} at {value:g}, outside {joint.low:.3g} to {joint.high:.3g}. {advice}"
        )
    return float(position)
