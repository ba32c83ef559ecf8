"""Observations by name: which exist, their spaces, and their values, computed only when asked for."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from reconstruct.errors import InputError, unknown_name
from simbridge.scene import Scene
from simbridge.sensors.cameras import CameraRig
from simbridge.sensors.splat_bodies import View
from simbridge.sensors.state import POSE_SIZE, privileged_state, proprioception, state_size
from simbridge.tasks.task import Start, Task

ALWAYS = ("joint_positions", "gripper", "tool_pose")
POINT_COUNT = 1024

# Bounds of the observation spaces, in metres. Values beyond them are clipped.
FAR = 100.0


class Observer:
    def __init__(self, scene: Scene, task: Task) -> None:
        self._scene, self._task, self._world = scene, task, task.world
        self._cameras = {camera.name: camera for camera in task.world.manifest.cameras}
        self._views: dict[str, View] = {}
        joint_count = len(self._world.arm.kinematics.joints)
        self.spaces: dict[str, Box[Any]] = {
            "joint_positions": Box(-2 * np.pi, 2 * np.pi, (joint_count,), np.float32),
            "gripper": Box(0, 1, (1,), np.float32),
            "tool_pose": Box(-FAR, FAR, (POSE_SIZE,), np.float32),
            "state": Box(-FAR, FAR, (state_size(self._world),), np.float32),
            "points": Box(-FAR, FAR, (POINT_COUNT, 3), np.float32),
        }
        for name, camera in self._cameras.items():
            self.spaces[f"rgb_{name}"] = Box(0, 255, (camera.height, camera.width, 3), np.uint8)
            self.spaces[f"depth_{name}"] = Box(0, FAR, (camera.height, camera.width), np.float32)

    @cached_property
    def rig(self) -> CameraRig:
        return CameraRig(self._scene.splats, self._world, self._task.marker())

    def checked(self, names: Iterable[str]) -> tuple[str, ...]:
        """The keys of an observation for which `names` were asked."""
        if not isinstance(names, Iterable):
            raise InputError(f"observations is {names!r:.60}. Give a list of names, such as ['rgb_fixed'].")
        asked = [names] if isinstance(names, str) else [str(name) for name in names]
        for name in asked:
            if name not in self.spaces:
                raise unknown_name("observation", name, self.spaces)
        return tuple(dict.fromkeys([*ALWAYS, *asked]))

    def forget(self) -> None:
        """The world has moved on, so the images drawn of it are out of date."""
        self._views.clear()

    def read(self, names: Iterable[str], start: Start) -> dict[str, np.ndarray]:
        body = proprioception(self._world.arm)
        return {name: body[name] if name in body else self._read(name, start) for name in names}

    def _read(self, name: str, start: Start) -> np.ndarray:
        if name == "state":
            state = privileged_state(self._world, self._task.scene_from_target(start), start.goal)
            return np.clip(state, -FAR, FAR)
        if name == "points":
            return self._points(start)
        kind, _, camera = name.partition("_")
        view = self._view(camera, start)
        return view.rgb.copy() if kind == "rgb" else np.minimum(view.depth, np.float32(FAR))

    def _view(self, camera: str, start: Start) -> View:
        if camera not in self._views:
            self._views[camera] = self.rig.draw(self._cameras[camera], start.goal)
        return self._views[camera]

    def _points(self, start: Start) -> np.ndarray:
        """An even selection of what all cameras see within the robot's reach; zeros if they see nothing."""
        clouds = [
            self.rig.back_project(c, self._view(name, start).depth) for name, c in self._cameras.items()
        ]
        points = np.vstack(clouds)
        points = points[np.linalg.norm(points, axis=1) < 1.3 * self._world.arm.model.reach[1]]
        if len(points) == 0:
            return np.zeros((POINT_COUNT, 3), np.float32)
        return points[np.linspace(0, len(points) - 1, POINT_COUNT).astype(int)].astype(np.float32)
