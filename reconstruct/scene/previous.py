"""The scene that a build is about to replace, and whether its user has put work into it."""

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
REVISED_KEY = "revised"  # In a receipt: whether `edit` or `calibrate` has changed the scene.
HAND_EDITS_KEY = "by_hand"  # Likewise: the files that its user had changed before that.


@dataclass(frozen=True)
class PreviousScene:
    folder: Path
    manifest: Manifest | None  # None if it is damaged.
    made_from: dict[str, Any]
    changed_by_hand: list[str]

    @property
    def is_revised(self) -> bool:
        if self.manifest is None:
            return bool(self.made_from.get(REVISED_KEY))
        stored = self.manifest.model_dump_json(exclude={"light"})
        signs = ('"source":"measured"', '"source":"identified"', '"calibrated":true', '"color_map":{')
        marked = self.manifest.edits != Edits() or any(sign in stored for sign in signs)
        return marked or bool(self.made_from.get(REVISED_KEY))

    def choose_backup_name(self) -> str:
        names = chain([BACKUP_FOLDER], (f"{BACKUP_FOLDER}-{number}" for number in count(2)))
        return next(name for name in names if not lexists(self.folder / name))


def read_previous_scene(claim: AtomicOutput) -> PreviousScene | None:
    """One that a newer release wrote is refused."""
    if (receipt := claim.read_previous_receipt()) is None:
        return None
    try:
        manifest = read_manifest(claim.out)
    except NewerFormatError:
        raise
    except InputError:
        manifest = None
    return PreviousScene(claim.out, manifest, receipt.made_from, list_hand_edits(claim.out, receipt))


def list_hand_edits(folder: Path, receipt: Receipt) -> list[str]:
    return sorted({*receipt.list_changed_files(folder), *receipt.made_from.get(HAND_EDITS_KEY, [])})
