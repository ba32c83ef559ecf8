"""One episode: how it is played, and the record of it."""

from dataclasses import dataclass, field

import numpy as np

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
    actions: np.ndarray = field(repr=False)  # (steps, 7). With the seed, they repeat the episode exactly.


def episode_seed(seed: int, number: int) -> int:
    """Hashed, so that evaluations with neighbouring seeds share no episodes."""
    return int(np.random.SeedSequence([seed, number]).generate_state(1)[0])


def play(driver: Driver, trial: Trial, env: Simulation) -> Episode:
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
    return Episode(trial, info["is_success"], info["progress"], np.array(actions))
