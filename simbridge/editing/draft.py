"""Change a scene atomically by editing a copy, and detect changes that conflict with a running fit."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.warnings import UNSTABLE_OBJECT, BuildWarning
from reconstruct.runtime.atomic_output import adopt_files, lock_output, open_atomic_output, read_receipt
from reconstruct.runtime.hashing import hash_file
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Manifest, Robot, SceneObject
from reconstruct.scene.previous import HAND_EDITS_KEY, REVISED_KEY, list_hand_edits
from reconstruct.scene.reader import list_scene_files, read_manifest
from reconstruct.scene.triangles import Triangles, write_obj
from reconstruct.scene.urdf import write_urdf
from reconstruct.scene.writer import write_manifest
from simbridge.editing.backdrops import update_backdrops
from simbridge.editing.fill import clear_fill
from simbridge.evaluation.policy_views import render_policy_views
from simbridge.placement import place_robot_and_cameras, plan_placement
from simbridge.reports.scene_report import REPORT_NAME, write_scene_report
from simbridge.scene import load_scene

MAX_PLACED_OVERLAP_M = 0.005  # How deep a body that the user places may penetrate another.
MAX_COPY_ATTEMPTS = 3

# Returns the parts of a scene that a fit reads or replaces, keyed by their names in an error message.
SelectParts = Callable[[Path, Manifest], Mapping[str, object]]


class Draft:
    """A working copy of a scene: its folder, and the manifest that will be written there."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    @property
    def entries(self) -> dict[str, SceneObject]:
        """The objects and the fixtures, by name."""
        return {entry.name: entry for entry in self.manifest.objects + self.manifest.fixtures}

    @property
    def warnings(self) -> list[BuildWarning]:
        return self.manifest.quality.warning_records

    def require_entry(self, name: str) -> SceneObject:
        if self.was_removed(name):
            raise InputError(f"{name} was dropped, merged or split by an earlier edit. Leave it out.")
        if name not in self.entries:
            raise unknown_name_error("object", name, self.entries)
        return self.entries[name]

    def resolve_name(self, name: str) -> str:
        """Return the current name of an object that an earlier edit may have renamed."""
        return name if name in self.entries else self.manifest.edits.renamed.get(name, name)

    def was_removed(self, name: str) -> bool:
        name = self.resolve_name(name)
        return name not in self.entries and name in self.manifest.edits.gone

    def is_fixed(self, name: str) -> bool:
        return any(other.name == name for other in self.manifest.fixtures)

    def record_edits(self, **edits: Any) -> None:
        self.update_manifest(edits=self.manifest.edits.model_copy(update=edits))

    def require_unused_name(self, name: str) -> None:
        """Refuse a name that is in use. Case is ignored, as on the file systems of macOS and Windows."""
        if name.casefold() in map(str.casefold, self.entries):
            raise InputError(f"There is already an object called {name}. Drop it, or choose another name.")

    def update_manifest(self, **fields: Any) -> None:
        self.manifest = self.manifest.model_copy(update=fields)

    def put(self, entry: SceneObject, replacing: str | None = None, fixed: bool | None = None) -> None:
        """Store an object or fixture. It replaces the one named `replacing`, or by default its namesake."""
        old = replacing or entry.name
        if fixed is None:
            fixed = self.is_fixed(old)
        if not fixed and not entry.anchored:
            self.remove_warnings(UNSTABLE_OBJECT, old)
        for field, belongs in (("objects", not fixed), ("fixtures", fixed)):
            listed = {other.name: other for other in getattr(self.manifest, field)} | {old: entry}
            self.update_manifest(**{field: [body for name, body in listed.items() if belongs or name != old]})
        if entry.kind == "rigid":
            write_urdf(self.folder / entry.urdf, entry)

    def remove(self, name: str) -> None:
        """Delete an object, its files and the warnings about it."""
        shutil.rmtree(find_object_folder(self.folder, self.require_entry(name)))
        self.update_manifest(
            objects=[other for other in self.manifest.objects if other.name != name],
            fixtures=[other for other in self.manifest.fixtures if other.name != name],
        )
        added = [other for other in self.manifest.edits.added if other != name]
        self.record_edits(gone=sorted({*self.manifest.edits.gone, name}), added=added)
        self._set_warnings([warning for warning in self.warnings if warning.subject != name])

    def write_background_collision(self, mesh: Triangles) -> None:
        """Overwrite the background's existing collision mesh, or delete it if `mesh` has no faces."""
        background = self.manifest.background
        path = self.folder / str(background.collision)
        if len(mesh.faces):
            write_obj(path, [mesh])
        else:
            path.unlink()
            self.update_manifest(background=background.model_copy(update={"collision": None}))

    def place_robot(self, new_robot: Robot | None = None) -> None:
        """Place the robot and the cameras as `plan_placement` does, and store its warnings."""
        with report_if_slow("Placing the robot"):
            self.manifest, warnings = plan_placement(self.folder, self.manifest, new_robot)
        self.add_warnings(*warnings)

    def rename_in_warnings(self, old: str, new: str) -> None:
        """Replace an object's old name with its new one in the subject and the text of its warnings."""
        name = re.compile(rf"(?<!\S){re.escape(old)}(?![\w-])")
        warnings = self.warnings.copy()
        for index, warning in enumerate(warnings):
            if warning.subject == old:
                warnings[index] = replace(warning, subject=new, text=name.sub(new, warning.text, count=1))
        self._set_warnings(warnings)

    def _set_warnings(self, warnings: list[BuildWarning]) -> None:
        self.update_manifest(quality=self.manifest.quality.model_copy(update={"warning_records": warnings}))

    def remove_warnings(self, code: str, subject: str | None = None) -> None:
        """Remove the warnings with this code and subject, which a correction has made obsolete."""
        self.manifest = self.manifest.without_warnings(code, subject)

    def add_warnings(self, *warnings: BuildWarning) -> None:
        self.manifest = self.manifest.with_warnings(*warnings)


def find_object_folder(folder: Path, entry: SceneObject) -> Path:
    """Return the folder that holds all of an object's files and no other object's."""
    home = Path(entry.urdf).parent
    holds_all = all(Path(name).is_relative_to(home) for name in entry.files())
    if len(home.parts) != 2 or home.parts[0] != "objects" or not holds_all:
        raise InputError(f"The files of {entry.name} are not in one folder under objects/. Build it again.")
    return folder / home


@contextmanager
def revise_scene(scene: Path, out: Path | None = None) -> Iterator[Draft]:
    """Yield an editable copy of `scene`. On success, it replaces `scene` or is written to `out`."""
    scene = scene.expanduser().resolve()
    read_manifest(scene)  # Refuse a folder that is not a scene before locking it.
    if out is None:
        with lock_output(scene):  # A copied scene without a receipt is adopted, and gets a new one.
            _list_scene_files(scene, read_manifest(scene), for_replacing=True)
    with open_atomic_output(out or scene, "scene") as claim:
        manifest, made_from = _copy_one_version(scene, claim.draft)
        draft = Draft(claim.draft, manifest)
        yield draft
        draft.manifest = finalize_scene(draft.folder, draft.manifest)
        claim.commit(made_from | {REVISED_KEY: True})


def finalize_scene(
    folder: Path, manifest: Manifest, device: str = "auto", new_robot: Robot | None = None
) -> Manifest:
    """Finish a build or an edit: place the robot and the cameras, and write the manifest and the report."""
    draft = Draft(folder, manifest)
    draft.place_robot(new_robot)
    draft.manifest = update_backdrops(folder, clear_fill(folder, draft.manifest))
    write_manifest(folder, draft.manifest)
    with report_if_slow("Writing the report"):
        scene = load_scene(folder, device)
        views = render_policy_views(scene)
        write_scene_report(scene, views)
    manifest = views.record_in(draft.manifest)
    write_manifest(folder, manifest)
    return manifest


def _copy_one_version(scene: Path, folder: Path) -> tuple[Manifest, dict[str, Any]]:
    """Copy a scene's files, and return its manifest and the inputs that its receipt records.

    A scene that is only read is not locked, so the copy is repeated if another run replaces it meanwhile.
    """
    for _ in range(MAX_COPY_ATTEMPTS):
        before = scene.stat()
        try:
            copied = _copy_scene(scene, folder)
        except (InputError, OSError):
            if os.path.samestat(before, scene.stat()):
                raise
        if os.path.samestat(before, scene.stat()):
            return copied
        shutil.rmtree(folder)
        folder.mkdir()
    raise InputError(f"{scene} keeps changing. Wait until nothing writes to it.")


def _copy_scene(scene: Path, folder: Path) -> tuple[Manifest, dict[str, Any]]:
    manifest = read_manifest(scene)
    receipt = read_receipt(scene, "scene")
    for name in _list_scene_files(scene, manifest, for_replacing=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(scene / name, folder / name)
    return manifest, receipt.made_from | {HAND_EDITS_KEY: list_hand_edits(scene, receipt)} if receipt else {}


def _list_scene_files(scene: Path, manifest: Manifest, for_replacing: bool) -> set[str]:
    if for_replacing and Path.cwd().resolve().is_relative_to(scene):
        raise InputError(f"{scene} is the current folder, and cannot be replaced. Run this from outside it.")
    return adopt_files(scene, "scene", [REPORT_NAME, *list_scene_files(scene, manifest)], for_replacing)


@dataclass(frozen=True)
class FitDependencies:
    """The parts of a scene on which a fit depends, as they were when the fit began."""

    folder: Path
    select: SelectParts
    parts: Mapping[str, object]

    @classmethod
    def record(cls, folder: Path, manifest: Manifest, select: SelectParts) -> Self:
        """Record the values that `select` takes from a scene whose robot and cameras are placed."""
        return cls(folder, select, select(folder, manifest))

    def check(self) -> None:
        """Raise `InputError` if a value that the fit depends on has changed in the stored scene."""
        self._compare(self.folder, place_robot_and_cameras(self.folder, read_manifest(self.folder)))

    @contextmanager
    def revise(self) -> Iterator[Draft]:
        """Yield a draft of the scene as it is now. Refuse if a value that the fit depends on changed."""
        with report_if_slow("Storing and grading the scene"), revise_scene(self.folder) as draft:
            draft.manifest = place_robot_and_cameras(draft.folder, draft.manifest)
            self._compare(draft.folder, draft.manifest)
            yield draft

    def _compare(self, folder: Path, manifest: Manifest) -> None:
        parts = self.select(folder, manifest)
        changed = [name for name in self.parts if parts.get(name) != self.parts[name]]
        if changed:
            raise InputError(
                f"Another command changed {' and '.join(changed)} in {self.folder} during the fit. "
                "That change is kept, and the fit is not stored. Calibrate again."
            )


def select_robot_model(folder: Path, manifest: Manifest) -> dict[str, object]:
    """Identify the robot's model by its name and file digests, since a new one may reuse the file names."""
    robot = manifest.require_robot()
    files = []
    if robot.description is not None:
        home = Path(robot.description).parent
        files = [name for name in list_scene_files(folder, manifest) if Path(name).is_relative_to(home)]
    return {"the robot": (robot.model, [hash_file(folder / name) for name in files])}


def select_scan(manifest: Manifest) -> dict[str, object]:
    """Return the values that define the scene frame, in which every fitted pose is expressed."""
    return {"the scan": (manifest.scene_from_scan, manifest.built_from)}
