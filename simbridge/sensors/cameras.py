"""Draw a running world: the scene's splats, the robot and the goal's marker, each where its body is."""

import numpy as np

from reconstruct.scene.manifest import Camera
from reconstruct.transforms import invert, rigid, transform_points
from simbridge.physics.world import World
from simbridge.sensors.markers import Marker
from simbridge.sensors.robot_splats import link_splats
from simbridge.sensors.splat_bodies import SplatBodies, View


class CameraRig:
    def __init__(self, scene_splats: SplatBodies, world: World, marker: Marker | None) -> None:
        self._world, self._marker = world, marker
        links = link_splats(world.arm.model, world.rest_posture)
        self._links = list(links)
        self._splats = scene_splats.extended(list(links.values()))

    def draw(self, camera: Camera, goal: np.ndarray) -> View:
        world = self._world
        scene_from_body = [
            np.eye(4),
            *map(world.scene_from_object, range(len(world.objects))),
            *map(world.arm.scene_from_link, self._links),
        ]
        intrinsics, pose = np.array(camera.intrinsics), self.scene_from_camera(camera)
        view = self._splats.draw(intrinsics, pose, camera.width, camera.height, np.array(scene_from_body))
        if self._marker is None:
            return view
        return self._marker.painted(view, intrinsics, invert(pose) @ rigid(translation=goal))

    def scene_from_camera(self, camera: Camera) -> np.ndarray:
        scene_from_mount = self._world.arm.scene_from_tool() if camera.mount == "tool" else np.eye(4)
        return scene_from_mount @ camera.mount_from_camera

    def back_project(self, camera: Camera, depth: np.ndarray) -> np.ndarray:
        """The (N, 3) points, in the frame of the robot's base, of the pixels that have depth."""
        rows, columns = np.nonzero(depth)
        rays = np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(camera.intrinsics).T
        base_from_camera = self._world.arm.base_from_scene @ self.scene_from_camera(camera)
        return transform_points(base_from_camera, rays * depth[rows, columns, None])
