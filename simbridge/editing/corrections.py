"""Apply corrections, from a TOML file or a dict, to a stored scene."""

import logging
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.warnings import ROBOT_PLACEMENT, UNSTABLE_OBJECT
from reconstruct.physics.settling import find_penetrations, measure_corner_shift, settle_objects
from reconstruct.runtime.config_files import check_nesting, read_toml, resolve_config_path, validate_table
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scans.options import Location
from simbridge.editing.additions import import_object
from simbridge.editing.backdrops import change_backdrops
from simbridge.editing.background_scans import apply_background_scan
from simbridge.editing.cameras import change_cameras
from simbridge.editing.draft import MAX_PLACED_OVERLAP_M, Draft, revise_scene
from simbridge.editing.extraction.extract import extract_object
from simbridge.editing.fill import change_fill
from simbridge.editing.object_scans import apply_object_scan
from simbridge.editing.reshaping import merge_objects, split_object
from simbridge.editing.robot import change_robot
from simbridge.editing.schema import Corrections, Extract, Merge, Reshaping, Split
from simbridge.editing.values import apply_values, check_density, rename_and_record, to_measured_values
from simbridge.scene import Scene, SceneLike, load_scene, resolve_scene_folder

logger = logging.getLogger(__name__)

NOTABLE_MOVE_M = 0.01


def edit(scene: SceneLike, corrections: Mapping[str, Any] | Location, out: Location | None = None) -> Scene:
    """Apply corrections to a stored scene, as the command `simbridge edit` does.

    The scene changes whole or not at all. Applying the same corrections again changes nothing more.

    Args:
        scene: A scene or its folder. A `Scene` that is already open is not updated: use the returned one.
        corrections: The path of a TOML file, or a dict with the same keys. Paths in a file are relative to
            that file, and those in a dict to the current folder.
        out: A folder for the corrected scene, so that `scene` stays as it is. By default it is replaced.

    Returns:
        The corrected scene, opened.

    Raises:
        InputError: A correction is invalid or cannot be applied, or another run is writing to the scene.
    """
    folder = scene.folder if isinstance(scene, Scene) else resolve_scene_folder(scene)
    destination = None if out is None else resolve_scene_folder(out)
    changes, source = _read_corrections(corrections)
    with revise_scene(folder, destination) as draft:
        if changes.robot and changes.robot.description:  # The robot is placed again, so its warnings are new.
            earlier_warnings = draft.manifest.without_warnings(ROBOT_PLACEMENT).quality.warning_records
        else:
            earlier_warnings = draft.manifest.quality.warning_records
        try:
            apply_corrections(draft, changes, source)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
    for warning in draft.manifest.quality.warning_records:
        if warning not in earlier_warnings:
            logger.warning(warning.text)
    return load_scene(destination or folder, scene.device.type if isinstance(scene, Scene) else "auto")


def _read_corrections(given: Mapping[str, Any] | Location) -> tuple[Corrections, Path]:
    """Return the validated corrections, and the file that errors name and that paths are relative to."""
    if isinstance(given, str | PathLike):
        file = Path(given).expanduser()
        return read_toml(file, Corrections), file
    if not isinstance(given, Mapping):
        raise InputError(f"The corrections are {given!r:.60}. Give a dict, or the path of a TOML file.")
    source = Path("corrections")  # A dict is treated as a file in the current folder.
    check_nesting(given, source)
    return validate_table(_to_toml_types(given), Corrections, source), source


def _to_toml_types(value: Any) -> Any:
    """Convert the tuples, NumPy values and paths in a dict to the types that a TOML file gives."""
    if isinstance(value, Mapping):
        return {key: _to_toml_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_toml_types(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return fspath(value) if isinstance(value, PathLike) else value


def apply_corrections(draft: Draft, corrections: Corrections, file: Path) -> None:
    """Apply corrections to a draft. Their paths are relative to `file`."""
    for step in list_new_reshapings(draft, corrections):
        apply_reshaping(draft, step)
    for old, change in corrections.objects.items():
        if change.name != old and change.name in corrections.objects:
            raise InputError(f"{old} is renamed {change.name}, which has its own table. Use two files.")
    for name, change in corrections.objects.items():
        if change.drop and not draft.was_removed(name):
            draft.remove(draft.resolve_name(name))
    changes = [
        (rename_and_record(draft, draft.resolve_name(name), change.name), change)
        for name, change in corrections.objects.items()
        if not change.drop
    ]
    if len({addition.name for addition in corrections.add}) < len(corrections.add):
        raise InputError("Two additions have the same name. Give each its own.")
    for addition in corrections.add:
        if addition.name in draft.manifest.edits.added:
            draft.remove(addition.name)
        apply_values(draft, import_object(draft, addition, file), addition)
        if addition.urdf is not None and addition.mass is None:  # The file's own masses may be in grams.
            check_density(draft.folder, draft.require_entry(addition.name))
        draft.record_edits(added=sorted({*draft.manifest.edits.added, addition.name}))
    for name, change in changes:
        if change.scan is not None:
            apply_object_scan(draft, name, change, file)
        apply_values(draft, draft.require_entry(name), change)
    supports = {support.name: support for support in draft.manifest.supports}
    for name, surface in corrections.supports.items():
        if name not in supports:
            raise unknown_name_error("support", name, supports)
        supports[name] = supports[name].model_copy(update=to_measured_values(surface))
    draft.update_manifest(supports=list(supports.values()))
    moved = [name for name, change in changes if change.position or change.yaw_degrees is not None]
    draft.record_edits(placed=sorted({*draft.manifest.edits.placed, *moved}))
    with report_if_slow("Settling the objects"):
        _settle_and_check(draft, moved + [addition.name for addition in corrections.add])
    if corrections.background is not None and corrections.background.scan is not None:
        apply_background_scan(draft, resolve_config_path(file, corrections.background.scan))
    if corrections.background is not None and corrections.background.fill is not None:
        draft.manifest = change_fill(draft.folder, draft.manifest, corrections.background.fill)
    change_robot_and_cameras(draft, corrections, file)


def change_robot_and_cameras(draft: Draft, corrections: Corrections, file: Path) -> None:
    if corrections.robot is not None:
        change_robot(draft, corrections.robot, file)
    if corrections.cameras:
        change_cameras(draft, corrections.cameras)
        draft.manifest = change_backdrops(draft.folder, draft.manifest, corrections.cameras, file)


def list_new_reshapings(draft: Draft, corrections: Corrections) -> list[Reshaping]:
    """Return the merges, splits and extractions that the draft has not had yet, in the order they run."""
    steps = {step.model_dump_json(): step for step in corrections.reshapings}
    pending = [step for text, step in steps.items() if text not in draft.manifest.edits.reshaped]
    return sort_reshapings(pending, draft.entries)


def sort_reshapings(steps: list[Reshaping], existing_names: Iterable[str] = ()) -> list[Reshaping]:
    """Sort steps by their `order`. Among equals, those that use an object yet to be extracted come last."""
    awaited = {step.name for step in steps if isinstance(step, Extract)} - set(existing_names)
    postponed: list[Reshaping] = []
    for step in steps:
        if isinstance(step, Merge) and awaited & set(step.objects):
            postponed.append(step)
            awaited.add(step.name)
        elif isinstance(step, Split) and step.object in awaited:
            postponed.append(step)
            awaited.update(step.names)
    return sorted(steps, key=lambda step: (step.order, step in postponed))


def apply_reshaping(draft: Draft, step: Reshaping) -> None:
    text = step.model_dump_json()
    if isinstance(step, Merge):
        with report_if_slow(f"Merging {step.name}"):
            merge_objects(draft, step)
    elif isinstance(step, Split):
        with report_if_slow(f"Splitting {step.object}"):
            split_object(draft, step)
    else:
        with report_if_slow(f"Extracting {step.name}"):
            low, high = extract_object(draft, step).tolist()
        draft.record_edits(extracted=draft.manifest.edits.extracted | {text: (low, high)})
    draft.record_edits(reshaped=[*draft.manifest.edits.reshaped, text])


def _settle_and_check(draft: Draft, placed_names: list[str]) -> None:
    """Let the objects come to rest. Refuse a newly placed object that overlaps another or falls."""
    for name, other, depth in find_penetrations(draft.folder, draft.manifest):
        if depth > MAX_PLACED_OVERLAP_M and {name, other} & set(placed_names):
            raise InputError(f"{name} would be {1000 * depth:.0f} mm inside {other}. Change its `position`.")
    before, unsettled = draft.entries, draft.manifest
    draft.manifest = settle_objects(draft.folder, draft.manifest, may_fall=frozenset(before))
    for name in placed_names:
        has_fallen = draft.manifest.find_warnings(UNSTABLE_OBJECT, name)
        if has_fallen and not unsettled.find_warnings(UNSTABLE_OBJECT, name):
            raise InputError(f"{name} would fall, with nothing beneath it. Change its `position`, or fix it.")
    for entry in draft.manifest.objects:
        start = np.array(before[entry.name].scene_from_object)
        move = measure_corner_shift(entry, start, np.array(entry.scene_from_object))
        if move > NOTABLE_MOVE_M:
            logger.warning("%s moved by %.0f mm before it came to rest.", entry.name, 1000 * move)
