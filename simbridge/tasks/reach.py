"""Reach: bring the tool to within 2 cm of a green ball.

The ball floats over the target. With no target it is anywhere in the free space ahead of the robot.
"""

import numpy as np

from reconstruct.core.transforms import rigid, transform_points
from simbridge.core.poses import pointing_down
from simbridge.rendering.markers import BALL_RADIUS, Ball
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.tasks.expert import Expert, Move, Situation
from simbridge.tasks.task import Moment, Start, Task, TaskContext

TOLERANCE = 0.02
MIN_DISTANCE = 0.1

HEIGHTS_OVER_TARGET = (0.04, 0.08)

# Where a goal without a target lies: in the base's frame, but with heights taken from whatever is under it.
# It rises with the spread, to get above clutter.
GOAL_LOW, GOAL_HIGH = np.array([0.36, -0.15, 0.05]), np.array([0.64, 0.15, 0.14])


class Reach(Task):
    name = "reach"
    version = 2
    seconds = 30
    training_seconds = 4
    needs_target = needs_grasp = needs_rotation = False
    start_requirement = "a goal that the arm gets to without a collision"

    def success(self, now: Moment) -> bool:
        return _distance_to_goal(now.tool, now.start) < TOLERANCE

    def progress(self, now: Moment) -> float:
        """Return the share of the distance that has been covered."""
        at_first = _distance_to_goal(now.context.world.robot.compute_tool_pose(now.start.joints), now.start)
        return 1 - (_distance_to_goal(now.tool, now.start) - TOLERANCE) / (at_first - TOLERANCE)

    @classmethod
    def format_instruction(cls, context: TaskContext) -> str:
        place = "" if context.target is None else f" above {context.target.name}"
        return f"move the gripper to the green ball{place}"

    @classmethod
    def make_goal_marker(cls, context: TaskContext) -> Ball:
        return Ball(BALL_RADIUS)

    @classmethod
    def propose_start(
        cls,
        context: TaskContext,
        rng: np.random.Generator,
        joints: np.ndarray,
        pose: np.ndarray,
        spread: float,
    ) -> Start | None:
        world, arm, target = context.world, context.world.robot, context.target
        if target is None:
            ahead = rng.uniform(GOAL_LOW, GOAL_HIGH + np.array([0.0, 0.0, spread])) * arm.model.reach_scale
            goal = transform_points(arm.scene_from_base, ahead)
            under = clearance.surface_height(world, goal[:2], ceiling=arm.compute_tool_pose(joints)[2, 3])
            goal[2] = max(goal[2], under + ahead[2])
            pose = rigid(translation=goal)
        else:
            goal = target.center_at(pose)
            goal[2] = (
                target.bottom_at(pose)
                + target.height
                + rng.uniform(*HEIGHTS_OVER_TARGET) * arm.model.reach_scale
            )
        approach = pointing_down(goal, clearance.resting_yaw(arm, goal))
        start = Start(joints, pose, goal, approach, arm.model.gripper.max_opening)
        if _distance_to_goal(arm.compute_tool_pose(joints), start) < max(
            MIN_DISTANCE * arm.model.reach_scale, 2 * TOLERANCE
        ):
            return None
        arrived = clearance.follow(world, joints, [approach], start.opening, clearance.obstacles(world))
        return None if arrived is None else start

    def make_scripted_expert(self, context: TaskContext, start: Start) -> Expert:
        return ReachExpert(context.world, start)


def _distance_to_goal(tool: np.ndarray, start: Start) -> float:
    return float(np.linalg.norm(tool[:3, 3] - start.goal))


class ReachExpert(Expert):
    def __init__(self, world: World, start: Start) -> None:
        super().__init__(world)
        self._start = start

    def decide(self, now: Situation) -> Move:
        return Move(rigid(self._start.scene_from_approach[:3, :3], now.goal), self._start.opening)
