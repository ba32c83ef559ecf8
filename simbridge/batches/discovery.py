"""Expand the paths that a user gives into the scans or scenes that they contain."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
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
ARCHIVE_PATTERN = re.compile(r"\.(bag|mcap|db3|r3d|zip|7z|rar|tgz|tar(\.\w+)?)$", re.IGNORECASE)


@dataclass
class DiscoveredScans:
    scans: list[Path] = field(default_factory=list)  # Includes broken scans, so that they get reported.
    skipped: list[Path] = field(default_factory=list)


def discover_scans(paths: Sequence[Path], out: Path, always_batch: bool = False) -> DiscoveredScans:
    """Find the scans in `paths`. A lone path without a scan is refused, unless `always_batch` is set."""
    discovered = DiscoveredScans()
    for path in (Path(expanduser(path)) for path in paths):  # noqa: PTH111  # Unlike pathlib, it never raises.
        try:
            scans = find_scans(path)
        except InputError:
            if len(paths) == 1 and not always_batch:
                raise
            scans = [path]
        if scans == [path] and (inner := _find_wrapped_scan(path)):
            # Treat `path` as an archive's wrapper folder around one scan, unless it holds another scan too.
            others = (sibling for sibling in _list_siblings([inner], path) if _looks_like_scan(sibling, out))
            scans = [inner] if always_batch or not all(map(_holds_only_photos, others)) else scans
        discovered.scans += scans
        for other in _list_siblings(scans, path):
            if _looks_like_scan(other, out):
                discovered.scans.append(other)
            elif isdir(other) and not out.resolve().is_relative_to(other.resolve()):  # noqa: PTH112
                discovered.skipped.append(other)
    return discovered


def choose_scene_folders(scans: Sequence[Path], out: Path) -> list[Path]:
    """Return a folder inside `out` for each scan, named after it. Two scans must not share a name."""
    if isfile(out) or isfile(out / MANIFEST_NAME):  # noqa: PTH113  # Unlike pathlib, it never raises.
        kind = "a file" if out.is_file() else "a scene"
        advice = "" if out.is_file() else " To keep its corrections, move it there under its scan's name."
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
    # PyBullet cannot open a path that is not valid UTF-8.
    names = (fsencode(get_scan_name(scan)).decode(errors="backslashreplace") for scan in scans)
    return [out / name.replace("\\", "_") for name in names]


def discover_scenes(paths: Iterable[Path]) -> list[Path]:
    """Expand folders of scenes, and drop the batch summaries that a pattern like `scenes/*` matches."""
    scenes = []
    for path in (path.expanduser() for path in paths if not is_summary_file(path)):
        children = [] if isfile(path / MANIFEST_NAME) else list_folder(path).values()  # noqa: PTH113
        scenes += [child for child in children if _looks_like_scene(child)] or [path]
    return scenes


def _looks_like_scene(path: Path) -> bool:
    """Tell whether a folder has a manifest or splats, so that a damaged scene is reported, not skipped."""
    return any(isfile(path / name) for name in (MANIFEST_NAME, "background/splats.ply"))  # noqa: PTH113


def _find_wrapped_scan(path: Path) -> Path | None:
    """Return a scan that lies directly inside the folder `path`, or None if `path` is itself a scan."""
    if not path.is_dir() or any(format.matches(path) for format in FORMATS):
        return None
    for inner in list_folder(path).values():
        with suppress(InputError):
            if find_scans(inner) == [inner]:
                return inner
    return None


def _list_siblings(scans: Sequence[Path], top: Path) -> list[Path]:
    """List the other entries of the folders that hold `scans`, up to `top`. Skip the scans' own archives."""
    folders = {folder for scan in scans for folder in scan.parents if folder.is_relative_to(top)}
    taken = {*folders, *scans}
    others = (path for folder in folders for path in folder.iterdir() if not is_system_file(path.name))
    unpacked = {path: path.with_name(ARCHIVE_PATTERN.sub("", path.name) or path.name) for path in others}
    return sorted(path for path in unpacked if path not in taken and unpacked[path] not in taken)


def _looks_like_scan(path: Path, out: Path) -> bool:
    """Return whether `path` may be a broken scan: missing, a bad archive, or an empty or image folder."""
    if not isdir(path):  # noqa: PTH112
        return not exists(path) or bool(ARCHIVE_PATTERN.search(path.name) and not is_zipfile(path))  # noqa: PTH110
    receipts = chain(path.glob(RECEIPT_NAME), path.glob(f"*/{RECEIPT_NAME}"))
    if out.resolve().is_relative_to(path.resolve()) or any(receipts):
        return False
    names = [file.name.lower() for file in walk_files(path)]
    return not names or any(name.endswith(IMAGE_SUFFIXES) or ARCHIVE_PATTERN.search(name) for name in names)


def _holds_only_photos(path: Path) -> bool:
    names = [file.relative_to(path).as_posix().lower() for file in walk_files(path)]
    return bool(names) and all(name.endswith(IMAGE_SUFFIXES) and "depth" not in name for name in names)
