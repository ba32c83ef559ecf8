"""Which policies the episodes really tell apart. All met the same starts, so the tests are paired."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import bdtr, ndtri

from simbridge.core.proportions import CONFIDENCE_LEVEL

SIGNIFICANCE_LEVEL = 1 - CONFIDENCE_LEVEL
TEST_POWER = 0.8


@dataclass(frozen=True)
class Comparison:
    """Over the starts that both played to the end. The `leader` won at least as many as the `other`."""

    leader: str
    other: str
    starts: int
    leader_only: int
    other_only: int
    p_value: float  # McNemar's exact test, two-sided.
    p_corrected: float  # By Holm's method, for all the pairs of its leaderboard.
    episodes_to_split: int | None  # Of each. None if they are split, or show no difference to go by.

    @property
    def tied(self) -> bool:
        return self.p_corrected >= SIGNIFICANCE_LEVEL


def compare_policies(outcomes: Mapping[str, Mapping[Hashable, bool]]) -> list[Comparison]:
    """From each policy's success by start."""
    counts = []
    for pair in combinations(outcomes, 2):
        one, other = (outcomes[name] for name in pair)
        shared = [start for start in one if start in other]
        wins = [sum(a[start] and not b[start] for start in shared) for a, b in ((one, other), (other, one))]
        first = int(wins[1] > wins[0])
        counts.append((pair[first], pair[1 - first], len(shared), max(wins), min(wins)))
    p_values = np.array([min(1.0, 2 * bdtr(lost, won + lost, 0.5)) for *_, won, lost in counts])
    order, corrected = np.argsort(p_values), np.zeros(len(counts))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(counts), 0, -1)).clip(max=1)
    return [
        Comparison(
            *count,
            raw,
            holm,
            _estimate_sample_size(*count[2:], len(counts)) if holm >= SIGNIFICANCE_LEVEL else None,
        )
        for count, raw, holm in zip(counts, p_values.tolist(), corrected.tolist(), strict=True)
    ]


def _estimate_sample_size(starts: int, won: int, lost: int, comparisons: int) -> int | None:
    """For a test with this `TEST_POWER`, if the difference is as large as it now looks (Connor 1987).

    Its last term is the correction for continuity, which an exact test needs.
    """
    if won == lost:
        return None
    gap, discord = (won - lost) / starts, (won + lost) / starts
    sure, likely = ndtri(1 - SIGNIFICANCE_LEVEL / comparisons / 2), ndtri(TEST_POWER)
    needed = (sure * math.sqrt(discord) + likely * math.sqrt(discord - gap**2)) ** 2 / gap**2 + 1 / gap
    fewest_wins = math.log2(2 * comparisons / SIGNIFICANCE_LEVEL)  # Even with no loss at all.
    return max(starts + 1, math.ceil(needed), math.ceil(fewest_wins / gap))
