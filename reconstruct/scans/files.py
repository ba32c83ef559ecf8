"""List and read a scan's files, whatever an operating system or an editor did to them."""

import json
import re
import unicodedata
from collections.abc import Callable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.runtime.text import read_text
from reconstruct.scans.limits import MAX_SCAN_FILES, check_frame_count

SMALL_FILE_BYTES = 1 << 20
SYSTEM_FILE_NAMES = ("__macosx", "thumbs.db", "desktop.ini")


def normalize_file_name(name: str) -> str:
    """A name without its letter case, and with accents composed, which macOS stores apart."""
    return unicodedata.normalize("NFC", name).lower()


def is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_FILE_NAMES


def list_folder(folder: Path | None) -> dict[str, Path]:
    """What is in a folder, by folded name, without hidden files and archivers' leavings."""
    try:
        found = list(islice(folder.iterdir(), MAX_SCAN_FILES + 1)) if folder and folder.is_dir() else []
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from error
    if len(found) > MAX_SCAN_FILES:
        raise InputError(
            f"{folder} holds over {MAX_SCAN_FILES:,} files, which is the limit. Give a part of it."
        )
    return {
        normalize_file_name(path.name): path
        for path in sorted(found, key=str)
        if not is_system_file(path.name)
    }


def find_first_file(files: dict[str, Path], *names: str) -> Path | None:
    return next((files[name] for name in names if name in files), None)


def require_file(folder: Path, name: str, advice: str = "Copy or export the scan again.") -> Path:
    if (path := list_folder(folder).get(name)) is None:
        raise InputError(f"{folder} has no {name}. {advice}")
    return path


def index_by_number(files: dict[str, Path], pattern: str) -> dict[int, Path]:
    """The files whose names match `pattern`, by the number in its first group."""
    found = {int(match[1]): path for name, path in files.items() if (match := re.fullmatch(pattern, name))}
    if found:
        check_frame_count(len(found), found[min(found)].parent)
    return found


def make_path_resolver(folder: Path) -> Callable[[str], Path]:
    """Gives the file, perhaps missing, that a path in an index means, whatever its slashes and case."""
    listed = cache(list_folder)

    def find(name: str) -> Path:
        path = folder
        for part in Path(re.sub(r"[\0\ud800-\udfff]", "?", name).replace("\\", "/")[:1000]).parts:
            path = listed(path).get(normalize_file_name(part), path / part[:200])
        return path

    return find


def read_field_rows(path: Path) -> list[list[str]]:
    """The fields of each line that is not empty or a `#` comment."""
    return [
        fields for line in read_text(path).splitlines() if (fields := _split_fields(line.partition("#")[0]))
    ]


def _split_fields(line: str) -> list[str]:
    """An empty cell keeps its column, as "nan"."""
    line = line.replace("\N{MINUS SIGN}", "-").rstrip(",; \t")
    if ";" in line and all(cell.count(",") < 2 for cell in line.split(";")):  # Decimal commas.
        line = line.replace(",", ".")
    return re.sub(r"[,;\[\]\"]", " ", re.sub(r"(^|(?<=[,;]))\s*(?=[,;])", " nan ", line)).split()


def read_numbers(path: Path) -> np.ndarray:
    """Every number in a text file, in order. Raises `ValueError` if it holds anything else."""
    return np.array([float(field) for fields in read_field_rows(path) for field in fields])


def parse_float(text: str) -> float:
    """NaN for what is not a number."""
    try:
        return float(text)
    except ValueError:
        return np.nan


def parse_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut short or is not JSON ({error}). Copy the scan again.") from error


def read_json(path: Path) -> dict[str, Any]:
    record = parse_json(path)
    if not isinstance(record, dict):
        raise InputError(f"{path} does not hold a JSON object. Export the scan again.")
    return record


def get_finite_array(record: Any, key: str | int, *shape: int) -> np.ndarray | None:
    """Finite numbers under a key of parsed JSON, or None if anything else is there."""
    try:
        values = np.array(record[key], dtype=float).reshape(shape)
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    return values if np.isfinite(values).all() else None


def get_finite_numbers(record: Any, *keys: str) -> np.ndarray | None:
    """A finite number under each of the keys, or None."""
    values = [get_finite_array(record, key) for key in keys]
    return None if any(value is None for value in values) else np.array(values)


def is_small_file(path: Path) -> bool:
    """Tell whether a file is small enough to be read just to see what it holds."""
    return path.is_file() and path.stat().st_size <= SMALL_FILE_BYTES


def has_magic_bytes(path: Path, *starts: bytes) -> bool:
    """Whether `path` is a file that begins with one of these."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(max(map(len, starts))).startswith(starts)
    except OSError:
        return False
