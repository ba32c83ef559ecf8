"""The base of the scripted experts. They are ordinary policies, which read the privileged `state`."""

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

# An expert that closed on a pose in one step would swing about it for ever with motors that are a step late.
MIN_LOOKAHEAD_S = 0.14


@dataclass(frozen=True)
class ExpertObservation:
    """What an expert perceives, in the scene frame."""

    tool: np.ndarray  # (4, 4)
    opening: float
    target: np.ndarray  # (4, 4)
    goal: np.ndarray  # (3,)
    slack: float = 0.0  # By how much the arm may be unable to turn the tool as it is asked.

    def tool_is_at(self, pose: np.ndarray, distance: float, angle: float = 0.05) -> bool:
        error = compute_pose_delta(self.tool, pose)
        return bool(np.linalg.norm(error[:3]) < distance and np.linalg.norm(error[3:]) < angle + self.slack)


@dataclass(frozen=True)
class ToolCommand:
    tool: np.ndarray  # (4, 4), in the scene frame
    opening: float
    pace: float = 0.8  # The share of full speed.


class Expert(ABC):
    """Serves one episode, with tool deltas.

    It closes on a pose within `lead` seconds, so to move at a speed it aims that many seconds ahead.
    """

    observations = ("state",)

    def __init__(self, world: World) -> None:
        arm, rate = world.robot, world.control.rate
        self.gripper, self._slack = arm.model.gripper, arm.kinematics.orientation_tolerance
        self.period, self.lead = 1 / rate, max(MIN_LOOKAHEAD_S, 1 / rate)
        self._scale = compute_delta_scale(rate) * self.lead * rate
        self._scene_from_base = arm.scene_from_base
        self._base_from_scene = arm.base_from_scene

    @abstractmethod
    def decide(self, now: ExpertObservation) -> ToolCommand: ...

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        pose, state = observation["tool_pose"], observation["state"]
        base_from_tool = pose_from_xyzw(pose[:3], pose[3:])
        move = self.decide(
            ExpertObservation(
                tool=self._scene_from_base @ base_from_tool,
                opening=float(1 - observation["gripper"][0]) * self.gripper.max_opening,
                target=self._scene_from_base @ pose_from_xyzw(state[TARGET_POSITION], state[TARGET_XYZW]),
                goal=transform_points(self._scene_from_base, state[GOAL_POSITION]),
                slack=self._slack,
            )
        )
        delta = compute_pose_delta(base_from_tool, self._base_from_scene @ move.tool) / self._scale
        delta /= max(1.0, float(np.linalg.norm(delta[:3])) / move.pace, float(np.linalg.norm(delta[3:])))
        return join_groups({ARM: delta, GRIPPER: encode_opening(self.gripper, move.opening)}).astype(
            np.float32
        )
