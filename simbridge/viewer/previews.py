"""Apply corrections to private copies of a scene, with the result that `simbridge edit` would give."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from reconstruct.scene.reader import read_manifest
from simbridge.editing.backdrops import update_backdrops
from simbridge.editing.corrections import (
    apply_corrections,
    apply_reshaping,
    change_robot_and_cameras,
    list_new_reshapings,
)
from simbridge.editing.draft import Draft
from simbridge.editing.fill import clear_fill
from simbridge.editing.schema import Corrections
from simbridge.rollout.scene_snapshot import SceneSnapshot

# A stage's key lists the steps that lead to it from the stored scene.
StageKey = tuple[str, ...]


@dataclass(frozen=True)
class Preview:
    """A corrected scene. Its drafts are shared with other previews, and must not be changed."""

    reshaped: Draft  # After the merges, splits and extractions. Corrections use its names and poses.
    final: Draft
    key: StageKey


class Previewer:
    """Corrects a snapshot of a scene in stages, which are cached, so that no extraction runs twice.

    `file` is the corrections file that paths are relative to.
    """

    def __init__(self, scene: Path, file: Path) -> None:
        self._file = file
        self._snapshot = SceneSnapshot(scene)
        self._stored = Draft(self._snapshot.folder, read_manifest(self._snapshot.folder))
        self._stages: dict[StageKey, Draft] = {(): self._stored}
        self._reshapings: set[StageKey] = set()
        self._numbers = count()

    def close(self) -> None:
        self._snapshot.close()

    def preview(self, corrections: Corrections) -> Preview:
        """Return the corrected scene, or raise the `InputError` that an edit would raise."""
        key: StageKey = ()
        for step in list_new_reshapings(self._stored, corrections):
            key = self._run_stage(key, step.model_dump_json(), partial(apply_reshaping, step=step))
            self._reshapings.add(key)
        reshaped = self._stages[key]
        if corrections != Corrections():  # Otherwise the scene is shown as it is stored, without settling.
            objects = corrections.model_copy(update={"robot": None, "cameras": {}})
            change_objects = partial(apply_corrections, corrections=objects, file=self._file)
            key = self._run_stage(key, objects.model_dump_json(), change_objects)

        def finish(draft: Draft) -> None:
            change_robot_and_cameras(draft, corrections, self._file)
            draft.place_robot()
            draft.manifest = update_backdrops(draft.folder, clear_fill(draft.folder, draft.manifest))

        key = self._run_stage(key, corrections.model_dump_json(include={"robot", "cameras"}), finish)
        return Preview(reshaped, self._stages[key], key)

    def prune(self, kept: Preview) -> None:
        """Delete the stages that are quick to repeat, except those of `kept`."""
        for key in set(self._stages) - self._reshapings:
            if key != kept.key[: len(key)]:
                shutil.rmtree(self._stages.pop(key).folder)

    def _run_stage(self, parent: StageKey, step: str, change: Callable[[Draft], None]) -> StageKey:
        key, source = (*parent, step), self._stages[parent]
        if key not in self._stages:
            folder = self._stored.folder.with_name(f"{self._stored.folder.name}.{next(self._numbers)}")
            try:
                draft = Draft(shutil.copytree(source.folder, folder), source.manifest)
                change(draft)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            self._stages[key] = draft
        return key
