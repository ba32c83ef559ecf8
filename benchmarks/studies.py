"""Simulated studies whose truth is known, for how often the intervals of `correlate` hold it.

None of the worlds is the model that `correlate` fits: rates are uniform, or normal on the logistic scale.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from benchmarks.timing import Rows
from simbridge import correlate
from simbridge.core.proportions import clopper_pearson_interval
from simbridge.correlation.metrics import METRICS
from simbridge.correlation.prediction_powered import estimate_with_ppi
from simbridge.correlation.rates import Rate, TrialResult

STUDIES, RATE_STUDIES, SEED = 2000, 2000, 2
SETS = 1000  # Of policies, over which a world's truth is taken.


@dataclass(frozen=True)
class World:
    """Where the policies of a study come from."""

    logistic: bool
    centres: np.ndarray  # Each of these has a value for each task.
    spreads: np.ndarray
    errors: np.ndarray
    biases: np.ndarray
    slope: float  # Of the simulated rate against the real one. Some simulators are useless, or worse.
    shared: float  # The share of a policy's skill, and of the simulator's error on it, that all tasks have.

    @classmethod
    def drawn(cls, rng: np.random.Generator, tasks: int, perfect: bool) -> "World":
        errors = np.exp(rng.uniform(np.log(0.02), np.log(0.3)) + rng.normal(0, 0.3, tasks))
        biases = rng.normal(0, 0.08) + rng.normal(0, 0.05, tasks)
        centres, spreads = rng.uniform(0.3, 0.7, tasks), rng.uniform(0.1, 0.28, tasks)
        flawed = not perfect
        slope = rng.uniform(-0.5, 1) if flawed and rng.random() < 1 / 3 else 1.0
        logistic, shared = bool(rng.random() < 0.5), rng.uniform(0, 0.7)
        return cls(logistic, centres, spreads, errors * flawed, biases * flawed, slope, shared)

    def rates(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """(2, *shape, tasks): true rates, simulated and real."""
        own, common = (rng.standard_normal((2, *shape, n)) for n in (len(self.centres), 1))
        skill, error = np.sqrt(1 - self.shared) * own + np.sqrt(self.shared) * common
        if not self.logistic:
            skill = np.sqrt(3) * (2 * expit(1.702 * skill) - 1)  # Nearly uniform.
        real = self.spreads * skill
        both = self.centres + np.array([self.slope * real + self.biases + self.errors * error, real])
        return np.asarray(expit(4.5 * (both - 0.5)) if self.logistic else np.clip(both, 0, 1))


def coverage(data: Path, out: Path) -> Rows:
    logging.getLogger("simbridge").setLevel(logging.ERROR)
    hits = defaultdict(list)
    for number in range(STUDIES):
        for kind, hit in study(np.random.default_rng([SEED, number])):
            hits[kind].append(hit)
    yield ["Interval", *(figure.label for figure in METRICS.values())]
    for scope in ("task", "mean over tasks", "pooled", "noise ceiling"):
        yield [
            f"{scope} ({len(hits[scope, 'bias']):,})",
            *(f"{np.mean(hits[scope, name]):.1%}" for name in METRICS),
        ]
    yield [f"predicted rate ({len(hits['prediction', '']):,})", f"{np.mean(hits['prediction', '']):.1%}"]


def rate_coverage(data: Path, out: Path) -> Rows:
    yield ["Real trials", "Exact interval covers", "Prediction-powered covers", "Its width", "At its widest"]
    for trials in (10, 30, 100):
        rng = np.random.default_rng([SEED, trials])
        exact, narrowed, widths = np.array([paired_study(rng, trials) for _ in range(RATE_STUDIES)]).T
        shares = (f"{share:.1%}" for share in (exact.mean(), narrowed.mean(), widths.mean(), widths.max()))
        yield [str(trials), *shares]


def study(rng: np.random.Generator) -> Iterator[tuple[tuple[str, str], bool]]:
    """Whether each interval of one study held the truth. A fourth of the simulators are perfect."""
    tasks, policies = int(rng.choice([2, 3, 6])), int(rng.choice([4, 6, 10, 20]))
    trials = np.array([rng.choice([25, 50, 200]), rng.choice([10, 20, 50])])[:, None, None]
    perfect = bool(rng.random() < 0.25)
    world = World.drawn(rng, tasks, perfect)
    true = world.rates(rng, policies + 1)  # The last policy is only simulated.
    rows = [
        {"domain": ("sim", "real")[side], "policy": policy, "task": task}
        | {"successes": count, "trials": trials[side].item()}
        for (side, policy, task), count in np.ndenumerate(rng.binomial(trials, true))
        if not (side and policy == policies)
    ]
    found = correlate(rows)
    for task, prediction in enumerate(found.predictions):
        yield ("prediction", ""), _holds(prediction.interval, true[1, -1, task])
    if perfect:
        for group in found.tasks.values():
            yield from (
                (("noise ceiling", n), _holds(c[1:], group.metrics[n])) for n, c in group.ceiling.items()
            )
        return
    many = world.rates(rng, SETS, policies)
    for name, figure in METRICS.items():
        truths = [_truth(figure, figure.grows_with_policies, many[..., task], rng) for task in range(tasks)]
        groups = list(found.tasks.values())
        defined = [truth for truth, group in zip(truths, groups, strict=True) if name in group.intervals]
        pooled = _truth(figure, figure.grows_with_policies, many.reshape(2, SETS, -1), rng)
        for scope, group, truth in (
            *(("task", *pair) for pair in zip(groups, truths, strict=True)),
            ("mean over tasks", found.mean_over_tasks, float(np.mean(defined or [0]))),
            ("pooled", found.pooled, pooled),
        ):
            if name in group.intervals:
                yield (scope, name), _holds(group.intervals[name], truth)


def paired_study(rng: np.random.Generator, trials: int) -> tuple[bool, bool, float]:
    """Whether the exact and the prediction-powered interval held the rate, and the ratio of their widths."""
    simulated, misses = rng.uniform(0.02, 0.98), rng.uniform(0, 1, 2) * rng.choice([0.05, 0.2, 0.6])
    sim = rng.random(int(rng.choice([200, 1000]))) < simulated
    real = sim[:trials] ^ (rng.random(trials) < misses[sim[:trials].astype(int)])
    truth = simulated * (1 - misses[1]) + (1 - simulated) * misses[0]
    sides = (
        Rate(
            float(side.mean()),
            len(side),
            "",
            [TrialResult(won, "", "", str(n)) for n, won in enumerate(side)],
        )
        for side in (sim, real)
    )
    found, exact = (
        estimate_with_ppi("", "", next(sides), next(sides), rng),
        clopper_pearson_interval(real.sum(), trials),
    )
    assert found is not None
    return _holds(exact, truth), _holds(found.interval, truth), np.ptp(found.interval) / np.ptp(exact)


def _truth(
    figure: Callable[..., np.ndarray], in_sets: bool, rates: np.ndarray, rng: np.random.Generator
) -> float:
    if in_sets:
        return float(figure(*rates).mean())
    return float(figure(*rng.permutation(rates.reshape(2, 1, -1), axis=2))[0])


def _holds(interval: Any, truth: Any) -> bool:
    return bool(interval[0] - 1e-9 <= truth <= interval[1] + 1e-9)
