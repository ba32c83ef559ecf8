"""The scene that a build is about to replace, and whether the user has edited or calibrated it."""

from dataclasses import dataclass
from itertools import chain, count
from os.path import lexists
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError, NewerFormatError
from reconstruct.runtime.atomic_output import AtomicOutput, Receipt
from reconstruct.scene.manifest import Edits, Manifest
from reconstruct.scene.reader import read_manifest

BACKUP_FOLDER = "before-rebuild"
REVISED_KEY = "revised"  # This key of a receipt says whether `edit` or `calibrate` changed the scene.
HAND_EDITS_KEY = "by_hand"  # This key lists the files that the user had edited before that.


@dataclass(frozen=True)
class PreviousScene:
    folder: Path
    manifest: Manifest | None  # None if it is damaged.
    made_from: dict[str, Any]
    changed_by_hand: list[str]

    @property
    def is_revised(self) -> bool:
        """Whether the scene holds corrections or calibrations, which a plain rebuild would lose."""
        if self.manifest is None:
            return bool(self.made_from.get(REVISED_KEY))
        stored = self.manifest.model_dump_json(exclude={"light"})
        signs = ('"source":"measured"', '"source":"identified"', '"calibrated":true', '"color_map":{')
        marked = self.manifest.edits != Edits() or any(sign in stored for sign in signs)
        return marked or bool(self.made_from.get(REVISED_KEY))

    def choose_backup_name(self) -> str:
        """Return an unused name for the subfolder that will hold a copy of this scene."""
        names = chain([BACKUP_FOLDER], (f"{BACKUP_FOLDER}-{number}" for number in count(2)))
        return next(name for name in names if not lexists(self.folder / name))


def read_previous_scene(output: AtomicOutput) -> PreviousScene | None:
    """Return the scene in the output folder, or None. A scene in a newer format is refused."""
    if (receipt := output.read_previous_receipt()) is None:
        return None
    try:
        manifest = read_manifest(output.out)
    except NewerFormatError:
        raise
    except InputError:
        manifest = None
    return PreviousScene(output.out, manifest, receipt.made_from, list_hand_edits(output.out, receipt))


def list_hand_edits(folder: Path, receipt: Receipt) -> list[str]:
    """Return the scene's files that the user has edited directly since it was built."""
    return sorted({*receipt.list_changed_files(folder), *receipt.made_from.get(HAND_EDITS_KEY, [])})
