"""List and read a scan's files, whatever an operating system or an editor did to them."""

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


# Images that are stored raw shrink about tenfold. Small archives are spared the test.
MAX_COMPRESSION_RATIO, SMALL_ARCHIVE_BYTES = 200, 1 << 28

# Every format has a file whose path holds one of these.
SCAN_FILE_PATTERN = r"depth|intrinsic|transforms\.json|\.(bag|mcap|db3|r3d)$"


class TemporaryFolder:
    """A temporary folder, removed when nothing refers to this any more."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="simbridge-scan-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def may_hold_a_scan(archive: Path) -> bool:
    """True of a damaged archive too, so that it is reported."""
    try:
        with zipfile.ZipFile(archive) as opened:
            return any(re.search(SCAN_FILE_PATTERN, name.lower()) for name in opened.namelist())
    except Exception:  # As in `unpack_archive`.
        return True


def unpack_archive(archive: Path, target: Path) -> None:
    """Links become plain files, and no file is written outside `target`."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = {
                parts: member
                for member in opened.infolist()
                if (parts := _split_member_path(archive, member))
            }
            target.mkdir(parents=True)
            _check_unpacked_size(archive, list(members.values()), target)
            for parts, member in members.items():
                path = target.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                # A member never gives more bytes than its header says.
                with opened.open(member) as packed, path.open("wb") as file:
                    shutil.copyfileobj(packed, file)
    except InputError:
        raise
    except Exception as error:  # Damage is met with errors of many kinds, some of each decompressor's own.
        raise InputError(
            f"{archive} cannot be unpacked ({error}). If it is cut short or damaged, copy it again. "
            "Otherwise unpack it yourself, and give the folder."
        ) from error


def _split_member_path(archive: Path, member: zipfile.ZipInfo) -> tuple[str, ...]:
    """Those of a file's path. There are none for a folder or for clutter."""
    name = member.filename.replace("\\", "/")
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if ".." in parts or re.match(r"/|[A-Za-z]:/", name):
        if name.endswith("/"):
            return ()
        raise InputError(f"{archive} holds {member.filename!r}, which leads out of it. Pack the scan again.")
    return () if name.endswith("/") or any(map(is_system_file, parts)) else parts


def _check_unpacked_size(archive: Path, members: list[zipfile.ZipInfo], target: Path) -> None:
    size = sum(member.file_size for member in members)
    most = min(MAX_UNPACKED_BYTES, max(MAX_COMPRESSION_RATIO * archive.stat().st_size, SMALL_ARCHIVE_BYTES))
    if size > most or len(members) > MAX_SCAN_FILES:
        raise InputError(
            f"{archive} unpacks to {size / 1e9:.1f} GB in {len(members):,} files. The limit for it is "
            f"{most / 1e9:.1f} GB and {MAX_SCAN_FILES:,} files. If it is a scan, unpack it yourself."
        )
    if size > shutil.disk_usage(target).free:
        raise InputError(
            f"{archive} unpacks to {size / 1e9:.1f} GB, which {tempfile.gettempdir()} has no room for. "
            "Set TMPDIR to a larger folder, or unpack it yourself."
        )
