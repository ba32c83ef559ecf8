"""Tell whether files have changed."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

DIGEST_LENGTH = 32


def hash_value(value: object) -> str:
    """Of anything that JSON holds. Other things count as their text."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:DIGEST_LENGTH]


def hash_file(path: Path) -> str:
    """Empty for a file that cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
    except OSError:
        return ""


def walk_files(place: Path, apart_from: Collection[Path] = ()) -> Iterator[Path]:
    """A file itself, or those under a folder that are not hidden, in order. Links are followed, once."""
    if place.is_file():
        yield place
    seen = {path.resolve() for path in apart_from}
    for folder, folders, names in os.walk(place, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def hash_file_stats(files: Iterable[Path]) -> str:
    """Changes whenever the files do, and also when they are only copied or touched. It reads none of them."""
    return hash_value([(path.resolve(), (s := path.stat()).st_size, s.st_ctime_ns) for path in files])
