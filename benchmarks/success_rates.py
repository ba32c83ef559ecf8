"""Read the outcomes of episodes, and state success rates and their differences with 95% intervals."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from simbridge.core.proportions import TAIL_PROBABILITY, clopper_pearson_interval

Outcomes = dict[int, bool]  # Whether each episode succeeded, by the episode's seed.


class Difference(NamedTuple):
    """A difference between two success rates, in percentage points."""

    points: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.points:+z.1f} ({self.low:+z.1f} to {self.high:+z.1f})"


def read_rows(path: Path) -> list[dict[str, Any]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def group_outcomes(rows: Iterable[Mapping[str, Any]]) -> dict[str, Outcomes]:
    """Return each policy's outcomes, from rows like those of `episodes.csv`."""
    outcomes: dict[str, Outcomes] = {}
    for row in rows:
        outcomes.setdefault(row["policy"], {})[int(row["seed"])] = bool(int(row["success"]))
    return outcomes


def compute_rate(outcomes: Outcomes) -> float:
    return sum(outcomes.values()) / len(outcomes)


def format_rate(outcomes: Outcomes) -> str:
    """Format the count of successes with its Clopper-Pearson interval."""
    successes, trials = sum(outcomes.values()), len(outcomes)
    low, high = clopper_pearson_interval(successes, trials)
    return f"{successes}/{trials} ({low:.0%} to {high:.0%})"


def subtract_rates(one: Outcomes, other: Outcomes) -> Difference:
    """Return the rate of `one` minus that of `other`, which ran from the same initial states.

    The interval is Agresti and Min's for paired proportions, which adds half a trial to each of the four
    combinations of outcomes.
    """
    won = sum(one[seed] and not other[seed] for seed in one)
    lost = sum(other[seed] and not one[seed] for seed in one)
    trials = len(one) + 2
    center = (won - lost) / trials
    margin = -ndtri(TAIL_PROBABILITY) * np.sqrt(((won + lost + 1) / trials - center**2) / trials)
    low, high = np.clip([center - margin, center + margin], -1, 1).tolist()
    return Difference(100 * (won - lost) / len(one), 100 * low, 100 * high)
