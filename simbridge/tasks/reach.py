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
from simbridge.tasks.task import Start, Task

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
    grasps = turns = False
    needs_target = False
    room_needed = "a goal that the arm gets to without a collision"

    @property
    def instruction(self) -> str:
        place = "" if self.target is None else f" above {self.target.name}"
        return f"move the gripper to the green ball{place}"

    def marker(self) -> Ball:
        return Ball(BALL_RADIUS)

    def propose(self, rng: np.random.Generator, joints: np.ndarray, spread: float) -> Start | None:
        world, arm = self.world, self.world.arm
        if self.target is None:
            ahead = rng.uniform(GOAL_LOW, GOAL_HIGH + np.array([0.0, 0.0, spread])) * arm.model.size
            goal = transform_points(arm.scene_from_base, ahead)
            under = clearance.surface_height(world, goal[:2], ceiling=arm.tool_at(joints)[2, 3])
            goal[2] = max(goal[2], under + ahead[2])
            pose = rigid(translation=goal)
        elif (scattered := self.target.scatter(rng, spread)) is not None:
            pose = scattered
            goal = self.target.center_at(pose)
            goal[2] = (
                self.target.bottom_at(pose)
                + self.target.height
                + rng.uniform(*HEIGHTS_OVER_TARGET) * arm.model.size
            )
        else:
            return None
        approach = pointing_down(goal, clearance.resting_yaw(arm, goal))
        start = Start(joints, pose, goal, approach, arm.model.gripper.max_opening)
        if self._first_distance(start) < max(MIN_DISTANCE * arm.model.size, 2 * TOLERANCE):
            return None
        arrived = clearance.follow(world, joints, [approach], start.opening, clearance.obstacles(world))
        return None if arrived is None else start

    def achieved(self, start: Start) -> bool:
        return self._distance(start) < TOLERANCE

    def progress(self, start: Start) -> float:
        return 1 - (self._distance(start) - TOLERANCE) / (self._first_distance(start) - TOLERANCE)

    def expert(self, start: Start) -> Expert:
        return ReachExpert(self.world, start)

    def _distance(self, start: Start) -> float:
        return float(np.linalg.norm(self.world.arm.scene_from_tool()[:3, 3] - start.goal))

    def _first_distance(self, start: Start) -> float:
        return float(np.linalg.norm(self.first_tool(start)[:3, 3] - start.goal))


class ReachExpert(Expert):
    def __init__(self, world: World, start: Start) -> None:
        super().__init__(world)
        self._start = start

    def decide(self, now: Situation) -> Move:
        return Move(rigid(self._start.scene_from_approach[:3, :3], now.goal), self._start.opening)
