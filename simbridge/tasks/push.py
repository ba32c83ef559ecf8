"""Push: slide the target 10 to 15 cm, until its centre is within 2.5 cm of a green spot.

It must end up at rest and standing as it began, on the surface. A target that gets there by being carried,
dragged in the gripper or batted does not count.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import make_pose, rotation_about_z, transform_points
from reconstruct.scene.manifest import SceneObject
from simbridge.core.poses import compute_heading, compute_pose_delta, make_downward_pose, raise_pose
from simbridge.rendering.markers import DiskMarker
from simbridge.robots.model import Gripper
from simbridge.sim import clearance
from simbridge.sim.robot import SimulatedRobot
from simbridge.sim.world import World
from simbridge.tasks.expert import Expert, ExpertObservation, ToolCommand
from simbridge.tasks.handling import HandlingRecord, is_at_rest
from simbridge.tasks.target import Target, limit_assumed_mass, list_trial_masses
from simbridge.tasks.task import InitialState, Task, TaskContext, TaskState, make_infeasible_error

GOAL_TOLERANCE_M = 0.025
PUSH_DISTANCE_RANGE_M = (0.10, 0.15)
MAX_TILT_RAD = np.radians(20)
MAX_RISE_M = 0.01
MAX_DRAGGED_SHARE = 0.2  # Of the way to the spot, that the target may cover in the gripper.
MAX_COASTED_SHARE = 0.5  # Of the way to the spot, that it may slide with nothing pushing it.
APPROACH_SCALE_M, APPROACH_COST_PER_RAD = 0.06, 0.8
HALF_TURN = make_pose(rotation_about_z(np.pi))
NEAR_GOAL_SHARE = 0.3  # A share of the way.

# In multiples of the robot's payload. Sliding takes about half the force of carrying.
MAX_PAYLOAD_RATIO = 2

# An object turns and strays a little as it is pushed, so its lane is wider than it is.
LANE_CLEARANCE_M = 0.012
LANE_STEP_M = 0.025

# Pushes lead away from the base or across it: on the way back the hand hides the object from both cameras.
# Only where that has left no free lane may they go any way.
MAX_PUSH_BEARING_RAD = np.radians(80)
CROWDED_SPREAD_M = 0.3

GROUND_CLEARANCE_M = 0.004
STANDOFF_M = 0.012
OVERHEAD_CLEARANCE_M = 0.03

# Against an object that is taller than the fingers, the hand leans back so that only their tips touch it.
LEAN_RAD = np.radians(30)


class Push(Task):
    name = "push"
    instruction = "push {target} onto the green spot"
    version = 2
    seconds = 30
    training_seconds = 10
    needs_grasp = False
    start_requirement = "a free lane on the support, with room for the hand behind it"

    def success(self, now: TaskState) -> bool:
        """The target rests upright on the spot, and got there by being pushed."""
        world, target = now.context.world, now.context.require_target()
        return _is_on_spot(now) and is_at_rest(world, target) and not self._find_violation(now)

    def progress(self, now: TaskState) -> float:
        """Getting behind the target counts for a third, and pushing it upright to the spot for the rest."""
        pose, first = now.target, now.start.scene_from_target
        left = (_measure_goal_distance(now, pose) - GOAL_TOLERANCE_M) / (
            _measure_goal_distance(now, first) - GOAL_TOLERANCE_M
        )
        off = _measure_approach_cost(now, now.tool, pose)
        off /= _measure_approach_cost(now, now.context.world.robot.compute_tool_pose(now.start.joints), first)
        if not _is_upright(pose, now.start) or self._find_violation(now):
            return (1 - off) / 3 + min(0.0, 2 * (1 - left) / 3)
        # Close to the spot there is no telling which side is behind.
        return 1 - (off * np.clip(left / NEAR_GOAL_SHARE, 0, 1) + 2 * left) / 3

    def explain_shortcut(self, now: TaskState) -> str:
        return self._find_violation(now) if _is_on_spot(now) else ""

    @classmethod
    def rank_target(cls, entry: SceneObject) -> float:
        """Prefer an object that is the size of a hand, and too squat to topple."""
        return abs(np.log(max(entry.size[:2]) / 0.09)) + entry.size[2] / min(entry.size[:2])

    @classmethod
    def make_goal_marker(cls, context: TaskContext) -> DiskMarker:
        return DiskMarker(GOAL_TOLERANCE_M)

    @classmethod
    def plan_for_scene(cls, context: TaskContext, destination: str | None) -> None:
        world, target = context.world, context.require_target()
        limit = MAX_PAYLOAD_RATIO * world.robot.model.payload
        masses = list_trial_masses(target, limit)
        if not masses:
            raise make_infeasible_error(cls.name, target, f"the robot pushes at most {limit:g} kg")
        limit_assumed_mass(world, target, masses[0], limit)

    @classmethod
    def propose_start(
        cls,
        context: TaskContext,
        rng: np.random.Generator,
        joints: np.ndarray,
        pose: np.ndarray,
        spread: float,
    ) -> InitialState | None:
        world, target = context.world, context.require_target()
        size = world.robot.model.reach_scale
        fan = MAX_PUSH_BEARING_RAD if 0 < spread < CROWDED_SPREAD_M * size else np.pi
        bearing = clearance.compute_facing_yaw(world, target.center_at(pose)) + rng.uniform(-fan, fan)
        direction, distance = (
            rotation_about_z(bearing)[:, 0],
            rng.uniform(*PUSH_DISTANCE_RANGE_M) * np.clip(size, 0.5, 1),
        )
        slide = make_pose(translation=direction * distance)
        goal = target.center_at(slide @ pose)
        goal[2] = target.bottom_at(pose)
        lane = (
            make_pose(translation=direction * along) @ pose
            for along in np.arange(distance, 0.01, -LANE_STEP_M)
        )
        if not clearance.is_within_reach(world, goal) or not all(
            target.fits(p, LANE_CLEARANCE_M) for p in lane
        ):
            return None
        world.place_object(target.index, pose)
        stance = PushPosture(world.robot, target, ground=goal[2])
        behind = stance.behind(pose, direction)
        others, everything = clearance.list_obstacles(world, target.index), clearance.list_obstacles(world)
        down = clearance.try_tool_path(
            world, joints, [stance.above(behind), behind], stance.opening, everything
        )
        if down is None:
            return None
        end = make_pose(translation=direction * (distance + 2 * STANDOFF_M)) @ behind
        if clearance.try_tool_path(world, down, [end], stance.opening, others) is None:
            return None
        return InitialState(joints, pose, goal, behind, stance.opening)

    def on_episode_start(self, context: TaskContext) -> None:
        self._handling = HandlingRecord(context.world, context.require_target())

    def on_physics_step(self, start: InitialState) -> None:
        self._handling.update()

    def make_scripted_expert(self, context: TaskContext, start: InitialState) -> Expert:
        return PushExpert(context.world, context.require_target(), start)

    def _find_violation(self, now: TaskState) -> str:
        """Say how the target has been moved other than by pushing. Empty if it has not."""
        record = self._handling
        way = (now.goal - now.context.require_target().center_at(now.target_at_start))[:2]
        if record.carry_end is not None:
            return "the target was picked up"
        if record.dragged @ way > MAX_DRAGGED_SHARE * (way @ way):
            return "the target was dragged in the gripper"
        if record.coasted @ way > MAX_COASTED_SHARE * (way @ way):
            return "the target was batted"
        return ""


def _is_on_spot(now: TaskState) -> bool:
    grounded = abs(now.context.require_target().bottom_at(now.target) - now.goal[2]) < MAX_RISE_M
    return bool(
        _is_upright(now.target, now.start)
        and grounded
        and _measure_goal_distance(now, now.target) < GOAL_TOLERANCE_M
    )


def _measure_goal_distance(now: TaskState, scene_from_object: np.ndarray) -> float:
    return float(np.linalg.norm((now.context.require_target().center_at(scene_from_object) - now.goal)[:2]))


def _measure_approach_cost(now: TaskState, tool: np.ndarray, scene_from_object: np.ndarray) -> float:
    """Return how far the tool is from its pushing pose, on a logarithmic scale."""
    arm, target = now.context.world.robot, now.context.require_target()
    way = (now.goal - target.center_at(scene_from_object)) * (1, 1, 0) + (1e-9, 0, 0)
    way /= np.linalg.norm(way)
    stance = PushPosture(arm, target, now.goal[2]).behind(scene_from_object, way, run_up=0.0)
    # It pushes as well with the fingers exchanged.
    angle = min(
        np.linalg.norm(compute_pose_delta(tool, stance @ twin)[3:]) for twin in (np.eye(4), HALF_TURN)
    )
    askew = APPROACH_COST_PER_RAD * max(0.0, float(angle) - arm.kinematics.orientation_tolerance)
    return float(np.log1p(np.linalg.norm((stance - tool)[:3, 3]) / APPROACH_SCALE_M) + askew)


def _is_upright(scene_from_object: np.ndarray, start: InitialState) -> bool:
    return bool(scene_from_object[2, :3] @ start.scene_from_target[2, :3] > np.cos(MAX_TILT_RAD))


class PushPosture:
    """How the hand stands behind an object: low, with its fingers apart, since two contacts steer it."""

    def __init__(self, arm: SimulatedRobot, target: Target, ground: float) -> None:
        self._gripper: Gripper = arm.model.gripper
        self._arm, self._target, self._ground = arm, target, ground
        tall = target.height > self._gripper.finger_length - GROUND_CLEARANCE_M
        self._lean = (
            LEAN_RAD if tall and self._gripper.joint and not arm.kinematics.orientation_tolerance else 0.0
        )
        self.opening = min(self._gripper.max_opening, 0.45 * min(target.entry.size[:2]))

    def behind(
        self, scene_from_object: np.ndarray, direction: np.ndarray, run_up: float = STANDOFF_M
    ) -> np.ndarray:
        """The tool's pose a short run-up behind the object, for a push along the level unit `direction`."""
        gripper, center = self._gripper, self._target.center_at(scene_from_object)
        back = ((center - transform_points(scene_from_object, self._target.corners)) @ direction).max()
        position = center - direction * (back + gripper.finger_width / 2 + run_up)
        position[2] = self._ground + GROUND_CLEARANCE_M + gripper.tip + np.sin(self._lean) * gripper.tip
        upright = make_downward_pose(
            position, clearance.choose_grasp_yaw(self._arm, position, compute_heading(direction))
        )
        lean = Rotation.from_rotvec(np.cross(direction, (0, 0, 1)) * self._lean).as_matrix()
        return make_pose(lean @ upright[:3, :3], position) @ make_pose(
            None, (0, -gripper.middle_at(self.opening), 0)
        )

    def above(self, tool: np.ndarray) -> np.ndarray:
        """The pose over `tool` at which the fingers pass over the object."""
        return raise_pose(
            tool, self._ground + self._target.height + OVERHEAD_CLEARANCE_M + self._gripper.tip - tool[2, 3]
        )


class PushExpert(Expert):
    """Comes down behind the object and steers it home. If it strays, the expert rises and lines up again."""

    ARRIVED = 0.006
    SPEED = 0.1
    MAX_STEERING = np.radians(35)
    CENTERING = 1.5  # A second.

    def __init__(self, world: World, target: Target, start: InitialState) -> None:
        super().__init__(world)
        self._target = target
        self._stance = PushPosture(world.robot, target, ground=start.goal[2])
        self._behind: np.ndarray | None = None
        self._direction = np.zeros(3)
        self._pushing = False

    def decide(self, now: ExpertObservation) -> ToolCommand:
        opening = self._stance.opening
        center = self._target.center_at(now.target)
        to_goal = (now.goal - center) * (1, 1, 0)
        distance = float(np.linalg.norm(to_goal))
        if distance < self.ARRIVED:
            return ToolCommand(now.tool, opening)
        if self._behind is None:
            above = self._stance.above(now.tool)
            if now.tool[2, 3] < above[2, 3] - 0.015:
                return ToolCommand(above, opening)
            direction = to_goal / distance
            behind = self._stance.behind(now.target, direction)
            if not now.tool_is_at(self._stance.above(behind), 0.007):
                return ToolCommand(self._stance.above(behind), opening)
            self._behind, self._direction, self._pushing = behind, direction, False
        self._pushing = self._pushing or now.tool_is_at(self._behind, 0.004)
        if not self._pushing:
            return ToolCommand(self._behind, opening, pace=0.6)
        left = np.cross((0, 0, 1), self._direction)
        ahead, aside = to_goal @ self._direction, to_goal @ left
        off_center = (
            center - transform_points(now.tool, np.array([0, self.gripper.middle_at(opening), 0]))
        ) @ left
        if ahead < self.ARRIVED / 2 or abs(off_center) > opening / 2 + self.gripper.finger_thickness:
            if distance > 0.8 * GOAL_TOLERANCE_M:
                self._behind = None
            return ToolCommand(now.tool, opening)
        steering = np.clip(np.arctan2(aside, ahead), -self.MAX_STEERING, self.MAX_STEERING)
        step = rotation_about_z(steering) @ self._direction * min(self.SPEED * self.lead, ahead)
        step += min(self.CENTERING * self.lead, 0.5) * off_center * left
        position = (*(now.tool[:2, 3] + step[:2]), self._behind[2, 3])
        return ToolCommand(make_pose(self._behind[:3, :3], position), opening)
