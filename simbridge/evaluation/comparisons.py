"""Paired significance tests between policies that ran from the same initial states."""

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
    """Two policies' results on shared initial states. `leader` succeeded at least as often as `other`."""

    leader: str
    other: str
    starts: int
    leader_only: int
    other_only: int
    p_value: float  # McNemar's exact test, two-sided.
    p_corrected: float  # By Holm's method, for all the pairs of its leaderboard.
    episodes_to_split: int | None  # Episodes needed per policy. None if significant or tied on wins.

    @property
    def tied(self) -> bool:
        return self.p_corrected >= SIGNIFICANCE_LEVEL


def compare_policies(outcomes: Mapping[str, Mapping[Hashable, bool]]) -> list[Comparison]:
    """Test each pair of policies, given every policy's success by initial state."""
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
    comparisons = []
    for count, raw, holm in zip(counts, p_values.tolist(), corrected.tolist(), strict=True):
        needed = _estimate_sample_size(*count[2:], len(counts)) if holm >= SIGNIFICANCE_LEVEL else None
        comparisons.append(Comparison(*count, raw, holm, needed))
    return comparisons


def _estimate_sample_size(starts: int, won: int, lost: int, comparisons: int) -> int | None:
    """Estimate the episodes that McNemar's test needs to detect the observed difference (Connor 1987)."""
    if won == lost:
        return None
    gap, discord = (won - lost) / starts, (won + lost) / starts
    z_level, z_power = ndtri(1 - SIGNIFICANCE_LEVEL / comparisons / 2), ndtri(TEST_POWER)
    needed = (z_level * math.sqrt(discord) + z_power * math.sqrt(discord - gap**2)) ** 2 / gap**2
    needed += 1 / gap  # The continuity correction, which an exact test needs.
    min_wins = math.log2(2 * comparisons / SIGNIFICANCE_LEVEL)  # The wins needed even with no losses.
    return max(starts + 1, math.ceil(needed), math.ceil(min_wins / gap))
