"""Show a world's bodies and cameras in viser, in layers that can be hidden, and update their poses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
import viser
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import Gaussians
from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.scene.entities import BACKGROUND_INDEX, ROBOT_KINDS, Entity
from reconstruct.scene.manifest import Camera
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.splat_operations import compute_splat_axes, get_splat_colors, select_splats
from reconstruct.scene.supports import make_support_mesh
from simbridge.rendering.markers import BALL_RADIUS_M
from simbridge.rendering.robot_splats import make_link_splats
from simbridge.rendering.snapshots import Snapshot
from simbridge.reports.outlines import get_object_color
from simbridge.scene import Scene
from simbridge.sim.world import World

LAYERS = {"Splats": True, "Robot": True, "Collision shapes": False, "Cameras": True, "Scan's views": False}
GRAY, ORANGE, BLUE, GREEN = (150, 155, 165), (255, 140, 0), (30, 110, 230), (25, 230, 65)


def to_viser_pose(matrix: Any) -> dict[str, Any]:
    matrix = np.asarray(matrix)
    wxyz = Rotation.from_matrix(matrix[:3, :3]).as_quat(scalar_first=True)
    return {"position": matrix[:3, 3], "wxyz": wxyz}


def _read_collision_meshes(folder: Path, entity: Entity) -> list[trimesh.Trimesh]:
    """Return the collision shapes of a link or a rigid object, in its own frame."""
    if entity.tree is not None:
        return read_link_meshes(entity.tree, entity.link, "collision")
    assert entity.entry is not None
    return [trimesh.Trimesh(*read_triangles(folder / entity.entry.collision))]


class ViserScene:
    def __init__(self, api: viser.SceneApi, scene: Scene, world: World) -> None:
        self._api = api
        manifest = world.manifest
        bodies = scene.splats
        self.layers: dict[str, list[Any]] = {name: [] for name in LAYERS}
        # Splats need no lighting, so an environment map and shadows would only slow down a weak GPU.
        api.configure_environment_map(None)
        api.configure_default_lights(cast_shadow=False)
        api.add_light_ambient("/light", intensity=1.5)
        self._frames = [api.add_frame(f"/{entity.index}", show_axes=False) for entity in world.entities]
        for body in range(bodies.body_count):
            self._add_splats("Splats", body, select_splats(bodies.gaussians, bodies.bodies.numpy() == body))
        postures = {name: robot.rest_posture for name, robot in world.robots.items()}
        for body, splats in make_link_splats(world.entities, postures).items():
            self._add_splats("Robot", body, splats)
        self._add_collision_shapes(world)
        self._cameras = [(camera, self._add_camera("Cameras", camera, ORANGE)) for camera in manifest.cameras]
        for camera in manifest.scan_cameras:
            self._add_camera("Scan's views", camera, BLUE)
        self.goal = api.add_icosphere("/goal", BALL_RADIUS_M, GREEN, visible=False)

    def show(self, snapshot: Snapshot) -> None:
        for frame, pose in zip(self._frames, snapshot.scene_from_body, strict=True):
            frame.position, frame.wxyz = to_viser_pose(pose).values()
        for camera, frustum in self._cameras:
            frustum.position, frustum.wxyz = to_viser_pose(snapshot.scene_from_camera(camera)).values()
        self.goal.position = snapshot.goal

    def _add_splats(self, layer: str, body: int, splats: Gaussians) -> None:
        if len(splats):
            axes = (compute_splat_axes(splats) * splats.log_scales.exp()[:, None]).numpy()
            opacities = splats.opacity_logits.sigmoid().numpy()[:, None]
            handle = self._api.add_gaussian_splats(
                f"/{body}/splats", splats.means.numpy(), axes @ axes.mT, get_splat_colors(splats), opacities
            )
            self.layers[layer].append(handle)

    def _add_collision_shapes(self, world: World) -> None:
        manifest, folder, entities = world.manifest, world.folder, world.entities
        for support in [*manifest.supports, *world.stands]:
            slab = trimesh.Trimesh(*make_support_mesh(support))
            self._add_shape(BACKGROUND_INDEX, [slab.apply_transform(support.scene_from_support)], GRAY)
        if manifest.background.collision is not None:
            shell = trimesh.Trimesh(*read_triangles(folder / manifest.background.collision))
            self._add_shape(BACKGROUND_INDEX, [shell], GRAY)
        for fixture in entities.of_kind("fixture"):
            self._add_shape(fixture.index, _read_collision_meshes(folder, fixture), GRAY)
        for number, base in enumerate(entities.of_kind("object")):
            color = tuple(bytes.fromhex(get_object_color(number)[1:]))
            for link in entities.links_of(base):
                self._add_shape(link.index, _read_collision_meshes(folder, link), color)
        for link in entities.of_kind(*ROBOT_KINDS):
            self._add_shape(link.index, _read_collision_meshes(folder, link), ORANGE)

    def _add_shape(self, body: int, meshes: Sequence[trimesh.Trimesh], color: Any) -> None:
        layer = self.layers["Collision shapes"]
        for mesh in meshes:
            name = f"/{body}/shape_{len(layer)}"
            shape = self._api.add_mesh_simple(name, mesh.vertices, mesh.faces, color=color, flat_shading=True)
            layer.append(shape)

    def _add_camera(self, layer: str, camera: Camera, color: Any) -> Any:
        fov, aspect = 2 * np.arctan(camera.height / 2 / camera.intrinsics[1][1]), camera.width / camera.height
        name = f"/cameras/{layer}_{len(self.layers[layer])}"
        pose = to_viser_pose(camera.mount_from_camera)
        style: dict[str, Any] = {"scale": 0.04, "thickness": 0.002, "color": color}
        handle = self._api.add_camera_frustum(name, fov, aspect, **style, **pose)
        self.layers[layer].append(handle)
        return handle
