"""What every task has: seeded starts, a rule for success, a measure of progress, and an expert."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import rigid
from reconstruct.scene.manifest import SceneObject
from simbridge.core.poses import displaced
from simbridge.randomization.domain_params import Conditions
from simbridge.rendering.markers import Marker
from simbridge.sim import clearance
from simbridge.sim import layout_randomization as layout
from simbridge.sim.world import World
from simbridge.tasks.expert import Expert
from simbridge.tasks.target import Target

HOLD_SECONDS = 0.5  # For which success must last.
MAX_HORIZON_S = 3600.0

# How far from where it was scanned the target may start, for each attempt in turn. The range grows until a
# start is found, so objects in clutter move farther. The last attempts leave the target where it is.
SPREADS = np.concatenate([np.full(20, 0.06), np.linspace(0.06, 0.4, 580), np.zeros(40)])
MAX_SEARCHES = 4  # Through all the spreads, for one episode.
MAX_ARM_POSES = 100  # That are tried with a layout which is known to be free.

# How far the tool's start varies about its ready pose: x, y, z, and the rotation vector.
TOOL_SCATTER = np.array([0.04, 0.04, 0.02, 0.0, 0.0, 0.2])

SETTLE_SECONDS = 0.25
FALLEN = 0.15


@dataclass(frozen=True)
class Start:
    """How an episode begins. It comes with one way to succeed, which the arm can follow without collision."""

    joints: np.ndarray
    scene_from_target: np.ndarray  # The goal's pose where the task has no target.
    goal: np.ndarray  # (3,), in the scene frame
    scene_from_approach: np.ndarray  # Where the tool begins its work.
    opening: float  # Of the gripper, as it approaches.


@dataclass(frozen=True)
class _Draw:
    """What makes `Task.propose` draw the same layout again."""

    rng_state: Mapping[str, Any]
    spread: float

    def make_rng(self) -> np.random.Generator:
        rng = np.random.default_rng(0)
        rng.bit_generator.state = self.rng_state
        return rng


class Task(ABC):
    name: ClassVar[str]
    version: ClassVar[int]  # Changes whenever the rule for success, the starts or the horizon do.
    seconds: ClassVar[float]  # The default horizon, which is as long as real evaluations allow.
    training_seconds: ClassVar[float]  # A shorter one for `train`, in which the expert has time to spare.
    needs_target: ClassVar[bool] = True
    takes_destination: ClassVar[bool] = False
    grasps: ClassVar[bool] = True  # If not, it can be done with the fingers at the start's opening.
    turns: ClassVar[bool] = True  # If not, it can be done without turning the tool.
    room_needed: ClassVar[str]  # Completes "no start was found with ...".

    def __init__(self, world: World, target: Target | None, destination: str | None = None) -> None:
        """Refuses a target on which the task cannot be done."""
        self.destination = destination
        self.horizon = float(self.seconds)  # The time limit of an episode, in seconds.
        self.world = world
        self.target = target
        ready = clearance.ready_joints(world)
        if ready is None:
            raise InputError(
                f"The robot has no room to move in {world.folder}. Move it with `simbridge edit`."
            )
        self._ready = ready
        self.check()
        found = self._search(np.random.default_rng(0))
        if found is None:
            raise self._no_start()
        self._proven, self._proven_draw = self._store_start(found[0]), found[1]

    @staticmethod
    def awkwardness(entry: SceneObject) -> float:
        """Orders the objects when no target is named. The first that the task accepts is taken."""
        return 0.0

    def check(self) -> None:  # noqa: B027
        """Refuse a target for a reason that no choice of start would mend."""

    @property
    @abstractmethod
    def instruction(self) -> str: ...

    @abstractmethod
    def propose(self, rng: np.random.Generator, joints: np.ndarray, spread: float) -> Start | None:
        """One random start with the arm at `joints`, or None if what was drawn cannot be done."""

    @abstractmethod
    def achieved(self, start: Start) -> bool:
        """Whether the rule for success is met at this moment."""

    @abstractmethod
    def progress(self, start: Start) -> float:
        """From 0 at the start to 1 at the goal, in stages. It is negative where things have got worse."""

    @abstractmethod
    def expert(self, start: Start) -> Expert: ...

    def watch(self, start: Start) -> None:  # noqa: B027
        """Record what the rule for success needs to know of the past. Called after each step of physics."""

    def shortcut(self, start: Start) -> str:
        """Say why the goal state does not count, if it has been reached in a way that the task rules out."""
        return ""

    def marker(self) -> Marker | None:
        """What shows cameras the goal."""
        return None

    def begin(self, rng: np.random.Generator, conditions: Conditions) -> Start:
        """Set the world up for an episode that depends on `rng` and `conditions` alone."""
        world, index = self.world, None if self.target is None else self.target.index
        world.rebuild(conditions)
        layout.bump(world, but=index)
        start = self._find_start(rng)
        if self.target is not None:
            world.place_object(self.target.index, start.scene_from_target)
        opening = world.arm.model.gripper.max_opening
        world.arm.teleport(start.joints, opening)
        layout.strew(world, [start.scene_from_approach[:3, 3], start.goal])
        for _ in range(world.control.steps(SETTLE_SECONDS)):
            world.advance(start.joints, opening)
        world.let_sleep(but=index)
        world.start_motors()
        return start

    def scene_from_target(self, start: Start) -> np.ndarray:
        return rigid(translation=start.goal) if self.target is None else self.target.pose()

    def first_tool(self, start: Start) -> np.ndarray:
        """The tool's pose at the start, in the scene frame."""
        return self.world.arm.tool_at(start.joints)

    def lost(self, start: Start) -> bool:
        """Whether the target has fallen off its support, which ends the episode."""
        return bool(self.scene_from_target(start)[2, 3] < start.scene_from_target[2, 3] - FALLEN)

    def _find_start(self, rng: np.random.Generator) -> Start:
        """Draw a start. Seeds must not share one, which a rate would count as independent evidence."""
        for _ in range(MAX_SEARCHES):
            if found := self._search(rng):
                return found[0]
        # Free layouts are very rare. The one that is known is taken, with a pose of the arm from this seed.
        draw = self._proven_draw
        for _ in range(MAX_ARM_POSES):
            if start := self.propose(draw.make_rng(), self._draw_joints(rng), draw.spread):
                return start
        # This episode's conditions rule out every layout, and so set it apart from the others themselves.
        if self.target is not None:
            self.world.place_object(self.target.index, self._proven.scene_from_target)
        self.world.arm.teleport(self._proven.joints, self.world.arm.model.gripper.max_opening)
        return self._restore_start(self._proven, draw.make_rng())

    def _search(self, rng: np.random.Generator) -> tuple[Start, _Draw] | None:
        for spread in SPREADS * self.world.arm.model.size:
            joints = self._draw_joints(rng)
            draw = _Draw(rng.bit_generator.state, float(spread))
            if start := self.propose(rng, joints, draw.spread):
                return start, draw
        return None

    def _draw_joints(self, rng: np.random.Generator) -> np.ndarray:
        arm = self.world.arm
        ready = arm.kinematics.forward(self._ready)[0]
        tool = displaced(ready, rng.uniform(-TOOL_SCATTER, TOOL_SCATTER) * arm.model.size)
        return arm.kinematics.inverse(tool, self._ready)[0]

    def _store_start(self, start: Start) -> Start:
        """Return what may be kept of a start beyond its episode, and be sent to a worker."""
        return start

    def _restore_start(self, start: Start, rng: np.random.Generator) -> Start:
        """Make a stored start, in which the world has been set up, ready for an episode."""
        return start

    def _no_start(self) -> InputError:
        arm = self.world.arm
        if self.target is None:
            return InputError(f"Cannot {self.name} in {self.world.folder}: no start has {self.room_needed}.")
        center = self.target.center_at(self.target.scanned)
        if not clearance.within_reach(self.world, center):
            distance = np.linalg.norm((center - arm.scene_from_base[:3, 3])[:2])
            near, far = arm.model.reach
            reason = f"it is {distance:.2f} m from the robot, which works between {near:.2g} and {far:.2g} m"
        else:
            reason = f"no start has {self.room_needed}"
        return refusal(self.name, self.target, reason)


class ObjectTask(Task):
    """A task that always has a target."""

    target: Target


def check_horizon(name: str, seconds: object) -> float:
    """Validate an episode's time limit, and return it as a float."""
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) <= MAX_HORIZON_S:
        raise InputError(
            f"{name} is {seconds!r:.60}. Give the horizon in seconds, as a positive number up to "
            f"{MAX_HORIZON_S:,.0f}."
        )
    return float(seconds)


def refusal(verb: str, target: Target, reason: str) -> InputError:
    return InputError(f"Cannot {verb} {target}: {reason}. Choose another target or task.")
