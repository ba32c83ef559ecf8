"""Draw running worlds: the scene's splats, the robot and the goal's marker, each where its body is."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from reconstruct.scene.manifest import Camera
from simbridge.physics.world import World
from simbridge.sensors.clouds import back_project, even_selection
from simbridge.sensors.colors import recolored
from simbridge.sensors.images import View, to_numpy
from simbridge.sensors.markers import Marker
from simbridge.sensors.observer import FAR, POINT_COUNT
from simbridge.sensors.snapshots import Snapshot
from simbridge.sensors.splat_bodies import SplatBodies

# `points` lie within this many times the arm's reach of its base.
POINT_RANGE = 1.3


class CameraRig:
    """Serves any number of worlds like `world`. What it gives has a row for each snapshot."""

    def __init__(self, scene_splats: SplatBodies, world: World, marker: Marker | None) -> None:
        self.cameras = {camera.name: camera for camera in world.manifest.cameras}
        self._scene_splats, self._marker = scene_splats, marker
        self._model, self._base_from_scene = world.arm.model, world.arm.base_from_scene
        self._robot = (world.folder, world.robot, world.manifest.light, world.rest_posture)

    def observe(self, names: Iterable[str], snapshots: Sequence[Snapshot]) -> dict[str, Any]:
        """The observations that come from cameras. Each camera that they need is drawn once."""
        view = cache(lambda camera: self.draw(self.cameras[camera], snapshots))
        found = {}
        for name in names:
            kind, _, camera = name.partition("_")
            if kind == "points":
                clouds = [self._cloud(c, view(c.name).depth, snapshots) for c in self.cameras.values()]
                found[name] = even_selection(clouds, POINT_RANGE * self._model.reach[1], POINT_COUNT)
            else:
                found[name] = view(camera).rgb if kind == "rgb" else view(camera).depth.clip(max=FAR)
        return found

    def observe_each(
        self, names: Iterable[str], snapshots: Sequence[Snapshot]
    ) -> list[dict[str, np.ndarray]]:
        """The same, as NumPy arrays in a dict for each snapshot."""
        batch = {name: to_numpy(rows) for name, rows in self.observe(names, snapshots).items()}
        return [{name: rows[index] for name, rows in batch.items()} for index in range(len(snapshots))]

    def draw(self, camera: Camera, snapshots: Sequence[Snapshot]) -> View[Any]:
        intrinsics, poses = np.array(camera.intrinsics), _scene_from_camera(camera, snapshots)
        scene_from_body = np.array([snapshot.scene_from_body for snapshot in snapshots])
        fixed = camera.mount == "scene"
        views = self._splats.draw(intrinsics, poses, camera.width, camera.height, scene_from_body, fixed)
        if self._marker is not None:
            poses[:, :3, 3] -= [snapshot.goal for snapshot in snapshots]
            self._marker.paint(views, intrinsics, np.linalg.inv(poses))
        return (
            views if camera.color_map is None else replace(views, rgb=recolored(views.rgb, camera.color_map))
        )

    @cached_property
    def _splats(self) -> SplatBodies:
        # Imported here because trimesh is slow to load, and many runs draw nothing.
        from simbridge.sensors.robot_splats import link_splats

        return self._scene_splats.extended(link_splats(*self._robot))

    def _cloud(self, camera: Camera, depth: Any, snapshots: Sequence[Snapshot]) -> Any:
        base_from_camera = self._base_from_scene @ _scene_from_camera(camera, snapshots)
        return back_project(depth, np.array(camera.intrinsics), base_from_camera)


def _scene_from_camera(camera: Camera, snapshots: Sequence[Snapshot]) -> np.ndarray:
    return np.array([snapshot.scene_from_camera(camera) for snapshot in snapshots])
