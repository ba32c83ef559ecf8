"""Time simbridge and a peer alternately, so that a change in the machine's load affects both."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

# A part of the benchmark yields a table: the header, then the rows.
Rows = Iterator[list[str]]

Operation = TypeVar("Operation", bound=Callable[[], object])

COMPARISON_COLUMNS = ["Ours", "Peer", "Ratio", "Agreement"]


class DisagreementError(RuntimeError):
    """The two sides do not compute the same thing, so their times cannot be compared."""


@dataclass(frozen=True)
class Times:
    seconds: list[float]

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    def __str__(self) -> str:
        """Format the median, with the first and third quartiles in parentheses."""
        scale, unit = (1, "s") if self.median >= 1 else (1000, "ms")
        low, middle, high = (
            f"{scale * q:#.3g}".rstrip(".") for q in np.quantile(self.seconds, (0.25, 0.5, 0.75))
        )
        return f"{middle} {unit} ({low} to {high})"


def time_alternately(
    *works: Callable[[], object], rounds: int = 9, calls: int = 1, warm_up: int = 2
) -> list[Times]:
    """Return each function's time per call. A round calls each one `calls` times and waits for the GPU."""
    seconds: list[list[float]] = [[] for _ in works]
    for _ in range(warm_up + rounds):
        for work, times in zip(works, seconds, strict=True):
            started = read_clock()
            for _ in range(calls):
                work()
            times.append((read_clock() - started) / calls)
    return [Times(times[warm_up:]) for times in seconds]


def choose_fastest(makers: Mapping[str, Callable[[], Operation]], calls: int = 1) -> tuple[str, Operation]:
    """Return the name and the function of a peer's fastest settings. Only one is in memory at a time."""
    seconds = {
        name: time_alternately(make(), rounds=3, calls=calls, warm_up=1)[0].median
        for name, make in makers.items()
    }
    best = min(seconds, key=seconds.__getitem__)
    return best, makers[best]()


def read_clock() -> float:
    """Wait for the GPU to finish its queued work, and return the time in seconds."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def require_agreement(holds: bool, finding: str) -> str:
    """Return `finding`, such as "52 dB apart", or raise `DisagreementError` if the outputs disagree."""
    if not holds:
        raise DisagreementError(f"The two sides disagree: {finding}.")
    return finding


def format_comparison(ours: Times, peer: Times, finding: str) -> list[str]:
    """Format the table cells under `COMPARISON_COLUMNS`."""
    return [str(ours), str(peer), f"{peer.median / ours.median:.1f}x", finding]
