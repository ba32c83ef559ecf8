"""The hidden file that says what kind of output a folder is, which files we wrote, and from what."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reconstruct.core.format_versions import check_version
from reconstruct.runtime.hashing import hash_file

RECEIPT_NAME = ".simbridge.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Receipt:
    kind: str
    files: frozenset[str]
    digests: dict[str, str] = field(default_factory=dict)
    made_from: dict[str, Any] = field(default_factory=dict)

    def list_changed_files(self, folder: Path) -> list[str]:
        """The files that are no longer as they were written."""
        return [
            name
            for name in sorted(self.files & list_output_files(folder) & set(self.digests))
            if hash_file(folder / name) != self.digests[name]
        ]

    def is_complete_in(self, folder: Path) -> bool:
        return self.files <= list_output_files(folder)

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"files": sorted(self.files)}
        return json.dumps({"format_version": FORMAT_VERSION} | fields).encode()


def read_receipt(folder: Path, kind: str) -> Receipt | None:
    """None unless the folder is an output of that kind."""
    receipt, version = None, FORMAT_VERSION
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads((folder / RECEIPT_NAME).read_bytes())
        version = stored.get("format_version", 1)
        if stored["kind"] == kind:
            more = (dict(stored.get(key, {})) for key in ("digests", "made_from"))
            receipt = Receipt(kind, frozenset(stored["files"]), *more)
    check_version(folder / RECEIPT_NAME, version, FORMAT_VERSION)
    return receipt


def list_output_files(folder: Path) -> set[str]:
    """As a receipt names them. A link counts as a file."""
    entries = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in entries} - {RECEIPT_NAME}
