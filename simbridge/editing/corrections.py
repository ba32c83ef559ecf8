"""Apply a file of corrections to a scene. Applying the same file again changes nothing more."""

import logging
import shutil
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError, unknown_name
from reconstruct.physics.settling import moved_by, overlaps, settled
from reconstruct.records import beside, read_toml
from reconstruct.scene.manifest import Manifest
from simbridge.editing.additions import added
from simbridge.editing.draft import Draft, home_of, revised
from simbridge.editing.forms import Corrections, ObjectChange, RobotChange
from simbridge.editing.reshaping import merge, split
from simbridge.editing.values import apply_values, measured_surface, placed, rehomed
from simbridge.placement import furnish, standing_at
from simbridge.robots.description import describe_robot
from simbridge.robots.importing import install
from simbridge.robots.model import ROBOTS

logger = logging.getLogger(__name__)

DEEPEST_OVERLAP_M = 0.005
NOTABLE_MOVE_M = 0.01


def edit_scene(scene: Path, file: Path, out: Path | None = None) -> Manifest:
    corrections = read_toml(file, Corrections)
    with revised(scene, out) as draft:
        try:
            _apply(draft, corrections, file)
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
    return draft.manifest


def _apply(draft: Draft, corrections: Corrections, file: Path) -> None:
    for merger in corrections.merge:
        merge(draft, merger)
    for cut in corrections.split:
        split(draft, cut)
    for name in (name for name, change in corrections.objects.items() if change.drop):
        if not draft.is_gone(name):
            draft.remove(name)
    changes = {name: change for name, change in corrections.objects.items() if not change.drop}
    names = _rename(draft, changes)
    if len({order.name for order in corrections.add}) < len(corrections.add):
        raise InputError("Two additions have the same name. Give each its own.")
    for order in corrections.add:
        if order.name in draft.manifest.added_names and order.name in draft.entries:
            draft.remove(order.name)
        apply_values(draft, added(draft, order, file), order)
        draft.change(added_names=sorted({*draft.manifest.added_names, order.name}))
    for name, change in zip(names, changes.values(), strict=True):
        apply_values(draft, draft.entry(name), change)
    supports = {support.name: support for support in draft.manifest.supports}
    for name, surface in corrections.supports.items():
        if name not in supports:
            raise unknown_name("support", name, supports)
        supports[name] = supports[name].model_copy(update=measured_surface(surface))
    draft.change(supports=list(supports.values()))
    moved = [
        name
        for name, change in zip(names, changes.values(), strict=True)
        if change.position or change.yaw_degrees is not None
    ]
    _settle(draft, moved + [order.name for order in corrections.add])
    if corrections.robot is not None:
        _change_robot(draft, corrections.robot, file)


def _rename(draft: Draft, changes: dict[str, ObjectChange]) -> list[str]:
    """What each is called afterwards. All leave their names first, so that two can swap."""
    waiting = {}
    for number, (old, change) in enumerate(changes.items()):
        if change.name not in (None, old) and not draft.is_gone(old):
            waiting[f"renamed {number}."] = str(change.name)  # No user's name ends in a dot.
            _move(draft, old, f"renamed {number}.")
    for interim, name in waiting.items():
        draft.claim(name)
        _move(draft, interim, name)
    draft.change(former_names=[name for name in draft.manifest.former_names if name not in waiting])
    return [change.name or old for old, change in changes.items()]


def _move(draft: Draft, old: str, new: str) -> None:
    entry = draft.entry(old)
    draft.put(rehomed(entry, draft.folder, draft.folder, new), replacing=old)
    shutil.rmtree(home_of(draft.folder, entry))


def _settle(draft: Draft, placed_names: list[str]) -> None:
    for name, other, depth in overlaps(draft.folder, draft.manifest):
        if depth > DEEPEST_OVERLAP_M and {name, other} & set(placed_names):
            raise InputError(
                f"{name} would be {1000 * depth:.0f} mm inside {other}. Give another `position`."
            )
    before = draft.entries
    draft.manifest = settled(draft.folder, draft.manifest, may_fall=frozenset(before))
    for entry in draft.manifest.objects:
        move = moved_by(
            entry, np.array(before[entry.name].scene_from_object), np.array(entry.scene_from_object)
        )
        if move > NOTABLE_MOVE_M:
            logger.warning("%s moved by %.0f mm before it came to rest.", entry.name, 1000 * move)


def _change_robot(draft: Draft, change: RobotChange, file: Path) -> None:
    robot = (draft.manifest if draft.manifest.robot else furnish(draft.folder, draft.manifest)).robot
    assert robot is not None
    if change.description is not None:
        given = change.description if change.description in ROBOTS else str(beside(file, change.description))
        description = describe_robot(given)
        if description.name != robot.model or robot.source == "assumed":
            robot, warnings = install(description, draft.folder, np.array(robot.scene_from_base))
            draft.warn(*warnings)
            draft.manifest = furnish(draft.folder, draft.manifest, newcomer=robot)
            robot = draft.manifest.robot or robot
        else:  # It keeps the place, and any splats, that it was given.
            stored, warnings = install(description, draft.folder, np.eye(4), keep_splats=True)
            draft.warn(*warnings)
            robot = robot.model_copy(update={"description": stored.description})
    if change.position is not None or change.yaw_degrees is not None:
        robot = standing_at(robot, placed(np.array(robot.scene_from_base), change), "measured")
    draft.change(robot=robot)
