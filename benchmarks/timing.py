"""Time our work and a peer's in turns, so that a change in the machine's load meets both."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

# A part of the benchmark yields a table: the header, then the rows.
Rows = Iterator[list[str]]

Work = TypeVar("Work", bound=Callable[[], object])

RACE_COLUMNS = ["Ours", "Peer", "Ratio", "Agreement"]


class DisagreementError(RuntimeError):
    """The two sides do not compute the same thing, so their times cannot be compared."""


@dataclass(frozen=True)
class Times:
    seconds: list[float]

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    def __str__(self) -> str:
        """The median, and in brackets the first and third quartiles."""
        scale, unit = (1, "s") if self.median >= 1 else (1000, "ms")
        low, middle, high = (
            f"{scale * q:#.3g}".rstrip(".") for q in np.quantile(self.seconds, (0.25, 0.5, 0.75))
        )
        return f"{middle} {unit} ({low} to {high})"


def in_turns(*works: Callable[[], object], rounds: int = 9, calls: int = 1, warm_up: int = 2) -> list[Times]:
    """The time of one call of each. In a round each work is called `calls` times, and a GPU is waited for."""
    seconds: list[list[float]] = [[] for _ in works]
    for _ in range(warm_up + rounds):
        for work, times in zip(works, seconds, strict=True):
            started = now()
            for _ in range(calls):
                work()
            times.append((now() - started) / calls)
    return [Times(times[warm_up:]) for times in seconds]


def fastest(makers: Mapping[str, Callable[[], Work]], calls: int = 1) -> tuple[str, Work]:
    """The name of the settings under which a peer does best, and its work. One is in memory at a time."""
    seconds = {
        name: in_turns(make(), rounds=3, calls=calls, warm_up=1)[0].median for name, make in makers.items()
    }
    best = min(seconds, key=seconds.__getitem__)
    return best, makers[best]()


def now() -> float:
    """Seconds, read once the GPU has finished all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def agreement(holds: bool, finding: str) -> str:
    """Give back `finding`, such as "52 dB apart", if the two outputs are close enough to be raced."""
    if not holds:
        raise DisagreementError(f"The two sides disagree: {finding}.")
    return finding


def race_cells(ours: Times, peer: Times, finding: str) -> list[str]:
    """The cells under `RACE_COLUMNS`."""
    return [str(ours), str(peer), f"{peer.median / ours.median:.1f}x", finding]
