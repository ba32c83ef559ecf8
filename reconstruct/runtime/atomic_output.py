"""Write output folders atomically, and under a lock so that only one run writes each at a time.

Each output has a receipt: a hidden file that lists the files we wrote. Other files are the user's, and stay.
"""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from os.path import lexists
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError, check_version, is_disk_full
from reconstruct.runtime.hashing import hash_file
from reconstruct.runtime.locks import lock_file

RECEIPT_NAME = ".simbridge.json"
FORMAT_VERSION = 1

PARTIAL_SUFFIX = ".partial"
AT_FDCWD = -100
RENAME_EXCHANGE = 2  # RENAME_SWAP on macOS has the same value.
LOCK_TIMEOUT_S = 1.0  # The workers of a run that was just killed may still hold its lock.


@dataclass(frozen=True)
class Receipt:
    """A record of an output folder: its kind, the files that we wrote there, and their inputs."""

    kind: str
    files: frozenset[str]
    digests: dict[str, str] = field(default_factory=dict)
    made_from: dict[str, Any] = field(default_factory=dict)

    def list_changed_files(self, folder: Path) -> list[str]:
        """Return the files whose contents have changed since they were written."""
        names = sorted(self.files & list_output_files(folder) & set(self.digests))
        return [name for name in names if hash_file(folder / name) != self.digests[name]]

    def is_complete_in(self, folder: Path) -> bool:
        return self.files <= list_output_files(folder)

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"files": sorted(self.files)}
        return json.dumps({"format_version": FORMAT_VERSION} | fields).encode()


def read_receipt(folder: Path, kind: str) -> Receipt | None:
    """Return a folder's receipt, or None if the folder is not an output of this kind."""
    receipt, version = None, FORMAT_VERSION
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        stored = json.loads((folder / RECEIPT_NAME).read_bytes())
        version = stored.get("format_version", 1)
        if stored["kind"] == kind:
            mappings = (dict(stored.get(key, {})) for key in ("digests", "made_from"))
            receipt = Receipt(kind, frozenset(stored["files"]), *mappings)
    check_version(folder / RECEIPT_NAME, version, FORMAT_VERSION)
    return receipt


def list_output_files(folder: Path) -> set[str]:
    """Return the relative POSIX paths of a folder's files and links, without the receipt."""
    entries = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in entries} - {RECEIPT_NAME}


@dataclass(frozen=True)
class AtomicOutput:
    """A locked output folder `out`, whose replacement is prepared in the hidden sibling folder `scratch`."""

    out: Path
    kind: str
    scratch: Path

    @property
    def draft(self) -> Path:
        """The folder in which the new output is written. It starts empty."""
        return self.scratch / "new"

    @property
    def cache_folder(self) -> Path:
        """The folder for intermediate results. It survives a failed run, so that the next one can resume."""
        return self.scratch / "kept"

    def read_previous_receipt(self) -> Receipt | None:
        return read_receipt(self.out, self.kind)

    def commit(self, made_from: Mapping[str, Any] | None = None, old_copy: str | None = None) -> None:
        """Replace `out` with the draft. `old_copy` may name a subfolder in which to keep the old output."""
        digests = {name: hash_file(self.draft / name) for name in sorted(list_output_files(self.draft))}
        receipt = Receipt(self.kind, frozenset(digests), digests, dict(made_from or {}))
        (self.draft / RECEIPT_NAME).write_bytes(receipt.to_bytes())
        present = list_output_files(self.out)
        ours = present & _check_replaceable(self.out, self.kind)
        _link_files(present - ours, self.out, self.draft)
        if old_copy is not None:
            (self.draft / old_copy).mkdir()
            _link_files(ours | {RECEIPT_NAME}, self.out, self.draft / old_copy)
        if not (self.out.exists() and _swap_folders(self.draft, self.out)):
            if self.out.exists():
                self.out.rename(self.scratch / "old")
            self.draft.rename(self.out)
        shutil.rmtree(self.cache_folder, ignore_errors=True)


@contextmanager
def open_atomic_output(out: Path, kind: str) -> Iterator[AtomicOutput]:
    """Lock `out` and yield an `AtomicOutput`, whose `commit` replaces the folder.

    `out` must be missing, empty, or an earlier output of the same `kind`, such as "scene". Anything else is
    refused before the block runs. Files that the user added to an earlier output are kept.
    """
    out = out.expanduser().resolve()
    with lock_output(out, lambda: _check_replaceable(out, kind)) as scratch:
        output = AtomicOutput(out, kind, scratch)
        _clean_scratch(output)
        try:
            output.draft.mkdir()
            yield output
        finally:
            _clean_scratch(output)


@contextmanager
def open_draft_folder(out: Path, kind: str) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `out` if the block ends without an error."""
    with open_atomic_output(out, kind) as output:
        yield output.draft
        output.commit()


@contextmanager
def lock_output(
    out: Path, check: Callable[[], object] | None = None, called: Path | None = None
) -> Iterator[Path]:
    """Lock `out` against other runs and yield its scratch folder. `check` runs before the lock is taken."""
    scratch = get_scratch_folder(out)
    name = called or out
    try:
        if check is not None:
            check()
        new_parents = [parent for parent in out.parents if not parent.exists()]
        lock = lock_file(scratch / "lock", LOCK_TIMEOUT_S)
    except TimeoutError:
        raise InputError(f"Another run is writing to {name}. Wait for it, or give another folder.") from None
    except OSError as error:
        if is_disk_full(error):
            raise
        advice = "Choose another output folder."
        raise InputError(f"Cannot write to {name}: {error.strerror}. {advice}") from error
    try:
        yield scratch
    finally:
        with suppress(OSError):  # A folder that is not empty stays.
            (scratch / "lock").unlink()
            for folder in (scratch, *new_parents):
                folder.rmdir()
        lock.release()


def get_scratch_folder(out: Path) -> Path:
    return out.parent / f".{out.name}{PARTIAL_SUFFIX}"


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically, so that a killed process leaves either the old contents or the new."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def adopt_files(out: Path, kind: str, known: Iterable[str], for_replacing: bool) -> set[str]:
    """Return the files in `out` that simbridge wrote: those in its receipt, and those in `known`.

    `known` covers a copied folder that lost its receipt. With `for_replacing`, the receipt is updated too.
    """
    receipt = read_receipt(out, kind) or Receipt(kind, frozenset())
    ours = list_output_files(out) & receipt.files.union(known)
    if for_replacing and ours != receipt.files:
        try:
            replace_file(out / RECEIPT_NAME, replace(receipt, files=frozenset(ours)).to_bytes())
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}. Check its permissions.") from error
    return ours


def disown_files(out: Path, kind: str, names: set[str]) -> None:
    """Remove the files `names` from the receipt of `out`, so that later runs keep them as the user's."""
    if names and (receipt := read_receipt(out, kind)) is not None:
        replace_file(out / RECEIPT_NAME, replace(receipt, files=receipt.files - names).to_bytes())


def _clean_scratch(output: AtomicOutput) -> None:
    old = output.scratch / "old"
    if old.exists() and not output.out.exists():  # A run was stopped between its two renamings.
        old.rename(output.out)
    for folder in (old, output.draft):
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        output.cache_folder.rmdir()


def _check_replaceable(out: Path, kind: str) -> frozenset[str]:
    """Refuse a folder that we may not replace, and return the files that an earlier run wrote there."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a new or empty folder for the output.")
    if Path.cwd().resolve().is_relative_to(out):
        raise InputError(f"{out} is the current folder, or holds it. Give a new folder for the output.")
    if out.is_mount():
        raise InputError(f"{out} is a mount point, which cannot be replaced. Give a folder inside it.")
    if not out.exists() or not any(out.iterdir()):
        return frozenset()
    if (earlier := read_receipt(out, kind)) is not None:
        return earlier.files
    raise InputError(f"{out} is not empty and is not an earlier {kind} output. Give a new or empty folder.")


def _link_files(names: Iterable[str], source: Path, target: Path) -> None:
    """Hard-link or copy files from `source` to `target`. A name that is taken gets the suffix `.kept`."""
    for name in sorted(names):
        *folders, file = Path(name).parts
        parent = target
        for folder in folders:
            while lexists(parent / folder) and not (parent / folder).is_dir():
                folder += ".kept"
            parent /= folder
            parent.mkdir(exist_ok=True)
        while lexists(parent / file):
            file += ".kept"
        try:
            os.link(source / name, parent / file, follow_symlinks=False)
        except (OSError, NotImplementedError):
            shutil.copy2(source / name, parent / file, follow_symlinks=False)


def _swap_folders(one: Path, other: Path) -> bool:
    """Swap two folders atomically through libc. Return False if the system cannot."""
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return bool(libc.renamex_np(bytes(one), bytes(other), RENAME_EXCHANGE) == 0)
    arguments = AT_FDCWD, bytes(one), AT_FDCWD, bytes(other), RENAME_EXCHANGE
    return hasattr(libc, "renameat2") and libc.renameat2(*arguments) == 0
