"""Estimate the agreement metrics per task and over tasks, with credible intervals and a noise ceiling."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np

from simbridge.core.proportions import CONFIDENCE_LEVEL, TAIL_PROBABILITY, Interval
from simbridge.correlation.hierarchical_model import MeasuredAngles, Population, angle_to_rate, fit_jointly
from simbridge.correlation.metrics import METRICS
from simbridge.correlation.rates import Rate

MIN_POLICIES = 3  # Two points always lie on a line.
TOO_FEW_POLICIES = "fewer than three policies"
NO_TRIAL_COUNT = "a rate has no trial count"

# Each posterior draw's metric is averaged over sampled sets of policies, within these limits.
MAX_POLICY_SETS, MAX_SAMPLED_POLICIES = 20, 600

RatePairs = Mapping[str, tuple[Rate, Rate]]  # The simulated and the real rate, by policy.
MetricDraws = dict[str, np.ndarray]  # By the metric's name.


class NoiseCeiling(NamedTuple):
    """The median and 95% range that a metric would have with a perfect simulator and these trial counts."""

    median: float
    low: float
    high: float


class DesignEffect(NamedTuple):
    """The relative extra variance of signed and of absolute errors, due to correlation across tasks."""

    signed: float = 0.0
    magnitude: float = 0.0


@dataclass(frozen=True)
class Agreement:
    count: int  # The number of rate pairs or, for a mean over tasks, of tasks.
    metrics: dict[str, float | None]
    reasons: dict[str, str]  # Why a metric or the ceiling is None, or what a mean leaves out.
    intervals: dict[str, Interval] = field(default_factory=dict)
    ceiling: dict[str, NoiseCeiling] = field(default_factory=dict)

    def notes(self) -> list[str]:
        """Return the distinct reasons why a metric is undefined or leaves out a task."""
        return list(dict.fromkeys(why for name, why in self.reasons.items() if name in METRICS))

    def to_dict(self) -> dict[str, object]:
        ceiling = {
            name: {"median": c.median, "interval": [c.low, c.high]} if (c := self.ceiling.get(name)) else None
            for name in METRICS
        }
        return {
            **self.metrics,
            "n": self.count,
            "intervals": {name: list(self.intervals.get(name, ())) or None for name in METRICS},
            "noise_ceiling": ceiling if self.ceiling else None,
            "reasons": dict(self.reasons),
        }


def estimate_task_agreement(pairs: RatePairs, population: Population, rng: np.random.Generator) -> Agreement:
    return _estimate_agreement([list(pairs.values())], [population], DesignEffect(), rng)


def estimate_overall_agreement(
    tasks: Mapping[str, RatePairs], per_task: Mapping[str, Agreement], rng: np.random.Generator
) -> tuple[Agreement, Agreement]:
    """Return the mean of the per-task metrics, and the metrics of all tasks' rates pooled."""
    metrics, reasons = _average_metrics(per_task)
    if len(tasks) == 1:
        (only,) = per_task.values()
        reasons |= {name: why for name, why in only.reasons.items() if name not in METRICS}
        return Agreement(1, metrics, reasons, only.intervals, only.ceiling), only
    full = {name: list(pairs.values()) for name, pairs in tasks.items() if len(pairs) >= MIN_POLICIES}
    groups = list(full.values())
    # Tasks with too few policies for a distribution of their own share one.
    if small_tasks := [pair for name, pairs in tasks.items() if name not in full for pair in pairs.values()]:
        groups.append(small_tasks)
    populations = fit_jointly([MeasuredAngles.from_rates(group) for group in groups], rng)
    effect = _estimate_design_effect(list(tasks.values()))
    pooled = _estimate_agreement(groups, populations, effect, rng)
    truths, perfect = {}, {}
    for (name, pairs), population in zip(full.items(), populations, strict=False):
        truths[name] = _sample_true_metrics([pairs], [population], rng)
        perfect[name] = _sample_noise_ceiling([pairs], [population], rng)
    intervals, ceiling = {}, {}
    for metric, value in metrics.items():
        if value is not None:
            counted = [name for name in full if per_task[name].metrics[metric] is not None]
            draws = _average_draws([truths[name][metric] for name in counted])
            intervals[metric] = _compute_interval(draws, value, metric, effect)
            if all(perfect[name] for name in counted):
                draws = _average_draws([perfect[name][metric] for name in counted])
                ceiling[metric] = _summarize_ceiling(draws)
    if intervals and not ceiling:
        reasons["noise_ceiling"] = NO_TRIAL_COUNT
    return Agreement(len(tasks), metrics, reasons, intervals, ceiling), pooled


def _estimate_agreement(
    groups: Sequence[Sequence[tuple[Rate, Rate]]],
    populations: Sequence[Population],
    effect: DesignEffect,
    rng: np.random.Generator,
) -> Agreement:
    sim, real = np.array([[rate.value for rate in pair] for group in groups for pair in group]).T
    if len(sim) < MIN_POLICIES:
        return Agreement(len(sim), dict.fromkeys(METRICS), dict.fromkeys(METRICS, TOO_FEW_POLICIES))
    values = {name: float(metric(sim, real)) for name, metric in METRICS.items()}
    defined = {name: value for name, value in values.items() if not np.isnan(value)}
    constant = "real" if np.isnan(values["pairwise_agreement"]) else "simulated"
    reasons = {name: f"the {constant} rates are constant" for name in METRICS if name not in defined}
    truths = _sample_true_metrics(groups, populations, rng)
    perfect = _sample_noise_ceiling(groups, populations, rng)
    return Agreement(
        len(sim),
        {name: defined.get(name) for name in METRICS},
        reasons | ({} if perfect else {"noise_ceiling": NO_TRIAL_COUNT}),
        {name: _compute_interval(truths[name], value, name, effect) for name, value in defined.items()},
        {name: _summarize_ceiling(perfect[name]) for name in defined if perfect},
    )


def _average_metrics(tasks: Mapping[str, Agreement]) -> tuple[dict[str, float | None], dict[str, str]]:
    """Return each metric's mean over the tasks that define it, and notes on the tasks that do not."""
    means: dict[str, float | None] = {}
    reasons = {}
    for name in METRICS:
        values = [value for task in tasks.values() if (value := task.metrics[name]) is not None]
        means[name] = float(np.mean(values)) if values else None
        if lacking := [task for task in tasks if tasks[task].metrics[name] is None]:
            reasons[name] = f"leaves out {', '.join(lacking)}" if values else "undefined for every task"
    return means, reasons


def _sample_true_metrics(
    groups: Sequence[Sequence[object]], populations: Sequence[Population], rng: np.random.Generator
) -> MetricDraws:
    """Sample the agreement metrics of new policies drawn from `populations`, without trial noise."""
    count = sum(map(len, groups))
    sets = int(np.clip(MAX_SAMPLED_POLICIES // count, 4, MAX_POLICY_SETS))
    parts = [
        population.sample_new(sets * len(group), rng).reshape(-1, sets, len(group), 2)
        for group, population in zip(groups, populations, strict=True)
    ]
    in_sets = np.moveaxis(angle_to_rate(np.concatenate(parts, axis=2)), -1, 0)
    as_one = in_sets.reshape(2, -1, sets * count)[..., rng.permutation(sets * count)]
    return {
        name: metric(*in_sets).mean(-1) if metric.grows_with_policies else metric(*as_one)
        for name, metric in METRICS.items()
    }


def _sample_noise_ceiling(
    groups: Sequence[Sequence[tuple[Rate, Rate]]], populations: Sequence[Population], rng: np.random.Generator
) -> MetricDraws:
    """Sample the metrics of this study as if it were repeated with a simulator that matches reality."""
    trials = np.array([[rate.trials or 0 for rate in pair] for group in groups for pair in group])
    if not trials.all():
        return {}
    measured = map(MeasuredAngles.from_rates, groups)
    angles = [p.sample_posterior(group, rng) for group, p in zip(measured, populations, strict=True)]
    rates = rng.binomial(trials, angle_to_rate(np.concatenate(angles, axis=1)[..., 1:])) / trials
    sim, real = np.moveaxis(rates[:, rng.permutation(len(trials))], -1, 0)
    return {name: metric(sim, real) for name, metric in METRICS.items()}


def _estimate_design_effect(tasks: Sequence[RatePairs]) -> DesignEffect:
    """Estimate how much the variance grows because a policy's sim-to-real errors correlate across tasks.

    If normal errors have a correlation of r, their squares have a correlation of r^2.
    """
    errors = [{name: sim.value - real.value for name, (sim, real) in pairs.items()} for pairs in tasks]
    products = scale = shared = freedom = 0.0
    for one, other in combinations(errors, 2):
        names = [name for name in one if name in other]
        if len(names) > 1:
            x, y = (np.array([side[name] for name in names]) for side in (one, other))
            products += float((x - x.mean()) @ (y - y.mean()))
            scale += len(names) * float(x.var() + y.var()) / 2
            shared += len(names)
            freedom += len(names) - 1
    if products <= 0:
        return DesignEffect()
    r, others = products / scale, 2 * shared / sum(map(len, tasks))
    by_chance = (1 - r * r) ** 2 / freedom  # The square of an estimate is too large by its variance.
    return DesignEffect(others * r, others * max(0.0, r * r - by_chance))


def _average_draws(draws: Sequence[np.ndarray]) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # All may be NaN in a draw.
        return np.asarray(np.nanmean(draws, axis=0))


def _compute_interval(draws: np.ndarray, measured: float, name: str, effect: DesignEffect) -> Interval:
    """Return the most central interval that contains 95% of the draws and the `measured` value.

    If `measured` lies in a tail, the interval is shifted. A stretched interval would cover up to 97.5%.
    """
    metric, draws = METRICS[name], draws[~np.isnan(draws)]
    if not draws.size:
        return metric.bounds
    inflation = effect.signed if metric.is_signed_error else effect.magnitude
    draws = _widen_draws(draws, np.sqrt(1 + inflation), metric.bounds)
    lower_tail = max(TAIL_PROBABILITY, 2 * TAIL_PROBABILITY - np.mean(draws > measured))
    below = min(lower_tail, np.mean(draws < measured))
    low, high = np.quantile(draws, (below, min(1.0, below + CONFIDENCE_LEVEL)))
    return min(float(low), measured), max(float(high), measured)


def _widen_draws(draws: np.ndarray, factor: float, bounds: Interval) -> np.ndarray:
    """Spread the draws about their median on the arcsine scale, so that they do not pile up at a bound."""
    low, high = bounds
    angles = np.arcsin(np.sqrt(np.clip((draws - low) / (high - low), 0, 1)))
    middle = np.median(angles)
    return low + (high - low) * angle_to_rate(middle + factor * (angles - middle))


def _summarize_ceiling(draws: np.ndarray) -> NoiseCeiling:
    return NoiseCeiling(*np.nanquantile(draws, (0.5, TAIL_PROBABILITY, 1 - TAIL_PROBABILITY)).tolist())
