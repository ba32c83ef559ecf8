"""List and read a scan's files, whatever an operating system or an editor did to them."""

import re
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError

CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")


def contents(folder: Path) -> dict[str, Path]:
    """What is in a folder, by lower-case name, without hidden files and archivers' leavings."""
    try:
        found = {path.name.lower(): path for path in sorted(folder.iterdir())}
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from error
    return {name: path for name, path in found.items() if not name.startswith(".") and name not in CLUTTER}


def numbered(files: dict[str, Path], pattern: str) -> dict[int, Path]:
    """The files whose names match `pattern`, by the number in its first group."""
    return {int(match[1]): path for name, path in files.items() if (match := re.fullmatch(pattern, name))}


def read_lines(path: Path) -> list[list[str]]:
    """The fields of each line that is not empty or a `#` comment."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Copy the scan again.") from error
    lines = (line.partition("#")[0].replace(",", " ").split() for line in text.splitlines())
    return [fields for fields in lines if fields]


def read_numbers(path: Path) -> np.ndarray:
    """Every number in a text file, in order. Raises `ValueError` if it holds anything else."""
    return np.array([float(field) for fields in read_lines(path) for field in fields])
