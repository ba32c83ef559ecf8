"""A user's own task: the small class that they write, and how it becomes one of ours."""

import re
from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from reconstruct.core.errors import InputError, unknown_name
from reconstruct.core.transforms import rigid
from simbridge.core.arguments import finite_array, rigid_transform, whole_number
from simbridge.rendering.markers import BALL_RADIUS, Ball, Marker
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.tasks import task as built_in
from simbridge.tasks.expert import Expert, Move, Situation
from simbridge.tasks.isolation import IsolatedInstance
from simbridge.tasks.task import Start

ROBOT, TARGET = "robot", "target"
DEFAULT_TRAINING_S = 10.0  # The horizon in `train` of a task that does not set `seconds`.


@dataclass(frozen=True)
class Moment:
    """What a task's rules may look at. Poses are 4x4 and points are (3,), all in the scene frame."""

    tool: np.ndarray
    target: np.ndarray
    target_at_start: np.ndarray
    goal: np.ndarray
    gripper: float  # From 0 when open to 1 when closed.
    _task: built_in.Task = field(repr=False)

    def pose(self, name: str) -> np.ndarray:
        """Of an object or a fixture."""
        return self._task.world.scene_from_body(self._body(name))

    def touching(self, one: str, other: str) -> bool:
        """Each is an object, a fixture, a support, "robot" or "target"."""
        return self._task.world.touch(self._body(one), self._body(other))

    def _body(self, name: str) -> int:
        world, target = self._task.world, self._task.target
        bodies = {ROBOT: world.arm.body} | ({} if target is None else {TARGET: target.body})
        bodies |= {
            entry.name: body for entry, body in zip(world.manifest.supports, world.statics, strict=False)
        }
        bodies |= world.bodies_by_name()
        if name not in bodies:
            raise unknown_name("body", str(name), bodies)
        return bodies[name]


class Task(ABC):
    """The base of a task of your own. Only `success` is needed.

    Each episode has a new instance and its own copy of the variables that the class uses, so a task may
    remember what has happened in it.
    """

    name: ClassVar[str] = ""  # By default the class's, in snake case.
    instruction: ClassVar[str] = ""  # `{target}` stands for the target's name.
    seconds: ClassVar[float] = 30.0
    version: ClassVar[int] = 1
    needs_target: ClassVar[bool] = True

    @abstractmethod
    def success(self, now: Moment) -> bool:
        """It must hold for half a second."""

    def progress(self, now: Moment) -> float:
        """From 0 to 1. The reward is its gain."""
        return float(bool(self.success(now)))

    def goal(self, now: Moment, rng: np.random.Generator) -> ArrayLike | None:
        """Draw this episode's goal, which cameras see as a green ball. None asks for another start."""
        return now.target[:3, 3]

    def expert(self, now: Moment) -> tuple[ArrayLike, float]:
        """Where the tool should go, as a point or a pose, and how far the gripper should close."""
        raise InputError(f"The task {type(self).__name__} has no expert. Give it a method `expert`.")


@dataclass(frozen=True)
class _OwnStart(Start):
    rules: IsolatedInstance[Task]  # The instance that drew this start's goal, and judges its episode.


class _Adapter(built_in.Task):
    own: ClassVar[type[Task]]
    room_needed = "the target in reach, a goal, and success not yet met"

    @property
    def instruction(self) -> str:
        words = self.own.instruction or self.name.replace("_", " ")
        return words.replace("{target}", "" if self.target is None else self.target.name)

    def marker(self) -> Marker | None:
        return None if self.own.goal is Task.goal else Ball(BALL_RADIUS)

    def propose(self, rng: np.random.Generator, joints: np.ndarray, spread: float) -> Start | None:
        arm = self.world.arm
        arm.teleport(joints, arm.model.gripper.max_opening)
        pose = arm.scene_from_tool() if self.target is None else self.target.scatter(rng, spread)
        if pose is None or not clearance.arm_is_clear(self.world, clearance.obstacles(self.world)):
            return None
        start = Start(joints, pose, pose[:3, 3], pose, arm.model.gripper.max_opening)
        rules, goal = self._draw_goal(start, rng)
        if goal is None:
            return None
        goal = finite_array(f"The goal of {self.name}", goal)
        if goal.shape != (3,):
            raise InputError(f"The goal of {self.name} has shape {goal.shape}. Return x, y and z.")
        scene_from_target = rigid(None, goal) if self.target is None else pose
        start = _OwnStart(joints, scene_from_target, goal, pose, start.opening, rules)
        return None if self.achieved(start) else start

    def achieved(self, start: Start) -> bool:
        with cast(_OwnStart, start).rules.use() as own:
            return bool(own.success(self._now(start)))

    def progress(self, start: Start) -> float:
        with cast(_OwnStart, start).rules.use() as own:
            return float(finite_array(f"The progress of {self.name}", own.progress(self._now(start))))

    def expert(self, start: Start) -> Expert:
        return _OwnExpert(self.world, self, cast(_OwnStart, start))

    def _draw_goal(
        self, start: Start, rng: np.random.Generator
    ) -> tuple[IsolatedInstance[Task], ArrayLike | None]:
        rules = IsolatedInstance(self.own, seed=int(deepcopy(rng).integers(2**63)))
        with rules.use() as own:
            return rules, own.goal(self._now(start), rng)

    def _store_start(self, start: Start) -> Start:
        return Start(**{each.name: getattr(start, each.name) for each in fields(Start)})

    def _restore_start(self, start: Start, rng: np.random.Generator) -> Start:
        # The rules may rely on what `goal` notes, so it is called although the goal is settled.
        return _OwnStart(**vars(start), rules=self._draw_goal(start, rng)[0])

    def _now(self, start: Start) -> Moment:
        arm = self.world.arm
        poses = arm.scene_from_tool(), self.scene_from_target(start), start.scene_from_target.copy()
        return Moment(*poses, start.goal.copy(), arm.model.gripper.closure(arm.opening()), self)


class _OwnExpert(Expert):
    def __init__(self, world: World, task: built_in.Task, start: _OwnStart) -> None:
        super().__init__(world)
        self._task, self._start = task, start
        self._rotation = world.arm.scene_from_tool()[:3, :3]

    def decide(self, now: Situation) -> Move:
        poses = now.tool, now.target, self._start.scene_from_target.copy()
        with self._start.rules.use() as own:
            answer: Any = own.expert(Moment(*poses, now.goal, self.gripper.closure(now.opening), self._task))
        what = f"What the expert of {self._task.name} returns"
        if not isinstance(answer, tuple | list) or len(answer) != 2 or not isinstance(answer[1], Real):
            raise InputError(
                f"{what} is {answer!r:.60}. Return a point or a pose, and a closure from 0 to 1."
            )
        place = finite_array(what, answer[0])
        pose = rigid(self._rotation, place) if place.shape == (3,) else rigid_transform(what, place)
        return Move(pose, (1 - float(np.clip(float(answer[1]), 0, 1))) * self.gripper.max_opening)


def adapted(own: type[Task]) -> type[built_in.Task]:
    label = own.__name__
    if own.__abstractmethods__:
        raise InputError(f"The task {label} has no rule for success. Give it a method success(self, now).")
    seconds = built_in.check_horizon(f"{label}.seconds", own.seconds)
    attributes = {
        "own": own,
        "name": str(own.name) or re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", label).lower(),
        "version": whole_number(f"{label}.version", own.version, at_least=1),
        "seconds": seconds,
        "training_seconds": DEFAULT_TRAINING_S if own.seconds is Task.seconds else seconds,
        "needs_target": bool(own.needs_target),
    }
    return type(label, (_Adapter,), attributes)
