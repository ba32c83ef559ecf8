"""Output folders that appear whole or not at all."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os.path import lexists
from pathlib import Path

from reconstruct.errors import InputError

# Says what kind of output a folder is and which files we wrote, so a rerun replaces nothing else.
RECEIPT = ".simbridge.json"
PARTIAL = ".partial"


@contextmanager
def staged_folder(out: Path, kind: str) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `out` if the block ends without an error.

    `out` may be missing, empty, or an earlier output of the same `kind` ("scene", "evaluation", ...).
    Anything else is refused before the block runs. Files that the user added to an earlier output are kept.
    """
    out = out.expanduser().resolve()
    try:
        _earlier_files(out, kind)
        new_parents = [parent for parent in out.parents if not parent.exists()]
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.partial-", dir=out.parent))
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another output folder.") from error
    try:
        staged = scratch / "new"
        staged.mkdir()
        yield staged
        _write_receipt(staged, kind, _files(staged))
        _carry_over(_files(out) - _earlier_files(out, kind), out, staged)
        _swap(staged, out, scratch / "old")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for parent in new_parents:
            with suppress(OSError):  # It is not empty: the output is in it.
                parent.rmdir()


def replace_file(path: Path, content: bytes) -> None:
    """For outputs that grow as they are made. A kill leaves the old file whole, or the new one."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    partial.write_bytes(content)
    partial.replace(path)


def adopt(out: Path, kind: str, known: Iterable[str], for_replacing: bool) -> set[str]:
    """The files in an output that are ours: those in its receipt, and the `known` ones.

    A copy may have lost the receipt, which is a hidden file. It gets a new one if it is `for_replacing`.
    """
    ours = (_receipt(out, kind) or set()).union(known) & _files(out)
    if for_replacing and ours != _receipt(out, kind):
        try:
            _write_receipt(out, kind, ours)
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}. Check its permissions.") from error
    return ours


def disown(out: Path, kind: str, names: set[str]) -> None:
    """Files of an earlier output that the user has written in are theirs from now on, and are kept."""
    if names and (ours := _receipt(out, kind)) is not None:
        _write_receipt(out, kind, ours - names)


def _write_receipt(folder: Path, kind: str, files: set[str]) -> None:
    (folder / RECEIPT).write_text(json.dumps({"kind": kind, "files": sorted(files)}))


def _receipt(out: Path, kind: str) -> set[str] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        receipt = json.loads((out / RECEIPT).read_text())
        if receipt["kind"] == kind:
            return set(receipt["files"])
    return None


def _files(folder: Path) -> set[str]:
    entries = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in entries} - {RECEIPT}


def _earlier_files(out: Path, kind: str) -> set[str]:
    """The files that an earlier run wrote to `out`. Refuses a place that is not ours to replace."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a new or empty folder for the output.")
    if Path.cwd().resolve().is_relative_to(out):
        raise InputError(f"{out} is the current folder, or holds it. Give a new folder for the output.")
    if out.is_mount():
        raise InputError(f"{out} is a mount point, which cannot be replaced. Give a folder inside it.")
    if not out.exists() or not any(out.iterdir()):
        return set()
    if (earlier := _receipt(out, kind)) is not None:
        return earlier
    raise InputError(f"{out} is not empty and is not an earlier {kind} output. Give a new or empty folder.")


def _carry_over(names: set[str], source: Path, target: Path) -> None:
    """Copy the user's files. A name that the new output has taken gets the suffix `.kept`."""
    for name in sorted(names):
        *folders, file = Path(name).parts
        home = target
        for folder in folders:
            while lexists(home / folder) and not (home / folder).is_dir():
                folder += ".kept"
            home /= folder
            home.mkdir(exist_ok=True)
        while lexists(home / file):
            file += ".kept"
        shutil.copy2(source / name, home / file, follow_symlinks=False)


def _swap(staged: Path, out: Path, aside: Path) -> None:
    try:
        if out.exists():
            out.rename(aside)
        staged.rename(out)
    finally:
        if aside.exists() and not out.exists():
            aside.rename(out)
