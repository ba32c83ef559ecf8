"""One episode of a task: its initial state, and the instance of the task that judges it."""

from copy import deepcopy
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose
from simbridge.core.arguments import check_finite_array, check_rigid_transform
from simbridge.tasks.expert import Expert, ExpertObservation, ToolCommand
from simbridge.tasks.isolation import IsolatedInstance
from simbridge.tasks.task import InitialState, TaskContext, TaskState

MAX_FALL_M = 0.15  # A target that has fallen farther is off its support.


class TaskEpisode:
    """All that a task changes or remembers during one episode.

    Args:
        context: The task and its world, which must be in the initial state.
        start: That initial state.
        rng: Seeds the task's own random generators, and is not advanced.
    """

    def __init__(self, context: TaskContext, start: InitialState, rng: np.random.Generator) -> None:
        self.context, self.start = context, start
        self._task = IsolatedInstance(context.task, seed=int(deepcopy(rng).integers(2**63)))
        self._task.instance.on_episode_start(context)

    def draw_goal(self, rng: np.random.Generator) -> bool:
        """Let the task choose the goal, and return whether it accepted this initial state."""
        with self._task.use() as task:
            drawn = task.goal(self._read_moment(), rng)
        if drawn is None:
            return False
        what = f"The goal of {self.context.task.name}"
        goal = check_finite_array(what, drawn)
        if goal.shape != (3,):
            raise InputError(f"{what} has shape {goal.shape}. Return x, y and z.")
        pose = make_pose(translation=goal) if self.context.target is None else self.start.scene_from_target
        self.start = replace(self.start, goal=goal, scene_from_target=pose)
        return True

    def on_physics_step(self) -> None:
        self._task.instance.on_physics_step(self.start)

    def success(self) -> bool:
        """Return whether the success rule is met at this moment."""
        with self._task.use() as task:
            return bool(task.success(self._read_moment()))

    def progress(self) -> float:
        """Return 0 at the start and 1 at the goal, or a negative value where things have got worse."""
        with self._task.use() as task:
            progress = task.progress(self._read_moment())
        return float(check_finite_array(f"The progress of {self.context.task.name}", progress))

    def find_shortcut(self) -> str:
        """Say why the goal state does not count, or return an empty string."""
        return self._task.instance.explain_shortcut(self._read_moment())

    def is_target_lost(self) -> bool:
        """Return whether the target has fallen off its support, which ends the episode."""
        return bool(self.scene_from_target()[2, 3] < self.start.scene_from_target[2, 3] - MAX_FALL_M)

    def scene_from_target(self) -> np.ndarray:
        """Return the target's present pose, or the goal's if there is no target."""
        target = self.context.target
        return make_pose(translation=self.start.goal) if target is None else target.pose()

    def make_expert(self) -> Expert:
        """Return the task's scripted policy for this episode."""
        return self._task.instance.make_scripted_expert(self.context, self.start) or _WaypointExpert(self)

    def ask_expert(self, seen: ExpertObservation, gripper: float) -> Any:
        """Return what the task's `expert` method answers to a perceived state, without checking it."""
        now = replace(
            self._read_moment(), tool=seen.tool, target=seen.target, goal=seen.goal, gripper=gripper
        )
        with self._task.use() as task:
            return task.expert(now)

    def _read_moment(self) -> TaskState:
        arm = self.context.world.robot
        return TaskState(
            tool=arm.scene_from_tool(),
            target=self.scene_from_target(),
            target_at_start=self.start.scene_from_target.copy(),
            goal=self.start.goal.copy(),
            gripper=arm.model.gripper.closure(arm.opening()),
            context=self.context,
            start=self.start,
        )


class _WaypointExpert(Expert):
    """Moves toward the point or pose that `Task.expert` returns."""

    def __init__(self, episode: TaskEpisode) -> None:
        super().__init__(episode.context.world)
        self._episode = episode
        self._rotation = episode.context.world.robot.scene_from_tool()[:3, :3]

    def decide(self, now: ExpertObservation) -> ToolCommand:
        answer = self._episode.ask_expert(now, self.gripper.closure(now.opening))
        what = f"What the expert of {self._episode.context.task.name} returns"
        if not isinstance(answer, tuple | list) or len(answer) != 2 or not isinstance(answer[1], Real):
            raise InputError(
                f"{what} is {answer!r:.60}. Return a point or a pose, and a closure from 0 to 1."
            )
        place = check_finite_array(what, answer[0])
        pose = make_pose(self._rotation, place) if place.shape == (3,) else check_rigid_transform(what, place)
        return ToolCommand(pose, (1 - float(np.clip(float(answer[1]), 0, 1))) * self.gripper.max_opening)
