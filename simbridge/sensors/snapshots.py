"""All that cameras need of a world at one moment. It is small, so physics can run in another process."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from reconstruct.scene.manifest import Camera

if TYPE_CHECKING:
    from simbridge.physics.world import World


@dataclass(frozen=True)
class Snapshot:
    scene_from_body: np.ndarray  # (B, 4, 4), as `World` orders them
    scene_from_tool: np.ndarray
    goal: np.ndarray  # (3,), in the scene frame

    @classmethod
    def of(cls, world: "World", goal: np.ndarray) -> Self:
        return cls(world.scene_from_bodies(), world.arm.scene_from_tool(), goal)

    def scene_from_camera(self, camera: Camera) -> np.ndarray:
        mount_from_camera = np.array(camera.mount_from_camera)
        return self.scene_from_tool @ mount_from_camera if camera.mount == "tool" else mount_from_camera
