"""The real rate of a policy that was only simulated, and how well such predictions have done."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from simbridge.core.proportions import CONFIDENCE_LEVEL, TAIL_PROBABILITY, Interval
from simbridge.correlation.agreement import MIN_POLICIES, TOO_FEW_POLICIES, RatePairs
from simbridge.correlation.hierarchical_model import MeasuredAngles, Population, angle_to_rate, fit_separately
from simbridge.correlation.rates import Rate

MAX_FOLDS, FOLD_DRAWS = 20, 300


@dataclass(frozen=True)
class Prediction:
    task: str
    policy: str
    sim: float
    real: float | None = None
    interval: Interval | None = None
    extrapolated: bool = False  # Whether its simulated rate is outside those of the policies tried on both.
    reason: str | None = None  # Why there is none.


@dataclass(frozen=True)
class CrossValidation:
    """Mean absolute errors against the measured real rates, whose own noise they include."""

    error: float
    error_of_sim_rate: float  # From taking the simulated rate as it stands.
    error_without_sim: float  # From taking the other policies' mean real rate.
    predicted: dict[str, float]


def predict_real_rates(
    task: str,
    pairs: RatePairs,
    population: Population | None,
    alone: Mapping[str, Rate],
    rng: np.random.Generator,
) -> list[Prediction]:
    """For the policies that have a simulated rate `alone`."""
    if population is None or len(pairs) < MIN_POLICIES or not alone:
        why = f"{TOO_FEW_POLICIES} have both results"
        return [Prediction(task, policy, rate.value, reason=why) for policy, rate in alone.items()]
    known = [sim.value for sim, _ in pairs.values()]
    return [
        Prediction(task, policy, rate.value, middle, (low, high), not min(known) <= rate.value <= max(known))
        for (policy, rate), (low, middle, high) in zip(
            alone.items(), _predict_quantiles(population, list(alone.values()), rng).tolist(), strict=True
        )
    ]


def cross_validate(pairs: RatePairs, rng: np.random.Generator) -> CrossValidation | None:
    """Each policy is predicted by a fit to the others. With very many, a few are left out at a time."""
    if len(pairs) <= MIN_POLICIES:
        return None
    listed = list(pairs.values())
    sim, real = np.array([[rate.value for rate in pair] for pair in listed]).T
    folds = np.arange(len(listed)) % MAX_FOLDS
    predicted, others = np.zeros((2, len(listed)))
    left_out = [folds == fold for fold in np.unique(folds)]
    kept = [MeasuredAngles.of([listed[i] for i in np.flatnonzero(~out)]) for out in left_out]
    for out, population in zip(left_out, fit_separately(kept, rng, FOLD_DRAWS), strict=True):
        predicted[out] = _predict_quantiles(population, [listed[i][0] for i in np.flatnonzero(out)], rng)[
            :, 1
        ]
        others[out] = real[~out].mean()
    error, of_sim, without = (float(np.abs(guess - real).mean()) for guess in (predicted, sim, others))
    return CrossValidation(error, of_sim, without, dict(zip(pairs, predicted.tolist(), strict=True)))


def _predict_quantiles(population: Population, rates: list[Rate], rng: np.random.Generator) -> np.ndarray:
    """(policies, 3): the interval's ends, with the median between them."""
    angles = population.sample_posterior(MeasuredAngles.of([(rate, None) for rate in rates]), rng)
    return np.asarray(
        np.quantile(angle_to_rate(angles[..., 1]), (TAIL_PROBABILITY, 0.5, 1 - TAIL_PROBABILITY), axis=0).T
    )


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
