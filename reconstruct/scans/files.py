"""List, read and unzip a scan's files, tolerating differences in case, encoding and separators."""

import json
import re
import shutil
import tempfile
import unicodedata
import weakref
import zipfile
from collections.abc import Callable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.runtime.text import read_text
from reconstruct.scans.limits import MAX_SCAN_FILES, MAX_UNPACKED_BYTES, check_frame_count

SMALL_FILE_BYTES = 1 << 20
SYSTEM_FILE_NAMES = ("__macosx", "thumbs.db", "desktop.ini")

# Raw images compress about tenfold. Small archives are exempt from the limit on the ratio.
MAX_COMPRESSION_RATIO = 200
SMALL_ARCHIVE_BYTES = 1 << 28

# Every scan format has a file whose path matches this pattern.
SCAN_FILE_PATTERN = r"depth|intrinsic|transforms\.json|\.(bag|mcap|db3|r3d)$"


def normalize_file_name(name: str) -> str:
    """Lowercase a name and compose its accents (NFC), which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name).lower()


def is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_FILE_NAMES


def list_folder(folder: Path | None) -> dict[str, Path]:
    """Return a folder's entries by normalized name, without hidden and system files."""
    try:
        paths = list(islice(folder.iterdir(), MAX_SCAN_FILES + 1)) if folder and folder.is_dir() else []
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from error
    if len(paths) > MAX_SCAN_FILES:
        raise InputError(
            f"{folder} holds over {MAX_SCAN_FILES:,} files, which is the limit. Give a part of it."
        )
    paths.sort(key=str)
    return {normalize_file_name(path.name): path for path in paths if not is_system_file(path.name)}


def find_first_file(files: dict[str, Path], *names: str) -> Path | None:
    return next((files[name] for name in names if name in files), None)


def require_file(folder: Path, name: str, advice: str = "Copy or export the scan again.") -> Path:
    if (path := list_folder(folder).get(name)) is None:
        raise InputError(f"{folder} has no {name}. {advice}")
    return path


def index_by_number(files: dict[str, Path], pattern: str) -> dict[int, Path]:
    """Return the files whose names match `pattern`, keyed by the number in its first group."""
    matched = {int(match[1]): path for name, path in files.items() if (match := re.fullmatch(pattern, name))}
    if matched:
        check_frame_count(len(matched), matched[min(matched)].parent)
    return matched


def make_resolver(folder: Path) -> Callable[[str], Path]:
    """Return a function that resolves a relative path in `folder`, ignoring letter case and slash style."""
    listed = cache(list_folder)

    def find(name: str) -> Path:
        path = folder
        for part in Path(re.sub(r"[\0\ud800-\udfff]", "?", name).replace("\\", "/")[:1000]).parts:
            path = listed(path).get(normalize_file_name(part), path / part[:200])
        return path

    return find


def read_field_rows(path: Path) -> list[list[str]]:
    """Return the fields of each line of a text file, skipping empty lines and `#` comments."""
    rows = (_split_fields(line.partition("#")[0]) for line in read_text(path).splitlines())
    return [fields for fields in rows if fields]


def _split_fields(line: str) -> list[str]:
    """Split a line into fields. An empty cell becomes "nan", so that later cells keep their columns."""
    line = line.replace("\N{MINUS SIGN}", "-").rstrip(",; \t")
    if ";" in line and all(cell.count(",") < 2 for cell in line.split(";")):  # Decimal commas.
        line = line.replace(",", ".")
    return re.sub(r"[,;\[\]\"]", " ", re.sub(r"(^|(?<=[,;]))\s*(?=[,;])", " nan ", line)).split()


def read_numbers(path: Path) -> np.ndarray:
    """Return every number in a text file, in order. Raise `ValueError` if it holds anything else."""
    return np.array([float(field) for fields in read_field_rows(path) for field in fields])


def parse_float(text: str) -> float:
    """Return the number in `text`, or NaN if it is not a number."""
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


def get_array(record: Any, key: str | int, *shape: int) -> np.ndarray | None:
    """Return `record[key]` as a float array of `shape`, or None if it is missing, malformed or not finite."""
    try:
        values = np.array(record[key], dtype=float).reshape(shape)
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    return values if np.isfinite(values).all() else None


def get_numbers(record: Any, *keys: str) -> np.ndarray | None:
    """Return the numbers under `keys` in parsed JSON, or None if any is missing or not finite."""
    values = [get_array(record, key) for key in keys]
    return None if any(value is None for value in values) else np.array(values)


def is_small_file(path: Path) -> bool:
    """Tell whether `path` is a file small enough to read just to identify its contents."""
    return path.is_file() and path.stat().st_size <= SMALL_FILE_BYTES


def has_magic_bytes(path: Path, *starts: bytes) -> bool:
    """Tell whether `path` is a file that begins with one of the byte strings."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(max(map(len, starts))).startswith(starts)
    except OSError:
        return False


class TemporaryFolder:
    """A temporary folder that is deleted when this object is garbage collected."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="simbridge-scan-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def may_hold_a_scan(archive: Path) -> bool:
    """Tell whether a zip's file names suggest a scan. A damaged zip counts, so that it gets reported."""
    try:
        with zipfile.ZipFile(archive) as opened:
            return any(re.search(SCAN_FILE_PATTERN, name.lower()) for name in opened.namelist())
    except Exception:  # A damaged zip raises many types of error.
        return True


def unpack_archive(archive: Path, target: Path) -> None:
    """Extract a zip. Symbolic links become plain files, and nothing is written outside `target`."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = {_split_member_path(archive, member): member for member in opened.infolist()}
            members.pop((), None)
            target.mkdir(parents=True)
            _check_unpacked_size(archive, list(members.values()), target)
            for parts, member in members.items():
                path = target.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                # `zipfile` never yields more bytes than a member's header declares.
                with opened.open(member) as packed, path.open("wb") as file:
                    shutil.copyfileobj(packed, file)
    except InputError:
        raise
    except Exception as error:  # Each decompressor raises its own types of error.
        raise InputError(
            f"{archive} cannot be unpacked ({error}). If it is cut short or damaged, copy it again. "
            "Otherwise unpack it yourself, and give the folder."
        ) from error


def _split_member_path(archive: Path, member: zipfile.ZipInfo) -> tuple[str, ...]:
    """Return the components of a zip member's path, or () for a folder or a system file."""
    name = member.filename.replace("\\", "/")
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if ".." in parts or re.match(r"/|[A-Za-z]:/", name):
        if name.endswith("/"):
            return ()
        raise InputError(f"{archive} holds {member.filename!r}, which leads out of it. Pack the scan again.")
    return () if name.endswith("/") or any(map(is_system_file, parts)) else parts


def _check_unpacked_size(archive: Path, members: list[zipfile.ZipInfo], target: Path) -> None:
    size = sum(member.file_size for member in members)
    limit = min(MAX_UNPACKED_BYTES, max(MAX_COMPRESSION_RATIO * archive.stat().st_size, SMALL_ARCHIVE_BYTES))
    if size > limit or len(members) > MAX_SCAN_FILES:
        raise InputError(
            f"{archive} unpacks to {size / 1e9:.1f} GB in {len(members):,} files. The limit for it is "
            f"{limit / 1e9:.1f} GB and {MAX_SCAN_FILES:,} files. If it is a scan, unpack it yourself."
        )
    if size > shutil.disk_usage(target).free:
        raise InputError(
            f"{archive} unpacks to {size / 1e9:.1f} GB, which {tempfile.gettempdir()} has no room for. "
            "Set TMPDIR to a larger folder, or unpack it yourself."
        )
