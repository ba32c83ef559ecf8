"""One episode: how it is played, and the record of it."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simbridge.control import Control
from simbridge.evaluation.failures import Witness
from simbridge.evaluation.gauges import Gauges
from simbridge.policies.driver import Driver, Guarding
from simbridge.policies.guard import PolicyError
from simbridge.simulation import Simulation


class Place(NamedTuple):
    scene: str
    task: str


@dataclass(frozen=True)
class Trial:
    """An episode that is yet to be played."""

    scene: str
    task: str
    policy: str
    number: int
    seed: int
    conditions: tuple[tuple[str, float], ...] = ()  # In place of those that the ranges would give.
    gauged: bool = False

    @property
    def place(self) -> Place:
        return Place(self.scene, self.task)


@dataclass(frozen=True, eq=False)
class Episode:
    trial: Trial
    success: bool
    progress: float  # At the end.
    actions: np.ndarray = field(repr=False)  # A row for each step. With the seed, they repeat the episode.
    control: Control
    conditions: Mapping[str, float] = field(repr=False)
    failure: str = ""  # How the task failed.
    error: PolicyError | None = None  # How the policy did, which says nothing of the task.
    gauges: Mapping[str, float] = field(default_factory=dict)

    @property
    def outcome(self) -> str:
        return "error" if self.error else "success" if self.success else "failure"


class Purpose(IntEnum):
    EVALUATION = 0
    COLLECTING = 1
    TRAINING = 2
    VALIDATION = 3


def episode_seed(seed: int, number: int, purpose: Purpose = Purpose.EVALUATION) -> int:
    """Hashed, so that neighbouring seeds share no episodes. Those of different purposes never coincide."""
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0]) + (purpose << 32)


def play(trial: Trial, driver: Driver, env: Simulation, guard: Guarding = nullcontext) -> Episode:
    """Only under a `guard` does a policy's error end the episode and no more."""
    env.use(replace(driver.interface, observations=()))
    _, info = env.reset(
        seed=trial.seed, options={"conditions": dict(trial.conditions)} if trial.conditions else None
    )
    gauges = Gauges(env) if trial.gauged else None
    actions, witness, error = [], Witness(env.task, env.start), None
    try:
        for action in driver.actions(env, trial.seed, guard):
            actions.append(action)
            if gauges:
                gauges.before(action)
            *_, terminated, truncated, info = env.advance(action)
            witness.watch()
            if terminated or truncated:
                break
    except PolicyError as caught:
        error = PolicyError(caught.kind, caught.reason)  # Without its frames, which hold the policy's arrays.
    success, control = bool(info["is_success"]), env.interface.control
    failure = "" if success or error else witness.verdict()
    read = gauges.read() if gauges else {}
    return Episode(
        trial, success, info["progress"], np.array(actions), control, env.conditions, failure, error, read
    )


def unplayed(trial: Trial, error: PolicyError) -> Episode:
    return Episode(trial, False, 0.0, np.zeros(0), Control(), {}, error=error)
