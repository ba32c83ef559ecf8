"""The episodes of a task: physics, rewards and ends. It holds no splats, so a worker can run it."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import gymnasium
import numpy as np

from reconstruct.core.errors import InputError
from simbridge.core.arguments import finite_array, whole_number
from simbridge.envs.observations import Observer, visual
from simbridge.randomization.overrides import ends_in
from simbridge.randomization.ranges import Ranges
from simbridge.rendering.snapshots import Snapshot
from simbridge.robots.control_modes import Control
from simbridge.sim.actions import actions_of
from simbridge.tasks.task import HOLD_SECONDS, Start, Task

logger = logging.getLogger(__name__)

Observation = dict[str, np.ndarray]
Act = Callable[[Mapping[str, np.ndarray]], Any]

# Gives the named camera observations of a moment, wherever they are drawn.
Look = Callable[[Sequence[str], Snapshot], Observation]

LARGEST_IMAGE = 4096
MIN_HOLD_STEPS = 2  # At a low control rate, one step would accept a rule that is met for an instant.
WORST_PROGRESS = -1.0  # That rewards still tell apart.

# An episode is still making progress if its last third beat the best progress before it by this much.
MIN_RECENT_PROGRESS = 0.02


@dataclass(frozen=True)
class Interface:
    """How a policy meets an environment."""

    observations: tuple[str, ...] = ()
    control: Control = field(default_factory=Control)
    image_size: int | None = None  # The longer side. None leaves the cameras' own.

    def __post_init__(self) -> None:
        if (
            self.image_size is not None
            and whole_number("image_size", self.image_size, at_least=8) > LARGEST_IMAGE
        ):
            raise InputError(f"image_size is {self.image_size}. Give at most {LARGEST_IMAGE} pixels.")


class Simulation(gymnasium.Env[Observation, np.ndarray]):
    def __init__(self, task: Task, look: Look, interface: Interface, ranges: Ranges) -> None:
        self.task, self.world, self.ranges, self._look = task, task.world, ranges, look
        self.target = None if task.target is None else task.target.name
        self._has_warned_of_excess = False
        self.use(interface)

    def use(self, interface: Interface) -> None:
        """From the next episode on."""
        self.observer = Observer(self.task, interface.image_size)
        self.observations = self.observer.checked(interface.observations)
        self.interface = replace(interface, observations=self.observations)
        self.world.control = interface.control
        self.actions = actions_of(self.world.arm.model, self.world.arm.kinematics, interface.control)
        low, high = self.actions.low.astype(np.float32), self.actions.high.astype(np.float32)
        self.action_space = gymnasium.spaces.Box(low, high, dtype=np.float32)
        spaces = gymnasium.spaces.Dict({name: self.observer.spaces[name] for name in self.observations})
        self.observation_space = cast(gymnasium.Space[Observation], spaces)
        self._start: Start | None = None

    @property
    def start(self) -> Start:
        if self._start is None:
            raise gymnasium.error.ResetNeeded("There is no episode yet. Call reset() first.")
        return self._start

    @property
    def horizon(self) -> float:
        """The time limit of an episode, in simulated seconds."""
        return self.task.horizon

    @property
    def timed_out_in_progress(self) -> bool:
        """Whether the horizon ended this episode while it was still getting closer to success."""
        if not self._truncated:
            return False
        earlier = self._progresses[: 1 + 2 * self._steps // 3]
        return self._held > 0 or self._progresses[-1] >= max(earlier) + MIN_RECENT_PROGRESS

    @property
    def conditions(self) -> dict[str, float]:
        """The settings in which this episode differs from the scene as stored."""
        return dict(self.world.conditions.values)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """`options["conditions"]` overrides ranges for this episode alone."""
        ranges = self.ranges
        if options and "conditions" in options:
            ranges = ranges.overridden(ends_in(options["conditions"], ranges, "conditions"))
        super().reset(seed=seed)
        # A stream of their own, so that a seed's start is the same whatever is randomised.
        conditions = ranges.draw(self.np_random.spawn(1)[0])
        self._start = None
        self._start = self.task.begin(self.np_random, conditions)
        self._steps = self._held = 0
        self._progresses = [0.0]  # At the start, and after each step.
        self._truncated = False
        looks_back = conditions.largest("latency_s") + conditions.largest("shutter_s")
        self._earlier: deque[Snapshot] = deque(maxlen=self.world.control.steps(looks_back) * (looks_back > 0))
        return self.observe(self.observations), self._info()

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """One action, or a chunk of them, which is played until it or the episode ends."""
        total, chunk = 0.0, self.checked("The action", action)
        if not self._has_warned_of_excess and (excess := self.actions.explain_excess(chunk)):
            self._has_warned_of_excess = True
            logger.warning("An action is far outside its bounds: %s", excess)
        for row in chunk:
            reward, terminated, truncated, info = self.advance(row)
            total += reward
            if terminated or truncated:
                break
        return self.observe(self.observations), total, terminated, truncated, info

    def checked(self, what: str, action: object) -> np.ndarray:
        """As a chunk."""
        actions, names = finite_array(what, action), self.actions.names
        if actions.ndim not in (1, 2) or actions.shape[-1] != len(names) or actions.size == 0:
            raise InputError(
                f"{what} has shape {actions.shape}. {self.interface.control.space} takes {len(names)} values "
                f"({', '.join(names)}), or a chunk of shape (horizon, {len(names)})."
            )
        return np.atleast_2d(actions)

    def advance(self, action: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        """`step` for one checked action, without the observation."""
        start = self.start
        if self._earlier.maxlen:
            self._earlier.append(self._moment())
        self.world.act(action, partial(self.task.watch, start))
        self._steps += 1
        self._held = self._held + 1 if self.task.achieved(start) else 0
        self._progresses.append(float(np.clip(self.task.progress(start), WORST_PROGRESS, 1)))
        info = self._info()
        reward = self._progresses[-1] - self._progresses[-2] + info["is_success"]
        terminated = info["is_success"] or self.task.lost(start)
        self._truncated = not terminated and self._steps >= self.world.control.steps(self.horizon)
        return reward, terminated, self._truncated, info

    def observe(self, names: Iterable[str]) -> Observation:
        """Any observations of this moment, whether or not the environment was made with them."""
        names = tuple(names)
        found = self.observer.read(names, self.start)
        if drawn := visual(names):
            found |= self._look(drawn, self.snapshot())
        return {name: found[name] for name in names}

    def snapshot(self) -> Snapshot:
        return replace(self._moment(), earlier=tuple(self._earlier))

    def expert(self) -> Act:
        """The task's scripted policy for the episode that has just been reset. It reads `state`."""
        return self.translated(self.task.expert(self.start))

    def translated(self, policy: Act) -> Act:
        """A policy that gives tool deltas, as one for this environment's action space."""
        if self.interface.control.space == "tool_delta":
            return policy
        return lambda seen: self.actions.from_delta(policy(seen), seen["joint_positions"].astype(float))

    def close(self) -> None:
        self.world.close()

    def _moment(self) -> Snapshot:
        return Snapshot.of(self.world, self.start.goal, self._steps, self.interface.image_size)

    def _info(self) -> dict[str, Any]:
        return {
            "is_success": self._held >= max(MIN_HOLD_STEPS, self.world.control.steps(HOLD_SECONDS)),
            "progress": max(0.0, self._progresses[-1]),
            "instruction": self.task.instruction,
        }
