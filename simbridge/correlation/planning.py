"""Which real trials to run next, to settle soonest which policy is the best."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from simbridge.core.proportions import CONFIDENCE_LEVEL
from simbridge.correlation.agreement import MIN_POLICIES
from simbridge.correlation.model import MeasuredAngles, Population
from simbridge.correlation.rates import Rate

TRIALS_PER_PLAN = 20  # Trials to run before asking again.
SAMPLING_ROUNDS = 4  # Of draws.


@dataclass(frozen=True)
class TrialPlan:
    chance_best: dict[str, float]  # That each policy is the best on the robot, the likeliest first.
    settled: bool
    trials: dict[str, int]  # Empty once it is settled.


def plan_next_trials(
    policies: Mapping[str, tuple[Rate | None, Rate | None]], population: Population, rng: np.random.Generator
) -> TrialPlan | None:
    """Top-two Thompson sampling (Russo 2016): half of the trials for a likely best, half for its rival.

    None where so few policies have both results that the prior would choose, or a real rate has no count.
    """
    matched = sum(bool(sim and real) for sim, real in policies.values())
    if matched < MIN_POLICIES or any(real and real.trials is None for _, real in policies.values()):
        return None
    evidence = MeasuredAngles.of(list(policies.values()))
    best = np.concatenate(
        [population.sample_posterior(evidence, rng)[..., 1].argmax(1) for _ in range(SAMPLING_ROUNDS)]
    )
    chances = np.bincount(best, minlength=len(policies)) / len(best)
    names, order = list(policies), np.argsort(-chances, kind="stable")
    by_name = {names[index]: float(chances[index]) for index in order}
    if chances.max() >= CONFIDENCE_LEVEL:
        return TrialPlan(by_name, True, {})
    odds = chances / (1 - chances)
    shares = TRIALS_PER_PLAN * chances * (1 + odds.sum() - odds) / 2
    trials = np.floor(shares).astype(int)
    trials[np.argsort(trials - shares, kind="stable")[: TRIALS_PER_PLAN - trials.sum()]] += 1
    return TrialPlan(by_name, False, {names[index]: int(trials[index]) for index in order if trials[index]})
