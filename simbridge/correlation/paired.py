"""Prediction-powered inference: a policy's real rate from a few paired trials and many simulated ones.

With outcomes of 0 and 1, the estimator with the best weight on the simulator (PPI++, Angelopoulos, Duchi and
Zrnic 2023) is P(sim succeeds) P(real | it did) + P(sim fails) P(real | it did not). Its usual interval
needs far more trials than robots get. This one is built as Clopper-Pearson's is: each end is a quantile of
beta distributions, with one more trial imagined to have gone the other way.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simbridge.correlation.rates import Rate, Trial
from simbridge.proportions import TAIL, Interval, exact_interval

DRAWS = 20_000
FEWEST_PAIRS = 5
NEARLY_NONE = 1e-9


@dataclass(frozen=True)
class Powered:
    task: str
    policy: str
    paired_trials: int
    same_outcome: int  # In how many of them both sides agree.
    real: float
    interval: Interval
    real_only: Interval  # From the real trials alone. Where pairing gains nothing, `interval` is this one.


def powered(task: str, policy: str, sim: Rate, real: Rate, rng: np.random.Generator) -> Powered | None:
    """None unless enough trials on the two sides had the same start."""
    outcomes = _paired(sim.each, real.each)
    if len(outcomes) < FEWEST_PAIRS or not sim.trials or not real.trials:
        return None
    counts = np.zeros((2, 2))  # By the simulated outcome, then the real one.
    np.add.at(counts, tuple(np.array(outcomes, int).T), 1)
    share = rng.beta(sim.successes + 0.5, sim.trials - sim.successes + 0.5, DRAWS)
    weights = np.array([1 - share, share])

    def end(imagined: int, quantile: float) -> float:
        padded = counts[..., None] + weights[:, None] * (np.arange(2) == imagined)[:, None] + NEARLY_NONE
        return float(np.quantile((weights * rng.beta(padded[:, 1], padded[:, 0])).sum(0), quantile))

    low = end(0, TAIL) if counts[:, 1].any() else 0.0
    high = end(1, 1 - TAIL) if counts[:, 0].any() else 1.0
    given = np.where(counts.any(1), counts[:, 1] / np.maximum(counts.sum(1), 1), real.value)
    estimate, alone = float(given @ (1 - sim.value, sim.value)), exact_interval(real.successes, real.trials)
    if high - low >= alone[1] - alone[0] or not low <= estimate <= high:
        estimate, (low, high) = real.value, alone
    return Powered(task, policy, len(outcomes), int(counts.trace()), estimate, (low, high), alone)


def _paired(sim: Sequence[Trial], real: Sequence[Trial]) -> list[tuple[bool, bool]]:
    """By seed, or failing that by number; and by scene where both sides say it."""
    both = [*sim, *real]
    parts = [name for name in ("seed", "number") if all(getattr(trial, name) for trial in both)][:1]
    if not parts:
        return []
    parts += ["scene"] * all(trial.scene for trial in both)

    def start(trial: Trial) -> tuple[str, ...]:
        return tuple(getattr(trial, name) for name in parts)

    times = Counter(map(start, sim))
    simulated = {start(trial): trial.success for trial in sim if times[start(trial)] == 1}
    return [(simulated[start(trial)], trial.success) for trial in real if start(trial) in simulated]
