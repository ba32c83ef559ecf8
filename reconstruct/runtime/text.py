"""Read the text files that users and their tools write: scans' logs, TOML files and tables."""

from io import BytesIO, TextIOWrapper
from pathlib import Path

from reconstruct.core.errors import InputError

MAX_TEXT_BYTES = 128 << 20
# With more code pages to choose from, the few accented letters of a short file are often misread.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a text file in Unicode or Windows-1252, and refuse one that is unreadable or over `max_bytes`."""
    return decode_text(read_bytes(path, max_bytes))


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Read a whole file, and refuse one that cannot be read or is larger than `max_bytes`."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over {max_bytes >> 20} MB, which is the limit for such a file.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check that the file is there.") from error


def decode_text(data: bytes, encodings: tuple[str, ...] = ENCODINGS) -> str:
    """Decode bytes in whichever of `encodings` chardet finds. Line endings become LF."""
    import chardet  # Imported on first use, since the kernels' benchmarks load this module without it.

    detected = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=encodings)
    return TextIOWrapper(BytesIO(data), detected["encoding"], errors="replace").read()
