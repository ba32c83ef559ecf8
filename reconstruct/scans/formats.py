"""The table of capture formats, and how a folder is matched to one."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from reconstruct.errors import InputError
from reconstruct.scans import frame_files, scanner_app, tum
from reconstruct.scans.files import contents
from reconstruct.scans.listing import Listing, usable_scan
from reconstruct.scans.scan import Scan


class Format(NamedTuple):
    name: str
    looks_like: str
    matches: Callable[[Path], bool]  # True even for an incomplete scan, so its reader can say what it lacks.
    read: Callable[[Path], Listing]


FORMATS = (
    Format("frame-files", "frame-N.depth.png", frame_files.matches, frame_files.read),
    Format("tum", "depth.txt", tum.matches, tum.read),
    Format("3d-scanner-app", "frame_N.json", scanner_app.matches, scanner_app.read),
)

# Unpacking an archive often adds a folder around a scan, and sometimes two.
ENCLOSING_FOLDERS = 2


def read_scan(path: str | PathLike[str]) -> Scan:
    """Every usable frame of the scan at `path`, in order, decoded on demand, in metres and OpenCV axes."""
    path = Path(path).expanduser()
    found = _require_scans(path)
    if len(found) > 1:
        names = _some([folder.relative_to(path) for folder, _ in found])
        raise InputError(f"{path} holds {len(found)} scans ({names}). Give one of them.")
    folder, format = found[0]
    return usable_scan(folder, format.name, format.read(folder))


def find_scans(path: str | PathLike[str]) -> list[Path]:
    """`[path]` if it is one scan, with or without an enclosing folder; else the scans in it."""
    path = Path(path).expanduser()
    folders = [folder for folder, _ in _require_scans(path)]
    if len(folders) == 1:
        return [path]
    outer = [path / folder.relative_to(path).parts[0] for folder in folders]
    return [top if outer.count(top) == 1 else folder for top, folder in zip(outer, folders, strict=True)]


def _require_scans(path: Path) -> list[tuple[Path, Format]]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder of a scan.")
    if not path.is_dir():
        raise InputError(f"{path} is a file. Give the folder of a scan; if this is an archive, unpack it.")
    if found := _search(path, ENCLOSING_FOLDERS):
        return found
    known = ", ".join(f"{format.name} ({format.looks_like})" for format in FORMATS)
    inside = [Path(entry.name) for entry in contents(path).values()]
    problem = f"is not a scan in a known format: it holds {_some(inside)}" if inside else "is empty"
    raise InputError(f"{path} {problem}. Give a folder in one of these formats: {known}.")


def _search(folder: Path, levels: int) -> list[tuple[Path, Format]]:
    for format in FORMATS:
        if format.matches(folder):
            return [(folder, format)]
    inside = [path for path in contents(folder).values() if path.is_dir()] if levels else []
    return [scan for path in inside for scan in _search(path, levels - 1)]


def _some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (", ..." if len(paths) > 3 else "")
