"""From the paths that a user gives to the scans and the scenes that are meant."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import isdir, isfile
from pathlib import Path

from reconstruct.digests import files_in
from reconstruct.errors import InputError
from reconstruct.receipts import RECEIPT
from reconstruct.scans.files import contents
from reconstruct.scans.formats import FORMATS, find_scans, scan_name
from reconstruct.scene.reader import MANIFEST_NAME
from simbridge.batches.summaries import is_our_summary

# What holds one of these was meant to be a scan.
SIGNS = {".png", ".jpg", ".jpeg", ".exr", ".npy", ".mp4", ".bag", ".mcap", ".db3", ".r3d", ".zip"}
ARCHIVES = {".bag", ".mcap", ".db3", ".r3d"}


@dataclass
class Found:
    scans: list[Path] = field(default_factory=list)  # With those that are too broken to be known as one.
    passed_over: list[Path] = field(default_factory=list)


def scans_among(paths: Sequence[Path], out: Path, one_is_a_batch: bool = False) -> Found:
    """A single path that leads to no scan is refused, unless `one_is_a_batch`."""
    found = Found()
    for path in (path.expanduser() for path in paths):
        try:
            scans = find_scans(path)
        except InputError:
            if len(paths) == 1 and not one_is_a_batch:
                raise
            scans = [path]
        if one_is_a_batch and scans == [path] and (inner := _only_scan_in(path)):
            scans = [inner]
        found.scans += scans
        if scans != [path]:
            taken = {path / scan.relative_to(path).parts[0] for scan in scans}
            for other in sorted(set(contents(path).values()) - taken):
                if _was_meant_as_a_scan(other, out):
                    found.scans.append(other)
                elif isdir(other) and not out.resolve().is_relative_to(other.resolve()):  # noqa: PTH112
                    found.passed_over.append(other)
    return found


def destinations(scans: Sequence[Path], out: Path) -> list[Path]:
    """The folder that each of several scenes goes to."""
    if isfile(out) or isfile(out / MANIFEST_NAME):  # noqa: PTH113  # It never raises.
        kind = "a file" if out.is_file() else "a scene"
        raise InputError(f"{out} is {kind}, so it cannot hold {len(scans)} scenes. Give a new folder.")
    taken: dict[str, Path] = {}
    for scan in scans:
        # Case is ignored, as it is by the file systems of macOS and Windows.
        if (name := scan_name(scan).casefold()) in taken:
            raise InputError(
                f"{taken[name]} and {scan} would both be built into {out / scan_name(taken[name])}. "
                "Rename one, or build them with separate commands."
            )
        taken[name] = scan
    return [out / scan_name(scan) for scan in scans]


def scenes_among(paths: Iterable[Path]) -> list[Path]:
    """A folder of scenes stands for them all. The summaries that `scenes/*` takes in are left out."""
    found = []
    for path in (path.expanduser() for path in paths if not is_our_summary(path)):
        inside = [] if isfile(path / MANIFEST_NAME) else contents(path).values()  # noqa: PTH113
        found += [each for each in inside if isfile(each / MANIFEST_NAME)] or [path]  # noqa: PTH113
    return found


def _only_scan_in(path: Path) -> Path | None:
    """So that a folder's first scan keeps its name when a second joins it."""
    if not path.is_dir() or any(format.matches(path) for format in FORMATS):
        return None
    for inner in contents(path).values():
        with suppress(InputError):
            if find_scans(inner) == [inner]:
                return inner
    return None


def _was_meant_as_a_scan(path: Path, out: Path) -> bool:
    """A folder that is empty or holds images, unless we wrote it."""
    if not isdir(path):  # noqa: PTH112
        return path.suffix.lower() in ARCHIVES or not path.exists()
    if (
        out.resolve().is_relative_to(path.resolve())
        or any(path.glob(RECEIPT))
        or any(path.glob(f"*/{RECEIPT}"))
    ):
        return False
    suffixes = {file.suffix.lower() for file in files_in(path)}
    return not suffixes or bool(suffixes & SIGNS)
