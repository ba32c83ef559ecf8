"""The corrections that a user makes in the viewer: their history, their preview and their file."""

from contextlib import suppress
from pathlib import Path

from reconstruct.core.errors import InputError
from reconstruct.runtime.config_files import validate_table
from reconstruct.runtime.hashing import hash_file_stats
from reconstruct.scene.reader import MANIFEST_NAME
from simbridge.editing.schema import Corrections
from simbridge.viewer.corrections_file import CorrectionsFile, Table, find_free_path, merge_tables
from simbridge.viewer.previews import Preview, Previewer


class SetupSession:
    """Corrections to a scene, which is only read. A method that raises `InputError` changes nothing.

    Args:
        scene: The scene's folder.
        file: The corrections file to continue or create. The default is a new file beside the scene.

    Attributes:
        table: The corrections, as their TOML file parses.
        preview: The scene with those corrections.
    """

    def __init__(self, scene: Path, file: Path | None = None) -> None:
        self.scene = scene
        path = file or find_free_path(scene.with_name(f"{scene.name}-setup.toml"))
        self._scene_version, self._file_version = _stamp(scene / MANIFEST_NAME), _stamp(path)
        self._previewed_version = self._scene_version
        self.file = CorrectionsFile.read(path)
        self._undone: list[Table] = []
        self._earlier: list[Table] = []
        self._previewer = Previewer(scene, path)
        try:
            self._show(self.file.table)
        except BaseException:
            self.close()
            raise

    @property
    def is_saved(self) -> bool:
        return self.table == self.file.table

    @property
    def can_undo(self) -> bool:
        return bool(self._earlier)

    @property
    def can_redo(self) -> bool:
        return bool(self._undone)

    def close(self) -> None:
        self._previewer.close()

    def try_table(self, table: Table) -> Preview:
        """Return the preview of other corrections, without adopting them."""
        return self._previewer.preview(validate_table(table, Corrections, self.file.path.name))

    def change(self, table: Table) -> None:
        """Adopt new corrections, as one step that can be undone."""
        if table != (earlier := self.table):
            self._show(table)
            self._earlier.append(earlier)
            self._undone.clear()

    def undo(self) -> None:
        self._move_in_history(self._earlier, self._undone, "undo")

    def redo(self) -> None:
        self._move_in_history(self._undone, self._earlier, "redo")

    def save(self) -> None:
        """Write the corrections. If the file has changes that cannot be merged, `file` becomes a new one."""
        if self.is_outdated():
            with suppress(InputError):
                self.reload()
        try:
            self.file = self.file.save(self.table)
        except OSError as error:
            raise InputError(f"Cannot write {self.file.path}: {error.strerror}.") from error
        self._file_version = _stamp(self.file.path)

    def is_outdated(self) -> bool:
        """Return whether another program has changed the scene or the file since the last `reload`."""
        versions = _stamp(self.scene / MANIFEST_NAME), _stamp(self.file.path)
        return versions != (self._scene_version, self._file_version)

    def reload(self) -> None:
        """Continue from the scene and the file as they are now, with the unsaved changes on top."""
        self._scene_version, self._file_version = _stamp(self.scene / MANIFEST_NAME), _stamp(self.file.path)
        file = CorrectionsFile.read(self.file.path)
        table = merge_tables(self.file.table, self.table, file.table) if file.text else self.table
        if self._scene_version != self._previewed_version:
            self._replace_previewer(table)
        elif table == self.table:
            self.file = file
            return
        self._show(table)
        self.file = file
        # An earlier table would revert what the other program did, or claim to undo an applied correction.
        self._earlier.clear()
        self._undone.clear()

    def _replace_previewer(self, table: Table) -> None:
        unused = Previewer(self.scene, self.file.path)
        try:
            unused.preview(validate_table(table, Corrections, self.file.path.name))
            self._previewer, unused = unused, self._previewer
            self._previewed_version = self._scene_version
        finally:
            unused.close()

    def _move_in_history(self, source: list[Table], target: list[Table], verb: str) -> None:
        if not source:
            raise InputError(f"There is nothing to {verb}.")
        present = self.table
        self._show(source[-1])
        source.pop()
        target.append(present)

    def _show(self, table: Table) -> None:
        self.preview: Preview = self.try_table(table)
        self.table: Table = table
        self._previewer.prune(self.preview)


def _stamp(path: Path) -> str:
    """Return a value that changes when a file is written, replaced or deleted."""
    try:
        return hash_file_stats([path])
    except OSError:
        return ""
