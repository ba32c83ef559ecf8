"""SHA-256 digests of values and files, used to tell whether inputs have changed."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

DIGEST_LENGTH = 32


def hash_value(value: object) -> str:
    """Hash a value through its JSON form. Anything that JSON cannot hold is hashed as its `str`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:DIGEST_LENGTH]


def hash_file(path: Path) -> str:
    """Hash a file's contents. Return an empty string if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
    except OSError:
        return ""


def walk_files(root: Path, apart_from: Collection[Path] = ()) -> Iterator[Path]:
    """Yield `root` if it is a file, or else its non-hidden files recursively, skipping `apart_from`."""
    if root.is_file():
        yield root
    seen = {path.resolve() for path in apart_from}
    for folder, folders, names in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def hash_file_stats(files: Iterable[Path]) -> str:
    """Hash the files' paths, sizes and change times, without reading their contents."""
    return hash_value([(path.resolve(), path.stat().st_size, path.stat().st_ctime_ns) for path in files])
