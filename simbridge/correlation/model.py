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

DRAWS, STEPS = 1000, 60

# Normal priors of the mean and of half the difference of the spreads' logarithms, and of atanh of the
# correlation, which favours neither sign. They were chosen so that the intervals cover in simulated studies.
CENTRE, WIDTH = np.array([-1.3, 0.0, 0.0]), np.array([0.7, 0.4, 1.8])
BETWEEN_TASKS = np.array([0.35, 0.12, 0.5])  # The part of `WIDTH` that is a task's own.
MEAN_CENTRE, MEAN_VARIANCE = np.pi / 4, 1.0
BIAS_SPREADS = np.geomspace(0.01, 0.4, 12)  # Between tasks. Each is as likely.

EXACT, UNTRIED = 1e-6, 1e6  # The variances of an angle without a trial count, and of one without a result.


def rate_of(angles: np.ndarray) -> np.ndarray:
    return np.sin(np.clip(angles, 0, np.pi / 2)) ** 2


@dataclass(frozen=True)
class Evidence:
    """Measured angles and their variances, each (policies, 2)."""

    angles: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, pairs: Sequence[tuple[Rate | None, Rate | None]]) -> Self:
        both = np.array([[_measured(rate) for rate in pair] for pair in pairs])
        return cls(both[..., 0], both[..., 1])


@dataclass(frozen=True)
class Population:
    """Draws of the distribution that one task's policies come from."""

    means: np.ndarray
    spreads: np.ndarray
    correlation: np.ndarray

    def others(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(draws, count, 2): the true angles of policies that nobody has tried."""
        x, noise = rng.standard_normal((2, len(self.means), count))
        r = self.correlation[:, None]
        return self.means[:, None] + self.spreads[:, None] * np.stack(
            [x, r * x + np.sqrt(1 - r * r) * noise], -1
        )

    def given(self, evidence: Evidence, rng: np.random.Generator) -> np.ndarray:
        """(draws, policies, 2): the true angles of policies with these results."""
        angles = self.others(len(evidence.angles), rng)
        miss = evidence.angles - angles - np.sqrt(evidence.variances) * rng.standard_normal(angles.shape)
        xx, yy, xy = (part[:, None] for part in _covariance(self.spreads, self.correlation))
        a, b, c, _ = _inverse(xx + evidence.variances[:, 0], yy + evidence.variances[:, 1], xy)
        u, v = a * miss[..., 0] + c * miss[..., 1], c * miss[..., 0] + b * miss[..., 1]
        return np.asarray(angles + np.stack([xx * u + xy * v, xy * u + yy * v], -1))


def fit(tasks: Sequence[Evidence], rng: np.random.Generator, draws: int = DRAWS) -> list[Population]:
    """Tasks that are fitted together are taken to be somewhat alike.

    Otherwise the prior's small pull on each would add up in a mean over many, whose interval is narrow.
    """
    shared, own = WIDTH**2 - BETWEEN_TASKS**2, BETWEEN_TASKS**2
    centre = CENTRE + np.sqrt(shared) * rng.standard_normal((draws, 3))
    states = centre + BETWEEN_TASKS * rng.standard_normal((len(tasks), draws, 3))

    def likelihoods(states: np.ndarray) -> np.ndarray:
        return np.array([_likelihood(state, task)[0] for state, task in zip(states, tasks, strict=True)])

    def accepted(gain: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(rng.random(gain.shape)) < gain)

    now = likelihoods(states)
    for step in range(STEPS):
        # All tasks move with their centre, and then each by itself.
        shift = _leap(states.mean(0), rng)
        then = likelihoods(states + shift)
        prior = ((centre - CENTRE) ** 2 - (centre + shift - CENTRE) ** 2) / (2 * shared)
        moved = accepted((then - now).sum(0) + prior.sum(-1))
        states, centre = states + shift * moved[:, None], centre + shift * moved[:, None]
        now = np.where(moved, then, now)
        if len(tasks) > 1:
            proposed = states + np.array([_leap(state - centre, rng) for state in states])
            then = likelihoods(proposed)
            prior = ((states - centre) ** 2 - (proposed - centre) ** 2) / (2 * own)
            moved = accepted(then - now + prior.sum(-1))
            states, now = np.where(moved[..., None], proposed, states), np.where(moved, then, now)
        variance = 1 / (1 / shared + len(tasks) / own)
        centre = rng.normal(variance * (CENTRE / shared + states.sum(0) / own), np.sqrt(variance))
        if step == STEPS // 2:  # Chains that are still far off start again from others.
            total = now.sum(0)
            middle, good = np.quantile(total, (0.5, 0.9))
            lost = total < middle - 6 * (good - middle) - 3
            source = np.where(lost, rng.choice(np.flatnonzero(~lost), draws), np.arange(draws))
            states, centre, now = states[:, source], centre[source], now[:, source]
    means = _means([_likelihood(state, task)[1:] for state, task in zip(states, tasks, strict=True)], rng)
    return [Population(own, *_parameters(state)) for own, state in zip(means, states, strict=True)]


def _measured(rate: Rate | None) -> tuple[float, float]:
    """The centre and variance of a bell curve like the binomial likelihood. At an end, that is wider."""
    if rate is None:
        return MEAN_CENTRE, UNTRIED
    angle = float(np.arcsin(np.sqrt(rate.value)))
    if rate.trials is None:
        return angle, EXACT
    return angle, EXACT + 1 / ((2 if rate.value in (0, 1) else 4) * rate.trials)


def _leap(chains: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Differences between chains have the size and the slant that suit the distribution."""
    one, other = rng.integers(len(chains), size=(2, len(chains)))
    return np.asarray((chains[one] - chains[other]) * rng.uniform(0.2, 1.2, (len(chains), 1)))


def _parameters(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.exp(np.clip(state[:, :1] + state[:, 1:2] * (1, -1), -12, 3)), np.tanh(
        np.clip(state[:, 2], -8, 8)
    )


def _covariance(spreads: np.ndarray, correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return spreads[:, 0] ** 2, spreads[:, 1] ** 2, correlation * spreads.prod(-1)


def _inverse(xx: np.ndarray, yy: np.ndarray, xy: np.ndarray) -> tuple[np.ndarray, ...]:
    """Of symmetric 2x2 matrices, with their determinants last."""
    determinant = xx * yy - xy * xy
    return yy / determinant, xx / determinant, -xy / determinant, determinant


def _likelihood(state: np.ndarray, task: Evidence) -> tuple[np.ndarray, np.ndarray, tuple[np.ndarray, ...]]:
    """Its logarithm; and the centre and covariance of the means, given this state."""
    xx, yy, xy = _covariance(*_parameters(state))
    a, b, c, determinants = _inverse(xx + task.variances[:, :1], yy + task.variances[:, 1:], xy)
    x, y = (task.angles - MEAN_CENTRE).T
    u, v = x @ a + y @ c, x @ c + y @ b
    p, q, r, determinant = _inverse(a.sum(0) + 1 / MEAN_VARIANCE, b.sum(0) + 1 / MEAN_VARIANCE, c.sum(0))
    means = np.stack([p * u + r * v, r * u + q * v], -1)
    squares = (x * x) @ a + (y * y) @ b + 2 * (x * y) @ c - means[:, 0] * u - means[:, 1] * v
    return -(squares + np.log(determinants).sum(0) + np.log(determinant)) / 2, MEAN_CENTRE + means, (p, q, r)


def _means(
    alone: Sequence[tuple[np.ndarray, tuple[np.ndarray, ...]]], rng: np.random.Generator
) -> np.ndarray:
    """(tasks, draws, 2), from each task's centre and covariance.

    The simulator's bias on each task is a draw from one distribution, of unknown spread. Left apart, the
    biases would differ by their noise, and the pooled figures would take that for the simulator's fault.
    """
    centres = np.array([centre for centre, _ in alone])
    xx, yy, xy = np.array([covariance for _, covariance in alone]).swapaxes(0, 1)
    x, noise = rng.standard_normal((2, *xx.shape))
    y = xy / np.sqrt(xx) * x + np.sqrt(np.maximum(yy - xy * xy / xx, 0)) * noise
    means = centres + np.stack([np.sqrt(xx) * x, y], -1)
    biases, own = centres[..., 0] - centres[..., 1], xx + yy - 2 * xy
    weights = 1 / (own + BIAS_SPREADS[:, None, None] ** 2)
    total = weights.sum(1)
    usual = (weights * biases).sum(1) / total
    fits = (np.log(weights) - weights * (biases - usual[:, None]) ** 2).sum(1) / 2 - np.log(total) / 2
    chosen = (fits + rng.gumbel(size=fits.shape)).argmax(0), np.arange(fits.shape[1])
    spread = BIAS_SPREADS[chosen[0]]
    wanted = rng.normal(rng.normal(usual[chosen], total[chosen] ** -0.5), spread, xx.shape)
    pull = (wanted - means[..., 0] + means[..., 1]) / (own + spread**2)
    return np.asarray(means + pull[..., None] * np.stack([xx - xy, xy - yy], -1))
