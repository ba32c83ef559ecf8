"""Scripted `lift` policies of graded skill, which read `state` and so run unchanged on both sides."""

from collections.abc import Mapping

import numpy as np

from reconstruct.core.transforms import pose_from_xyzw
from simbridge.core.poses import compute_heading, compute_pose_delta, make_downward_pose
from simbridge.sim.actions import MAX_TOOL_DELTA

GRASP_HEIGHT_M, HOVER_HEIGHT_M, LIFT_HEIGHT_M = 0.085, 0.07, 0.12
CLOSING_STEPS = 8


class Controller:
    """A proportional controller whose horizontal aiming error has a standard deviation of `error` m."""

    observations = ("state",)

    def __init__(self, error: float, gain: float) -> None:
        self._error, self._gain = error, gain

    def reset(self, seed: int, instruction: str) -> None:
        self._aim_error = np.random.default_rng([seed, 9]).normal(0, self._error, 3) * (1, 1, 0)
        self._grasp: np.ndarray | None = None
        self._closed_for = 0

    def __call__(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        state, tool_pose = observation["state"], observation["tool_pose"]
        tool = pose_from_xyzw(tool_pose[:3], tool_pose[3:])
        if self._grasp is None:
            askew = (
                compute_heading(pose_from_xyzw(state[3:6], state[6:10])[:3, 0]) + np.pi / 2
            ) % np.pi - np.pi / 2
            self._grasp = make_downward_pose(state[3:6] + self._aim_error + (0, 0, GRASP_HEIGHT_M), askew)
        error, aim = compute_pose_delta(tool, self._grasp), self._grasp.copy()
        if self._closed_for or np.linalg.norm(error[:3]) < 0.008:
            self._closed_for += 1
            aim[2, 3] += LIFT_HEIGHT_M * (self._closed_for > CLOSING_STEPS)
        elif np.linalg.norm(error[:2]) > 0.01 or np.linalg.norm(error[3:]) > 0.1:
            aim[2, 3] += HOVER_HEIGHT_M
        return self._move_toward(tool, aim, 1 if self._closed_for else -1)

    def _move_toward(self, tool: np.ndarray, aim: np.ndarray, gripper: float) -> np.ndarray:
        move = self._gain * compute_pose_delta(tool, aim) / MAX_TOOL_DELTA
        return np.append(move / max(1.0, np.abs(move).max()), gripper)


def precise() -> Controller:
    return Controller(0.006, 0.45)


def loose() -> Controller:
    return Controller(0.013, 0.3)


def rough() -> Controller:
    return Controller(0.021, 0.55)


def erratic() -> Controller:
    return Controller(0.036, 0.4)
