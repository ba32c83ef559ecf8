"""Express what a user does in the viewer as corrections.

Each function that takes a session makes one change that can be undone, or raises `InputError`. Its arguments
use the names that the viewer shows. A file applies renames after merges, splits and extractions, so the
corrections use the names and poses of `Preview.reshaped`.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.manifest import Camera, Manifest
from simbridge.core.poses import compute_heading
from simbridge.editing.corrections import sort_reshapings
from simbridge.editing.schema import CAMERA_NAME_PATTERN, Corrections, check_name
from simbridge.placement import measure_stand
from simbridge.robots.model import load_robot_model
from simbridge.sim.clearance import GROUND_TOLERANCE_M
from simbridge.sim.world import World
from simbridge.viewer.corrections_file import Table
from simbridge.viewer.session import SetupSession

DECIMALS = 4  # A tenth of a millimeter.
MIN_TURN_DISTANCE_M = 0.02
CAMERA_POSE_KEYS = dict.fromkeys(("frame", "pose", "position", "look_at", "up"))


def rename_object(session: SetupSession, name: str, new_name: str) -> None:
    key = _find_key(session, name)
    _check_new_names(session, [new_name], replaced=[name])
    is_as_stored = key == new_name == session.preview.reshaped.resolve_name(key)
    session.change(_set_values(session.table, ("objects", key), name=None if is_as_stored else new_name))


def drop_object(session: SetupSession, name: str) -> None:
    session.change(_set_values(session.table, ("objects", _find_key(session, name)), drop=True))


def split_object(session: SetupSession, name: str, names: Sequence[str], axis: str, at: float) -> None:
    """Cut an object `at` meters along its own `axis`."""
    key = _find_key(session, name)
    _check_new_names(session, names, replaced=[name])
    step = {"object": key, "names": list(names), "axis": axis, "at": _round(at)}
    _add_reshaping(session, "split", step, consumed=[key])


def merge_objects(session: SetupSession, names: Sequence[str], new_name: str) -> None:
    keys = [_find_key(session, name) for name in names]
    _check_new_names(session, [new_name], replaced=names)
    _add_reshaping(session, "merge", {"objects": keys, "name": new_name}, consumed=keys)


def extract_object(session: SetupSession, new_name: str, point: np.ndarray, owner: str | None) -> None:
    """Extract the object at `point`, which is in the frame of the object `owner`, or else of the scene."""
    _check_new_names(session, [new_name], replaced=[])
    if owner is not None:
        reshaped = session.preview.reshaped
        entry = reshaped.require_entry(reshaped.resolve_name(_find_key(session, owner)))
        point = transform_points(np.array(entry.scene_from_object), point)
    _add_reshaping(session, "extract", {"name": new_name, "point": _round(point)}, consumed=[])


def suggest_names(session: SetupSession, stem: str) -> Iterator[str]:
    """Yield numbered names that no object has or had."""
    preview = session.preview
    edits = preview.final.manifest.edits
    used = {*preview.final.entries, *preview.reshaped.entries, *edits.renamed, *edits.gone}
    numbered = (f"{stem[:55]}_{number}" for number in count(1))
    return (name for name in numbered if name.casefold() not in map(str.casefold, used))


def find_focus(manifest: Manifest) -> np.ndarray:
    """Return the middle of the objects, which a newly placed robot or camera faces."""
    places = [np.array(entry.scene_from_object)[:3, 3] for entry in manifest.objects]
    return np.asarray(np.mean(places, axis=0) if places else manifest.workspace.center())


def place_robot(session: SetupSession, point: np.ndarray) -> None:
    """Stand the robot at a point of the static scene, facing the objects.

    Above the main support the point must be on a level surface. Below it, the robot gets a stand.
    """
    final = session.preview.final
    focus = find_focus(final.manifest)
    is_raised = point[2] > GROUND_TOLERANCE_M
    foot_height = load_robot_model(final.folder, final.manifest.require_robot()).foot_height
    position = point - (0, 0, foot_height) if is_raised else point[:2]
    table = _set_robot_pose(session, position=_round(position), yaw_degrees=_measure_yaw(focus - point))
    if is_raised:
        trial = session.try_table(table).final
        with closing(World(trial.folder, trial.manifest)) as world:
            if measure_stand(world, world.robot.scene_from_base.copy()) is not None:
                raise InputError("The robot cannot stand there. Click a level surface, or the floor.")
    session.change(table)


def turn_robot(session: SetupSession, point: np.ndarray) -> None:
    offset = point - np.array(session.preview.final.manifest.require_robot().scene_from_base)[:3, 3]
    if np.linalg.norm(offset[:2]) < MIN_TURN_DISTANCE_M:
        raise InputError("That is where the robot stands. Click the point that it should face.")
    session.change(_set_robot_pose(session, yaw_degrees=_measure_yaw(offset)))


def add_camera(session: SetupSession, name: str, eye: ArrayLike, target: ArrayLike, up: ArrayLike) -> None:
    """Add a fixed camera. The arguments are in the scene frame."""
    if not re.fullmatch(CAMERA_NAME_PATTERN, name):
        raise InputError(f"{name!r:.80} is no camera's name. Give up to 60 letters, digits and underscores.")
    if any(camera.name == name for camera in session.preview.final.manifest.cameras):
        raise InputError(f"There is already a camera called {name}. Choose another name.")
    pose = {"position": _round(eye), "look_at": _round(target), "up": _round(up)}
    session.change(_set_values(session.table, ("cameras", name), drop=None, mount="scene", **pose))


def move_camera(
    session: SetupSession,
    camera: Camera,
    scene_from_tool: np.ndarray,
    eye: ArrayLike,
    target: ArrayLike,
    up: ArrayLike,
) -> None:
    """Give a camera a pose in the scene frame. A wrist camera stays on the tool, at `scene_from_tool`."""
    if session.table.get("cameras", {}).get(camera.name, {}).get("backdrop"):
        raise InputError(
            f"{session.file.path.name} gives {camera.name} a `backdrop`, which fits only its present pose. "
            "Remove that line first."
        )
    mount_from_scene = invert(scene_from_tool) if camera.mount == "tool" else np.eye(4)
    eye, target = transform_points(mount_from_scene, np.array([eye, target]))
    up = mount_from_scene[:3, :3] @ np.asarray(up)
    pose = {"mount": camera.mount, "position": _round(eye), "look_at": _round(target), "up": _round(up)}
    session.change(_set_values(session.table, ("cameras", camera.name), **CAMERA_POSE_KEYS | pose))


def set_field_of_view(session: SetupSession, name: str, degrees: float) -> None:
    session.change(_set_values(session.table, ("cameras", name), intrinsics=None, fov_degrees=float(degrees)))


def drop_camera(session: SetupSession, name: str) -> None:
    keys = dict.fromkeys(session.table.get("cameras", {}).get(name, {}))
    table = _set_values(session.table, ("cameras", name), **keys)
    if any(camera.name == name for camera in session.try_table(table).final.manifest.cameras):
        table = _set_values(table, ("cameras", name), drop=True)
    session.change(table)


def describe_corrections(table: Table) -> list[str]:
    """Return a line for each correction."""
    lines = []
    for step in sort_reshapings(Corrections.model_validate(table).reshapings):
        match step.model_dump():
            case {"objects": objects, "name": name}:
                lines.append(f"Merge {' and '.join(objects)} into {name}")
            case {"object": name, "names": names}:
                lines.append(f"Split {name} into {' and '.join(names)}")
            case {"name": name}:
                lines.append(f"Extract {name}")
    lines += [f"Add {addition['name']}" for addition in table.get("add", [])]
    for name, values in table.get("objects", {}).items():
        lines += _describe_values(name, values)
    lines += _describe_values("the robot", table.get("robot", {}))
    for name, values in table.get("cameras", {}).items():
        lines += _describe_values(f"the camera {name}", values)
    described = {"merge", "split", "extract", "add", "objects", "robot", "cameras"}
    return lines + [f"Change the {section}" for section in table if section not in described]


def _describe_values(subject: str, values: Table) -> Iterator[str]:
    if values.get("drop"):
        yield f"Drop {subject}"
        return
    pose_keys = {*CAMERA_POSE_KEYS, "mount", "yaw_degrees", "assumed"}
    if "name" in values:
        yield f"Rename {subject} to {values['name']}"
    if pose_keys & values.keys():
        yield f"Place {subject}"
    if others := [key for key in values if key not in {"name", "drop", *pose_keys}]:
        yield f"Set {', '.join(others)} of {subject}"


def _find_key(session: SetupSession, name: str) -> str:
    """Return the name by which the corrections refer to the object that is shown as `name`."""
    reshaped, objects = session.preview.reshaped, session.table.get("objects", {})
    session.preview.final.require_entry(name)
    if any(addition["name"] == name for addition in session.table.get("add", [])):
        raise InputError(f"{name} comes from [[add]] in {session.file.path.name}. Change it there.")
    for key, values in objects.items():
        if not values.get("drop") and values.get("name", reshaped.resolve_name(key)) == name:
            return str(key)
    return name


def _check_new_names(session: SetupSession, names: Sequence[str], replaced: Sequence[str]) -> None:
    """Refuse names that are malformed or in use. The objects that are shown as `replaced` give up theirs."""
    preview = session.preview
    keys = {_find_key(session, name) for name in replaced}
    shown = {name.casefold() for name in preview.final.entries if name not in replaced}
    earlier = {*preview.reshaped.entries, *session.table.get("objects", {})}
    earlier -= keys | {preview.reshaped.resolve_name(key) for key in keys}
    for name in names:
        try:
            check_name(name)
        except ValueError as error:
            raise InputError(f"{name!r:.80} cannot be used: {error}.") from error
        if name.casefold() in shown:
            raise InputError(f"There is already an object called {name}. Choose another name.")
        if name.casefold() in map(str.casefold, earlier):
            raise InputError(f"The corrections still use {name} for another object. Choose another name.")
        shown.add(name.casefold())


def _add_reshaping(session: SetupSession, kind: str, step: Table, consumed: Sequence[str]) -> None:
    """Add a step that runs after all earlier ones, and that replaces the objects with the keys `consumed`."""
    table = session.table
    for key in consumed:
        if values := [value for value in table.get("objects", {}).get(key, {}) if value != "name"]:
            raise InputError(
                f"{session.file.path.name} sets `{values[0]}` of {key}, which a {kind} would lose. "
                "Remove that line, or apply the file and start a new one."
            )
        table = _set_values(table, ("objects", key), name=None)
    before = sort_reshapings(Corrections.model_validate(table).reshapings)
    extended = Corrections.model_validate(table | {kind: [*table.get(kind, []), step]})
    added = getattr(extended, kind)[-1]
    if added.model_dump_json() in session.preview.reshaped.manifest.edits.reshaped:  # An edit would skip it.
        raise InputError(f"The same {kind} was made before. Choose another name.")
    if sort_reshapings(extended.reshapings) != [*before, added]:
        step = step | {"order": max(earlier.order for earlier in before) + 1}
    session.change(table | {kind: [*table.get(kind, []), step]})


def _set_robot_pose(session: SetupSession, **pose: Any) -> Table:
    return _set_values(session.table, ("robot",), **pose, assumed=True)


def _set_values(table: Table, path: Sequence[str], /, **values: Any) -> Table:
    """Return a copy of `table` with values set in a nested table. None removes a key, and empty tables go."""
    if path:
        values = {path[0]: _set_values(table.get(path[0], {}), path[1:], **values) or None}
    return {key: value for key, value in (table | values).items() if value is not None}


def _measure_yaw(direction: np.ndarray) -> float:
    return round(float(np.degrees(compute_heading(direction))), 1)


def _round(values: ArrayLike) -> Any:
    return (np.round(np.asarray(values, float), DECIMALS) + 0.0).tolist()  # Adding zero removes -0.0.
