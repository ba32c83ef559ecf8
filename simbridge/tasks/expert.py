"""The base of the scripted experts. They are ordinary policies, which read the privileged `state`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from reconstruct.transforms import from_xyzw, transform_points
from simbridge.physics.actions import encode
from simbridge.physics.arm import Arm
from simbridge.poses import difference
from simbridge.sensors.state import GOAL, TARGET_POSITION, TARGET_XYZW


@dataclass(frozen=True)
class Situation:
    """What an expert perceives, in the scene frame."""

    tool: np.ndarray  # (4, 4)
    opening: float
    target: np.ndarray  # (4, 4)
    goal: np.ndarray  # (3,)
    slack: float = 0.0  # By how much the arm may be unable to turn the tool as it is asked.

    def tool_is_at(self, pose: np.ndarray, distance: float, angle: float = 0.05) -> bool:
        error = difference(self.tool, pose)
        return bool(np.linalg.norm(error[:3]) < distance and np.linalg.norm(error[3:]) < angle + self.slack)


@dataclass(frozen=True)
class Move:
    tool: np.ndarray  # (4, 4), in the scene frame
    opening: float
    pace: float = 0.8  # The share of full speed.


class Expert(ABC):
    """Serves one episode."""

    observations = ("state",)

    def __init__(self, arm: Arm) -> None:
        self.gripper, self._slack = arm.model.gripper, arm.kinematics.slack
        self._scene_from_base = arm.scene_from_base
        self._base_from_scene = arm.base_from_scene

    @abstractmethod
    def decide(self, now: Situation) -> Move: ...

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        pose, state = observation["tool_pose"], observation["state"]
        base_from_tool = from_xyzw(pose[:3], pose[3:])
        move = self.decide(
            Situation(
                tool=self._scene_from_base @ base_from_tool,
                opening=float(1 - observation["gripper"][0]) * self.gripper.max_opening,
                target=self._scene_from_base @ from_xyzw(state[TARGET_POSITION], state[TARGET_XYZW]),
                goal=transform_points(self._scene_from_base, state[GOAL]),
                slack=self._slack,
            )
        )
        return encode(
            base_from_tool, self._base_from_scene @ move.tool, move.opening, self.gripper, move.pace
        )
