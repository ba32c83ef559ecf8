"""Measure the coverage of the intervals of `correlate`, in simulated studies with known true values.

No study follows the model that `correlate` fits: rates are uniform, or normal on the logistic scale.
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
POLICY_SETS = 1000  # A metric's true value is computed from this many sets of policies.


@dataclass(frozen=True)
class PolicyPopulation:
    """The distribution of true success rates from which a study's policies are sampled."""

    logistic: bool
    centers: np.ndarray  # Each of these has a value for each task.
    spreads: np.ndarray
    errors: np.ndarray
    biases: np.ndarray
    slope: float  # The slope of simulated against real rates. It is zero or negative for a useless simulator.
    shared: float  # The share of a policy's skill, and of the simulator's error on it, that all tasks have.

    @classmethod
    def sample(cls, rng: np.random.Generator, tasks: int, perfect: bool) -> "PolicyPopulation":
        errors = np.exp(rng.uniform(np.log(0.02), np.log(0.3)) + rng.normal(0, 0.3, tasks))
        biases = rng.normal(0, 0.08) + rng.normal(0, 0.05, tasks)
        centers, spreads = rng.uniform(0.3, 0.7, tasks), rng.uniform(0.1, 0.28, tasks)
        flawed = not perfect
        slope = rng.uniform(-0.5, 1) if flawed and rng.random() < 1 / 3 else 1.0
        logistic, shared = bool(rng.random() < 0.5), rng.uniform(0, 0.7)
        return cls(logistic, centers, spreads, errors * flawed, biases * flawed, slope, shared)

    def sample_rates(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Sample true rates with shape (2, *shape, tasks): the simulated ones, then the real ones."""
        own, common = (rng.standard_normal((2, *shape, n)) for n in (len(self.centers), 1))
        skill, error = np.sqrt(1 - self.shared) * own + np.sqrt(self.shared) * common
        if not self.logistic:
            skill = np.sqrt(3) * (2 * expit(1.702 * skill) - 1)  # Nearly uniform.
        real = self.spreads * skill
        both = self.centers + np.array([self.slope * real + self.biases + self.errors * error, real])
        return np.asarray(expit(4.5 * (both - 0.5)) if self.logistic else np.clip(both, 0, 1))


def coverage(data: Path, out: Path) -> Rows:
    logging.getLogger("simbridge").setLevel(logging.ERROR)
    hits = defaultdict(list)
    for number in range(STUDIES):
        for kind, hit in run_study(np.random.default_rng([SEED, number])):
            hits[kind].append(hit)
    yield ["Interval", *(metric.label for metric in METRICS.values())]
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
        exact, narrowed, widths = np.array([run_paired_study(rng, trials) for _ in range(RATE_STUDIES)]).T
        shares = (f"{share:.1%}" for share in (exact.mean(), narrowed.mean(), widths.mean(), widths.max()))
        yield [str(trials), *shares]


def run_study(rng: np.random.Generator) -> Iterator[tuple[tuple[str, str], bool]]:
    """Yield whether each interval of one study contains the truth. A quarter of simulators are perfect."""
    tasks, policies = int(rng.choice([2, 3, 6])), int(rng.choice([4, 6, 10, 20]))
    trials = np.array([rng.choice([25, 50, 200]), rng.choice([10, 20, 50])])[:, None, None]
    perfect = bool(rng.random() < 0.25)
    population = PolicyPopulation.sample(rng, tasks, perfect)
    true = population.sample_rates(rng, policies + 1)  # The last policy is only simulated.
    rows = [
        {"domain": ("sim", "real")[side], "policy": policy, "task": task}
        | {"successes": count, "trials": trials[side].item()}
        for (side, policy, task), count in np.ndenumerate(rng.binomial(trials, true))
        if not (side and policy == policies)
    ]
    result = correlate(rows)
    for task, prediction in enumerate(result.predictions):
        yield ("prediction", ""), _contains(prediction.interval, true[1, -1, task])
    if perfect:
        for group in result.tasks.values():
            yield from (
                (("noise ceiling", n), _contains(c[1:], group.metrics[n])) for n, c in group.ceiling.items()
            )
        return
    many = population.sample_rates(rng, POLICY_SETS, policies)
    for name, metric in METRICS.items():
        truths = [
            _compute_true_metric(metric, metric.grows_with_policies, many[..., task], rng)
            for task in range(tasks)
        ]
        groups = list(result.tasks.values())
        defined = [truth for truth, group in zip(truths, groups, strict=True) if name in group.intervals]
        pooled = _compute_true_metric(
            metric, metric.grows_with_policies, many.reshape(2, POLICY_SETS, -1), rng
        )
        for scope, group, truth in (
            *(("task", *pair) for pair in zip(groups, truths, strict=True)),
            ("mean over tasks", result.mean_over_tasks, float(np.mean(defined or [0]))),
            ("pooled", result.pooled, pooled),
        ):
            if name in group.intervals:
                yield (scope, name), _contains(group.intervals[name], truth)


def run_paired_study(rng: np.random.Generator, trials: int) -> tuple[bool, bool, float]:
    """Return whether the exact and prediction-powered intervals contain the rate, and their width ratio."""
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
    result, exact = (
        estimate_with_ppi("", "", next(sides), next(sides), rng),
        clopper_pearson_interval(real.sum(), trials),
    )
    assert result is not None
    return _contains(exact, truth), _contains(result.interval, truth), np.ptp(result.interval) / np.ptp(exact)


def _compute_true_metric(
    metric: Callable[..., np.ndarray], in_sets: bool, true_rates: np.ndarray, rng: np.random.Generator
) -> float:
    if in_sets:
        return float(metric(*true_rates).mean())
    return float(metric(*rng.permutation(true_rates.reshape(2, 1, -1), axis=2))[0])


def _contains(interval: Any, truth: Any) -> bool:
    return bool(interval[0] - 1e-9 <= truth <= interval[1] + 1e-9)
