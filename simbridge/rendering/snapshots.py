"""The state of a world that rendering needs. It is small, so physics can run in another process."""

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
    """The poses of all bodies at one control step."""

    scene_from_body: np.ndarray  # (entities, 4, 4), in the order of `World.entities`
    scene_from_tool: np.ndarray
    base_from_tool: np.ndarray  # According to the encoders.
    goal: np.ndarray  # (3,), in the scene frame
    conditions: DomainParams = NOMINAL_PARAMS
    step: int = 0
    time: float = 0.0
    image_size: ImageSize | None = None  # With None, each camera keeps its own size.
    history: tuple["Snapshot", ...] = ()  # Earlier snapshots, oldest first, for latency and motion blur.

    @classmethod
    def from_world(
        cls, world: "World", goal: np.ndarray, step: int = 0, image_size: ImageSize | None = None
    ) -> Self:
        poses = world.scene_from_entities(), world.robot.scene_from_tool(), world.robot.base_from_tool()
        return cls(*poses, goal, world.conditions, step, step / world.control.rate, image_size)

    def scene_from_camera(self, camera: Camera) -> np.ndarray:
        """Return a camera's true 4x4 pose, which includes the episode's random offset."""
        pose = np.array(camera.mount_from_camera)
        if self.conditions:
            shift = self.conditions.get_vector("camera_{}_m", AXES, camera.name)
            turn = self.conditions.get_vector("camera_{}_rad", CAMERA_ROTATIONS, camera.name)
            pose = pose @ apply_pose_delta(np.eye(4), np.concatenate([shift, turn]))
        return self.scene_from_tool @ pose if camera.mount == "tool" else pose

    def rewind(self, seconds: float) -> "Snapshot":
        """Return a snapshot with the poses from `seconds` ago, but no earlier than the episode's start."""
        if not seconds or not self.history:
            return self
        snapshots = [*self.history, self]
        times = [snapshot.time for snapshot in snapshots]
        position = float(np.interp(self.time - seconds, times, range(len(snapshots))))
        first = min(int(position), len(snapshots) - 2)
        old, new, fraction = snapshots[first], snapshots[first + 1], position - first
        return replace(
            self,
            scene_from_body=_interpolate_poses(old.scene_from_body, new.scene_from_body, fraction),
            scene_from_tool=_interpolate_poses(old.scene_from_tool, new.scene_from_tool, fraction),
            base_from_tool=_interpolate_poses(old.base_from_tool, new.base_from_tool, fraction),
        )


def _interpolate_poses(old: np.ndarray, new: np.ndarray, fraction: float) -> np.ndarray:
    """Interpolate linearly, and project onto the nearest rotation by SVD. Unchanged poses stay exact."""
    poses = old + fraction * (new - old)
    left, _, right = np.linalg.svd(poses[..., :3, :3])
    is_unchanged = (old == new).all(axis=(-1, -2), keepdims=True)
    poses[..., :3, :3] = np.where(is_unchanged, old[..., :3, :3], left @ right)
    return poses
