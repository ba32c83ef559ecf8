"""Figures for how well simulated success rates agree with real ones.

Each takes the two arrays of rates, with policies along the last axis, and gives NaN where it has no value.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

# Rates are compared at this many decimals, so that 0.1 + 0.2 ties with 0.3.
DECIMALS = 9

# Counting pairs takes the square of the policies' number. For a batch of sets in random order, each policy
# is compared with this many others only.
NEIGHBOURS = 8


def pearson(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    x, y = (rates - rates.mean(-1, keepdims=True) for rates in (sim, real))
    varies = (np.ptp(sim, axis=-1) > 0) & (np.ptp(real, axis=-1) > 0)
    return np.clip(_ratio((x * y).sum(-1), np.sqrt((x * x).sum(-1) * (y * y).sum(-1)) * varies), -1, 1)


def spearman(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Pearson's r between the ranks. Tied rates share the mean of their ranks."""
    return pearson(rankdata(sim, axis=-1), rankdata(real, axis=-1))


def kendall(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Tau-b."""
    net, sim_differs, real_differs = _pair_counts(sim, real)
    return _ratio(net, np.sqrt(sim_differs * real_differs))


def pairwise_agreement(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Of the pairs whose real rates differ, the share in the same order. A simulated tie counts half."""
    net, _, real_differs = _pair_counts(sim, real)
    return (1 + _ratio(net, real_differs)) / 2


def mmrv(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Mean maximum rank violation: mean_i max_j |R_i - R_j| * [(S_i > S_j) != (R_i > R_j)].

    The worst j is the best real policy of those with less simulated success, or the worst of the others.
    """
    worst = np.zeros(real.shape)
    for sign, accumulate in ((1, np.maximum.accumulate), (-1, _least_from_here_on)):
        order = np.lexsort((sign * real, sim))
        rates = np.take_along_axis(real, order, -1)
        found = np.maximum(np.abs(accumulate(rates, axis=-1) - rates), np.take_along_axis(worst, order, -1))
        np.put_along_axis(worst, order, found, -1)
    return np.asarray(worst.mean(-1))


def bias(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Above 0, the simulator flatters."""
    return np.asarray((sim - real).mean(-1))


def regret(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """The real success lost by taking the simulator's best, or on average one of those that tie for it."""
    best = sim == sim.max(-1, keepdims=True)
    return np.asarray(((real.max(-1, keepdims=True) - real) * best).sum(-1) / best.sum(-1))


@dataclass(frozen=True)
class Figure:
    label: str
    of: Callable[[np.ndarray, np.ndarray], np.ndarray]
    bounds: tuple[float, float]
    grows_with_policies: bool = False  # If so, it is a figure of sets of a given size.

    def __call__(self, sim: np.ndarray, real: np.ndarray) -> np.ndarray:
        return self.of(sim.round(DECIMALS), real.round(DECIMALS))


FIGURES = {
    "pearson": Figure("Pearson r", pearson, (-1, 1)),
    "spearman": Figure("Spearman rho", spearman, (-1, 1)),
    "kendall": Figure("Kendall tau", kendall, (-1, 1)),
    "mmrv": Figure("MMRV", mmrv, (0, 1), grows_with_policies=True),
    "pairwise_agreement": Figure("Pairs in order", pairwise_agreement, (0, 1)),
    "bias": Figure("Bias", bias, (-1, 1)),
    "regret": Figure("Regret", regret, (0, 1), grows_with_policies=True),
}


def _least_from_here_on(rates: np.ndarray, axis: int) -> np.ndarray:
    return np.flip(np.minimum.accumulate(np.flip(rates, axis), axis), axis)


def _pair_counts(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Pairs in the same order less those in the opposite one; those that differ in sim; and in real."""
    count = sim.shape[-1]
    counts = np.zeros((3, *sim.shape[:-1]))
    for shift in range(1, count if sim.ndim == 1 or count <= 8 * NEIGHBOURS else NEIGHBOURS + 1):
        x, y = (np.sign(rates[..., shift:] - rates[..., :-shift]) for rates in (sim, real))
        counts += [np.einsum("...i,...i", *pair) for pair in ((x, y), (x, x), (y, y))]
    return counts


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.asarray(above / np.where(below > 0, below, np.nan))
