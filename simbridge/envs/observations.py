"""The names and spaces of all observations, and the values of those that need no camera."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from reconstruct.core.errors import InputError, unknown_name_error
from simbridge.core.arguments import ImageSize
from simbridge.rendering.camera_placement import MAX_DEPTH_M, OBSERVED_POINT_COUNT, resize_camera
from simbridge.robots.control_modes import POSE_SIZE
from simbridge.sim.state import compute_state_size, read_privileged_state, read_proprioception
from simbridge.sim.world import World
from simbridge.tasks.episode import TaskEpisode

PROPRIOCEPTION_NAMES = ("joint_positions", "gripper", "tool_pose")
NON_VISUAL_NAMES = (*PROPRIOCEPTION_NAMES, "joint_velocities", "state")

# Bounds of the observation spaces. Values beyond them are clipped.
MAX_COORDINATE_M = 100.0
MAX_JOINT_SPEED_RAD_S = 100.0


class Observer:
    def __init__(self, world: World, image_size: ImageSize | None) -> None:
        self._world = world
        kinematics = world.robot.kinematics
        joint_shape = (len(kinematics.joints),)
        max_angle = max(2 * np.pi, 1.05 * np.abs([kinematics.low, kinematics.high]).max())
        self.spaces: dict[str, Box[Any]] = {
            "joint_positions": Box(-max_angle, max_angle, joint_shape, np.float32),
            "joint_velocities": Box(-MAX_JOINT_SPEED_RAD_S, MAX_JOINT_SPEED_RAD_S, joint_shape, np.float32),
            "gripper": Box(0, 1, (1,), np.float32),
            "tool_pose": Box(-MAX_COORDINATE_M, MAX_COORDINATE_M, (POSE_SIZE,), np.float32),
            "state": Box(-MAX_COORDINATE_M, MAX_COORDINATE_M, (compute_state_size(self._world),), np.float32),
            "points": Box(-MAX_COORDINATE_M, MAX_COORDINATE_M, (OBSERVED_POINT_COUNT, 3), np.float32),
        }
        for camera in (resize_camera(stored, image_size) for stored in world.manifest.cameras):
            shape = (camera.height, camera.width)
            self.spaces[f"rgb_{camera.name}"] = Box(0, 255, (*shape, 3), np.uint8)
            self.spaces[f"depth_{camera.name}"] = Box(0, MAX_DEPTH_M, shape, np.float32)
            self.spaces[f"segmentation_{camera.name}"] = Box(0, len(world.entities) - 1, shape, np.int32)

    def check_names(self, names: Sequence[str]) -> tuple[str, ...]:
        """Validate observation names, and return them with the proprioception names prepended."""
        for name in names:
            if name not in self.spaces:
                raise unknown_name_error("observation", name, self.spaces)
        return tuple(dict.fromkeys([*PROPRIOCEPTION_NAMES, *names]))

    def read(self, names: Iterable[str], episode: TaskEpisode) -> dict[str, np.ndarray]:
        """Return the proprioception, and the other non-visual observations among `names`."""
        values = read_proprioception(self._world.robot)
        if "joint_velocities" in names:
            speeds = self._world.robot.joint_velocities().astype(np.float32)
            values["joint_velocities"] = np.clip(speeds, -MAX_JOINT_SPEED_RAD_S, MAX_JOINT_SPEED_RAD_S)
        if "state" in names:
            state = read_privileged_state(self._world, episode.scene_from_target(), episode.start.goal)
            values["state"] = np.clip(state, -MAX_COORDINATE_M, MAX_COORDINATE_M)
        return values


def parse_observation_names(names: object) -> tuple[str, ...]:
    """Convert the `observations` argument, which is one name or several, to a tuple of names."""
    if not isinstance(names, Iterable):
        raise InputError(f"observations is {names!r:.60}. Give a list of names, such as ['rgb_fixed'].")
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def select_visual_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return the observation names that need a camera."""
    return tuple(name for name in names if name not in NON_VISUAL_NAMES)
