"""A private copy of a scene folder, so that an edit or a rebuild cannot change a command that is running."""

import atexit
import os
import shutil
import tempfile
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Self

from reconstruct.core.errors import InputError
from reconstruct.runtime.locks import lock_folder, remove_abandoned_folders
from reconstruct.scene.reader import MANIFEST_NAME, list_scene_files, read_manifest
from simbridge.scene import Scene, SceneLike, resolve_scene_folder

SNAPSHOT_PREFIX = f"simbridge-scenes-{os.getuid()}-"
MAX_COPY_ATTEMPTS = 5
MIN_LINKED_BYTES = 1 << 20  # Smaller files are copied, since a text editor may write into them.


class SceneSnapshot:
    """The files of a scene as they are now, in a temporary folder that has the scene's name.

    simbridge's commands replace a scene's folder and never write into its files, so hard links are enough.
    Files on another file system are copied. As a context manager, it deletes the snapshot on exit and
    rewrites any `InputError` to name the user's folder.

    Attributes:
        original: The user's folder.
        folder: The snapshot.
        scene: The snapshot in the form that was given: an opened scene, or a path.
    """

    def __init__(self, scene: SceneLike) -> None:
        self.original = scene.folder if isinstance(scene, Scene) else resolve_scene_folder(scene)
        self._root = _make_process_folder(os.getpid()) / uuid.uuid4().hex[:8]
        self.folder = self._root / (self.original.name or "scene")
        opened = scene if isinstance(scene, Scene) else None
        self.scene: SceneLike = replace(opened, folder=self.folder) if opened else self.folder
        try:
            self._copy_one_version(opened)
        except BaseException:
            self.close()
            raise

    def with_original_path(self, error: InputError) -> InputError:
        """Rewrite an error that names the snapshot, so that it names the user's folder."""
        error.args = (str(error).replace(str(self.folder), str(self.original)),)
        return error

    def close(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close()
        if isinstance(error, InputError):
            self.with_original_path(error)

    def _copy_one_version(self, opened: Scene | None) -> None:
        """Copy the files, and start again if the folder is replaced meanwhile, which would mix versions."""
        for _ in range(MAX_COPY_ATTEMPTS):
            before = _identify_version(self.original)
            try:
                self._copy_files(opened)
            except (InputError, OSError):
                if _identify_version(self.original) == before:
                    raise
            if _identify_version(self.original) == before:
                return
            self.close()
        raise InputError(f"{self.original} keeps changing. Wait until nothing writes to it.")

    def _copy_files(self, opened: Scene | None) -> None:
        manifests = [read_manifest(self.original), *([opened.manifest] if opened else [])]
        for name in {name for manifest in manifests for name in list_scene_files(self.original, manifest)}:
            source, target = (self.original / name).resolve(), self.folder / name
            if not source.is_file():
                raise InputError(f"{self.original} has changed since it was opened. Load it again.")
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.stat().st_size >= MIN_LINKED_BYTES:
                with suppress(OSError):
                    os.link(source, target)
            if not target.exists():
                shutil.copyfile(source, target)


def _identify_version(folder: Path) -> tuple[int, int] | None:
    """Return a value that changes when the folder is replaced."""
    try:
        status = (folder / MANIFEST_NAME).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


@cache
def _make_process_folder(pid: int) -> Path:
    """Create the folder for this process's snapshots, and delete those that killed processes have left.

    A folder is locked for as long as its process lives, and gets its name only once it is locked.
    """
    temporary = Path(tempfile.gettempdir()).resolve()
    remove_abandoned_folders(SNAPSHOT_PREFIX)
    draft = Path(tempfile.mkdtemp(prefix=f".{SNAPSHOT_PREFIX}", dir=temporary))
    lock_folder(draft)
    folder = draft.rename(temporary / draft.name.removeprefix("."))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
