"""A hierarchical Bayesian model of policies' true simulated and real success rates, fitted by MCMC.

A rate is sin(angle)^2. This arcsine transform gives n trials a variance of 1 / (4 n) at every rate. Each
policy's two true angles are drawn from its task's bivariate normal distribution. Angles beyond 0 and pi / 2
are rates of 0 and 1. The angles and the two means are integrated out exactly. The two standard deviations and
the correlation are sampled by differential evolution Metropolis. Arrays have draws first and the domain, sim
then real, last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from simbridge.correlation.rates import Rate

DEFAULT_DRAWS = 1000
# Fitting several tasks needs more steps: with 60, the correlation of six tasks is spread 11% too widely.
MCMC_STEPS, JOINT_MCMC_STEPS = 60, 120

# Normal priors on a chain's state: the mean and half the difference of the two log standard deviations, and
# atanh of the correlation. They were chosen so that the intervals have their coverage in simulated studies.
PRIOR_MEAN, PRIOR_STD = np.array([-1.3, 0.0, 0.0]), np.array([0.7, 0.4, 1.8])
TASK_STD = np.array([0.35, 0.12, 0.5])  # The part of `PRIOR_STD` that varies between tasks.
ANGLE_PRIOR_MEAN, ANGLE_PRIOR_VARIANCE = np.pi / 4, 1.0
BIAS_STDS = np.geomspace(0.01, 0.4, 12)  # A uniform prior on how the bias varies between tasks.

EXACT_VARIANCE = 1e-6  # The variance of a rate without a trial count.
UNTRIED_VARIANCE = 1e6  # The variance of a missing result.


def angle_to_rate(angles: np.ndarray) -> np.ndarray:
    return np.sin(np.clip(angles, 0, np.pi / 2)) ** 2


@dataclass(frozen=True)
class MeasuredAngles:
    """The arcsine-transformed measured rates of one task and their variances, each of shape (policies, 2)."""

    angles: np.ndarray
    variances: np.ndarray

    @classmethod
    def from_rates(cls, pairs: Sequence[tuple[Rate | None, Rate | None]]) -> Self:
        both = np.array([[_rate_to_angle(rate) for rate in pair] for pair in pairs])
        return cls(both[..., 0], both[..., 1])


@dataclass(frozen=True)
class Population:
    """Posterior draws of the bivariate normal distribution that one task's policies come from."""

    means: np.ndarray
    stds: np.ndarray
    correlation: np.ndarray

    def sample_new(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample the true angles of `count` untested policies, with shape (draws, count, 2)."""
        x, noise = rng.standard_normal((2, len(self.means), count))
        r = self.correlation[:, None]
        standard = np.stack([x, r * x + np.sqrt(1 - r * r) * noise], -1)
        return self.means[:, None] + self.stds[:, None] * standard

    def sample_posterior(self, evidence: MeasuredAngles, rng: np.random.Generator) -> np.ndarray:
        """Sample the true angles of the policies that were measured, with shape (draws, policies, 2)."""
        angles = self.sample_new(len(evidence.angles), rng)
        residual = evidence.angles - angles - np.sqrt(evidence.variances) * rng.standard_normal(angles.shape)
        xx, yy, xy = (part[:, None] for part in _make_covariance(self.stds.T, self.correlation))
        a, b, c, _ = _invert_2x2(xx + evidence.variances[:, 0], yy + evidence.variances[:, 1], xy)
        u, v = a * residual[..., 0] + c * residual[..., 1], c * residual[..., 0] + b * residual[..., 1]
        return np.asarray(angles + np.stack([xx * u + xy * v, xy * u + yy * v], -1))


@dataclass(frozen=True)
class _SufficientStats:
    """The likelihood's sufficient statistics, summed over each group of policies with equal variances."""

    variances: np.ndarray  # (2, studies, tasks, kinds, 1)
    moments: np.ndarray  # (6, studies, tasks, 1, kinds): the sums of 1, x, y, xx, yy and xy.

    @classmethod
    def from_studies(cls, studies: Sequence[Sequence[MeasuredAngles]]) -> Self:
        shape = len(studies), len(studies[0]), max(len(task.angles) for tasks in studies for task in tasks)
        variances, moments, max_kinds = np.ones((*shape, 2)), np.zeros((*shape, 6)), 0
        for study, task in np.ndindex(shape[:2]):
            evidence = studies[study][task]
            kinds, kind = np.unique(evidence.variances, axis=0, return_inverse=True)
            x, y = (evidence.angles - ANGLE_PRIOR_MEAN).T
            variances[study, task, : len(kinds)] = kinds
            max_kinds = max(max_kinds, len(kinds))
            np.add.at(moments[study, task], kind.ravel(), np.stack([x**0, x, y, x * x, y * y, x * y], -1))
        variances, moments = (np.moveaxis(part[:, :, :max_kinds], -1, 0) for part in (variances, moments))
        return cls(variances[..., None], np.ascontiguousarray(moments[..., None, :]))


def fit_jointly(
    tasks: Sequence[MeasuredAngles], rng: np.random.Generator, draws: int = DEFAULT_DRAWS
) -> list[Population]:
    """Fit a population to each task, with partial pooling between the tasks.

    Without pooling, the prior's small pull on each task would add up in the mean over many tasks.
    """
    return _fit_studies([tasks], rng, draws)[0]


def fit_separately(
    tasks: Sequence[MeasuredAngles], rng: np.random.Generator, draws: int = DEFAULT_DRAWS
) -> list[Population]:
    """Fit a population to each task independently, in one batch."""
    return [population for (population,) in _fit_studies([[task] for task in tasks], rng, draws)]


def _fit_studies(
    studies: Sequence[Sequence[MeasuredAngles]], rng: np.random.Generator, draws: int
) -> list[list[Population]]:
    sums = _SufficientStats.from_studies(studies)
    states = _run_mcmc(sums, rng, draws)
    _, centers, covariances = _compute_likelihood(states, sums)
    spreads, correlations = _decode_states(states)
    task_centers, task_covariances = ANGLE_PRIOR_MEAN + np.stack(centers, -1), np.stack(covariances, 1)
    means = (_sample_means(*moments, rng) for moments in zip(task_centers, task_covariances, strict=True))
    studied = zip(means, np.moveaxis(spreads, 0, -1), correlations, strict=True)
    return [list(map(Population, *parameters)) for parameters in studied]


def _run_mcmc(sums: _SufficientStats, rng: np.random.Generator, draws: int) -> np.ndarray:
    """Return the final state of one chain per draw, with shape (3, studies, tasks, draws)."""
    studies, tasks = sums.moments.shape[1:3]
    prior_mean, shared, task_variance = (
        part[:, None, None, None] for part in (PRIOR_MEAN, PRIOR_STD**2 - TASK_STD**2, TASK_STD**2)
    )
    center = prior_mean + np.sqrt(shared) * rng.standard_normal((3, studies, 1, draws))
    states = center + np.sqrt(task_variance) * rng.standard_normal((3, studies, tasks, draws))
    if tasks == 1:  # A single task has no shared level to sample.
        center, shared = states, shared + task_variance

    def accept_moves(gain: np.ndarray) -> np.ndarray:
        return np.asarray(-rng.standard_exponential(gain.shape) < gain)

    current = _compute_likelihood(states, sums)[0]
    steps = MCMC_STEPS if tasks == 1 else JOINT_MCMC_STEPS
    for step in range(steps):
        # One Metropolis step moves all tasks with their shared center, and a second moves each task.
        shift = _propose_step(states.mean(2, keepdims=True), rng)
        proposed = _compute_likelihood(states + shift, sums)[0]
        prior = -shift * (center - prior_mean + shift / 2) / shared
        moved = accept_moves((proposed - current).sum(1, keepdims=True) + prior.sum(0))
        shift *= moved
        states, center, current = states + shift, center + shift, np.where(moved, proposed, current)
        if tasks > 1:
            shift = _propose_step(states - center, rng)
            proposed = _compute_likelihood(states + shift, sums)[0]
            moved = accept_moves(
                proposed - current - (shift * (states - center + shift / 2) / task_variance).sum(0)
            )
            states, current = states + shift * moved, np.where(moved, proposed, current)
            variance = 1 / (1 / shared + tasks / task_variance)
            middle = variance * (prior_mean / shared + states.sum(2, keepdims=True) / task_variance)
            center = middle + np.sqrt(variance) * rng.standard_normal(middle.shape)
        if step == steps // 2:
            source = _restart_outliers(current.sum(1, keepdims=True), rng)
            states, center = (np.take_along_axis(part, source[None], -1) for part in (states, center))
            current = np.take_along_axis(current, source, -1)
    return states


def _restart_outliers(fits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the index of the chain that each MCMC chain restarts from: its own, unless it is an outlier."""
    median, good = np.quantile(fits, (0.5, 0.9), axis=-1, keepdims=True)
    is_outlier = fits < median - 6 * (good - median) - 3
    picks = (rng.random(fits.shape) * (~is_outlier).sum(-1, keepdims=True)).astype(int)
    others = np.take_along_axis(np.argsort(is_outlier, kind="stable"), picks, -1)
    return np.where(is_outlier, others, np.arange(fits.shape[-1]))


def _rate_to_angle(rate: Rate | None) -> tuple[float, float]:
    """Return a rate's arcsine-transformed value and its variance, which is doubled at 0% and 100%."""
    if rate is None:
        return ANGLE_PRIOR_MEAN, UNTRIED_VARIANCE
    angle = float(np.arcsin(np.sqrt(rate.value)))
    if rate.trials is None:
        return angle, EXACT_VARIANCE
    return angle, EXACT_VARIANCE + 1 / ((2 if rate.value in (0, 1) else 4) * rate.trials)


def _propose_step(chains: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Propose a differential evolution step: a scaled difference between two randomly chosen chains."""
    draws = chains.shape[-1]
    one, other = (rng.random((2, draws)) * draws).astype(int)
    return np.asarray((chains.take(one, -1) - chains.take(other, -1)) * rng.uniform(0.2, 1.2, draws))


def _decode_states(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Decode MCMC states into the sim and real standard deviations, stacked, and their correlation."""
    log_std, log_ratio, fisher_z = states
    stds = np.exp(np.array([log_std + log_ratio, log_std - log_ratio]).clip(-12, 3))
    return stds, np.tanh(fisher_z.clip(-8, 8))


def _make_covariance(stds: np.ndarray, correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sim, real = stds
    return sim * sim, real * real, correlation * sim * real


def _invert_2x2(xx: np.ndarray, yy: np.ndarray, xy: np.ndarray) -> tuple[np.ndarray, ...]:
    """Invert symmetric 2x2 matrices. Return the inverses' xx, yy and xy, and the original determinants."""
    determinant = xx * yy - xy * xy
    return yy / determinant, xx / determinant, -xy / determinant, determinant


def _compute_likelihood(
    states: np.ndarray, sums: _SufficientStats
) -> tuple[np.ndarray, tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """Return each MCMC state's log likelihood, and the posterior mean and covariance of the mean angles."""
    xx, yy, xy = (part[:, :, None] for part in _make_covariance(*_decode_states(states)))
    a, b, c, determinants = _invert_2x2(xx + sums.variances[0], yy + sums.variances[1], xy)
    n, x, y, x_x, y_y, x_y = sums.moments
    u, v = x @ a + y @ c, x @ c + y @ b
    precision = 1 / ANGLE_PRIOR_VARIANCE
    p, q, r, determinant = _invert_2x2(n @ a + precision, n @ b + precision, n @ c)
    sim, real = p * u + r * v, r * u + q * v
    squares = x_x @ a + y_y @ b + 2 * x_y @ c - sim * u - real * v
    logarithm = -(squares + n @ np.log(determinants) + np.log(determinant)) / 2
    logarithm, sim, real, p, q, r = (part[:, :, 0] for part in (logarithm, sim, real, p, q, r))
    return logarithm, (sim, real), (p, q, r)


def _sample_means(centers: np.ndarray, covariances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample each task's mean angles from their posterior, with shape (tasks, draws, 2).

    The tasks' sim-to-real biases are partially pooled, with an unknown standard deviation. Otherwise trial
    noise would make them differ, and the pooled metrics would count that as simulator error.
    """
    xx, yy, xy = covariances
    x, noise = rng.standard_normal((2, *xx.shape))
    y = xy / np.sqrt(xx) * x + np.sqrt(np.maximum(yy - xy * xy / xx, 0)) * noise
    means = centers + np.stack([np.sqrt(xx) * x, y], -1)
    if len(means) == 1:
        return np.asarray(means)
    biases, variances = centers[..., 0] - centers[..., 1], xx + yy - 2 * xy
    weights = 1 / (variances + BIAS_STDS[:, None, None] ** 2)
    total = weights.sum(1)
    mean_bias = (weights * biases).sum(1) / total
    fits = (np.log(weights) - weights * (biases - mean_bias[:, None]) ** 2).sum(1) / 2 - np.log(total) / 2
    chosen = (fits + rng.gumbel(size=fits.shape)).argmax(0), np.arange(fits.shape[1])
    spread = BIAS_STDS[chosen[0]]
    sampled_bias = rng.normal(rng.normal(mean_bias[chosen], total[chosen] ** -0.5), spread, xx.shape)
    pull = (sampled_bias - means[..., 0] + means[..., 1]) / (variances + spread**2)
    return np.asarray(means + pull[..., None] * np.stack([xx - xy, xy - yy], -1))
