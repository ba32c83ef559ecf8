"""Set a task up in a scene once, and sample the initial states of its episodes by rejection sampling."""

import logging
import pickle
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from reconstruct.core.errors import InputError
from reconstruct.scene.mass_properties import get_mass_range
from simbridge.core.poses import apply_pose_delta
from simbridge.randomization.domain_params import DomainParams
from simbridge.sim import clearance
from simbridge.sim.layout_randomization import add_distractors, perturb_layout
from simbridge.sim.world import World
from simbridge.tasks.episode import TaskEpisode
from simbridge.tasks.isolation import pickle_class
from simbridge.tasks.target import Target
from simbridge.tasks.task import InitialState, Task, TaskContext, make_infeasible_error

logger = logging.getLogger(__name__)

# The spread of each attempt: how far the target may start from where it was scanned. It grows until one
# succeeds, so objects in clutter move farther. The last attempts leave the target where it is.
TARGET_SPREADS_M = np.concatenate([np.full(20, 0.06), np.linspace(0.06, 0.4, 580), np.zeros(40)])
MAX_SEARCHES = 4  # An episode makes this many passes through all the spreads.
MAX_ARM_POSES = 100  # An episode then tries this many arm poses with a layout that is known to be feasible.
GIVEN_STATE_STRIDE = 20  # A given state leaves less to vary, so only one in this many spreads is tried.

# The initial tool pose varies this much about the ready pose: x, y and z in meters, then a rotation vector.
TOOL_POSE_NOISE = np.array([0.04, 0.04, 0.02, 0.0, 0.0, 0.2])

SETTLE_TIME_S = 0.25
MAX_REASONS_SHOWN = 3


@dataclass(frozen=True)
class GivenState:
    """The parts of an initial state that the caller fixes. The rest is sampled."""

    joints: np.ndarray | None = None
    object_poses: Mapping[int, np.ndarray] = field(default_factory=dict)  # By the object's index.

    def __bool__(self) -> bool:
        return self.joints is not None or bool(self.object_poses)


@dataclass(frozen=True)
class FeasibleState:
    """A known feasible initial state, with the RNG state and placement radius (`spread`) that produced it."""

    start: InitialState
    rng: Generator  # The generator's state before the layout was sampled.
    spread: float


@dataclass(frozen=True, eq=False)
class TaskSetup:
    """A task, its target, and the results of the slow searches. It refers to no world, and can be pickled."""

    task_class: type[Task]
    target: str | None
    destination: str | None
    plan: Any = field(repr=False)
    ready_joints: np.ndarray = field(repr=False)
    feasible: FeasibleState = field(repr=False)

    def bind(self, world: World) -> TaskContext:
        """Return this task's context in a newly built world of the same scene."""
        names = [entry.name for entry in world.manifest.objects]
        target = None if self.target is None else Target(world, names.index(self.target))
        return TaskContext(self.task_class, world, target, self.plan)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the class by value if another process cannot import it, as from a script or a notebook."""
        return vars(self) | {"task_class": pickle_class(self.task_class)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, task_class=pickle.loads(state["task_class"]))


def set_up_task(
    task: type[Task], world: World, target: int | None, destination: str | None = None
) -> TaskSetup:
    """Check that a task is feasible in a world, and do the planning that its episodes share.

    Args:
        task: The task's class.
        world: The world to search in. The task may lower an assumed mass in its manifest.
        target: The index of an object. With None the most suitable one is chosen, if the task needs one.
        destination: Where the target is to go, for a task that takes one.

    Raises:
        InputError: The task is not feasible.
    """
    if destination is not None and not task.takes_destination:
        raise InputError(f"The task {task.name!r} takes no destination. pick_place and stack do.")
    if target is None and task.needs_target:
        return _choose_target(task, world, destination)
    context = TaskContext(task, world, None if target is None else Target(world, target))
    if context.target is not None and task.needs_target and context.target.entry.anchored:
        raise make_infeasible_error(task.name, context.target, "it is anchored")
    ready = clearance.find_ready_joints(world)
    if ready is None:
        raise InputError(f"The robot has no room to move in {world.folder}. Move it with `simbridge edit`.")
    context = replace(context, plan=task.plan_for_scene(context, destination))
    feasible = _InitialStateSampler(context, ready).find_feasible_state()
    name = None if context.target is None else context.target.name
    return TaskSetup(task, name, task.name_destination(context), context.plan, ready, feasible)


def start_episode(
    setup: TaskSetup, context: TaskContext, rng: Generator, conditions: DomainParams, given: GivenState
) -> TaskEpisode:
    """Put the world in an initial state that depends only on `rng`, `conditions` and `given`."""
    world = context.world
    target_index = None if context.target is None else context.target.index
    world.rebuild(conditions)
    perturb_layout(world, excluded=target_index)
    for index, pose in given.object_poses.items():
        world.place_object(index, pose)
    sampler = _InitialStateSampler(context, setup.ready_joints)
    episode = sampler.complete(given, rng, setup.feasible) if given else sampler.sample(rng, setup.feasible)
    start = episode.start
    add_distractors(world, [start.scene_from_approach[:3, 3], start.goal])
    if not given:  # A given state is kept exactly, and its objects stay awake so that they can fall.
        for _ in range(world.control.count_steps(SETTLE_TIME_S)):
            world.advance(world.robot.make_targets(start.joints, world.robot.model.gripper.max_opening))
        world.put_objects_to_sleep(excluded=target_index)
    world.start_motors()
    return episode


def _choose_target(task: type[Task], world: World, destination: str | None) -> TaskSetup:
    stored = world.manifest
    if not stored.objects:
        raise InputError(f"{world.folder} has no movable object to {task.name}. The task `reach` needs none.")
    # Objects that are certainly too heavy are tried last. An assumed mass alone never rules one out.
    payload = world.robot.model.payload
    ranks = [(get_mass_range(entry.mass)[0] > payload, task.rank_target(entry)) for entry in stored.objects]
    reasons = []
    for index in sorted(range(len(ranks)), key=ranks.__getitem__):
        try:
            setup = set_up_task(task, world, index, destination)
        except InputError as error:
            reasons.append(str(error))
            world.manifest = stored  # The failed attempt may have lowered its target's mass.
            world.rebuild()
        else:
            instruction = task.format_instruction(setup.bind(world))
            logger.info("No target was named, so the task in %s is to %s.", world.folder.name, instruction)
            return setup
    shown = "\n  ".join(list(dict.fromkeys(reasons))[:MAX_REASONS_SHOWN])
    raise InputError(f"No object in {world.folder} suits the task {task.name!r}.\n  {shown}")


class _InitialStateSampler:
    """A rejection sampler of initial states. It leaves the world in the state that it returns."""

    def __init__(self, context: TaskContext, ready_joints: np.ndarray) -> None:
        self._context, self._ready_joints = context, ready_joints
        self._world, self._task, self._target = context.world, context.task, context.target
        self._spreads = TARGET_SPREADS_M * context.world.robot.model.reach_scale

    def find_feasible_state(self) -> FeasibleState:
        rng = np.random.default_rng(0)
        for spread in self._spreads.tolist():
            joints = self._sample_joints(rng)
            layout_rng = deepcopy(rng)
            if episode := self._attempt(rng, joints, spread):
                return FeasibleState(episode.start, layout_rng, spread)
        raise self._explain_infeasibility()

    def sample(self, rng: Generator, feasible: FeasibleState) -> TaskEpisode:
        """Sample an episode by rejection, and fall back to the known `feasible` layout if none is found."""
        for spread in self._spreads.tolist() * MAX_SEARCHES:
            if episode := self._attempt(rng, self._sample_joints(rng), spread):
                return episode
        # Feasible layouts are very rare here, so use the known one with an arm pose from this seed.
        for _ in range(MAX_ARM_POSES):
            if episode := self._attempt(deepcopy(feasible.rng), self._sample_joints(rng), feasible.spread):
                return episode
        # The domain parameters rule out every layout. They alone then make this episode distinct.
        layout_rng = deepcopy(feasible.rng)
        episode = self._begin_episode(feasible.start, layout_rng)
        episode.draw_goal(layout_rng)  # The goal is fixed, but the task may rely on what `goal` records.
        episode.start = feasible.start
        return episode

    def complete(self, given: GivenState, rng: Generator, feasible: FeasibleState) -> TaskEpisode:
        """Return an episode that starts in the state `given`, feasible or not. Unset parts are sampled."""
        pose = None if self._target is None else given.object_poses.get(self._target.index)
        for start in self._propose_from(given.joints, pose, rng, feasible):
            episode = self._begin_episode(start, rng)
            if episode.draw_goal(rng):
                return episode
        raise InputError(
            f"The method `goal` of {self._task.name} accepts no start in the given state. "
            "Give other joint_positions or object_poses."
        )

    def _propose_from(
        self, joints: np.ndarray | None, pose: np.ndarray | None, rng: Generator, feasible: FeasibleState
    ) -> Iterator[InitialState]:
        """Yield feasible initial states with these joints and target pose, then one unchecked fallback."""
        for spread in self._spreads[::GIVEN_STATE_STRIDE].tolist():
            initial_joints = self._sample_joints(rng) if joints is None else joints
            if start := self._propose(rng, initial_joints, spread, pose):
                yield start
        logger.warning("No free path to success was found from the given state, so the expert may fail.")
        start = self.sample(rng, feasible).start
        if pose is not None:
            start = self._task.move_initial_state(self._context, start, pose)
        yield start if joints is None else replace(start, joints=joints)

    def _attempt(self, rng: Generator, joints: np.ndarray, spread: float) -> TaskEpisode | None:
        start = self._propose(rng, joints, spread)
        if start is None:
            return None
        episode = self._begin_episode(start, rng)
        return episode if episode.draw_goal(rng) and not episode.success() else None

    def _propose(
        self, rng: Generator, joints: np.ndarray, spread: float, pose: np.ndarray | None = None
    ) -> InitialState | None:
        """Place the target at `pose`, or else at random, and let the task complete the initial state."""
        if self._target is not None:
            if pose is None:
                pose = self._target.place_at_random(rng, spread)
            elif clearance.is_within_reach(self._world, self._target.center_at(pose)):
                self._world.place_object(self._target.index, pose)
            else:
                return None
            if pose is None:
                return None
        return self._task.propose_initial_state(self._context, rng, joints, pose, spread)

    def _begin_episode(self, start: InitialState, rng: Generator) -> TaskEpisode:
        if self._target is not None:
            self._world.place_object(self._target.index, start.scene_from_target)
        self._world.robot.teleport(start.joints, self._world.robot.model.gripper.max_opening)
        return TaskEpisode(self._context, start, rng)

    def _sample_joints(self, rng: Generator) -> np.ndarray:
        arm = self._world.robot
        ready = arm.kinematics.forward(self._ready_joints)[0]
        tool = apply_pose_delta(ready, rng.uniform(-TOOL_POSE_NOISE, TOOL_POSE_NOISE) * arm.model.reach_scale)
        return arm.kinematics.inverse(tool, self._ready_joints)[0]

    def _explain_infeasibility(self) -> InputError:
        arm, reason = self._world.robot, f"no start has {self._task.start_requirement}"
        if self._target is None:
            return InputError(f"Cannot {self._task.name} in {self._world.folder}: {reason}.")
        center = self._target.center_at(self._target.scanned_pose)
        if not clearance.is_within_reach(self._world, center):
            distance = np.linalg.norm((center - arm.scene_from_base[:3, 3])[:2])
            near, far = arm.model.reach
            reason = f"it is {distance:.2f} m from the robot, which works between {near:.2g} and {far:.2g} m"
        return make_infeasible_error(self._task.name, self._target, reason)
