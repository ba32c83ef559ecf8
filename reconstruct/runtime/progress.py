"""Show progress and the time left on stderr: as a bar in a terminal, and as occasional lines in a log."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 15.0
MAX_SILENT_SECONDS = 3.0

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

# The activities and bars that are running now, with the innermost last.
_activities: list["Activity"] = []
_bars: list[Progress] = []


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + record.getMessage())


def log_to_console() -> None:
    """Send our log messages through the console that draws progress bars, so that they do not interleave."""
    for package in ("reconstruct", "simbridge"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers = [_ConsoleHandler()]
        logger.propagate = False


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` while showing how many are done. Give `total` where they have no length."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if console.is_terminal:
        label = TextColumn("{task.description:<28}", markup=False)
        left = TimeRemainingColumn(compact=True, elapsed_when_finished=True)
        columns = label, BarColumn(), MofNCompleteColumn(), left
        with Progress(*columns, console=console, refresh_per_second=4) as bar:
            _bars.append(bar)
            try:
                yield from bar.track(items, total=total, description=description)
            finally:
                _bars.remove(bar)
        return
    started = reported = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if total and now - reported > SECONDS_BETWEEN_LINES:
            reported = now
            console.print(f"{description}: {done}/{total}, {(now - started) * (total / done - 1):.0f} s left")
    console.print(f"{description}: done in {time.monotonic() - started:.0f} s")


@dataclass(eq=False)
class Activity:
    """The description of a running step, which `report_if_slow` prints."""

    description: str
    detail: str = ""

    def count(self, items: Iterable[Item], total: int) -> Iterator[Item]:
        """Yield `items`, and add the number done out of `total` to the printed description."""
        for done, item in enumerate(items):
            self.detail = f" ({done}/{total})"
            yield item
        self.detail = ""


@contextmanager
def report_if_slow(description: str) -> Iterator[Activity]:
    """Print `description` periodically while a slow block runs. Of nested blocks, the innermost prints."""
    activity, finished = Activity(description), threading.Event()
    if not _activities:
        threading.Thread(target=_report_activities, args=(finished,), daemon=True).start()
    _activities.append(activity)
    try:
        yield activity
    finally:
        finished.set()
        _activities.remove(activity)


def _report_activities(finished: threading.Event) -> None:
    started, pause = time.monotonic(), MAX_SILENT_SECONDS
    while not finished.wait(pause):
        for activity in _activities[-1:]:
            if not _bars:
                seconds = time.monotonic() - started
                console.print(f"{activity.description}{activity.detail}: {seconds:.0f} s so far")
        pause = min(2 * pause, SECONDS_BETWEEN_LINES)
