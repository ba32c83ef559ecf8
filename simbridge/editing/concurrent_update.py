"""Store a fit in a scene that another command may have changed while the fit ran."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from reconstruct.core.errors import InputError
from reconstruct.runtime.hashing import hash_file
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import list_scene_files, read_manifest
from simbridge.editing.draft import Draft, revise_scene
from simbridge.placement import place_robot_and_cameras

# Returns the parts of a scene that a fit reads or replaces, keyed by their names in an error message.
SelectParts = Callable[[Path, Manifest], Mapping[str, object]]


@dataclass(frozen=True)
class FitDependencies:
    """The parts of a scene on which a fit depends, as they were when the fit began."""

    folder: Path
    select: SelectParts
    parts: Mapping[str, object]

    @classmethod
    def record(cls, folder: Path, manifest: Manifest, select: SelectParts) -> Self:
        """Record the selected parts of a manifest whose robot and cameras are already placed."""
        return cls(folder, select, select(folder, manifest))

    def check(self) -> None:
        """Raise `InputError` if any of the parts has changed in the stored scene."""
        self._compare(self.folder, place_robot_and_cameras(self.folder, read_manifest(self.folder)))

    @contextmanager
    def revise(self) -> Iterator[Draft]:
        """Yield a draft of the current scene, with its other changes. Refuse if a recorded part changed."""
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
