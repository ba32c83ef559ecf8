"""Metrics of how well simulated success rates agree with real ones, such as Pearson's r and MMRV.

Each takes two arrays of rates, with policies along the last axis, and returns NaN where it is undefined.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# Rates are compared at this many decimals, so that 0.1 + 0.2 ties with 0.3.
RATE_DECIMALS = 9
RATE_BITS = 30  # Enough bits for a rate in fixed point.

# Counting pairs takes the square of the policies' number. For a batch of sets in random order, each policy
# is compared with this many others only.
MAX_COMPARED_NEIGHBORS = 8


def pearson(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    x, y = (rates - rates.mean(-1, keepdims=True) for rates in (sim, real))
    varies = (np.ptp(sim, axis=-1) > 0) & (np.ptp(real, axis=-1) > 0)
    return np.clip(_divide_or_nan(_dot(x, y), np.sqrt(_dot(x, x) * _dot(y, y)) * varies), -1, 1)


def spearman(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return Spearman's rho, which is Pearson's r between the ranks. Tied rates share their mean rank."""
    return pearson(_compute_ranks(sim), _compute_ranks(real))


def kendall(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return Kendall's tau-b."""
    net, sim_differs, real_differs = _count_pairs(sim, real)
    return _divide_or_nan(net, np.sqrt(sim_differs * real_differs))


def pairwise_agreement(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return the share of policy pairs with unequal real rates that sim ranks correctly. Ties count half."""
    net, _, real_differs = _count_pairs(sim, real)
    return (1 + _divide_or_nan(net, real_differs)) / 2


def mmrv(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return the mean maximum rank violation: mean_i max_j |R_i - R_j| * [(S_i > S_j) != (R_i > R_j)].

    The maximum is at the highest R_j among policies with S_j < S_i, or at the lowest R_j among the rest.
    """
    # One sort of both rates in one number takes a fraction of the time of a sort by two keys.
    both = np.sort(_to_fixed_point(sim).astype(np.int64) << RATE_BITS | _to_fixed_point(real))
    sim, real = both >> RATE_BITS, both & (1 << RATE_BITS) - 1
    best_below = np.maximum.accumulate(real, -1)
    worst_onwards = np.minimum.accumulate(real[..., ::-1], -1)[..., ::-1]
    worst_above = np.take_along_axis(worst_onwards, _find_tie_starts(sim), -1)
    return np.asarray(np.maximum(best_below - real, real - worst_above).mean(-1) / 10**RATE_DECIMALS)


def bias(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return the mean of the simulated success rate minus the real one."""
    return np.asarray((sim - real).mean(-1))


def regret(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return the real success lost by choosing the best policy in simulation, averaged over any ties."""
    best = sim == sim.max(-1, keepdims=True)
    return np.asarray(((real.max(-1, keepdims=True) - real) * best).sum(-1) / best.sum(-1))


@dataclass(frozen=True)
class AgreementMetric:
    label: str
    function: Callable[[np.ndarray, np.ndarray], np.ndarray]
    bounds: tuple[float, float]
    grows_with_policies: bool = False  # If so, it is estimated on sets of the study's own size.
    is_signed_error: bool = False  # If not, it depends on how large the errors are, whichever their sign.

    def __call__(self, sim: np.ndarray, real: np.ndarray) -> np.ndarray:
        return self.function(sim.round(RATE_DECIMALS), real.round(RATE_DECIMALS))


METRICS = {
    "pearson": AgreementMetric("Pearson r", pearson, (-1, 1)),
    "spearman": AgreementMetric("Spearman rho", spearman, (-1, 1)),
    "kendall": AgreementMetric("Kendall tau", kendall, (-1, 1)),
    "mmrv": AgreementMetric("MMRV", mmrv, (0, 1), grows_with_policies=True),
    "pairwise_agreement": AgreementMetric("Pairs in order", pairwise_agreement, (0, 1)),
    "bias": AgreementMetric("Bias", bias, (-1, 1), is_signed_error=True),
    "regret": AgreementMetric("Regret", regret, (0, 1), grows_with_policies=True),
}


def _to_fixed_point(rates: np.ndarray) -> np.ndarray:
    return np.asarray(np.rint(rates * 10**RATE_DECIMALS), np.int32)


def _find_tie_starts(ordered: np.ndarray) -> np.ndarray:
    """Return, for each of the sorted values, the index of the first value that equals it."""
    firsts = np.zeros(ordered.shape, np.int32)
    firsts[..., 1:] = (ordered[..., 1:] != ordered[..., :-1]) * np.arange(1, ordered.shape[-1])
    return np.maximum.accumulate(firsts, -1)


def _compute_ranks(rates: np.ndarray) -> np.ndarray:
    """Return the ranks along the last axis, centered on zero. Ties share their mean rank."""
    both = np.sort(_to_fixed_point(rates).astype(np.int64) << RATE_BITS | np.arange(rates.shape[-1]))
    ordered, order = both >> RATE_BITS, both & (1 << RATE_BITS) - 1
    below, above = _find_tie_starts(ordered), _find_tie_starts(ordered[..., ::-1])[..., ::-1]
    ranks = np.empty(rates.shape)
    np.put_along_axis(ranks, order, (below - above) / 2, -1)
    return ranks


def _count_pairs(sim: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return three counts of policy pairs: concordant minus discordant, untied in sim, and untied in real."""
    count = sim.shape[-1]
    sim, real, counts = _to_fixed_point(sim), _to_fixed_point(real), np.zeros((3, *sim.shape[:-1]))
    for shift in range(
        1, count if sim.ndim == 1 or count <= 8 * MAX_COMPARED_NEIGHBORS else MAX_COMPARED_NEIGHBORS + 1
    ):
        x, y = (np.sign(rates[..., shift:] - rates[..., :-shift]) for rates in (sim, real))
        counts += [_dot(x, y), _dot(x, x), _dot(y, y)]
    return counts


def _dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("...i,...i", x, y))


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.nan))
