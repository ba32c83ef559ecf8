"""The JSON files in which benchmark parts leave their results."""

import json
from pathlib import Path
from typing import Any

from reconstruct.runtime.atomic_output import replace_file


def read_record(path: Path) -> dict[str, Any]:
    """Return the entries of a record, or none if it has not been written."""
    return json.loads(path.read_text()) if path.exists() else {}


def update_record(path: Path, **entries: object) -> None:
    """Add entries to a record and keep its others. An interrupted run leaves the file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, (json.dumps(read_record(path) | entries, indent=1) + "\n").encode())
