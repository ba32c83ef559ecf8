"""One episode: how it is played, and the record of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

from simbridge.control import Control
from simbridge.policies.driver import Driver
from simbridge.simulation import Simulation


@dataclass(frozen=True)
class Trial:
    """An episode that is yet to be played."""

    scene: str
    policy: str
    number: int
    seed: int


@dataclass(frozen=True, eq=False)
class Episode:
    trial: Trial
    success: bool
    progress: float  # At the end.
    actions: np.ndarray = field(
        repr=False
    )  # A row for each step. With the seed, they repeat the episode exactly.
    control: Control
    conditions: Mapping[str, float] = field(repr=False)


class Purpose(IntEnum):
    EVALUATION = 0
    COLLECTING = 1
    TRAINING = 2
    VALIDATION = 3


def episode_seed(seed: int, number: int, purpose: Purpose = Purpose.EVALUATION) -> int:
    """Hashed, so that neighbouring seeds share no episodes. Those of different purposes never coincide."""
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0]) + (purpose << 32)


def play(trial: Trial, driver: Driver, env: Simulation) -> Episode:
    env.use(replace(driver.interface, observations=()))
    env.reset(seed=trial.seed)
    actions = []
    try:
        for action in driver.actions(env, trial.seed):
            actions.append(action)
            *_, terminated, truncated, info = env.advance(action)
            if terminated or truncated:
                break
    except Exception as error:
        error.add_note(
            f"Policy {trial.policy!r}, episode {trial.number} (seed {trial.seed}) in {trial.scene}."
        )
        raise
    return Episode(
        trial, info["is_success"], info["progress"], np.array(actions), env.interface.control, env.conditions
    )
