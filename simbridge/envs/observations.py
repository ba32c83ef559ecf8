"""Observations by name: which exist, their spaces, and the values of those that need no camera."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from reconstruct.core.errors import InputError, unknown_name
from simbridge.rendering.camera_rig import resized
from simbridge.robots.state_layout import POSE_SIZE
from simbridge.sim.state import privileged_state, proprioception, state_size
from simbridge.tasks.task import Start, Task

ALWAYS = ("joint_positions", "gripper", "tool_pose")
POINT_COUNT = 1024

# Bounds of the observation spaces, in metres. Values beyond them are clipped.
FAR = 100.0


class Observer:
    def __init__(self, task: Task, image_size: int | None) -> None:
        self._task, self._world = task, task.world
        kinematics = self._world.arm.kinematics
        farthest = max(2 * np.pi, 1.05 * np.abs([kinematics.low, kinematics.high]).max())
        self.spaces: dict[str, Box[Any]] = {
            "joint_positions": Box(-farthest, farthest, (len(kinematics.joints),), np.float32),
            "gripper": Box(0, 1, (1,), np.float32),
            "tool_pose": Box(-FAR, FAR, (POSE_SIZE,), np.float32),
            "state": Box(-FAR, FAR, (state_size(self._world),), np.float32),
            "points": Box(-FAR, FAR, (POINT_COUNT, 3), np.float32),
        }
        for camera in (resized(each, image_size) for each in self._world.manifest.cameras):
            self.spaces[f"rgb_{camera.name}"] = Box(0, 255, (camera.height, camera.width, 3), np.uint8)
            self.spaces[f"depth_{camera.name}"] = Box(0, FAR, (camera.height, camera.width), np.float32)

    def checked(self, names: Sequence[str]) -> tuple[str, ...]:
        """The keys of an observation for which `names` were asked."""
        for name in names:
            if name not in self.spaces:
                raise unknown_name("observation", name, self.spaces)
        return tuple(dict.fromkeys([*ALWAYS, *names]))

    def read(self, names: Iterable[str], start: Start) -> dict[str, np.ndarray]:
        """The robot's own state, and `state` if it is among `names`."""
        found = proprioception(self._world.arm)
        if "state" in names:
            state = privileged_state(self._world, self._task.scene_from_target(start), start.goal)
            found["state"] = np.clip(state, -FAR, FAR)
        return found


def names_in(given: object) -> tuple[str, ...]:
    """Those of the observations that a user asks for."""
    if not isinstance(given, Iterable):
        raise InputError(f"observations is {given!r:.60}. Give a list of names, such as ['rgb_fixed'].")
    return (given,) if isinstance(given, str) else tuple(map(str, given))


def visual(names: Iterable[str]) -> tuple[str, ...]:
    """Those of `names` that take a camera."""
    return tuple(name for name in names if name not in (*ALWAYS, "state"))
