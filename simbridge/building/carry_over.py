"""Carry an earlier scene's corrections and calibrations over to the scene that is built in its place.

Each `carry_*` generator yields a phrase for every edit that it cannot keep. The phrases form one warning.
"""

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.spatial import KDTree

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, transform_points
from reconstruct.core.warnings import ROBOT_PLACEMENT, UNSTABLE_OBJECT
from reconstruct.physics.settling import anchor_piles, settle_objects
from reconstruct.scene.manifest import Camera, Edits, Manifest, Record, Robot, SceneObject
from reconstruct.scene.previous import PreviousScene
from reconstruct.scene.splat_ply import read_ply
from simbridge.calibration.robot_extraction import extract_scanned_robot
from simbridge.editing.background_scans import merge_background
from simbridge.editing.draft import Draft
from simbridge.editing.extraction.extract import extract_object
from simbridge.editing.fill import change_fill
from simbridge.editing.object_scans import repeat_object_scans
from simbridge.editing.reshaping import merge_objects, split_object
from simbridge.editing.schema import Extract, Merge, Split
from simbridge.editing.values import copy_object_files, rename_object
from simbridge.robots.importing import ROBOT_FOLDER, find_outdated_settings, is_same_arm, remount_wrist_camera
from simbridge.robots.model import load_robot_model
from simbridge.scene import load_scene

TRANSFORM_TOLERANCE = 1e-4  # Fusion on a GPU sums in no fixed order, so two builds differ slightly.
MAX_MEDIAN_GAP_VOXELS = 3.0  # Two backgrounds show the same place if their splats are this close.
MAX_TILT_RAD = np.radians(2)
MAX_HEIGHT_CHANGE_M = 0.01
MAX_COMPARED_POINTS = 5000

INERTIAL_FIELDS = ("mass", "center_of_mass", "inertia")
PHYSICAL_FIELDS = (*INERTIAL_FIELDS, "friction", "restitution")
SAME_SIZE_TOLERANCE_M = 0.002
# An old and a new object match if they differ by less than these shares of the old one's longest side.
MAX_SIZE_DIFFERENCE_SHARE = 0.2
MAX_OFFSET_SHARE = 0.25


@dataclass(frozen=True)
class AlignedScene:
    """The earlier scene, with the transform from its frame to the new scene's."""

    folder: Path
    manifest: Manifest
    new_from_old: np.ndarray | None  # None if the new scan is of another place, or in another frame.
    same_shapes: bool  # Whether fusion gave the same geometry, as it does at any quality setting.

    @classmethod
    def align(cls, draft: Draft, folder: Path, manifest: Manifest) -> Self:
        voxel = draft.manifest.built_from.voxel_size_m
        new_from_old = np.array(draft.manifest.scene_from_scan) @ invert(np.array(manifest.scene_from_scan))
        same_frame = np.allclose(new_from_old, np.eye(4), 0, TRANSFORM_TOLERANCE)
        if same_frame and np.isclose(voxel, manifest.built_from.voxel_size_m):
            return cls(folder, manifest, np.eye(4), True)
        old = read_ply(folder / manifest.background.splats).means.numpy()
        new = read_ply(draft.folder / draft.manifest.background.splats).means.numpy()
        # Any two tables coincide, so compare the points above the table if there are enough of them.
        subsets = (old[heights > MAX_MEDIAN_GAP_VOXELS * voxel] for heights in (old[:, 2], np.abs(old[:, 2])))
        sample = next((points for points in subsets if len(points) >= MAX_COMPARED_POINTS // 10), old)
        sample = sample[:: len(sample) // MAX_COMPARED_POINTS + 1]
        gaps = KDTree(new).query(transform_points(new_from_old, sample))[0]
        is_level = new_from_old[2, 2] > np.cos(MAX_TILT_RAD) and abs(new_from_old[2, 3]) < MAX_HEIGHT_CHANGE_M
        same_place = is_level and np.median(gaps) < MAX_MEDIAN_GAP_VOXELS * voxel
        return cls(folder, manifest, new_from_old if same_place else None, False)

    def to_new_frame(self, pose: list[list[float]]) -> list[list[float]]:
        assert self.new_from_old is not None
        return (self.new_from_old @ pose).tolist()


def carry_over_edits(
    folder: Path, manifest: Manifest, robot: Robot, previous: PreviousScene, keeps_robot: bool
) -> tuple[Manifest, Robot | None, list[str]]:
    """Apply the `previous` scene's corrections and calibrations to the new scene in `folder`.

    Return the manifest, the robot if it has yet to be placed, and descriptions of what could not be kept.
    """
    lost = [f"the changes that were made by hand to {name}" for name in previous.changed_by_hand[:3]]
    if not previous.is_revised:
        return manifest, robot, lost
    try:
        old = load_scene(previous.folder, "cpu").manifest
    except InputError:
        return manifest, robot, ["the corrections and calibrations, since that scene is damaged"]
    draft = Draft(folder, manifest.model_copy(update={"robot": robot}))
    former = AlignedScene.align(draft, previous.folder, old)
    lost += carry_objects(draft, former)
    lost += carry_robot(draft, former, keeps_robot)  # Some objects may turn out to be robot parts.
    lost += repeat_drops(draft, former)
    lost += carry_supports(draft, former)
    lost += carry_background_scan(draft, former)
    if old.edits.dropped_fill:
        draft.manifest = change_fill(folder, draft.manifest, is_wanted=False)
    same_arm = has_same_arm(draft, former)
    lost += carry_cameras(draft, former, same_arm)
    draft.manifest = anchor_piles(folder, draft.manifest)  # Repeated splits make objects that touch.
    if not former.same_shapes:
        draft.manifest = settle_objects(folder, draft.manifest, may_fall=frozenset(draft.entries))
    elif same_arm and keeps_robot:
        return draft.manifest.with_warnings(*old.find_warnings(ROBOT_PLACEMENT)), None, lost
    return draft.manifest.model_copy(update={"robot": None}), draft.manifest.robot, lost


def carry_objects(draft: Draft, former: AlignedScene) -> Iterator[str]:
    """Repeat merges, splits and extractions, restore objects' names and values, and copy added objects."""
    old, edits = former.manifest, former.manifest.edits
    fixed = {entry.name for entry in old.fixtures}
    scanned = [entry for entry in old.objects + old.fixtures if entry.name not in edits.added]
    repeated = _repeat_reshapings(draft, edits) if former.same_shapes else []
    reshaped = bool(repeated)
    if not reshaped and set(edits.reshaped) - set(edits.extracted):
        yield "the merges and splits, since the objects are not the same"
    for text in (text for text in edits.extracted if text not in repeated):
        yield f"the extraction of {_read_name(text)}, since it does not give the same object in this build"
    matches = _match_objects(draft, former, scanned)
    _rename_all(draft, {new: entry.name for new, entry in matches.items()})
    placed = {edits.renamed.get(name, name) for name in edits.placed} | set(edits.placed)
    for entry in scanned:
        if entry.name in placed and not (former.same_shapes and entry in matches.values()):
            yield f"the place that {entry.name} was given, since it now stands as it was scanned"
        by_user = entry.name in fixed and not old.find_warnings(UNSTABLE_OBJECT, entry.name)
        if entry.second_scans and not (
            entry in matches.values() and _repeat_second_scans(draft, former, entry)
        ):
            yield f"the second scan of {entry.name}, since it does not match an object of this build"
        if entry in matches.values():
            is_fixed = entry.name in fixed if former.same_shapes else by_user
            _copy_values(draft, entry, former.same_shapes, is_fixed, reshaped)
        elif by_user or _select_known_values(entry) or entry.name in edits.renamed.values():
            yield f"the name and values of {entry.name}, since no object like it is at its place"
    for entry in (body for body in old.objects + old.fixtures if body.name in edits.added):
        if former.new_from_old is None:
            yield f"the added {entry.name}, since its place is not known in this scan"
            continue
        _rename_all(draft, {}, freeing=entry.name)
        moved = entry.model_copy(update={"scene_from_object": former.to_new_frame(entry.scene_from_object)})
        copy = copy_object_files(moved, former.folder, draft.folder, entry.name)
        draft.put(copy, fixed=entry.name in fixed)
    present = set(draft.entries) & {entry.name for entry in old.objects + old.fixtures}
    draft.record_edits(
        renamed={
            old_name: name
            for old_name, name in edits.renamed.items()
            if former.same_shapes or (name in present and old_name not in draft.entries)
        },
        added=[name for name in edits.added if name in present],
        placed=edits.placed if former.same_shapes else [],
        reshaped=repeated,
        extracted={text: bounds for text, bounds in edits.extracted.items() if text in repeated},
    )


def repeat_drops(draft: Draft, former: AlignedScene) -> Iterator[str]:
    edits, old = former.manifest.edits, former.manifest.objects + former.manifest.fixtures
    if not former.same_shapes:
        if edits.gone and not edits.reshaped and not (former.manifest.robot and former.manifest.robot.splats):
            yield f"the dropping of {', '.join(edits.gone)}, since the objects are not the same"
        return
    if draft.manifest.edits.reshaped or not edits.reshaped:
        for name in set(draft.entries) - {entry.name for entry in old}:
            if edits.renamed.get(name, name) in edits.gone:
                draft.remove(name)
    draft.record_edits(gone=[name for name in edits.gone if name not in draft.entries])


def carry_supports(draft: Draft, former: AlignedScene) -> Iterator[str]:
    supports = {support.name: support for support in draft.manifest.supports}
    for number, support in enumerate(former.manifest.supports):
        same = former.same_shapes or (number == 0 and former.new_from_old is not None)
        if same and support.name in supports:
            supports[support.name] = supports[support.name].model_copy(update=_select_known_values(support))
        elif _select_known_values(support):
            yield f"the values of {support.name}, since it may be another surface in this scan"
    draft.update_manifest(supports=list(supports.values()))


def carry_background_scan(draft: Draft, former: AlignedScene) -> Iterator[str]:
    """Take what a scan of the empty table saw from the earlier scene, whose background holds it."""
    digest = former.manifest.edits.background_scan
    if digest is None:
        return
    if former.new_from_old is None:
        yield "the scan of the empty table, since its place is not known in this scan"
        return
    merge_background(draft, Draft(former.folder, former.manifest), former.new_from_old)
    draft.record_edits(background_scan=digest)


def _select_known_values(body: Record) -> dict[str, Any]:
    values = {name: getattr(body, name, None) for name in PHYSICAL_FIELDS}
    return {name: value for name, value in values.items() if value and value.source != "assumed"}


def _read_name(extraction: str) -> str:
    try:
        return Extract.model_validate_json(extraction).name
    except ValueError:  # The manifest's record is corrupt.
        return "an object"


def _repeat_reshapings(draft: Draft, edits: Edits) -> list[str]:
    """Repeat the earlier merges and splits (all or none), and each extraction whose object is found.

    Objects get their latest names. Return the entries of `edits.reshaped` that were repeated.
    """

    def latest_name(name: str) -> str:
        return edits.renamed.get(name, name)

    if not edits.reshaped or len({*map(latest_name, draft.entries)}) < len(draft.entries):
        return []
    before, repeated = draft.manifest, []
    folders = [draft.folder / "objects", (draft.folder / draft.manifest.background.splats).parent]
    folders[0].mkdir(exist_ok=True)
    backups = [shutil.copytree(folder, folder.with_name(f".{folder.name}")) for folder in folders]
    try:
        _rename_all(draft, {name: latest_name(name) for name in draft.entries})
        for text in edits.reshaped:
            step = json.loads(text)
            if text in edits.extracted:
                if not _repeat_extraction(draft, text, edits):
                    continue
            elif "objects" in step:
                objects = [latest_name(name) for name in step["objects"]]
                merge_objects(draft, Merge(objects=objects, name=latest_name(step["name"])))
            else:
                names = {"object": latest_name(step["object"]), "names": [*map(latest_name, step["names"])]}
                split_object(draft, Split.model_validate(step | names))
            repeated.append(text)
    except ValueError:  # A step was refused, or its record in the manifest is corrupt.
        repeated = []
    for folder, backup in zip(folders, backups, strict=True):
        shutil.rmtree(backup if repeated else folder)
        if not repeated:
            backup.rename(folder)
    if not repeated:
        draft.manifest = before
    return repeated


def _repeat_extraction(draft: Draft, text: str, edits: Edits) -> bool:
    request = Extract.model_validate_json(text)
    name = edits.renamed.get(request.name, request.name)
    if name in draft.entries and name in edits.renamed.values():  # A whole fixture was freed and renamed.
        draft.put(draft.entries[name], fixed=False)
        return True
    try:
        extract_object(draft, request.model_copy(update={"name": name}), edits.extracted[text])
    except InputError:
        return False
    return True


def _repeat_second_scans(draft: Draft, former: AlignedScene, old: SceneObject) -> bool:
    new_from_old = np.eye(4)  # The old object may have been moved, but its own frame is the same.
    if not former.same_shapes:
        pose = np.array(draft.entries[old.name].scene_from_object)
        new_from_old = invert(pose) @ former.to_new_frame(old.scene_from_object)
    return repeat_object_scans(draft, old.name, Draft(former.folder, former.manifest), old, new_from_old)


def _match_objects(draft: Draft, former: AlignedScene, scanned: list[SceneObject]) -> dict[str, SceneObject]:
    """Map each new object's name to the old object that it matches: by name, or else by position and size."""
    renamed = former.manifest.edits.renamed
    matches = dict[str, SceneObject]()
    if former.new_from_old is None:
        return matches
    candidates = []
    for old in scanned:
        place = np.array(former.to_new_frame(old.scene_from_object))[:3, 3]
        for name, new in draft.entries.items():
            size_error = np.abs(np.subtract(old.size, new.size)).max()
            gap = np.linalg.norm(np.array(new.scene_from_object)[:3, 3] - place) / max(old.size)
            same_name = old.name in (name, renamed.get(name))
            if former.same_shapes and same_name and size_error < SAME_SIZE_TOLERANCE_M:
                candidates.append((0, gap, name, old))
            elif gap < MAX_OFFSET_SHARE and size_error < MAX_SIZE_DIFFERENCE_SHARE * max(old.size):
                candidates.append((1, gap, name, old))
    for *_, name, old in sorted(candidates, key=lambda candidate: candidate[:2]):
        if name not in matches and old not in matches.values():
            matches[name] = old
    return matches


def _rename_all(draft: Draft, names: Mapping[str, str], freeing: str = "") -> None:
    """Rename objects at once. Any other object with a new name or the name `freeing` becomes `object_N`."""
    wanted = {name.casefold() for name in (*names.values(), freeing)}
    spare = (name for n in count(1) if (name := f"object_{n}") not in wanted and name not in draft.entries)
    clashing = [name for name in draft.entries if name not in names and name.casefold() in wanted]
    moves = [(old, new) for old, new in names.items() if old != new] + [*zip(clashing, spare, strict=False)]
    for number, (old, _) in enumerate(moves):
        rename_object(draft, old, f"-{number}")  # No user's name begins with a dash.
    for number, (_, new) in enumerate(moves):
        rename_object(draft, f"-{number}", new)


def _copy_values(draft: Draft, old: SceneObject, same_shapes: bool, fixed: bool, reshaped: bool) -> None:
    new = draft.entries[old.name]
    values = _select_known_values(old)
    if same_shapes and np.allclose(old.size, new.size, 0, SAME_SIZE_TOLERANCE_M):
        values |= {"scene_from_object": old.scene_from_object, "turned_rad": old.turned_rad}
        # An assumed mass is estimated again, unless a reshaping may have derived it from a measured one.
        if "mass" in values or reshaped:
            values |= {name: getattr(old, name) for name in INERTIAL_FIELDS}
        values |= {"friction": old.friction, "restitution": old.restitution}
    elif "mass" in values:
        inertia = np.multiply(new.inertia.value, old.mass.value / new.mass.value).tolist()
        values["inertia"] = new.inertia.model_copy(update={"value": inertia})
    draft.put(new.model_copy(update=values), fixed=fixed if same_shapes or fixed else None)


def carry_robot(draft: Draft, former: AlignedScene, keeps_model: bool) -> Iterator[str]:
    """Copy the earlier robot's base pose and motors to the draft, and its model too if `keeps_model`."""
    old, given = former.manifest.robot, draft.manifest.robot
    assert given is not None
    if old is None:
        return
    if keeps_model:
        shutil.rmtree(draft.folder / ROBOT_FOLDER, ignore_errors=True)
        if old.description is not None:
            shutil.copytree(former.folder / ROBOT_FOLDER, draft.folder / ROBOT_FOLDER)
    elif not has_same_arm(draft, former):
        if old.source != "assumed" or old.motors:
            yield f"the place and motors of {old.model}, since the robot is now {given.model}"
        if old.home or old.finger_friction:
            yield f"the home posture and finger friction of {old.model}, since the robot is now {given.model}"
        if old.colors or old.gloss is not None or former.manifest.illumination:
            yield f"the colors of {old.model} and the light on it, since the robot is now {given.model}"
        return
    model = {} if keeps_model else {"model": given.model, "description": given.description}
    robot = old.model_copy(update={"splats": {}, "scanned_posture": None, **model})
    models = load_robot_model(former.folder, old), load_robot_model(draft.folder, robot)
    outdated = find_outdated_settings(old, *models)
    yield from outdated.values()
    robot = robot.model_copy(update={name: Robot.model_fields[name].default for name in outdated})
    if former.new_from_old is None:
        if old.source != "assumed":
            yield "the robot's place, since it is not known in this scan"
        robot = robot.model_copy(update={"source": "assumed", "residual_m": None})
    else:
        robot = robot.model_copy(update={"scene_from_base": former.to_new_frame(old.scene_from_base)})
        if old.scanned_posture is not None:
            robot = extract_scanned_robot(draft, robot, old.scanned_posture)
        elif old.splats:
            yield "the robot's removal from the scan, since its posture was not stored"
    draft.update_manifest(robot=robot)
    if (light := former.manifest.illumination) is not None:
        if former.new_from_old is None:
            yield "the light from the robot's photo, since its direction is not known in this scan"
            return
        to_lamp, to_sky = (np.array([light.to_lamp, light.to_sky]) @ former.new_from_old[:3, :3].T).tolist()
        draft.update_manifest(illumination=light.model_copy(update={"to_lamp": to_lamp, "to_sky": to_sky}))


def carry_cameras(draft: Draft, former: AlignedScene, same_arm: bool) -> Iterator[str]:
    cameras = []
    for camera in former.manifest.cameras:
        on_hand = camera.mount == "tool"
        if on_hand and same_arm:
            old = load_robot_model(former.folder, former.manifest.require_robot())
            new = load_robot_model(draft.folder, draft.manifest.require_robot())
            cameras.append(remount_wrist_camera(camera, old, new))
            continue
        if not on_hand and former.new_from_old is not None:
            pose = former.to_new_frame(camera.mount_from_camera)
            cameras.append(
                _copy_backdrop(draft, former, camera).model_copy(update={"mount_from_camera": pose})
            )
            continue
        if camera.calibrated or camera.color_map or camera.edited:
            reason = "the robot is different" if on_hand else "its place is not known in this scan"
            what = "calibration" if camera.calibrated or camera.color_map else "settings"
            yield f"the {what} of the camera {camera.name}, since {reason}"
        if camera.name in ("fixed", "wrist"):
            cameras.append(
                camera.model_copy(
                    update={"calibrated": False, "color_map": None, "edited": False, "backdrop": None}
                )
            )
    draft.update_manifest(cameras=cameras)
    draft.record_edits(dropped_cameras=former.manifest.edits.dropped_cameras if cameras else [])


def _copy_backdrop(draft: Draft, former: AlignedScene, camera: Camera) -> Camera:
    """Copy a camera's backdrop, if it has one. If the objects differ, they will be erased from it again."""
    if (backdrop := camera.backdrop) is None:
        return camera
    (draft.folder / backdrop.photo).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(former.folder / backdrop.photo, draft.folder / backdrop.photo)
    erased = backdrop.erased if former.same_shapes else []
    return camera.model_copy(update={"backdrop": backdrop.model_copy(update={"erased": erased})})


def has_same_arm(draft: Draft, former: AlignedScene) -> bool:
    new, old = draft.manifest.robot, former.manifest.robot
    if new is None or old is None:
        return False
    return is_same_arm(load_robot_model(former.folder, old), load_robot_model(draft.folder, new))
