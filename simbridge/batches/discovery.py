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
from reconstruct.runtime.atomic_output import RECEIPT_NAME
from reconstruct.runtime.hashing import walk_files
from reconstruct.scans.files import is_system_file, list_folder
from reconstruct.scans.formats import FORMATS, find_scans, get_scan_name
from reconstruct.scene.reader import MANIFEST_NAME
from simbridge.batches.summaries import is_summary_file

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".exr", ".npy", ".mp4")
ARCHIVE_SUFFIX_PATTERN = re.compile(r"\.(bag|mcap|db3|r3d|zip|7z|rar|tgz|tar(\.\w+)?)$", re.IGNORECASE)


@dataclass
class DiscoveredScans:
    scans: list[Path] = field(default_factory=list)  # With those that are too broken to be known as one.
    skipped: list[Path] = field(default_factory=list)


def discover_scans(paths: Sequence[Path], out: Path, one_is_a_batch: bool = False) -> DiscoveredScans:
    """A single path that leads to no scan is refused, unless `one_is_a_batch`."""
    found = DiscoveredScans()
    for path in (Path(expanduser(path)) for path in paths):  # noqa: PTH111  # It never raises.
        try:
            scans = find_scans(path)
        except InputError:
            if len(paths) == 1 and not one_is_a_batch:
                raise
            scans = [path]
        if scans == [path] and (inner := _find_wrapped_scan(path)):
            # It is the folder that unpacking put around a scan, unless another scan is in it too.
            rivals = (each for each in _list_siblings([inner], path) if _looks_like_scan(each, out))
            scans = [inner] if one_is_a_batch or not all(map(_holds_only_photos, rivals)) else scans
        found.scans += scans
        for other in _list_siblings(scans, path):
            if _looks_like_scan(other, out):
                found.scans.append(other)
            elif isdir(other) and not out.resolve().is_relative_to(other.resolve()):  # noqa: PTH112
                found.skipped.append(other)
    return found


def choose_scene_folders(scans: Sequence[Path], out: Path) -> list[Path]:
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
        if (name := get_scan_name(scan).casefold()) in taken:
            raise InputError(
                f"{taken[name]} and {scan} would both be built into {out / get_scan_name(taken[name])}. "
                "Rename one, or build them with separate commands."
            )
        taken[name] = scan
    # PyBullet opens no path that is not UTF-8.
    return [
        out / fsencode(get_scan_name(scan)).decode(errors="backslashreplace").replace("\\", "_")
        for scan in scans
    ]


def discover_scenes(paths: Iterable[Path]) -> list[Path]:
    """A folder of scenes stands for them all. The summaries that `scenes/*` takes in are left out."""
    found = []
    for path in (path.expanduser() for path in paths if not is_summary_file(path)):
        inside = [] if isfile(path / MANIFEST_NAME) else list_folder(path).values()  # noqa: PTH113
        found += [each for each in inside if _looks_like_scene(each)] or [path]
    return found


def _looks_like_scene(path: Path) -> bool:
    """One that has lost its manifest is to be refused, and not passed over."""
    return any(isfile(path / name) for name in (MANIFEST_NAME, "background/splats.ply"))  # noqa: PTH113


def _find_wrapped_scan(path: Path) -> Path | None:
    """So that a folder's first scan keeps its name when a second joins it."""
    if not path.is_dir() or any(format.matches(path) for format in FORMATS):
        return None
    for inner in list_folder(path).values():
        with suppress(InputError):
            if find_scans(inner) == [inner]:
                return inner
    return None


def _list_siblings(scans: Sequence[Path], top: Path) -> list[Path]:
    """All else in the folders that lead from `top` to the scans, but for the archives that those came in."""
    folders = {folder for scan in scans for folder in scan.parents if folder.is_relative_to(top)}
    taken = {*folders, *scans}
    others = (path for folder in folders for path in folder.iterdir() if not is_system_file(path.name))
    return sorted(
        path
        for path in others
        if path not in taken
        and path.with_name(ARCHIVE_SUFFIX_PATTERN.sub("", path.name) or path.name) not in taken
    )


def _looks_like_scan(path: Path, out: Path) -> bool:
    """An archive that cannot be read; or a folder that is empty or holds images, unless we wrote it."""
    if not isdir(path):  # noqa: PTH112
        return not exists(path) or bool(ARCHIVE_SUFFIX_PATTERN.search(path.name) and not is_zipfile(path))  # noqa: PTH110
    if out.resolve().is_relative_to(path.resolve()) or any(
        [*path.glob(RECEIPT_NAME), *path.glob(f"*/{RECEIPT_NAME}")]
    ):
        return False
    names = [file.name.lower() for file in walk_files(path)]
    return not names or any(
        name.endswith(IMAGE_SUFFIXES) or ARCHIVE_SUFFIX_PATTERN.search(name) for name in names
    )


def _holds_only_photos(path: Path) -> bool:
    names = [file.relative_to(path).as_posix().lower() for file in walk_files(path)]
    return bool(names) and all(name.endswith(IMAGE_SUFFIXES) and "depth" not in name for name in names)
