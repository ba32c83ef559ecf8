"""All that cameras need of a world at one moment. It is small, so physics can run in another process."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from reconstruct.scene.manifest import Camera
from simbridge.core.arguments import ImageSize
from simbridge.core.poses import apply_pose_delta
from simbridge.randomization.domain_params import NOMINAL_PARAMS, DomainParams
from simbridge.randomization.parameters import AXES, CAMERA_ROTATIONS

if TYPE_CHECKING:
    from simbridge.sim.world import World


@dataclass(frozen=True)
class Snapshot:
    scene_from_body: np.ndarray  # (entities, 4, 4), in the order of `World.entities`
    scene_from_tool: np.ndarray
    base_from_tool: np.ndarray  # As the robot believes it to be.
    goal: np.ndarray  # (3,), in the scene frame
    conditions: DomainParams = NOMINAL_PARAMS
    step: int = 0
    time: float = 0.0
    image_size: ImageSize | None = None  # With None, each camera keeps its own size.
    history: tuple["Snapshot", ...] = ()  # In order, for as far back as a late or slow camera looks.

    @classmethod
    def from_world(
        cls, world: "World", goal: np.ndarray, step: int = 0, image_size: ImageSize | None = None
    ) -> Self:
        poses = world.scene_from_entities(), world.robot.scene_from_tool(), world.robot.base_from_tool()
        return cls(*poses, goal, world.conditions, step, step / world.control.rate, image_size)

    def scene_from_camera(self, camera: Camera) -> np.ndarray:
        """Where it really is, which is not quite where it is thought to be if it has been bumped."""
        pose = np.array(camera.mount_from_camera)
        if self.conditions:
            shift = self.conditions.get_vector("camera_{}_m", AXES, camera.name)
            turn = self.conditions.get_vector("camera_{}_rad", CAMERA_ROTATIONS, camera.name)
            pose = pose @ apply_pose_delta(np.eye(4), np.concatenate([shift, turn]))
        return self.scene_from_tool @ pose if camera.mount == "tool" else pose

    def rewind(self, seconds: float) -> "Snapshot":
        """With the poses of a while ago. Before the episode began, nothing moved."""
        if not seconds or not self.history:
            return self
        moments = [*self.history, self]
        place = float(np.interp(self.time - seconds, [each.time for each in moments], range(len(moments))))
        first = min(int(place), len(moments) - 2)
        old, new, share = moments[first], moments[first + 1], place - first
        return replace(
            self,
            scene_from_body=_interpolate_poses(old.scene_from_body, new.scene_from_body, share),
            scene_from_tool=_interpolate_poses(old.scene_from_tool, new.scene_from_tool, share),
            base_from_tool=_interpolate_poses(old.base_from_tool, new.base_from_tool, share),
        )


def _interpolate_poses(old: np.ndarray, new: np.ndarray, share: float) -> np.ndarray:
    """The mean of two rotations is no rotation, so the nearest one is taken. What stood still stays exact."""
    poses = old + share * (new - old)
    left, _, right = np.linalg.svd(poses[..., :3, :3])
    still = (old == new).all(axis=(-1, -2), keepdims=True)
    poses[..., :3, :3] = np.where(still, old[..., :3, :3], left @ right)
    return poses
