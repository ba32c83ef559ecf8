"""Draw a running world: the scene's splats, the robot and the goal's marker, each where its body is."""

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.scene.manifest import Camera
from reconstruct.transforms import rigid, transform_points
from simbridge.physics.world import World
from simbridge.sensors.robot_splats import link_splats
from simbridge.sensors.splat_bodies import SplatBodies, View


class CameraRig:
    def __init__(self, scene_splats: SplatBodies, world: World, marker: Gaussians | None) -> None:
        self._world = world
        links = link_splats(world.arm.model, world.rest_posture)
        self._links = list(links)
        self._splats = scene_splats.extended([*links.values(), *([] if marker is None else [marker])])

    def draw(self, camera: Camera, goal: np.ndarray) -> View:
        world = self._world
        scene_from_body = [
            np.eye(4),
            *map(world.scene_from_object, range(len(world.objects))),
            *map(world.arm.scene_from_link, self._links),
            rigid(translation=goal),
        ]
        return self._splats.draw(
            np.array(camera.intrinsics),
            self.scene_from_camera(camera),
            camera.width,
            camera.height,
            np.array(scene_from_body[: self._splats.body_count]),
        )

    def scene_from_camera(self, camera: Camera) -> np.ndarray:
        scene_from_mount = self._world.arm.scene_from_tool() if camera.mount == "tool" else np.eye(4)
        return scene_from_mount @ camera.mount_from_camera

    def back_project(self, camera: Camera, depth: np.ndarray) -> np.ndarray:
        """The (N, 3) points, in the frame of the robot's base, of the pixels that have depth."""
        rows, columns = np.nonzero(depth)
        rays = np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(camera.intrinsics).T
        base_from_camera = self._world.arm.base_from_scene @ self.scene_from_camera(camera)
        return transform_points(base_from_camera, rays * depth[rows, columns, None])
