"""The policies that need no training: each task's expert, with faults if wanted, and chance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from simbridge.robots.state_layout import GOAL, TARGET_POSITION

Policy = Callable[[Mapping[str, np.ndarray]], Any]


@dataclass(frozen=True, kw_only=True)
class ScriptedExpert:
    """Stands for the scripted expert of whichever task is evaluated. Its faults give policies of known skill.

    `aim_error`, in metres, is the standard deviation of how far it misjudges where the target and the goal
    are, along each level axis. It is drawn once an episode. `action_noise` is the standard deviation of what
    is added to each of the tool's six action values at every step.
    """

    aim_error: float = 0.0
    action_noise: float = 0.0

    observations = ("state",)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
                raise InputError(f"{name} is {value!r:.60}. Give a number, 0 or more.")

    def impair(self, expert: Policy, seed: int) -> Policy:
        """One episode's expert, with these faults."""
        rng = _generator(seed)
        target_error, goal_error = rng.normal(0, self.aim_error, (2, 3)) * (1, 1, 0)

        def act(observation: Mapping[str, np.ndarray]) -> np.ndarray:
            state = observation["state"].copy()
            state[TARGET_POSITION] += target_error
            state[GOAL] += goal_error
            noise = np.append(rng.normal(0, self.action_noise, 6), 0.0)
            return expert({**observation, "state": state}) + noise

        return act


class RandomPolicy:
    """Draws every action uniformly."""

    def within(self, low: np.ndarray, high: np.ndarray, seed: int) -> Policy:
        """One episode's policy, for actions with these bounds."""
        rng = _generator(seed)
        return lambda observation: rng.uniform(low, high)


def _generator(seed: int) -> np.random.Generator:
    """A stream apart from the one that draws the episode's start from the same seed."""
    return np.random.default_rng([seed, 1])
