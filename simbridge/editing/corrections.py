"""Apply a file of corrections to a scene. Applying the same file again changes nothing more."""

import logging
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError, unknown_name
from reconstruct.core.warnings import UNSTABLE_OBJECT
from reconstruct.physics.settling import moved_by, overlaps, settled
from reconstruct.runtime.config_files import read_toml
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Manifest
from simbridge.editing.additions import added
from simbridge.editing.draft import DEEPEST_OVERLAP_M, Draft, revised
from simbridge.editing.extraction.extract import extract
from simbridge.editing.reshaping import merge, split
from simbridge.editing.robot import change_robot
from simbridge.editing.schema import Corrections, Extract, Merge, Split
from simbridge.editing.values import (
    apply_values,
    check_density,
    measured_surface,
    rename_and_record,
)

logger = logging.getLogger(__name__)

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
    _reshape(draft, [*corrections.merge, *corrections.split, *corrections.extract])
    for old, change in corrections.objects.items():
        if change.name != old and change.name in corrections.objects:
            raise InputError(
                f"{old} is to be called {change.name}, which has a table of its own. Use two files."
            )
    for name, change in corrections.objects.items():
        if change.drop and not draft.is_gone(name):
            draft.remove(draft.present_name(name))
    changes = {name: change for name, change in corrections.objects.items() if not change.drop}
    names = [
        rename_and_record(draft, draft.present_name(name), change.name) for name, change in changes.items()
    ]
    if len({order.name for order in corrections.add}) < len(corrections.add):
        raise InputError("Two additions have the same name. Give each its own.")
    for order in corrections.add:
        if order.name in draft.manifest.edits.added:
            draft.remove(order.name)
        apply_values(draft, added(draft, order, file), order)
        if order.urdf is not None and order.mass is None:  # The file's own masses may be in grams.
            check_density(draft.folder, draft.entry(order.name))
        draft.note(added=sorted({*draft.manifest.edits.added, order.name}))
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
    draft.note(placed=sorted({*draft.manifest.edits.placed, *moved}))
    with report_if_slow("Settling the objects"):
        _settle(draft, moved + [order.name for order in corrections.add])
    if corrections.robot is not None:
        change_robot(draft, corrections.robot, file)


def _reshape(draft: Draft, orders: list[Merge | Split | Extract]) -> None:
    """Carry out the orders that are new. One that names an object yet to be extracted waits for it."""
    pending = {order.model_dump_json(): order for order in orders}
    pending = {text: order for text, order in pending.items() if text not in draft.manifest.edits.reshaped}
    awaited = {order.name for order in pending.values() if isinstance(order, Extract)} - set(draft.entries)
    postponed = []
    for text, order in pending.items():
        if isinstance(order, Merge) and awaited & set(order.objects):
            postponed.append(text)
            awaited.add(order.name)
        elif isinstance(order, Split) and order.object in awaited:
            postponed.append(text)
            awaited.update(order.names)
    for text in sorted(pending, key=postponed.__contains__):
        order = pending[text]
        if isinstance(order, Merge):
            with report_if_slow(f"Merging {order.name}"):
                merge(draft, order)
        elif isinstance(order, Split):
            with report_if_slow(f"Splitting {order.object}"):
                split(draft, order)
        else:
            with report_if_slow(f"Extracting {order.name}"):
                low, high = extract(draft, order).tolist()
            draft.note(extracted=draft.manifest.edits.extracted | {text: (low, high)})
        draft.note(reshaped=[*draft.manifest.edits.reshaped, text])


def _settle(draft: Draft, placed_names: list[str]) -> None:
    for name, other, depth in overlaps(draft.folder, draft.manifest):
        if depth > DEEPEST_OVERLAP_M and {name, other} & set(placed_names):
            raise InputError(
                f"{name} would be {1000 * depth:.0f} mm inside {other}. Give another `position`."
            )
    before, unsettled = draft.entries, draft.manifest
    draft.manifest = settled(draft.folder, draft.manifest, may_fall=frozenset(before))
    for name in placed_names:
        has_fallen = draft.manifest.find_warnings(UNSTABLE_OBJECT, name)
        if has_fallen and not unsettled.find_warnings(UNSTABLE_OBJECT, name):
            raise InputError(
                f"{name} would fall, with nothing beneath it. Give another `position`, or fix it."
            )
    for entry in draft.manifest.objects:
        move = moved_by(
            entry, np.array(before[entry.name].scene_from_object), np.array(entry.scene_from_object)
        )
        if move > NOTABLE_MOVE_M:
            logger.warning("%s moved by %.0f mm before it came to rest.", entry.name, 1000 * move)
