"""The figures for each task, their means and the pooled ones, with intervals and the noise ceiling."""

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

# A draw's figure is taken over this many sets of policies, or fewer where that would be more policies.
MAX_POLICY_SETS, MAX_SAMPLED_POLICIES = 20, 600

RatePairs = Mapping[str, tuple[Rate, Rate]]  # The simulated and the real rate, by policy.
MetricDraws = dict[str, np.ndarray]  # By figure.


class NoiseCeiling(NamedTuple):
    """What a perfect simulator would score: the median, and the range of 95% of such studies."""

    median: float
    low: float
    high: float


class DesignEffect(NamedTuple):
    """The correlation of a policy's errors on two tasks, summed over its other tasks; and of their sizes."""

    signed: float = 0.0
    magnitude: float = 0.0


@dataclass(frozen=True)
class Agreement:
    count: int  # Of the pairs of rates; for a mean, of the tasks.
    metrics: dict[str, float | None]
    reasons: dict[str, str]  # Why a figure or the ceiling is None, or what a mean leaves out.
    intervals: dict[str, Interval] = field(default_factory=dict)
    ceiling: dict[str, NoiseCeiling] = field(default_factory=dict)

    def notes(self) -> list[str]:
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
    tasks: Mapping[str, RatePairs], each: Mapping[str, Agreement], rng: np.random.Generator
) -> tuple[Agreement, Agreement]:
    """The mean over tasks and the pooled figures."""
    figures, reasons = _average_metrics(each)
    if len(tasks) == 1:
        (only,) = each.values()
        reasons |= {name: why for name, why in only.reasons.items() if name not in METRICS}
        return Agreement(1, figures, reasons, only.intervals, only.ceiling), only
    full = {name: list(pairs.values()) for name, pairs in tasks.items() if len(pairs) >= MIN_POLICIES}
    groups = list(full.values())
    # Tasks with too few policies for a distribution of their own share one.
    if rest := [pair for name, pairs in tasks.items() if name not in full for pair in pairs.values()]:
        groups.append(rest)
    populations = fit_jointly([MeasuredAngles.of(group) for group in groups], rng)
    echo = _estimate_design_effect(list(tasks.values()))
    pooled = _estimate_agreement(groups, populations, echo, rng)
    truths, perfect = {}, {}
    for (name, pairs), population in zip(full.items(), populations, strict=False):
        truths[name] = _sample_true_metrics([pairs], [population], rng)
        perfect[name] = _sample_noise_ceiling([pairs], [population], rng)
    intervals, ceiling = {}, {}
    for figure, value in figures.items():
        if value is not None:
            counted = [name for name in full if each[name].metrics[figure] is not None]
            draws = _average_draws([truths[name][figure] for name in counted])
            intervals[figure] = _compute_interval(draws, value, figure, echo)
            if all(perfect[name] for name in counted):
                ceiling[figure] = _summarize_ceiling(
                    _average_draws([perfect[name][figure] for name in counted])
                )
    if intervals and not ceiling:
        reasons["noise_ceiling"] = NO_TRIAL_COUNT
    return Agreement(len(tasks), figures, reasons, intervals, ceiling), pooled


def _estimate_agreement(
    groups: Sequence[Sequence[tuple[Rate, Rate]]],
    populations: Sequence[Population],
    echo: DesignEffect,
    rng: np.random.Generator,
) -> Agreement:
    sim, real = np.array([[rate.value for rate in pair] for group in groups for pair in group]).T
    if len(sim) < MIN_POLICIES:
        return Agreement(len(sim), dict.fromkeys(METRICS), dict.fromkeys(METRICS, TOO_FEW_POLICIES))
    values = {name: float(figure(sim, real)) for name, figure in METRICS.items()}
    defined = {name: value for name, value in values.items() if not np.isnan(value)}
    constant = "real" if np.isnan(values["pairwise_agreement"]) else "simulated"
    reasons = {name: f"the {constant} rates are constant" for name in METRICS if name not in defined}
    truths, perfect = (
        _sample_true_metrics(groups, populations, rng),
        _sample_noise_ceiling(groups, populations, rng),
    )
    return Agreement(
        len(sim),
        {name: defined.get(name) for name in METRICS},
        reasons | ({} if perfect else {"noise_ceiling": NO_TRIAL_COUNT}),
        {name: _compute_interval(truths[name], value, name, echo) for name, value in defined.items()},
        {name: _summarize_ceiling(perfect[name]) for name in defined if perfect},
    )


def _average_metrics(tasks: Mapping[str, Agreement]) -> tuple[dict[str, float | None], dict[str, str]]:
    """Each figure's plain mean over the tasks that define it."""
    figures: dict[str, float | None] = {}
    reasons = {}
    for name in METRICS:
        values = [value for task in tasks.values() if (value := task.metrics[name]) is not None]
        figures[name] = float(np.mean(values)) if values else None
        if lacking := [task for task in tasks if tasks[task].metrics[name] is None]:
            reasons[name] = f"leaves out {', '.join(lacking)}" if values else "undefined for every task"
    return figures, reasons


def _sample_true_metrics(
    groups: Sequence[Sequence[object]], populations: Sequence[Population], rng: np.random.Generator
) -> MetricDraws:
    """The figures for many policies like these, each tried without end."""
    count = sum(map(len, groups))
    sets = int(np.clip(MAX_SAMPLED_POLICIES // count, 4, MAX_POLICY_SETS))
    parts = [
        population.sample_new(sets * len(group), rng).reshape(-1, sets, len(group), 2)
        for group, population in zip(groups, populations, strict=True)
    ]
    in_sets = np.moveaxis(angle_to_rate(np.concatenate(parts, axis=2)), -1, 0)
    as_one = in_sets.reshape(2, -1, sets * count)[..., rng.permutation(sets * count)]
    return {
        name: figure(*in_sets).mean(-1) if figure.grows_with_policies else figure(*as_one)
        for name, figure in METRICS.items()
    }


def _sample_noise_ceiling(
    groups: Sequence[Sequence[tuple[Rate, Rate]]], populations: Sequence[Population], rng: np.random.Generator
) -> MetricDraws:
    """The figures of this study, run again with a simulator whose true rates are the real ones."""
    trials = np.array([[rate.trials or 0 for rate in pair] for group in groups for pair in group])
    if not trials.all():
        return {}
    angles = [
        p.sample_posterior(MeasuredAngles.of(group), rng)
        for group, p in zip(groups, populations, strict=True)
    ]
    rates = rng.binomial(trials, angle_to_rate(np.concatenate(angles, axis=1)[..., 1:])) / trials
    sim, real = np.moveaxis(rates[:, rng.permutation(len(trials))], -1, 0)
    return {name: figure(sim, real) for name, figure in METRICS.items()}


def _estimate_design_effect(tasks: Sequence[RatePairs]) -> DesignEffect:
    """A policy that the simulator flatters everywhere is one piece of evidence, not one for each task.

    Where normal errors have a correlation of r, their squares have one of r^2.
    """
    errors = [{name: sim.value - real.value for name, (sim, real) in pairs.items()} for pairs in tasks]
    products = scale = shared = freedom = 0.0
    for one, other in combinations(errors, 2):
        if len(names := [name for name in one if name in other]) > 1:
            x, y = (np.array([side[name] for name in names]) for side in (one, other))
            products += float((x - x.mean()) @ (y - y.mean()))
            scale += len(names) * float(x.var() + y.var()) / 2
            shared, freedom = shared + len(names), freedom + len(names) - 1
    if products <= 0:
        return DesignEffect()
    r, others = products / scale, 2 * shared / sum(map(len, tasks))
    by_chance = (1 - r * r) ** 2 / freedom  # The square of an estimate is too large by its variance.
    return DesignEffect(others * r, others * max(0.0, r * r - by_chance))


def _average_draws(draws: Sequence[np.ndarray]) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A draw may define none.
        return np.asarray(np.nanmean(draws, axis=0))


def _compute_interval(draws: np.ndarray, measured: float, name: str, echo: DesignEffect) -> Interval:
    """Of the ranges that hold 95% of the draws and what was measured, the nearest to the central one.

    Noise often puts the measured value in a tail. Stretching the central range to it would hold up to 97.5%.
    """
    figure, draws = METRICS[name], draws[~np.isnan(draws)]
    if not draws.size:
        return figure.bounds
    draws = _widen_draws(
        draws, np.sqrt(1 + (echo.signed if figure.is_signed_error else echo.magnitude)), figure.bounds
    )
    below = min(
        max(TAIL_PROBABILITY, 2 * TAIL_PROBABILITY - np.mean(draws > measured)), np.mean(draws < measured)
    )
    low, high = np.quantile(draws, (below, min(1.0, below + CONFIDENCE_LEVEL)))
    return min(float(low), measured), max(float(high), measured)


def _widen_draws(draws: np.ndarray, factor: float, bounds: Interval) -> np.ndarray:
    """As angles, like the rates. On the figure's own scale, draws near a bound would pile up on it."""
    least, most = bounds
    angles = np.arcsin(np.sqrt(np.clip((draws - least) / (most - least), 0, 1)))
    middle = np.median(angles)
    return least + (most - least) * angle_to_rate(middle + factor * (angles - middle))


def _summarize_ceiling(draws: np.ndarray) -> NoiseCeiling:
    return NoiseCeiling(*np.nanquantile(draws, (0.5, TAIL_PROBABILITY, 1 - TAIL_PROBABILITY)).tolist())
