"""A task in a scene, as a Gymnasium environment."""

from collections.abc import Iterable
from typing import Any, cast

import gymnasium
import numpy as np

from reconstruct.errors import InputError, unknown_name
from simbridge.arguments import finite_array
from simbridge.physics.actions import ACTION_SIZE, CONTROL_RATE
from simbridge.physics.world import World
from simbridge.placement import furnish
from simbridge.scene import Scene, SceneLike, as_scene
from simbridge.sensors.framing import resized
from simbridge.sensors.observer import Observer
from simbridge.tasks.catalog import make_task, task_class
from simbridge.tasks.expert import Expert
from simbridge.tasks.task import HOLD_STEPS, Start

Observation = dict[str, np.ndarray]

RENDER_SIZE = 480


class SceneEnv(gymnasium.Env[Observation, np.ndarray]):
    """`docs/simulation.md` describes the observations, the actions and the tasks."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": CONTROL_RATE}  # noqa: RUF012

    def __init__(
        self,
        scene: Scene,
        task: str,
        target: str | None,
        observations: Iterable[str],
        render_mode: str | None,
    ) -> None:
        kind = task_class(task)
        index = None if target is None else scene.object_index(target)
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise unknown_name("render mode", str(render_mode), self.metadata["render_modes"])
        manifest = furnish(scene)
        assert manifest.robot is not None
        self.render_mode = render_mode
        self.world = World(scene.folder, manifest, manifest.robot)
        try:
            self.task = make_task(kind, self.world, index)
            self.observer = Observer(scene, self.task)
            self._observations = self.observer.checked(observations)
        except InputError:
            self.world.close()
            raise
        self.target = None if self.task.target is None else self.task.target.name
        self.action_space = gymnasium.spaces.Box(-1, 1, (ACTION_SIZE,), np.float32)
        spaces = gymnasium.spaces.Dict({name: self.observer.spaces[name] for name in self._observations})
        self.observation_space = cast(gymnasium.Space[Observation], spaces)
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
        self.observer.forget()
        return self.observe(self._observations), self._info()

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        start = self.start
        action = finite_array("The action", action)
        if action.shape != (ACTION_SIZE,):
            raise InputError(f"The action has shape {action.shape}. Give {ACTION_SIZE} values in [-1, 1].")
        self.world.act(action)
        self.observer.forget()
        self._steps += 1
        self._held = self._held + 1 if self.task.achieved(start) else 0
        before, self._progress = self._progress, float(np.clip(self.task.progress(start), 0, 1))
        info = self._info()
        reward = self._progress - before + info["is_success"]
        terminated = info["is_success"] or self.task.lost(start)
        truncated = not terminated and self._steps >= self.task.horizon
        return self.observe(self._observations), reward, terminated, truncated, info

    def observe(self, names: Iterable[str]) -> Observation:
        """Any observations of this moment, whether or not the environment was made with them."""
        return self.observer.read(names, self.start)

    def expert(self) -> Expert:
        """The task's scripted policy for the episode that has just been reset. It reads `state`."""
        return self.task.expert(self.start)

    def render(self) -> Any:
        """What the first camera sees, enlarged: a uint8 image, or None without a render mode."""
        if self.render_mode is None:
            return None
        return self.observer.rig.draw(
            resized(self.world.manifest.cameras[0], RENDER_SIZE), self.start.goal
        ).rgb

    def close(self) -> None:
        self.world.close()

    def _info(self) -> dict[str, Any]:
        return {
            "is_success": self._held >= HOLD_STEPS,
            "progress": self._progress,
            "instruction": self.task.instruction,
        }


def make_env(
    scene: SceneLike,
    task: str,
    target: str | None = None,
    *,
    observations: Iterable[str] = (),
    render_mode: str | None = None,
) -> SceneEnv:
    """An environment in which a robot does `task` ("reach", "push" or "lift") in a scene or scene folder.

    With no `target`, a suitable object is chosen. `observations` names what is wanted beyond the robot's own
    state: "rgb_fixed", "depth_wrist", "points", "state" and so on.
    """
    return SceneEnv(as_scene(scene), task, target, observations, render_mode)
