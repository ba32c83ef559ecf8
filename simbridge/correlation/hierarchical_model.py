"""What a task's true rates may be, given few policies and few trials of each.

A rate is sin(angle)^2, which makes the noise of n trials the same at every rate: a variance of 1 / (4 n).
Each policy's true angles, simulated and real, are a draw from a normal distribution with two means, two
spreads and a correlation. Angles beyond 0 and pi / 2 are rates of 0 and 1. The policies' own angles and the
means are integrated out exactly, and the other three are sampled, with many chains at once.
Arrays have draws first and the side, sim then real, last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from simbridge.correlation.rates import Rate

DEFAULT_DRAWS = 1000
# For one task, and for several. After 60 steps, six tasks' correlation was still spread 11% too widely.
MCMC_STEPS, JOINT_MCMC_STEPS = 60, 120

# Normal priors of the mean and of half the difference of the spreads' logarithms, and of atanh of the
# correlation, which favours neither sign. They were chosen so that the intervals cover in simulated studies.
PRIOR_MEAN, PRIOR_STD = np.array([-1.3, 0.0, 0.0]), np.array([0.7, 0.4, 1.8])
TASK_STD = np.array([0.35, 0.12, 0.5])  # The part of `PRIOR_STD` that is a task's own.
ANGLE_PRIOR_MEAN, ANGLE_PRIOR_VARIANCE = np.pi / 4, 1.0
BIAS_STDS = np.geomspace(0.01, 0.4, 12)  # Between tasks. Each is as likely.

EXACT_VARIANCE, UNTRIED_VARIANCE = (
    1e-6,
    1e6,
)  # The variances of an angle without a trial count, and of one without a result.


def angle_to_rate(angles: np.ndarray) -> np.ndarray:
    return np.sin(np.clip(angles, 0, np.pi / 2)) ** 2


@dataclass(frozen=True)
class MeasuredAngles:
    """Measured angles and their variances, each (policies, 2)."""

    angles: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, pairs: Sequence[tuple[Rate | None, Rate | None]]) -> Self:
        both = np.array([[_rate_to_angle(rate) for rate in pair] for pair in pairs])
        return cls(both[..., 0], both[..., 1])


@dataclass(frozen=True)
class Population:
    """Draws of the distribution that one task's policies come from."""

    means: np.ndarray
    stds: np.ndarray
    correlation: np.ndarray

    def sample_new(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(draws, count, 2): the true angles of policies that nobody has tried."""
        x, noise = rng.standard_normal((2, len(self.means), count))
        r = self.correlation[:, None]
        return self.means[:, None] + self.stds[:, None] * np.stack(
            [x, r * x + np.sqrt(1 - r * r) * noise], -1
        )

    def sample_posterior(self, evidence: MeasuredAngles, rng: np.random.Generator) -> np.ndarray:
        """(draws, policies, 2): the true angles of policies with these results."""
        angles = self.sample_new(len(evidence.angles), rng)
        miss = evidence.angles - angles - np.sqrt(evidence.variances) * rng.standard_normal(angles.shape)
        xx, yy, xy = (part[:, None] for part in _make_covariance(self.stds.T, self.correlation))
        a, b, c, _ = _invert_2x2(xx + evidence.variances[:, 0], yy + evidence.variances[:, 1], xy)
        u, v = a * miss[..., 0] + c * miss[..., 1], c * miss[..., 0] + b * miss[..., 1]
        return np.asarray(angles + np.stack([xx * u + xy * v, xy * u + yy * v], -1))


@dataclass(frozen=True)
class _SufficientStats:
    """All that the likelihood needs of the evidence. Policies with the same two variances are of one kind."""

    variances: np.ndarray  # (2, studies, tasks, kinds, 1)
    moments: np.ndarray  # (6, studies, tasks, 1, kinds): the sums of 1, x, y, xx, yy and xy.

    @classmethod
    def of(cls, studies: Sequence[Sequence[MeasuredAngles]]) -> Self:
        shape = len(studies), len(studies[0]), max(len(task.angles) for tasks in studies for task in tasks)
        variances, moments, most = np.ones((*shape, 2)), np.zeros((*shape, 6)), 0
        for study, task in np.ndindex(shape[:2]):
            evidence = studies[study][task]
            kinds, kind = np.unique(evidence.variances, axis=0, return_inverse=True)
            x, y = (evidence.angles - ANGLE_PRIOR_MEAN).T
            variances[study, task, : len(kinds)], most = kinds, max(most, len(kinds))
            np.add.at(moments[study, task], kind.ravel(), np.stack([x**0, x, y, x * x, y * y, x * y], -1))
        variances, moments = (np.moveaxis(part[:, :, :most], -1, 0) for part in (variances, moments))
        return cls(variances[..., None], np.ascontiguousarray(moments[..., None, :]))


def fit_jointly(
    tasks: Sequence[MeasuredAngles], rng: np.random.Generator, draws: int = DEFAULT_DRAWS
) -> list[Population]:
    """Tasks that are fitted together are taken to be somewhat alike.

    Otherwise the prior's small pull on each would add up in a mean over many, whose interval is narrow.
    """
    return _fit_studies([tasks], rng, draws)[0]


def fit_separately(
    tasks: Sequence[MeasuredAngles], rng: np.random.Generator, draws: int = DEFAULT_DRAWS
) -> list[Population]:
    """As a `fit_jointly` of each alone, in less time."""
    return [population for (population,) in _fit_studies([[task] for task in tasks], rng, draws)]


def _fit_studies(
    studies: Sequence[Sequence[MeasuredAngles]], rng: np.random.Generator, draws: int
) -> list[list[Population]]:
    sums = _SufficientStats.of(studies)
    states = _run_mcmc(sums, rng, draws)
    _, centres, covariances = _compute_likelihood(states, sums)
    spreads, correlations = _decode_states(states)
    return [
        list(map(Population, _sample_means(centre, covariance, rng), spread, correlation))
        for centre, covariance, spread, correlation in zip(
            ANGLE_PRIOR_MEAN + np.stack(centres, -1),
            np.stack(covariances, 1),
            np.moveaxis(spreads, 0, -1),
            correlations,
            strict=True,
        )
    ]


def _run_mcmc(sums: _SufficientStats, rng: np.random.Generator, draws: int) -> np.ndarray:
    """(3, studies, tasks, draws): the states of as many chains, in the terms of `PRIOR_MEAN`."""
    studies, tasks = sums.moments.shape[1:3]
    usual, shared, own = (
        part[:, None, None, None] for part in (PRIOR_MEAN, PRIOR_STD**2 - TASK_STD**2, TASK_STD**2)
    )
    centre = usual + np.sqrt(shared) * rng.standard_normal((3, studies, 1, draws))
    states = centre + np.sqrt(own) * rng.standard_normal((3, studies, tasks, draws))
    if tasks == 1:  # Its own state is then all there is to sample.
        centre, shared = states, shared + own

    def accepted(gain: np.ndarray) -> np.ndarray:
        return np.asarray(-rng.standard_exponential(gain.shape) < gain)

    now = _compute_likelihood(states, sums)[0]
    steps = MCMC_STEPS if tasks == 1 else JOINT_MCMC_STEPS
    for step in range(steps):
        # All tasks move with their centre, and then each by itself.
        shift = _propose_step(states.mean(2, keepdims=True), rng)
        then = _compute_likelihood(states + shift, sums)[0]
        prior = -shift * (centre - usual + shift / 2) / shared
        moved = accepted((then - now).sum(1, keepdims=True) + prior.sum(0))
        shift *= moved
        states, centre, now = states + shift, centre + shift, np.where(moved, then, now)
        if tasks > 1:
            shift = _propose_step(states - centre, rng)
            then = _compute_likelihood(states + shift, sums)[0]
            moved = accepted(then - now - (shift * (states - centre + shift / 2) / own).sum(0))
            states, now = states + shift * moved, np.where(moved, then, now)
            variance = 1 / (1 / shared + tasks / own)
            middle = variance * (usual / shared + states.sum(2, keepdims=True) / own)
            centre = middle + np.sqrt(variance) * rng.standard_normal(middle.shape)
        if step == steps // 2:
            source = _restart_outliers(now.sum(1, keepdims=True), rng)
            states, centre = (np.take_along_axis(part, source[None], -1) for part in (states, centre))
            now = np.take_along_axis(now, source, -1)
    return states


def _restart_outliers(fits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The chain that each goes on from: itself, or another if it is still far off."""
    middle, good = np.quantile(fits, (0.5, 0.9), axis=-1, keepdims=True)
    lost = fits < middle - 6 * (good - middle) - 3
    picks = (rng.random(fits.shape) * (~lost).sum(-1, keepdims=True)).astype(int)
    others = np.take_along_axis(np.argsort(lost, kind="stable"), picks, -1)
    return np.where(lost, others, np.arange(fits.shape[-1]))


def _rate_to_angle(rate: Rate | None) -> tuple[float, float]:
    """The centre and variance of a bell curve like the binomial likelihood. At an end, that is wider."""
    if rate is None:
        return ANGLE_PRIOR_MEAN, UNTRIED_VARIANCE
    angle = float(np.arcsin(np.sqrt(rate.value)))
    if rate.trials is None:
        return angle, EXACT_VARIANCE
    return angle, EXACT_VARIANCE + 1 / ((2 if rate.value in (0, 1) else 4) * rate.trials)


def _propose_step(chains: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Differences between chains have the size and the slant that suit the distribution."""
    draws = chains.shape[-1]
    one, other = (rng.random((2, draws)) * draws).astype(int)
    return np.asarray((chains.take(one, -1) - chains.take(other, -1)) * rng.uniform(0.2, 1.2, draws))


def _decode_states(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two spreads, along the first axis, and the correlation."""
    size, tilt, lean = states
    return np.exp(np.array([size + tilt, size - tilt]).clip(-12, 3)), np.tanh(lean.clip(-8, 8))


def _make_covariance(
    spreads: np.ndarray, correlation: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sim, real = spreads
    return sim * sim, real * real, correlation * sim * real


def _invert_2x2(xx: np.ndarray, yy: np.ndarray, xy: np.ndarray) -> tuple[np.ndarray, ...]:
    """Of symmetric 2x2 matrices, with their determinants last."""
    determinant = xx * yy - xy * xy
    return yy / determinant, xx / determinant, -xy / determinant, determinant


def _compute_likelihood(
    states: np.ndarray, sums: _SufficientStats
) -> tuple[np.ndarray, tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
    """Its logarithm; and the centre and covariance of the means. Each part is (studies, tasks, draws)."""
    xx, yy, xy = (part[:, :, None] for part in _make_covariance(*_decode_states(states)))
    a, b, c, determinants = _invert_2x2(xx + sums.variances[0], yy + sums.variances[1], xy)
    n, x, y, x_x, y_y, x_y = sums.moments
    u, v = x @ a + y @ c, x @ c + y @ b
    p, q, r, determinant = _invert_2x2(
        n @ a + 1 / ANGLE_PRIOR_VARIANCE, n @ b + 1 / ANGLE_PRIOR_VARIANCE, n @ c
    )
    sim, real = p * u + r * v, r * u + q * v
    squares = x_x @ a + y_y @ b + 2 * x_y @ c - sim * u - real * v
    logarithm = -(squares + n @ np.log(determinants) + np.log(determinant)) / 2
    logarithm, sim, real, p, q, r = (part[:, :, 0] for part in (logarithm, sim, real, p, q, r))
    return logarithm, (sim, real), (p, q, r)


def _sample_means(centres: np.ndarray, covariances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(tasks, draws, 2), from each task's centre and covariance.

    The simulator's bias on each task is a draw from one distribution, of unknown spread. Left apart, the
    biases would differ by their noise, and the pooled figures would take that for the simulator's fault.
    """
    xx, yy, xy = covariances
    x, noise = rng.standard_normal((2, *xx.shape))
    y = xy / np.sqrt(xx) * x + np.sqrt(np.maximum(yy - xy * xy / xx, 0)) * noise
    means = centres + np.stack([np.sqrt(xx) * x, y], -1)
    if len(means) == 1:
        return np.asarray(means)
    biases, own = centres[..., 0] - centres[..., 1], xx + yy - 2 * xy
    weights = 1 / (own + BIAS_STDS[:, None, None] ** 2)
    total = weights.sum(1)
    usual = (weights * biases).sum(1) / total
    fits = (np.log(weights) - weights * (biases - usual[:, None]) ** 2).sum(1) / 2 - np.log(total) / 2
    chosen = (fits + rng.gumbel(size=fits.shape)).argmax(0), np.arange(fits.shape[1])
    spread = BIAS_STDS[chosen[0]]
    wanted = rng.normal(rng.normal(usual[chosen], total[chosen] ** -0.5), spread, xx.shape)
    pull = (wanted - means[..., 0] + means[..., 1]) / (own + spread**2)
    return np.asarray(means + pull[..., None] * np.stack([xx - xy, xy - yy], -1))
