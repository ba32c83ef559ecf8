"""The figures for each task, their means and the pooled ones, with intervals and the noise ceiling."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np

from simbridge.core.proportions import CONFIDENCE, TAIL, Interval
from simbridge.correlation.metrics import FIGURES
from simbridge.correlation.model import Evidence, Population, fit, rate_of
from simbridge.correlation.rates import Rate

FEWEST_POLICIES = 3  # Two points always lie on a line.
TOO_FEW = "fewer than three policies"
NO_COUNTS = "a rate has no trial count"

# A draw's figure is taken over this many sets of policies, or fewer where that would be more policies.
SETS, MOST_POLICIES = 20, 600

Pairs = Mapping[str, tuple[Rate, Rate]]  # The simulated and the real rate, by policy.
Draws = dict[str, np.ndarray]  # By figure.


class Ceiling(NamedTuple):
    """What a perfect simulator would score: the median, and the range of 95% of such studies."""

    median: float
    low: float
    high: float


class Echo(NamedTuple):
    """The correlation of a policy's errors on two tasks, summed over its other tasks; and of their sizes."""

    signed: float = 0.0
    magnitude: float = 0.0


@dataclass(frozen=True)
class Agreement:
    count: int  # Of the pairs of rates; for a mean, of the tasks.
    metrics: dict[str, float | None]
    reasons: dict[str, str]  # Why a figure or the ceiling is None, or what a mean leaves out.
    intervals: dict[str, Interval] = field(default_factory=dict)
    ceiling: dict[str, Ceiling] = field(default_factory=dict)

    def notes(self) -> list[str]:
        return list(dict.fromkeys(why for name, why in self.reasons.items() if name in FIGURES))

    def to_dict(self) -> dict[str, object]:
        ceiling = {
            name: {"median": c.median, "interval": [c.low, c.high]} if (c := self.ceiling.get(name)) else None
            for name in FIGURES
        }
        return {
            **self.metrics,
            "n": self.count,
            "intervals": {name: list(self.intervals.get(name, ())) or None for name in FIGURES},
            "noise_ceiling": ceiling if self.ceiling else None,
            "reasons": dict(self.reasons),
        }


def of_task(pairs: Pairs, population: Population, rng: np.random.Generator) -> Agreement:
    return _of_set([list(pairs.values())], [population], Echo(), rng)


def over_tasks(
    tasks: Mapping[str, Pairs], each: Mapping[str, Agreement], rng: np.random.Generator
) -> tuple[Agreement, Agreement]:
    """The mean over tasks and the pooled figures."""
    figures, reasons = _means(each)
    if len(tasks) == 1:
        (only,) = each.values()
        reasons |= {name: why for name, why in only.reasons.items() if name not in FIGURES}
        return Agreement(1, figures, reasons, only.intervals, only.ceiling), only
    full = {name: list(pairs.values()) for name, pairs in tasks.items() if len(pairs) >= FEWEST_POLICIES}
    groups = list(full.values())
    # Tasks with too few policies for a distribution of their own share one.
    if rest := [pair for name, pairs in tasks.items() if name not in full for pair in pairs.values()]:
        groups.append(rest)
    populations = fit([Evidence.of(group) for group in groups], rng)
    echo = _echo(list(tasks.values()))
    pooled = _of_set(groups, populations, echo, rng)
    truths, perfect = {}, {}
    for (name, pairs), population in zip(full.items(), populations, strict=False):
        truths[name] = _truths([pairs], [population], rng)
        perfect[name] = _perfect([pairs], [population], rng)
    intervals, ceiling = {}, {}
    for figure, value in figures.items():
        if value is not None:
            counted = [name for name in full if each[name].metrics[figure] is not None]
            draws = _mean([truths[name][figure] for name in counted])
            intervals[figure] = _interval(draws, value, figure, echo)
            if all(perfect[name] for name in counted):
                ceiling[figure] = _ceiling(_mean([perfect[name][figure] for name in counted]))
    if intervals and not ceiling:
        reasons["noise_ceiling"] = NO_COUNTS
    return Agreement(len(tasks), figures, reasons, intervals, ceiling), pooled


def _of_set(
    groups: Sequence[Sequence[tuple[Rate, Rate]]],
    populations: Sequence[Population],
    echo: Echo,
    rng: np.random.Generator,
) -> Agreement:
    sim, real = np.array([[rate.value for rate in pair] for group in groups for pair in group]).T
    if len(sim) < FEWEST_POLICIES:
        return Agreement(len(sim), dict.fromkeys(FIGURES), dict.fromkeys(FIGURES, TOO_FEW))
    values = {name: float(figure(sim, real)) for name, figure in FIGURES.items()}
    defined = {name: value for name, value in values.items() if not np.isnan(value)}
    constant = "real" if np.isnan(values["pairwise_agreement"]) else "simulated"
    reasons = {name: f"the {constant} rates are constant" for name in FIGURES if name not in defined}
    truths, perfect = _truths(groups, populations, rng), _perfect(groups, populations, rng)
    return Agreement(
        len(sim),
        {name: defined.get(name) for name in FIGURES},
        reasons | ({} if perfect else {"noise_ceiling": NO_COUNTS}),
        {name: _interval(truths[name], value, name, echo) for name, value in defined.items()},
        {name: _ceiling(perfect[name]) for name in defined if perfect},
    )


def _means(tasks: Mapping[str, Agreement]) -> tuple[dict[str, float | None], dict[str, str]]:
    """Each figure's plain mean over the tasks that define it."""
    figures: dict[str, float | None] = {}
    reasons = {}
    for name in FIGURES:
        values = [value for task in tasks.values() if (value := task.metrics[name]) is not None]
        figures[name] = float(np.mean(values)) if values else None
        if lacking := [task for task in tasks if tasks[task].metrics[name] is None]:
            reasons[name] = f"leaves out {', '.join(lacking)}" if values else "undefined for every task"
    return figures, reasons


def _truths(
    groups: Sequence[Sequence[object]], populations: Sequence[Population], rng: np.random.Generator
) -> Draws:
    """The figures for many policies like these, each tried without end."""
    count = sum(map(len, groups))
    sets = int(np.clip(MOST_POLICIES // count, 4, SETS))
    parts = [
        population.sample_new(sets * len(group), rng).reshape(-1, sets, len(group), 2)
        for group, population in zip(groups, populations, strict=True)
    ]
    in_sets = np.moveaxis(rate_of(np.concatenate(parts, axis=2)), -1, 0)
    as_one = in_sets.reshape(2, -1, sets * count)[..., rng.permutation(sets * count)]
    return {
        name: figure(*in_sets).mean(-1) if figure.grows_with_policies else figure(*as_one)
        for name, figure in FIGURES.items()
    }


def _perfect(
    groups: Sequence[Sequence[tuple[Rate, Rate]]], populations: Sequence[Population], rng: np.random.Generator
) -> Draws:
    """The figures of this study, run again with a simulator whose true rates are the real ones."""
    trials = np.array([[rate.trials or 0 for rate in pair] for group in groups for pair in group])
    if not trials.all():
        return {}
    angles = [
        p.sample_posterior(Evidence.of(group), rng) for group, p in zip(groups, populations, strict=True)
    ]
    rates = rng.binomial(trials, rate_of(np.concatenate(angles, axis=1)[..., 1:])) / trials
    sim, real = np.moveaxis(rates[:, rng.permutation(len(trials))], -1, 0)
    return {name: figure(sim, real) for name, figure in FIGURES.items()}


def _echo(tasks: Sequence[Pairs]) -> Echo:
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
        return Echo()
    r, others = products / scale, 2 * shared / sum(map(len, tasks))
    by_chance = (1 - r * r) ** 2 / freedom  # The square of an estimate is too large by its variance.
    return Echo(others * r, others * max(0.0, r * r - by_chance))


def _mean(draws: Sequence[np.ndarray]) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A draw may define none.
        return np.asarray(np.nanmean(draws, axis=0))


def _interval(draws: np.ndarray, measured: float, name: str, echo: Echo) -> Interval:
    """Of the ranges that hold 95% of the draws and what was measured, the nearest to the central one.

    Noise often puts the measured value in a tail. Stretching the central range to it would hold up to 97.5%.
    """
    figure, draws = FIGURES[name], draws[~np.isnan(draws)]
    if not draws.size:
        return figure.bounds
    draws = _widened(
        draws, np.sqrt(1 + (echo.signed if figure.is_signed_error else echo.magnitude)), figure.bounds
    )
    below = min(max(TAIL, 2 * TAIL - np.mean(draws > measured)), np.mean(draws < measured))
    low, high = np.quantile(draws, (below, min(1.0, below + CONFIDENCE)))
    return min(float(low), measured), max(float(high), measured)


def _widened(draws: np.ndarray, factor: float, bounds: Interval) -> np.ndarray:
    """As angles, like the rates. On the figure's own scale, draws near a bound would pile up on it."""
    least, most = bounds
    angles = np.arcsin(np.sqrt(np.clip((draws - least) / (most - least), 0, 1)))
    middle = np.median(angles)
    return least + (most - least) * rate_of(middle + factor * (angles - middle))


def _ceiling(draws: np.ndarray) -> Ceiling:
    return Ceiling(*np.nanquantile(draws, (0.5, TAIL, 1 - TAIL)).tolist())
