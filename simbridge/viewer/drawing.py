"""Put a world's bodies on a viser page, in layers that can be hidden, and move them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import trimesh
import viser
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import Gaussians
from reconstruct.assets.mesh_files import link_meshes
from reconstruct.scene.manifest import Camera
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.splat_colors import colors_of, rows_of
from reconstruct.scene.splat_transforms import axes_of
from reconstruct.scene.support_solids import support_mesh
from reconstruct.scene.urdf import read_urdf
from simbridge.rendering.markers import BALL_RADIUS
from simbridge.rendering.robot_splats import link_splats
from simbridge.rendering.snapshots import Snapshot
from simbridge.reports.outlines import object_color
from simbridge.scene import Scene
from simbridge.sim.world import World

LAYERS = {"Splats": True, "Robot": True, "Collision shapes": False, "Cameras": True, "Scan's views": False}
GREY, ORANGE, BLUE, GREEN = (150, 155, 165), (255, 140, 0), (30, 110, 230), (25, 230, 65)


def pose_of(matrix: Any) -> dict[str, Any]:
    matrix = np.asarray(matrix)
    return {
        "position": matrix[:3, 3],
        "wxyz": Rotation.from_matrix(matrix[:3, :3]).as_quat(scalar_first=True),
    }


class Drawing:
    def __init__(self, api: viser.SceneApi, scene: Scene, world: World) -> None:
        self._api, manifest, bodies = api, world.manifest, scene.splats
        self.layers: dict[str, list[Any]] = {name: [] for name in LAYERS}
        # Splats need no light. A map of the surroundings and shadows would only slow a weak GPU.
        api.configure_environment_map(None)
        api.configure_default_lights(cast_shadow=False)
        api.add_light_ambient("/light", intensity=1.5)
        self._frames = [
            api.add_frame(f"/{body}", show_axes=False) for body in range(len(world.scene_from_bodies()))
        ]
        for body in range(bodies.body_count):
            self._add_splats("Splats", body, rows_of(bodies.gaussians, bodies.bodies.numpy() == body))
        links = link_splats(world.folder, world.robot.entry, manifest.light, world.robot.rest_posture)
        for body, splats in enumerate(links, start=bodies.body_count):
            self._add_splats("Robot", body, splats)
        self._add_collision_shapes(world)
        self._cameras = [(camera, self._add_camera("Cameras", camera, ORANGE)) for camera in manifest.cameras]
        for camera in manifest.scan_cameras:
            self._add_camera("Scan's views", camera, BLUE)
        self.goal = api.add_icosphere("/goal", BALL_RADIUS, GREEN, visible=False)

    def show(self, moment: Snapshot) -> None:
        poses = [*moment.scene_from_body, *(moment.scene_from_camera(camera) for camera, _ in self._cameras)]
        for handle, pose in zip(
            [*self._frames, *(handle for _, handle in self._cameras)], poses, strict=True
        ):
            handle.position, handle.wxyz = pose_of(pose).values()
        self.goal.position = moment.goal

    def _add_splats(self, layer: str, body: int, splats: Gaussians) -> None:
        if len(splats):
            axes = (axes_of(splats) * splats.log_scales.exp()[:, None]).numpy()
            opacities = splats.opacity_logits.sigmoid().numpy()[:, None]
            handle = self._api.add_gaussian_splats(
                f"/{body}/splats", splats.means.numpy(), axes @ axes.mT, colors_of(splats), opacities
            )
            self.layers[layer].append(handle)

    def _add_collision_shapes(self, world: World) -> None:
        manifest, folder = world.manifest, world.folder
        for support in [*manifest.supports, *world.stands]:
            slab = trimesh.Trimesh(*support_mesh(support))
            self._add_shape(0, [slab.apply_transform(support.scene_from_support)], GREY)
        fixed = [(entry.collision, entry.scene_from_object) for entry in manifest.fixtures]
        for file, pose in [(manifest.background.collision, np.eye(4).tolist()), *fixed]:
            if file is not None:
                self._add_shape(
                    0, [trimesh.Trimesh(*read_triangles(folder / file)).apply_transform(pose)], GREY
                )
        later = len(manifest.objects) + 1  # The parts of objects with joints follow the objects.
        for index, entry in enumerate(manifest.objects):
            color = tuple(bytes.fromhex(object_color(index)[1:]))
            if entry.kind == "rigid":
                self._add_shape(
                    index + 1, [trimesh.Trimesh(*read_triangles(folder / entry.collision))], color
                )
                continue
            tree = read_urdf(folder / entry.urdf)
            for body, link in zip(
                [index + 1, *range(later, later + len(entry.parts))], tree.links, strict=True
            ):
                self._add_shape(body, link_meshes(tree, link, "collision"), color)
            later += len(entry.parts)
        for body, link in enumerate(world.robot.links, start=later):
            self._add_shape(body, link_meshes(world.robot.model.tree, link, "collision"), ORANGE)

    def _add_shape(self, body: int, meshes: Sequence[trimesh.Trimesh], color: Any) -> None:
        layer = self.layers["Collision shapes"]
        for mesh in meshes:
            name = f"/{body}/shape_{len(layer)}"
            layer.append(
                self._api.add_mesh_simple(name, mesh.vertices, mesh.faces, color=color, flat_shading=True)
            )

    def _add_camera(self, layer: str, camera: Camera, color: Any) -> Any:
        fov, aspect = 2 * np.arctan(camera.height / 2 / camera.intrinsics[1][1]), camera.width / camera.height
        name = f"/cameras/{layer}_{len(self.layers[layer])}"
        handle = self._api.add_camera_frustum(
            name, fov, aspect, scale=0.04, thickness=0.002, color=color, **pose_of(camera.mount_from_camera)
        )
        self.layers[layer].append(handle)
        return handle
