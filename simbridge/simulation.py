"""The episodes of a task: physics, rewards and ends. It holds no splats, so a worker can run it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import gymnasium
import numpy as np

from reconstruct.errors import InputError
from simbridge.arguments import finite_array
from simbridge.physics.actions import ACTION_SIZE
from simbridge.sensors.observer import Observer, visual
from simbridge.sensors.snapshots import Snapshot
from simbridge.tasks.expert import Expert
from simbridge.tasks.task import HOLD_STEPS, Start, Task

Observation = dict[str, np.ndarray]

# Gives the named camera observations of a moment, wherever they are drawn.
Look = Callable[[Sequence[str], Snapshot], Observation]


class Simulation(gymnasium.Env[Observation, np.ndarray]):
    def __init__(self, task: Task, look: Look, observations: Iterable[str] = ()) -> None:
        self.task, self.world, self.observer = task, task.world, Observer(task)
        self.target = None if task.target is None else task.target.name
        self.observations = self.observer.checked(observations)
        self.action_space = gymnasium.spaces.Box(-1, 1, (ACTION_SIZE,), np.float32)
        spaces = gymnasium.spaces.Dict({name: self.observer.spaces[name] for name in self.observations})
        self.observation_space = cast(gymnasium.Space[Observation], spaces)
        self._look = look
        self._start: Start | None = None
        self._steps = self._held = 0
        self._progress = 0.0

    @property
    def start(self) -> Start:
        if self._start is None:
            raise gymnasium.error.ResetNeeded("There is no episode yet. Call reset() first.")
        return self._start

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._start = self.task.begin(self.np_random)
        self._steps = self._held = 0
        self._progress = 0.0
        return self.observe(self.observations), self._info()

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        outcome = self.advance(action)
        return self.observe(self.observations), *outcome

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        """`step` without the observation."""
        start = self.start
        action = finite_array("The action", action)
        if action.shape != (ACTION_SIZE,):
            raise InputError(f"The action has shape {action.shape}. Give {ACTION_SIZE} values in [-1, 1].")
        self.world.act(action)
        self._steps += 1
        self._held = self._held + 1 if self.task.achieved(start) else 0
        before, self._progress = self._progress, float(np.clip(self.task.progress(start), 0, 1))
        info = self._info()
        reward = self._progress - before + info["is_success"]
        terminated = info["is_success"] or self.task.lost(start)
        truncated = not terminated and self._steps >= self.task.horizon
        return reward, terminated, truncated, info

    def observe(self, names: Iterable[str]) -> Observation:
        """Any observations of this moment, whether or not the environment was made with them."""
        names = tuple(names)
        found = self.observer.read(names, self.start)
        if drawn := visual(names):
            found |= self._look(drawn, self.snapshot())
        return {name: found[name] for name in names}

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self.world, self.start.goal)

    def expert(self) -> Expert:
        """The task's scripted policy for the episode that has just been reset. It reads `state`."""
        return self.task.expert(self.start)

    def close(self) -> None:
        self.world.close()

    def _info(self) -> dict[str, Any]:
        return {
            "is_success": self._held >= HOLD_STEPS,
            "progress": self._progress,
            "instruction": self.task.instruction,
        }
