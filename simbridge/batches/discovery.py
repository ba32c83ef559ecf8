"""From the paths that a user gives to the scans and the scenes that are meant."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os import fsencode
from os.path import exists, expanduser, isdir, isfile
from pathlib import Path
from zipfile import is_zipfile

from reconstruct.core.errors import InputError
from reconstruct.runtime.hashing import files_in
from reconstruct.runtime.receipts import RECEIPT
from reconstruct.scans.files import contents, is_clutter
from reconstruct.scans.formats import FORMATS, find_scans, scan_name
from reconstruct.scene.reader import MANIFEST_NAME
from simbridge.batches.summaries import is_our_summary

IMAGES = (".png", ".jpg", ".jpeg", ".exr", ".npy", ".mp4")
ARCHIVE = re.compile(r"\.(bag|mcap|db3|r3d|zip|7z|rar|tgz|tar(\.\w+)?)$", re.IGNORECASE)


@dataclass
class Found:
    scans: list[Path] = field(default_factory=list)  # With those that are too broken to be known as one.
    skipped: list[Path] = field(default_factory=list)


def scans_among(paths: Sequence[Path], out: Path, one_is_a_batch: bool = False) -> Found:
    """A single path that leads to no scan is refused, unless `one_is_a_batch`."""
    found = Found()
    for path in (Path(expanduser(path)) for path in paths):  # noqa: PTH111  # It never raises.
        try:
            scans = find_scans(path)
        except InputError:
            if len(paths) == 1 and not one_is_a_batch:
                raise
            scans = [path]
        if scans == [path] and (inner := _only_scan_in(path)):
            # It is the folder that unpacking put around a scan, unless another scan is in it too.
            rivals = (each for each in _beside([inner], path) if _was_meant_as_a_scan(each, out))
            scans = [inner] if one_is_a_batch or not all(map(_holds_only_photos, rivals)) else scans
        found.scans += scans
        for other in _beside(scans, path):
            if _was_meant_as_a_scan(other, out):
                found.scans.append(other)
            elif isdir(other) and not out.resolve().is_relative_to(other.resolve()):  # noqa: PTH112
                found.skipped.append(other)
    return found


def destinations(scans: Sequence[Path], out: Path) -> list[Path]:
    """The folder that each of several scenes goes to."""
    if isfile(out) or isfile(out / MANIFEST_NAME):  # noqa: PTH113  # It never raises.
        kind = "a file" if out.is_file() else "a scene"
        advice = " To keep its corrections, move it there under its scan's name." * (kind == "a scene")
        raise InputError(
            f"{out} is {kind}, so it cannot hold {len(scans)} scenes. Give a new folder.{advice}"
        )
    taken: dict[str, Path] = {}
    for scan in scans:
        # Case is ignored, as it is by the file systems of macOS and Windows.
        if (name := scan_name(scan).casefold()) in taken:
            raise InputError(
                f"{taken[name]} and {scan} would both be built into {out / scan_name(taken[name])}. "
                "Rename one, or build them with separate commands."
            )
        taken[name] = scan
    # PyBullet opens no path that is not UTF-8.
    return [
        out / fsencode(scan_name(scan)).decode(errors="backslashreplace").replace("\\", "_") for scan in scans
    ]


def scenes_among(paths: Iterable[Path]) -> list[Path]:
    """A folder of scenes stands for them all. The summaries that `scenes/*` takes in are left out."""
    found = []
    for path in (path.expanduser() for path in paths if not is_our_summary(path)):
        inside = [] if isfile(path / MANIFEST_NAME) else contents(path).values()  # noqa: PTH113
        found += [each for each in inside if _was_a_scene(each)] or [path]
    return found


def _was_a_scene(path: Path) -> bool:
    """One that has lost its manifest is to be refused, and not passed over."""
    return any(isfile(path / name) for name in (MANIFEST_NAME, "background/splats.ply"))  # noqa: PTH113


def _only_scan_in(path: Path) -> Path | None:
    """So that a folder's first scan keeps its name when a second joins it."""
    if not path.is_dir() or any(format.matches(path) for format in FORMATS):
        return None
    for inner in contents(path).values():
        with suppress(InputError):
            if find_scans(inner) == [inner]:
                return inner
    return None


def _beside(scans: Sequence[Path], top: Path) -> list[Path]:
    """All else in the folders that lead from `top` to the scans, but for the archives that those came in."""
    folders = {folder for scan in scans for folder in scan.parents if folder.is_relative_to(top)}
    taken = {*folders, *scans}
    others = (path for folder in folders for path in folder.iterdir() if not is_clutter(path.name))
    return sorted(
        path
        for path in others
        if path not in taken and path.with_name(ARCHIVE.sub("", path.name) or path.name) not in taken
    )


def _was_meant_as_a_scan(path: Path, out: Path) -> bool:
    """An archive that cannot be read; or a folder that is empty or holds images, unless we wrote it."""
    if not isdir(path):  # noqa: PTH112
        return not exists(path) or bool(ARCHIVE.search(path.name) and not is_zipfile(path))  # noqa: PTH110
    if out.resolve().is_relative_to(path.resolve()) or any([*path.glob(RECEIPT), *path.glob(f"*/{RECEIPT}")]):
        return False
    names = [file.name.lower() for file in files_in(path)]
    return not names or any(name.endswith(IMAGES) or ARCHIVE.search(name) for name in names)


def _holds_only_photos(path: Path) -> bool:
    names = [file.relative_to(path).as_posix().lower() for file in files_in(path)]
    return bool(names) and all(name.endswith(IMAGES) and "depth" not in name for name in names)
