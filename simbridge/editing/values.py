"""Rename or move an object, or set its measured mass, friction, restitution and joint positions."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import make_pose, rotation_about_z, transform_points
from reconstruct.scene.manifest import Contact, Part, PhysicalValue, SceneObject
from reconstruct.scene.mass_properties import with_mass
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.urdf import Urdf, read_urdf, write_urdf_document
from simbridge.core.poses import compute_heading
from simbridge.editing.draft import Draft, find_object_folder
from simbridge.editing.schema import ContactValues, ObjectValues, PoseChange

logger = logging.getLogger(__name__)

TEMPORARY_NAME = "-renamed"  # No user's name begins with a dash.
AIR_DENSITY_KG_M3 = 1.2
LEAD_DENSITY_KG_M3 = 11_340.0
MAX_DENSITY_KG_M3 = 45_000.0  # Twice that of osmium, since a scan may find too small a volume.


def apply_values(draft: Draft, entry: SceneObject, given: ObjectValues) -> None:
    changes = to_measured_values(given)
    articulated = entry.kind == "articulated"
    if given.mass is not None:
        if articulated:
            _scale_masses(draft.folder / entry.urdf, given.mass / entry.mass.value)
        entry = with_mass(entry, PhysicalValue[float](value=given.mass, source="measured"))
        check_density(draft.folder, entry)
    if given.joints and not articulated:
        raise InputError(f"{entry.name} has no joints. Leave out `joints`.")
    if given.joints:
        tree = read_urdf(draft.folder / entry.urdf)
        changes["joints"] = check_joint_positions(tree, entry.name, entry.joints | given.joints)
        poses = tree.base_from_links(changes["joints"])
        changes["parts"] = [
            part.model_copy(update={"object_from_part": poses[part.link].tolist()}) for part in entry.parts
        ]
    pose = np.array(entry.scene_from_object)
    lowest = transform_points(pose, read_triangles(draft.folder / entry.mesh).vertices)[:, 2].min()
    changes["scene_from_object"] = apply_pose_change(pose, given, pose[2, 3] - lowest).tolist()
    if given.yaw_degrees is not None and entry.unseen is not None:  # Its splats hold the light of the scan.
        turn = np.radians(given.yaw_degrees) - compute_heading(pose[:3, 0])
        changes["turned_rad"] = entry.turned_rad + float(turn)
    if articulated and given.fixed is not None:
        changes["anchored"] = given.fixed
    draft.put(entry.model_copy(update=changes), fixed=False if articulated else given.fixed)


def check_density(folder: Path, entry: SceneObject) -> None:
    """Refuse a mass that implies an impossible density, and warn of one that implies an unlikely density."""
    mesh = trimesh.Trimesh(*read_triangles(folder / entry.mesh), process=False)
    if entry.mass.value > MAX_DENSITY_KG_M3 * mesh.convex_hull.volume:
        raise InputError(
            f"No material makes {entry.name} weigh {entry.mass.value:g} kg at its size. Give its `mass` in "
            f"kilograms: {entry.mass.value:g} g is {entry.mass.value / 1000:g}."
        )
    volume = abs(mesh.volume)
    if volume * AIR_DENSITY_KG_M3 <= entry.mass.value <= volume * LEAD_DENSITY_KG_M3:
        return
    density = entry.mass.value / max(volume, 1e-12)
    if density > LEAD_DENSITY_KG_M3:
        finding = f"{density:,.0f} kg/m3, which is more than that of lead"
    else:
        finding = f"{density:.2g} kg/m3, which is less than that of air"
    message = "At %g kg, %s has a density of %s. Check the mass, which is in kilograms."
    logger.warning(message, entry.mass.value, entry.name, finding)


def to_measured_values(given: ContactValues) -> dict[str, Any]:
    values = {"friction": given.friction, "restitution": given.restitution}
    return {k: PhysicalValue[float](value=v, source="measured") for k, v in values.items() if v is not None}


def apply_pose_change(pose: np.ndarray, given: PoseChange, above_underside: float = 0.0) -> np.ndarray:
    """Return `pose` with the yaw and the underside's position from `given`. An omitted z means 0."""
    yaw = 0.0 if given.yaw_degrees is None else np.radians(given.yaw_degrees) - compute_heading(pose[:3, 0])
    position = pose[:3, 3]
    if given.position is not None:
        position = np.add([*given.position, 0][:3], (0, 0, above_underside))
    return make_pose(rotation_about_z(yaw) @ pose[:3, :3], position)


def check_joint_positions(tree: Urdf, name: str, given: Mapping[str, float]) -> dict[str, float]:
    """Validate joint positions against a URDF, and return a position for each of its free joints."""
    for joint, position in given.items():
        if joint not in tree.free_joints:
            raise unknown_name_error(f"joint of {name}", joint, tree.free_joints)
        low, high = tree.joints[joint].low, tree.joints[joint].high
        if not low <= position <= high:
            advice = f"Give {low:g} to {high:g}, in radians or meters."
            raise InputError(f"{joint} of {name} is {position:g}. {advice}")
    positions = tree.complete_positions(given)
    return {joint: position for joint, position in positions.items() if joint in tree.free_joints}


def copy_object_files(entry: SceneObject, source: Path, target: Path, name: str) -> SceneObject:
    """Copy an object's files into the scene folder `target` under `name`, and return its new entry."""
    old = find_object_folder(source, entry)
    if name in ("", ".", "..") or set(name) & set("/\\"):
        raise InputError(f"An object is called {name!r}, which leads out of its folder. Fix scene.json.")
    shutil.copytree(old, target / "objects" / name)

    def relocate(record: SceneObject | Part | Contact, *fields: str) -> dict[str, str]:
        paths = {field: source / file for field in fields if (file := getattr(record, field))}
        return {field: f"objects/{name}/{path.relative_to(old).as_posix()}" for field, path in paths.items()}

    files = relocate(entry, "splats", "mesh", "collision", "urdf", "visual")
    contact = entry.contact and entry.contact.model_copy(update=relocate(entry.contact, "image"))
    parts = [part.model_copy(update=relocate(part, "splats", "visual")) for part in entry.parts]
    return entry.model_copy(update={"name": name, "parts": parts, "contact": contact, **files})


def rename_object(draft: Draft, old: str, new: str) -> None:
    entry = draft.entries[old]
    draft.put(copy_object_files(entry, draft.folder, draft.folder, new), replacing=old)
    draft.rename_in_warnings(old, new)
    shutil.rmtree(find_object_folder(draft.folder, entry))


def rename_and_record(draft: Draft, old: str, new: str | None) -> str:
    """Rename an object, record the change so that its earlier names still resolve, and return its name."""
    if new is None or new == old:
        return old
    draft.require_entry(old)
    rename_object(draft, old, TEMPORARY_NAME)  # The two may differ only in case.
    draft.require_unused_name(new)
    rename_object(draft, TEMPORARY_NAME, new)
    edits = draft.manifest.edits
    renamed = {earlier: new if name == old else name for earlier, name in edits.renamed.items()} | {old: new}
    draft.record_edits(renamed=renamed, added=[new if name == old else name for name in edits.added])
    return new


def _scale_masses(urdf: Path, ratio: float) -> None:
    document = read_urdf(urdf).document
    for element in (*document.iterfind("link/inertial/mass"), *document.iterfind("link/inertial/inertia")):
        element.attrib = {name: repr(ratio * float(value)) for name, value in element.attrib.items()}
    write_urdf_document(urdf, document)
