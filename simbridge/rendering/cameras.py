"""Render camera observations from snapshots of running simulations."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from reconstruct.core.transforms import invert
from reconstruct.scene.manifest import Camera
from simbridge.rendering.backdrops import BackdropRenderer
from simbridge.rendering.camera_placement import MAX_DEPTH_M, OBSERVED_POINT_COUNT, resize_camera
from simbridge.rendering.images import (
    View,
    apply_color_map,
    as_array_like,
    back_project_batch,
    subsample_points,
    to_numpy,
)
from simbridge.rendering.inferred import render_inferred_shares
from simbridge.rendering.markers import Marker, paint_goals
from simbridge.rendering.robot_meshes import make_link_looks
from simbridge.rendering.scene_splats import MAX_STATIC_LAYERS, BodyLook, SplatBodies
from simbridge.rendering.snapshots import Snapshot
from simbridge.sim.world import World

if TYPE_CHECKING:
    from simbridge.rendering.visual_randomization import RandomizedRenderer

# The observation `points` is cropped to this many times the arm's reach around its base.
MAX_POINT_DISTANCE_REACHES = 1.3


class CameraRig:
    """A scene's cameras, which render batches of snapshots from any worlds that are built like `world`."""

    def __init__(self, scene_splats: SplatBodies, world: World, marker: Marker | None) -> None:
        self.cameras = {camera.name: camera for camera in world.manifest.cameras}
        self._scene_splats, self._marker = scene_splats, marker
        self._entities = world.entities
        self._model = world.robot.model
        self._instance_ids = world.entities.instance_ids()
        self._base_from_scene = invert(np.array(world.robot.entry.scene_from_base))

    def observe(self, names: Collection[str], snapshots: Sequence[Snapshot]) -> dict[str, Any]:
        """Return batched observations of snapshots that share an image size, rendering each camera once."""

        @cache
        def render_once(name: str) -> tuple[Camera, View[Any]]:
            camera = resize_camera(self.cameras[name], snapshots[0].image_size)
            kinds = [kind for kind in ("rgb", "depth") if f"{kind}_{name}" in names]
            return camera, self.render(camera, snapshots, [*kinds, "depth"] if "points" in names else kinds)

        observations = {}
        for name in names:
            kind, _, camera = name.partition("_")
            if kind == "points":
                clouds = [self._back_project(*render_once(each), snapshots) for each in self.cameras]
                radius = MAX_POINT_DISTANCE_REACHES * self._model.reach[1]
                observations[name] = subsample_points(clouds, radius, OBSERVED_POINT_COUNT)
            elif kind == "rgb":
                observations[name] = render_once(camera)[1].rgb
            elif kind == "depth":
                observations[name] = render_once(camera)[1].depth.clip(max=MAX_DEPTH_M)
            else:
                ids = render_once(camera)[1].ids
                observations[name] = as_array_like(ids, self._instance_ids)[ids]
        return observations

    def observe_each(
        self, names: Iterable[str], snapshots: Sequence[Snapshot]
    ) -> list[dict[str, np.ndarray]]:
        """Return a dict of NumPy observations for each snapshot. Their image sizes may differ."""
        names = tuple(names)
        observations = []
        for _, group in groupby(snapshots, key=lambda snapshot: snapshot.image_size):
            same_size = list(group)
            batch = {name: to_numpy(rows) for name, rows in self.observe(names, same_size).items()}
            observations += [{name: rows[i] for name, rows in batch.items()} for i in range(len(same_size))]
        return observations

    def render(
        self, camera: Camera, snapshots: Sequence[Snapshot], kinds: Collection[str] = ("rgb",)
    ) -> View[Any]:
        """Render a camera for each snapshot. Only the image `kinds` ("rgb", "depth") get sensor noise."""
        if not any(snapshot.conditions for snapshot in snapshots):
            return self._render_nominal(camera, snapshots)
        episodes = [list(group) for _, group in groupby(snapshots, key=lambda snapshot: snapshot.conditions)]
        # Each episode may move its cameras, and too many static layers would thrash the cache.
        fixed = camera.mount == "scene" and len(episodes) * len(self.cameras) <= 2 * MAX_STATIC_LAYERS
        parts = [
            self._randomized_renderer.render(camera, episode, kinds, fixed)
            if episode[0].conditions
            else self._render_nominal(camera, episode).to_numpy()
            for episode in episodes
        ]
        return View(*(np.concatenate([vars(part)[image] for part in parts]) for image in vars(parts[0])))

    def render_inferred(self, camera: Camera, snapshots: Sequence[Snapshot]) -> np.ndarray:
        """Return the (V, H, W) share of each pixel that shows something that no photo saw."""
        poses = np.array([snapshot.scene_from_camera(camera) for snapshot in snapshots])
        scene_from_body = np.array([snapshot.scene_from_body for snapshot in snapshots])
        view = (np.array(camera.intrinsics), poses, camera.width, camera.height, scene_from_body)
        shares = render_inferred_shares(self._splats, *view)
        if camera.backdrop is not None:
            ids = self._splats.render(*view).to_numpy().ids
            shares[self._backdrops.find_photo_pixels(camera, poses[0], ids)] = 0
        return shares

    def _render_nominal(self, camera: Camera, snapshots: Sequence[Snapshot]) -> View[Any]:
        intrinsics = np.array(camera.intrinsics)
        poses = np.array([snapshot.scene_from_camera(camera) for snapshot in snapshots])
        scene_from_body = np.array([snapshot.scene_from_body for snapshot in snapshots])
        fixed = camera.mount == "scene"
        views = self._splats.render(intrinsics, poses, camera.width, camera.height, scene_from_body, fixed)
        if camera.backdrop is not None:  # This also applies the color map, which must leave the photo alone.
            views = self._backdrops.composite(views, camera, poses[0], scene_from_body, fixed)
        paint_goals(self._marker, views, intrinsics, poses, [snapshot.goal for snapshot in snapshots])
        if camera.color_map is None or camera.backdrop is not None:
            return views
        return replace(views, rgb=apply_color_map(views.rgb, camera.color_map))

    @cached_property
    def _link_looks(self) -> dict[int, BodyLook]:
        return make_link_looks(self._entities, self._scene_splats.illumination)

    @cached_property
    def _splats(self) -> SplatBodies:
        return self._scene_splats.add_entities(self._link_looks)

    @cached_property
    def _backdrops(self) -> BackdropRenderer:
        return BackdropRenderer(self._splats, self._entities.folder)

    @cached_property
    def _randomized_renderer(self) -> "RandomizedRenderer":
        from simbridge.rendering.visual_randomization import RandomizedRenderer, make_randomizable_splats

        splats = make_randomizable_splats(self._scene_splats, self._link_looks, self._entities)
        return RandomizedRenderer(splats, self._entities, self._marker)

    def _back_project(self, camera: Camera, view: View[Any], snapshots: Sequence[Snapshot]) -> Any:
        """Back-project depth as a real robot would, from its encoders and the camera's stored pose."""
        is_on_tool = camera.mount == "tool"
        mounts = [snapshot.base_from_tool if is_on_tool else self._base_from_scene for snapshot in snapshots]
        base_from_camera = np.array(mounts) @ camera.mount_from_camera
        return back_project_batch(view.depth, np.array(camera.intrinsics), base_from_camera)
