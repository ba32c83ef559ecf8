"""A run's folder. It is filled as the run goes, so it is locked where other outputs are staged."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.core.format_versions import check_version
from reconstruct.runtime.atomic_output import PARTIAL_SUFFIX, replace_file
from reconstruct.runtime.locks import lock_folder
from simbridge.datasets.layout import DIGEST_SUFFIX, explain_digest_change

RUN_FILE, CHECKPOINT_FILE = "run.json", "checkpoint.safetensors"
FORMAT_VERSION = 1
CHANGEABLE_OPTIONS = ("steps", "evaluations")


@contextmanager
def lock_run_folder(folder: Path, about: Mapping[str, Any]) -> Iterator[bool]:
    """Lock `folder`, and yield whether it holds earlier work.

    It may be missing, empty, or that of a run which `about` describes too.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = lock_folder(folder)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another output folder."
        ) from error
    if handle is None:
        raise InputError(f"Another run is training into {folder}. Wait for it, or give another folder.")
    try:
        wanted = json.loads(json.dumps({"format_version": FORMAT_VERSION, **about}))
        held = {path.name for path in folder.iterdir() if not path.name.endswith(PARTIAL_SUFFIX)}
        started = bool(held - {RUN_FILE})
        if held:
            _check_same_run(folder, wanted, started)
        replace_file(folder / RUN_FILE, json.dumps(wanted, indent=1).encode())
        yield started
    finally:
        os.close(handle)


def _check_same_run(folder: Path, wanted: Mapping[str, Any], started: bool) -> None:
    try:
        earlier = json.loads((folder / RUN_FILE).read_bytes())
        earlier["format_version"], earlier["method"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{folder} is not empty and is not an earlier run. Give a new or empty folder."
        ) from None
    check_version(folder / RUN_FILE, earlier["format_version"], FORMAT_VERSION)
    differing = [key for key in wanted if key not in CHANGEABLE_OPTIONS and earlier.get(key) != wanted[key]]
    if started and differing:
        told = "; ".join(_explain_difference(key, earlier, wanted) for key in differing)
        raise InputError(
            f"{folder} holds another run: {told}. Give a new folder, or the same inputs and options to go on."
        )


def _explain_difference(key: str, earlier: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    if key.endswith(DIGEST_SUFFIX):
        return explain_digest_change(key, key in earlier)
    return f"{key} was {earlier.get(key)!s:.50} and is now {wanted[key]!s:.50}"
