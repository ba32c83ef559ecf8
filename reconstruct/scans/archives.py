"""Unpack a zip into a folder that lasts as long as its scan does."""

import re
import shutil
import tempfile
import weakref
import zipfile
from pathlib import Path

from reconstruct.core.errors import InputError
from reconstruct.scans.files import is_system_file
from reconstruct.scans.limits import MAX_SCAN_FILES, MAX_UNPACKED_BYTES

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
