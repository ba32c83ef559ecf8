"""The confidence interval of a success rate."""

from scipy.special import betaincinv

CONFIDENCE_LEVEL = 0.95
TAIL_PROBABILITY = (1 - CONFIDENCE_LEVEL) / 2

Interval = tuple[float, float]


def clopper_pearson_interval(successes: float, trials: float) -> Interval:
    """Return the exact binomial interval, whose coverage is at least `CONFIDENCE_LEVEL` at any true rate."""
    failures = trials - successes
    low = betaincinv(successes, failures + 1, TAIL_PROBABILITY) if successes > 0 else 0.0
    high = betaincinv(successes + 1, failures, 1 - TAIL_PROBABILITY) if failures > 0 else 1.0
    return float(low), float(high)
