"""What the tasks that pick an object up share: grasps that are known to hold, and a free way to one."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from reconstruct.core.transforms import invert, make_pose
from reconstruct.scene.manifest import PhysicalValue, SceneObject
from reconstruct.scene.mass_properties import with_mass
from reconstruct.scene.supports import make_test_table
from simbridge.core.poses import compute_heading, compute_pose_delta, make_downward_pose, raise_pose
from simbridge.sim import clearance
from simbridge.sim.state import read_privileged_state, read_proprioception
from simbridge.sim.world import World, strip_geometry
from simbridge.tasks.expert import Expert, ExpertObservation, ToolCommand
from simbridge.tasks.grasp_planning import Grasp, find_grasps
from simbridge.tasks.handling import read_contacts
from simbridge.tasks.target import DROP_HEIGHT_M, Target, limit_assumed_mass, list_trial_masses
from simbridge.tasks.task import InitialState, Task, TaskContext, TaskState, make_infeasible_error

HOVER_HEIGHT_M = 0.08
EXPERT_LIFT_HEIGHT_M = 0.08  # A little more than `lift` asks for.
MAX_TOOL_RISE_M = 0.3


def compute_hover_height(world: World) -> float:
    return HOVER_HEIGHT_M * float(np.clip(world.robot.model.reach_scale, 0.65, 1))


class PickExpert(Expert):
    """Comes down a funnel onto the grasp, closes and rises. If the object gets away it tries again."""

    # The tool may be at the grasp when it is no farther aside than the first, and stays at its hover when it
    # is farther than the second. A turn counts by how far it moves a finger.
    ALIGNED, ASIDE, FINGER_LEVER = 0.003, 0.02, 0.04
    DESCENT_SPEED = 0.2
    DEEP_ENOUGH = 0.004
    STRAYED = 0.012
    SLIPPED = 0.04
    STILL = 0.005  # A speed, of the tool or of the fingers.
    PATIENCE = 0.4  # Seconds.
    NARROWED, EMPTY = 0.002, 0.001

    def __init__(self, world: World, target: Target, start: InitialState) -> None:
        super().__init__(world)
        self.misses, self._hover = 0, compute_hover_height(world)
        self._target, self._start = target, start
        self._object_from_grasp = invert(start.scene_from_target) @ start.scene_from_approach
        self._last: ExpertObservation | None = None
        self._closing_at: np.ndarray | None = None
        self._holding, self._stalled = False, 0.0

    def decide(self, now: ExpertObservation) -> ToolCommand:
        last, self._last = self._last or now, now
        on_object = now.target @ self._object_from_grasp
        grasp = make_downward_pose(on_object[:3, 3], compute_heading(on_object[:3, 0]))
        moved = np.linalg.norm(now.tool[:3, 3] - last.tool[:3, 3]) > self.STILL * self.period
        self._stalled = 0.0 if moved else self._stalled + self.period
        between = self.EMPTY < now.opening < self._start.opening - self.NARROWED
        between &= bool(np.linalg.norm(now.tool[:3, 3] - grasp[:3, 3]) < self.SLIPPED)
        if self._holding and not between:
            self.misses, self._holding, self._closing_at = self.misses + 1, False, None
        if self._closing_at is not None and not self._holding:
            if now.opening <= self.EMPTY:
                self.misses, self._closing_at = self.misses + 1, None
            elif not now.tool_is_at(self._closing_at, self.STRAYED, np.inf):
                self._closing_at = None
        if between and abs(now.opening - last.opening) < self.STILL * self.period and not self._holding:
            self._holding, self._closing_at = True, grasp if self._closing_at is None else self._closing_at
        if self._holding:
            return self.carry(now)
        return self._approach(now, grasp) if self._closing_at is None else ToolCommand(self._closing_at, 0.0)

    def carry(self, now: ExpertObservation) -> ToolCommand:
        """With the object in hand. One that hangs askew from its rim has to be raised farther."""
        assert self._closing_at is not None
        rise = self._target.bottom_at(now.target) - self._target.bottom_at(self._start.scene_from_target)
        height = now.tool[2, 3] - self._closing_at[2, 3] + max(0.0, EXPERT_LIFT_HEIGHT_M - rise)
        return ToolCommand(raise_pose(self._closing_at, min(height, MAX_TOOL_RISE_M)), 0.0, pace=0.4)

    def _approach(self, now: ExpertObservation, grasp: np.ndarray) -> ToolCommand:
        error = compute_pose_delta(now.tool, grasp)
        askew = max(0.0, float(np.linalg.norm(error[3:])) - now.slack)
        aside, above = float(np.linalg.norm(error[:2])) + self.FINGER_LEVER * askew, -error[2]
        opened = now.opening > self._start.opening - self.NARROWED
        arrived = aside < 1.5 * self.ALIGNED and above < self.DEEP_ENOUGH
        if opened and (arrived or (self._stalled > self.PATIENCE and max(aside, above) < self.STRAYED)):
            self._closing_at = grasp
            return ToolCommand(grasp, 0.0)
        funnel = self._hover * np.interp(aside, (self.ALIGNED, self.ASIDE), (0, 1)) if opened else self._hover
        height = max(float(funnel), min(self._hover, above - self.DESCENT_SPEED * self.lead))
        return ToolCommand(raise_pose(grasp, height), self._start.opening)


LIFT_HEIGHT_M = 0.05

# A start is given up after this many grasps that looked free turned out not to be.
MAX_GRASP_PATHS = 3

MAX_GRASP_TEST_STEPS, GRASP_TEST_HOLD_STEPS = 70, 16
GRASP_TEST_DISTANCE_M = 0.5  # In the arm's sizes.


class PickingTask(Task):
    """A task in which the robot picks the target up."""

    @classmethod
    def rank_target(cls, entry: SceneObject) -> float:
        """Prefer an object that the fingers span easily, and that is neither tiny nor flat."""
        return abs(np.log(min(entry.size[:2]) / 0.045)) + max(0.0, 1 - entry.size[2] / 0.03)


@dataclass(frozen=True)
class GraspPlan:
    """The candidate grasps of a target, and which of them held it in a trial at `mass` kilograms."""

    grasps: list[Grasp]
    mass: float
    trials: dict[Grasp, bool] = field(default_factory=dict)

    def holds(self, world: World, target: Target, grasp: Grasp) -> bool:
        """Return whether a grasp holds. Each one is simulated once, when it is first needed."""
        if grasp not in self.trials:
            self.trials[grasp] = _simulate_grasp(world, target, grasp, self.mass)
        return self.trials[grasp]


def plan_grasps(context: TaskContext) -> GraspPlan:
    """Find grasps of the target, of which at least one holds. An assumed mass is lowered if that helps.

    Raises:
        InputError: If the robot cannot pick the target up.
    """
    world, target, verb = context.world, context.require_target(), context.task.name
    model = world.robot.model
    if model.gripper.joint is None:
        raise make_infeasible_error(verb, target, "the robot has no gripper")
    opening = f"the gripper opens {100 * model.gripper.max_opening:.0f} cm"
    grasps = find_grasps(target.sample_surface(), model.gripper)
    if not grasps:
        raise make_infeasible_error(
            verb, target, f"{opening}, and cannot span it, or a wall of it, from above"
        )
    masses = list_trial_masses(target, model.payload)
    if not masses:
        raise make_infeasible_error(verb, target, f"the robot carries at most {model.payload:g} kg")
    for mass in masses:
        plan = GraspPlan(grasps, mass)
        if any(plan.holds(world, target, grasp) for grasp in grasps):
            limit_assumed_mass(world, target, mass, model.payload if mass == masses[0] else mass)
            return plan
    raise make_infeasible_error(verb, target, f"{opening}, and it slips from every part that fits in that")


def find_free_grasps(
    context: TaskContext, plan: GraspPlan, joints: np.ndarray, pose: np.ndarray
) -> Iterator[tuple[np.ndarray, float, np.ndarray]]:
    """Yield the tool pose, opening and joints of each grasp of the target at `pose` that has a free path."""
    world, target = context.world, context.require_target()
    others, everything = clearance.list_obstacles(world, target.index), clearance.list_obstacles(world)
    tried = 0
    for grasp in plan.grasps:
        opening = min(grasp.opening * max(1.0, target.scale), world.robot.model.gripper.max_opening)
        tool = _compute_tool_pose(world, target, pose, grasp)
        if clearance.try_tool_pose(world, tool, joints, opening, others) is None or not plan.holds(
            world, target, grasp
        ):
            continue
        above = clearance.try_tool_path(
            world, joints, [raise_pose(tool, compute_hover_height(world))], opening, everything
        )
        down = None if above is None else clearance.try_tool_path(world, above, [tool], opening, others)
        if down is not None:
            yield tool, opening, down
        tried += 1
        if tried == MAX_GRASP_PATHS:
            return


def measure_approach_progress(now: TaskState) -> float:
    """Return 0 where the tool began, and 1 at the grasp."""
    start = now.start
    grasp = now.target @ invert(start.scene_from_target) @ start.scene_from_approach
    first_tool = now.context.world.robot.compute_tool_pose(start.joints)
    at_first = np.linalg.norm((first_tool - start.scene_from_approach)[:3, 3])
    return float(1 - np.linalg.norm((now.tool - grasp)[:3, 3]) / at_first)


def is_gripped(world: World, target: Target) -> bool:
    touching = world.find_touching_links(target.index)
    return all(touching & side for side in world.robot.fingers)


def measure_lift_height(target: Target, start: InitialState) -> float:
    return target.bottom_at(target.pose()) - target.bottom_at(start.scene_from_target)


def _compute_tool_pose(
    world: World, target: Target, scene_from_object: np.ndarray, grasp: Grasp
) -> np.ndarray:
    """Of a grasp and its twin with the fingers exchanged, the one that turns the wrist less."""
    object_from_tool = invert(target.level_from_object) @ grasp.pose()
    object_from_tool[:3, 3] *= target.scale
    tool = scene_from_object @ object_from_tool
    yaw = clearance.choose_grasp_yaw(world.robot, tool[:3, 3], compute_heading(tool[:3, 0]))
    middle_from_tool = make_pose(None, (0, -world.robot.model.gripper.middle_at(grasp.opening), 0))
    return make_downward_pose(tool[:3, 3], yaw) @ middle_from_tool


def _simulate_grasp(scene: World, original: Target, grasp: Grasp, mass: float) -> bool:
    """Whether a grasp holds the object alone on a bare table. Shape does not tell what friction will do."""
    table = make_test_table(scene.manifest.supports[0], side=4.0, thickness=0.1)
    pose = (
        make_pose(None, (GRASP_TEST_DISTANCE_M * scene.robot.model.reach_scale, 0.0, DROP_HEIGHT_M))
        @ original.level_from_object
    )
    entry = with_mass(original.entry, PhysicalValue[float](value=mass))
    entry = entry.model_copy(update={"scene_from_object": pose.tolist()})
    alone = strip_geometry(scene.manifest, supports=[table], objects=[entry])
    on_table = make_pose(None, (0, 0, -scene.robot.model.foot_height))
    robot = scene.robot.entry.model_copy(
        update={"scene_from_base": on_table.tolist(), "stand_height_m": None}
    )
    with closing(World(scene.folder, alone, {scene.robot.name: robot})) as world:
        target = Target(world, 0)
        tool = _compute_tool_pose(world, target, pose, grasp)
        joints = clearance.try_tool_pose(
            world,
            raise_pose(tool, compute_hover_height(world)),
            world.robot.kinematics.rest,
            grasp.opening,
            [],
        )
        if joints is None:
            return False
        start = InitialState(joints, pose, pose[:3, 3], tool, grasp.opening)
        expert, held = PickExpert(world, target, start), 0
        for _ in range(MAX_GRASP_TEST_STEPS):
            state = read_privileged_state(world, target.pose(), start.goal)
            world.act(expert(read_proprioception(world.robot) | {"state": state}))
            is_up = measure_lift_height(target, start) >= LIFT_HEIGHT_M and is_gripped(world, target)
            held = held + 1 if is_up and read_contacts(world, target).held else 0
            if held == GRASP_TEST_HOLD_STEPS or expert.misses:
                break
        return held == GRASP_TEST_HOLD_STEPS
