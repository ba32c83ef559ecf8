"""The scene that a build is about to replace, and whether its user has put work into it."""

from dataclasses import dataclass
from itertools import chain, count
from os.path import lexists
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.core.format_versions import NewerFormatError
from reconstruct.runtime.atomic_output import Claim
from reconstruct.runtime.receipts import Receipt
from reconstruct.scene.manifest import Edits, Manifest
from reconstruct.scene.reader import read_manifest

OLD_COPY = "before-rebuild"
REVISED = "revised"  # In a receipt: whether `edit` or `calibrate` has changed the scene.
BY_HAND = "by_hand"  # Likewise: the files that its user had changed before that.


@dataclass(frozen=True)
class Earlier:
    folder: Path
    manifest: Manifest | None  # None if it is damaged.
    made_from: dict[str, Any]
    changed_by_hand: list[str]

    @property
    def is_revised(self) -> bool:
        if self.manifest is None:
            return bool(self.made_from.get(REVISED))
        stored = self.manifest.model_dump_json(exclude={"light"})
        signs = ('"source":"measured"', '"source":"identified"', '"calibrated":true', '"color_map":{')
        marked = self.manifest.edits != Edits() or any(sign in stored for sign in signs)
        return marked or bool(self.made_from.get(REVISED))

    def choose_backup_name(self) -> str:
        names = chain([OLD_COPY], (f"{OLD_COPY}-{number}" for number in count(2)))
        return next(name for name in names if not lexists(self.folder / name))


def earlier_scene(claim: Claim) -> Earlier | None:
    """One that a newer release wrote is refused."""
    if (receipt := claim.read_previous_receipt()) is None:
        return None
    try:
        manifest = read_manifest(claim.out)
    except NewerFormatError:
        raise
    except InputError:
        manifest = None
    return Earlier(claim.out, manifest, receipt.made_from, changed_by_hand(claim.out, receipt))


def changed_by_hand(folder: Path, receipt: Receipt) -> list[str]:
    return sorted({*receipt.list_changed_files(folder), *receipt.made_from.get(BY_HAND, [])})
