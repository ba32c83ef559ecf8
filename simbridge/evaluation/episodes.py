"""One episode: where it takes place, how it is played, and the record of it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from reconstruct.scene.manifest import Manifest
from simbridge.environment import SceneEnv, make_env
from simbridge.policies.driver import Driver
from simbridge.scene import load_scene


@dataclass(frozen=True)
class Setting:
    """All that it takes to make the same environment again, in this process or another."""

    name: str  # Of the scene, in tables and file names.
    folder: Path
    manifest_json: str = field(repr=False)  # With the robot and the cameras.
    device: str
    task: str
    task_version: int
    target: str | None

    def open(self) -> SceneEnv:
        manifest = Manifest.model_validate_json(self.manifest_json)
        scene = replace(load_scene(self.folder, self.device), manifest=manifest)
        return make_env(scene, self.task, self.target)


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


def play(env: SceneEnv, driver: Driver, trial: Trial) -> Episode:
    env.reset(seed=trial.seed)
    actions = []
    try:
        for action in driver.actions(env, trial.seed):
            actions.append(action)
            *_, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
    except Exception as error:
        error.add_note(
            f"Policy {trial.policy!r}, episode {trial.number} (seed {trial.seed}) in {trial.scene}."
        )
        raise
    return Episode(trial, info["is_success"], info["progress"], np.array(actions))
