"""Draw running worlds: the scene's splats, the robot and the goal's marker, each where its body is."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.core.transforms import invert
from reconstruct.scene.manifest import Camera
from simbridge.rendering.camera_placement import MAX_DEPTH_M, OBSERVED_POINT_COUNT, resize_camera
from simbridge.rendering.images import (
    View,
    apply_color_map,
    as_array_like,
    back_project_batch,
    subsample_points,
    to_numpy,
)
from simbridge.rendering.markers import Marker, paint_goals
from simbridge.rendering.scene_splats import MAX_STATIC_LAYERS, SplatBodies
from simbridge.rendering.snapshots import Snapshot
from simbridge.rendering.visual_randomization import RandomizedRenderer
from simbridge.sim.world import World

# `points` lie within this many times the arm's reach of its base.
MAX_POINT_DISTANCE_REACHES = 1.3


class CameraRig:
    """Serves any number of worlds like `world`. What it gives has a row for each snapshot."""

    def __init__(self, scene_splats: SplatBodies, world: World, marker: Marker | None) -> None:
        self.cameras = {camera.name: camera for camera in world.manifest.cameras}
        self._scene_splats, self._marker = scene_splats, marker
        self._entities = world.entities
        self._model = world.robot.model
        self._instance_ids = world.entities.instance_ids()
        self._base_from_scene = invert(np.array(world.robot.entry.scene_from_base))
        self._rest_postures = {name: robot.rest_posture for name, robot in world.robots.items()}

    def observe(self, names: Collection[str], snapshots: Sequence[Snapshot]) -> dict[str, Any]:
        """The observations that come from cameras, at one image size. Each camera is drawn once."""

        @cache
        def look(name: str) -> tuple[Camera, View[Any]]:
            camera = resize_camera(self.cameras[name], snapshots[0].image_size)
            kinds = [kind for kind in ("rgb", "depth") if f"{kind}_{name}" in names]
            return camera, self.render(camera, snapshots, kinds + ["depth"] * ("points" in names))

        found = {}
        for name in names:
            kind, _, camera = name.partition("_")
            if kind == "points":
                clouds = [self._cloud(*look(each), snapshots) for each in self.cameras]
                found[name] = subsample_points(
                    clouds, MAX_POINT_DISTANCE_REACHES * self._model.reach[1], OBSERVED_POINT_COUNT
                )
            elif kind == "rgb":
                found[name] = look(camera)[1].rgb
            elif kind == "depth":
                found[name] = look(camera)[1].depth.clip(max=MAX_DEPTH_M)
            else:
                ids = look(camera)[1].ids
                found[name] = as_array_like(ids, self._instance_ids)[ids]
        return found

    def observe_each(
        self, names: Iterable[str], snapshots: Sequence[Snapshot]
    ) -> list[dict[str, np.ndarray]]:
        """The same, as NumPy arrays in a dict for each snapshot. Here their image sizes may differ."""
        names, found = tuple(names), []
        for _, group in groupby(snapshots, key=lambda snapshot: snapshot.image_size):
            alike = list(group)
            batch = {name: to_numpy(rows) for name, rows in self.observe(names, alike).items()}
            found += [{name: rows[index] for name, rows in batch.items()} for index in range(len(alike))]
        return found

    def render(
        self, camera: Camera, snapshots: Sequence[Snapshot], kinds: Collection[str] = ("rgb",)
    ) -> View[Any]:
        if not any(snapshot.conditions for snapshot in snapshots):
            return self._draw_as_stored(camera, snapshots)
        episodes = [list(group) for _, group in groupby(snapshots, key=lambda snapshot: snapshot.conditions)]
        # Each episode may have its cameras elsewhere, and too many backdrops would only push each other out.
        fixed = camera.mount == "scene" and len(episodes) * len(self.cameras) <= 2 * MAX_STATIC_LAYERS
        parts = [
            self._realism.render(camera, moments, kinds, fixed)
            if moments[0].conditions
            else self._draw_as_stored(camera, moments).to_numpy()
            for moments in episodes
        ]
        return View(*(np.concatenate([vars(part)[image] for part in parts]) for image in vars(parts[0])))

    def _draw_as_stored(self, camera: Camera, snapshots: Sequence[Snapshot]) -> View[Any]:
        intrinsics = np.array(camera.intrinsics)
        poses = np.array([snapshot.scene_from_camera(camera) for snapshot in snapshots])
        scene_from_body = np.array([snapshot.scene_from_body for snapshot in snapshots])
        fixed = camera.mount == "scene"
        views = self._splats.render(intrinsics, poses, camera.width, camera.height, scene_from_body, fixed)
        paint_goals(self._marker, views, intrinsics, poses, [snapshot.goal for snapshot in snapshots])
        return (
            views
            if camera.color_map is None
            else replace(views, rgb=apply_color_map(views.rgb, camera.color_map))
        )

    @cached_property
    def _links(self) -> dict[int, Gaussians]:
        # Imported here because trimesh is slow to load, and many runs draw nothing.
        from simbridge.rendering.robot_splats import make_link_splats

        return make_link_splats(self._entities, self._rest_postures)

    @cached_property
    def _splats(self) -> SplatBodies:
        return self._scene_splats.add_entities(self._links)

    @cached_property
    def _realism(self) -> RandomizedRenderer:
        from simbridge.rendering.visual_randomization import make_randomizable_splats

        splats = make_randomizable_splats(self._scene_splats, self._links, self._entities)
        return RandomizedRenderer(splats, self._entities, self._marker)

    def _cloud(self, camera: Camera, view: View[Any], snapshots: Sequence[Snapshot]) -> Any:
        """Placed as the robot would place it: from its encoders, and the camera's pose as it was stored."""
        mounts = [
            each.base_from_tool if camera.mount == "tool" else self._base_from_scene for each in snapshots
        ]
        return back_project_batch(
            view.depth, np.array(camera.intrinsics), np.array(mounts) @ camera.mount_from_camera
        )
