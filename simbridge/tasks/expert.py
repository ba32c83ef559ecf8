"""The base class of the scripted experts, which are policies that read the privileged `state`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from reconstruct.core.transforms import pose_from_xyzw, transform_points
from simbridge.core.poses import compute_pose_delta
from simbridge.robots.control_modes import (
    ARM,
    GOAL_POSITION,
    GRIPPER,
    TARGET_POSITION,
    TARGET_XYZW,
    join_groups,
)
from simbridge.sim.actions import compute_delta_scale, encode_opening
from simbridge.sim.world import World

# With a shorter lookahead, an expert would oscillate about its goal when the motors are a step late.
MIN_LOOKAHEAD_S = 0.14


@dataclass(frozen=True)
class ExpertObservation:
    """The state that an expert acts on. Poses are 4x4 and the goal is (3,), all in the scene frame."""

    tool: np.ndarray
    opening: float
    target: np.ndarray
    goal: np.ndarray
    angle_tolerance: float = 0.0  # The orientation error, in radians, that the arm may be unable to remove.

    def is_tool_at(self, pose: np.ndarray, distance: float, angle: float = 0.05) -> bool:
        error = compute_pose_delta(self.tool, pose)
        is_near = np.linalg.norm(error[:3]) < distance
        return bool(is_near and np.linalg.norm(error[3:]) < angle + self.angle_tolerance)


@dataclass(frozen=True)
class ToolCommand:
    tool: np.ndarray  # The desired 4x4 pose of the end effector, in the scene frame.
    opening: float
    speed: float = 0.8  # The limit on linear speed, as a fraction of the maximum.


class Expert(ABC):
    """A scripted policy for one episode. It returns `tool_delta` actions from a proportional controller.

    The controller's time constant is `lookahead` seconds, so a waypoint v * `lookahead` away gives speed v.
    """

    observations = ("state",)

    def __init__(self, world: World) -> None:
        arm, rate = world.robot, world.control.rate
        self.gripper = arm.model.gripper
        self.period = 1 / rate
        self.lookahead = max(MIN_LOOKAHEAD_S, self.period)
        self._angle_tolerance = arm.kinematics.orientation_tolerance
        self._scale = compute_delta_scale(rate) * self.lookahead * rate
        self._scene_from_base, self._base_from_scene = arm.scene_from_base, arm.base_from_scene

    @abstractmethod
    def decide(self, now: ExpertObservation) -> ToolCommand: ...

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        pose, state = observation["tool_pose"], observation["state"]
        base_from_tool = pose_from_xyzw(pose[:3], pose[3:])
        base_from_target = pose_from_xyzw(state[TARGET_POSITION], state[TARGET_XYZW])
        now = ExpertObservation(
            tool=self._scene_from_base @ base_from_tool,
            opening=float(1 - observation["gripper"][0]) * self.gripper.max_opening,
            target=self._scene_from_base @ base_from_target,
            goal=transform_points(self._scene_from_base, state[GOAL_POSITION]),
            angle_tolerance=self._angle_tolerance,
        )
        command = self.decide(now)
        delta = compute_pose_delta(base_from_tool, self._base_from_scene @ command.tool) / self._scale
        delta /= max(1.0, float(np.linalg.norm(delta[:3])) / command.speed, float(np.linalg.norm(delta[3:])))
        opening = encode_opening(self.gripper, command.opening)
        return join_groups({ARM: delta, GRIPPER: opening}).astype(np.float32)
