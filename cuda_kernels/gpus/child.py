"""Run a Python program that may crash or hang, and collect the records that it wrote until then."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

MAX_EXIT_SECONDS = 5.0  # A process that is stuck in the driver outlives SIGKILL.
# These signals come from the user, a scheduler or the out-of-memory killer.
OUTSIDE_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)

# The child imports the copy of this package that its parent has, even if that is not installed. Its alarm
# ends it if it hangs after its parent has been killed.
CHILD_PROGRAM = """
import importlib, json, os, signal, sys
root, alarm_seconds, records_path, module, function, *arguments = sys.argv[1:]
signal.alarm(int(alarm_seconds))
if root not in sys.path:
    sys.path.insert(0, root)
with open(records_path, "w") as records:
    for record in getattr(importlib.import_module(module), function)(*arguments):
        print(json.dumps(record), file=records, flush=True)
os._exit(0)
"""


@dataclass(frozen=True)
class ChildReport:
    records: list[Any]
    failure: str | None = None  # It completes the sentence "The process ...".
    was_interrupted: bool = False


def run_in_child(module: str, function: str, *arguments: str, timeout_seconds: float) -> ChildReport:
    """Call a generator function in a new interpreter, and return the JSON values that it yields."""
    with TemporaryDirectory(prefix="simbridge-check-") as folder:
        records_path, log_path = Path(folder, "records"), Path(folder, "log")
        records_path.touch()
        alarm_seconds = round(timeout_seconds + 2 * MAX_EXIT_SECONDS)
        settings = (Path(__file__).parents[2], alarm_seconds, records_path, module, function, *arguments)
        with log_path.open("wb") as log:
            command = [sys.executable, "-P", "-c", CHILD_PROGRAM, *map(str, settings)]
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        status = _wait_or_kill(child, timeout_seconds)
        *complete_lines, _ = records_path.read_text().split("\n")
        last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
    records = [json.loads(line) for line in complete_lines]
    if status is None:
        return ChildReport(records, f"hung, and was stopped after {timeout_seconds:.0f} s")
    if status < 0:
        return ChildReport(records, f"was killed ({signal.strsignal(-status)})", -status in OUTSIDE_SIGNALS)
    if status > 0:
        return ChildReport(records, f"exited with status {status} ({last_line})")
    return ChildReport(records)


def _wait_or_kill(child: subprocess.Popen[bytes], timeout_seconds: float) -> int | None:
    """Wait for the child and return its exit status. On a timeout, kill it and return None."""
    try:
        return child.wait(timeout_seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.wait(MAX_EXIT_SECONDS)
