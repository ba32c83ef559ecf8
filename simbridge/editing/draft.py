"""A copy of a scene that is being changed. It takes the scene's place whole, or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.warnings import COARSE_COLLISION, UNSTABLE_OBJECT, BuildWarning
from reconstruct.runtime.atomic_output import adopt_files, lock_output, open_atomic_output, read_receipt
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Manifest, Robot, SceneObject
from reconstruct.scene.previous import HAND_EDITS_KEY, REVISED_KEY, list_hand_edits
from reconstruct.scene.reader import list_scene_files, read_manifest
from reconstruct.scene.urdf import write_urdf
from reconstruct.scene.writer import write_manifest
from simbridge.placement import plan_placement
from simbridge.reports.scene_report import REPORT_NAME, write_scene_report
from simbridge.scene import load_scene


def finalize_scene(
    folder: Path, manifest: Manifest, device: str = "auto", newcomer: Robot | None = None
) -> Manifest:
    """Place the robot and cameras, and write the manifest and report. Warnings are stored, not logged."""
    with report_if_slow("Placing the robot"):
        manifest, warnings = plan_placement(folder, manifest, newcomer)
    manifest = manifest.with_warnings(*warnings)
    write_manifest(folder, manifest)
    with report_if_slow("Writing the report"):
        write_scene_report(load_scene(folder, device))
    return manifest


MAX_PLACED_OVERLAP_M = 0.005  # Of what a user places.
MAX_COPY_ATTEMPTS = 3


class Draft:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    @property
    def entries(self) -> dict[str, SceneObject]:
        """The objects and the fixtures."""
        return {entry.name: entry for entry in self.manifest.objects + self.manifest.fixtures}

    def require_entry(self, name: str) -> SceneObject:
        if self.was_removed(name):
            raise InputError(
                f"{name} was dropped, merged or split by an earlier edit. Take it out of the file."
            )
        if name not in self.entries:
            raise unknown_name_error("object", name, self.entries)
        return self.entries[name]

    def resolve_name(self, name: str) -> str:
        return name if name in self.entries else self.manifest.edits.renamed.get(name, name)

    def was_removed(self, name: str) -> bool:
        return (
            self.resolve_name(name) not in self.entries
            and self.resolve_name(name) in self.manifest.edits.gone
        )

    def is_fixed(self, name: str) -> bool:
        return any(each.name == name for each in self.manifest.fixtures)

    def record_edits(self, **edits: Any) -> None:
        self.update_manifest(edits=self.manifest.edits.model_copy(update=edits))

    def require_unused_name(self, name: str) -> None:
        """Case is ignored, as it is by the file systems of macOS and Windows."""
        if name.casefold() in map(str.casefold, self.entries):
            raise InputError(
                f"There is already an object called {name}. Choose another name, or drop that one."
            )

    def update_manifest(self, **fields: Any) -> None:
        self.manifest = self.manifest.model_copy(update=fields)

    def put(self, entry: SceneObject, replacing: str | None = None, fixed: bool | None = None) -> None:
        """Enter an object, in the place of the one called `replacing`, or of its namesake."""
        old = replacing or entry.name
        if fixed is None:
            fixed = self.is_fixed(old)
        if not fixed or old != entry.name:
            self.remove_warnings(UNSTABLE_OBJECT, old)
        for field, belongs in (("objects", not fixed), ("fixtures", fixed)):
            listed = [entry if each.name == old else each for each in getattr(self.manifest, field)]
            others = [each for each in listed if each is not entry]
            self.update_manifest(
                **{field: (listed if len(others) < len(listed) else [*others, entry]) if belongs else others}
            )
        if entry.kind == "rigid":
            write_urdf(self.folder / entry.urdf, entry)

    def remove(self, name: str) -> None:
        shutil.rmtree(find_object_folder(self.folder, self.require_entry(name)))
        self.update_manifest(
            objects=[each for each in self.manifest.objects if each.name != name],
            fixtures=[each for each in self.manifest.fixtures if each.name != name],
        )
        edits = self.manifest.edits
        self.record_edits(
            gone=sorted({*edits.gone, name}), added=[each for each in edits.added if each != name]
        )
        self.remove_warnings(UNSTABLE_OBJECT, name)
        self.remove_warnings(COARSE_COLLISION, name)

    def remove_warnings(self, code: str, subject: str | None = None) -> None:
        """Remove the warnings with this code and subject, which a correction has made obsolete."""
        self.manifest = self.manifest.without_warnings(code, subject)

    def add_warnings(self, *warnings: BuildWarning) -> None:
        self.manifest = self.manifest.with_warnings(*warnings)


def find_object_folder(folder: Path, entry: SceneObject) -> Path:
    """The folder that holds an object's files, and no other's."""
    home = Path(entry.urdf).parent
    if (
        len(home.parts) != 2
        or home.parts[0] != "objects"
        or not all(Path(n).is_relative_to(home) for n in entry.files())
    ):
        raise InputError(
            f"The files of {entry.name} are not in one folder under objects/. Build the scene again."
        )
    return folder / home


@contextmanager
def revise_scene(scene: Path, out: Path | None = None) -> Iterator[Draft]:
    """Yield a draft of `scene`, which then gets a new report and replaces it, or becomes `out`."""
    scene = scene.expanduser().resolve()
    read_manifest(scene)  # What is not a scene is refused before anything is locked.
    if out is None:
        with lock_output(scene):  # A copy that has lost its receipt is ours too, and gets a new one.
            _list_scene_files(scene, read_manifest(scene), for_replacing=True)
    with open_atomic_output(out or scene, "scene") as claim:
        manifest, made_from = _copy_one_version(scene, claim.draft)
        draft = Draft(claim.draft, manifest)
        yield draft
        draft.manifest = finalize_scene(draft.folder, draft.manifest)
        claim.commit(made_from | {REVISED_KEY: True})


def _copy_one_version(scene: Path, folder: Path) -> tuple[Manifest, dict[str, Any]]:
    """Copy a scene's files, and return its manifest and what its receipt says it was made from.

    A scene that is only read is not locked, so the copy is made again if another run replaces it meanwhile.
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
    manifest, receipt = read_manifest(scene), read_receipt(scene, "scene")
    for name in _list_scene_files(scene, manifest, for_replacing=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(scene / name, folder / name)
    return manifest, receipt.made_from | {HAND_EDITS_KEY: list_hand_edits(scene, receipt)} if receipt else {}


def _list_scene_files(scene: Path, manifest: Manifest, for_replacing: bool) -> set[str]:
    if for_replacing and Path.cwd().resolve().is_relative_to(scene):
        raise InputError(f"{scene} is the current folder, and cannot be replaced. Run this from outside it.")
    return adopt_files(scene, "scene", [REPORT_NAME, *list_scene_files(scene, manifest)], for_replacing)
