"""Show a world's bodies and cameras in viser, in layers that can be hidden, and update their poses."""

import hashlib
import pickle
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
import viser
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.illumination import Illumination
from cuda_kernels.meshes import Mesh
from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.scene.entities import BACKGROUND_INDEX, ROBOT_KINDS, Entity
from reconstruct.scene.manifest import Camera
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.splat_operations import compute_splat_axes, get_splat_colors, select_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.supports import make_support_mesh
from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.markers import BALL_RADIUS_M, Marker
from simbridge.rendering.robot_meshes import make_link_looks
from simbridge.rendering.snapshots import Snapshot
from simbridge.reports.outlines import get_object_color
from simbridge.scene import Scene
from simbridge.sim.world import World
from simbridge.viewer.camera_images import CameraImages
from simbridge.viewer.overlays import outline_reach

LAYERS = {
    "Splats": True,
    "Inferred fill": False,  # It is a closed room, which hides the scene from outside.
    "Robot": True,
    "Reach": True,
    "Labels": True,
    "Cameras": True,
    "Camera images": True,
    "Collision shapes": False,
    "Scan's views": False,
}
GRAY, ORANGE, BLUE, GREEN = (150, 155, 165), (255, 140, 0), (30, 110, 230), (25, 230, 65)
MAX_MESH_CELL_M = 0.003  # The level of detail of the robot.
RED = (235, 30, 30)
FRUSTUM_SIZE_M = 0.04
LABEL_GAP_M = 0.01
LINE_STYLE: dict[str, Any] = {"thickness": 2.5, "thickness_units": "screen"}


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
    """Draws one world at a time. Nodes that the next world shares are not sent to the browser again."""

    def __init__(self, server: viser.ViserServer) -> None:
        self._server, self._api = server, server.scene
        # Splats need no lighting, so an environment map and shadows would only slow down a weak GPU.
        self._api.configure_environment_map(None)
        self._api.configure_default_lights(cast_shadow=False)
        self._api.add_light_ambient("/light", intensity=1.5)
        self._goal = self._api.add_icosphere("/goal", BALL_RADIUS_M, GREEN, visible=False)
        self._images = CameraImages(server.gui)
        self._nodes: dict[str, tuple[str | None, Any]] = {}  # Each node's layer and handle, parents first.
        self._used: set[str] = set()
        with server.gui.add_folder("Show"):
            self._checkboxes = {name: server.gui.add_checkbox(name, shown) for name, shown in LAYERS.items()}

    def is_shown(self, layer: str) -> bool:
        return bool(self._checkboxes[layer].value)

    def get_frame_name(self, entity: Entity) -> str:
        """Return the name of the node that moves with an entity."""
        return str(self._frames[entity.index].name)

    def load(
        self, scene: Scene, world: World, marker: Marker | None = None, unreachable: Collection[str] = ()
    ) -> None:
        """Draw a world in place of the last one. The objects in `unreachable` get a red dot."""
        manifest, bodies = world.manifest, scene.without_fill().splats
        self._used.clear()
        self._frames = [self._add_frame(entity.kind, entity.name) for entity in world.entities]
        self._poses = np.zeros((len(self._frames), 4, 4))
        for body in range(bodies.body_count):
            self._add_splats("Splats", body, select_splats(bodies.gaussians, bodies.bodies.numpy() == body))
        if manifest.background.fill is not None:
            self._add_splats(
                "Inferred fill", BACKGROUND_INDEX, read_ply(world.folder / manifest.background.fill)
            )
        for body, look in make_link_looks(world.entities, bodies.illumination).items():
            if look.splats is not None:
                self._add_splats("Robot", body, look.splats)
            for mesh in look.meshes:
                self._add_mesh("Robot", body, mesh, bodies.illumination)
        self._add_collision_shapes(world)
        self._add("Reach", "", self._api.add_line_segments, outline_reach(world.robot), GREEN, **LINE_STYLE)
        for entity in world.entities.of_kind("object", "fixture"):
            assert entity.entry is not None
            parent, height = self.get_frame_name(entity), entity.entry.size[2]
            self._add_label("Labels", parent, entity.name, (0.0, 0.0, height + LABEL_GAP_M))
            if entity.name in unreachable:
                self._add("Reach", parent, self._api.add_icosphere, LABEL_GAP_M, RED, position=(0, 0, height))
        self._cameras = [(camera, self._add_frame("camera", camera.name)) for camera in manifest.cameras]
        self._frusta = {}
        for camera, frame in self._cameras:
            self._frusta[camera.name] = self._add_frustum("Cameras", frame.name, camera, np.eye(4), ORANGE)
            self._add_label("Cameras", frame.name, camera.name, (0.0, 0.0, 0.0))
        for camera in manifest.scan_cameras:
            self._add_frustum("Scan's views", "", camera, camera.mount_from_camera, BLUE)
        for name in reversed([name for name in self._nodes if name not in self._used]):
            self._nodes.pop(name)[1].remove()
        self._goal.visible = marker is not None
        self._images.load(CameraRig(scene.splats, world, marker))

    def show(self, snapshot: Snapshot) -> None:
        with self._server.atomic():
            for index in np.flatnonzero((snapshot.scene_from_body != self._poses).any(axis=(1, 2))):
                frame = self._frames[index]
                frame.position, frame.wxyz = to_viser_pose(snapshot.scene_from_body[index]).values()
            self._poses = snapshot.scene_from_body
            for camera, frame in self._cameras:
                frame.position, frame.wxyz = to_viser_pose(snapshot.scene_from_camera(camera)).values()
            self._goal.position = snapshot.goal
            for layer, handle in [*self._nodes.values(), ("Camera images", self._images.panel)]:
                if layer is not None and handle.visible != self.is_shown(layer):
                    handle.visible = self.is_shown(layer)
        if self.is_shown("Camera images") and self._server.get_clients():
            for name, image in self._images.update(snapshot).items():
                self._frusta[name].image = image

    def _add(
        self, layer: str | None, parent: str, add: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        """Call one of viser's `add_*` methods, unless the same call has made a node before."""
        digest = hashlib.sha256(pickle.dumps((layer, arguments, options))).hexdigest()[:16]
        name = f"{parent}/{digest}"
        if name not in self._nodes:
            visible = layer is None or self.is_shown(layer)
            self._nodes[name] = layer, add(name, *arguments, **options, visible=visible)
        self._used.add(name)
        return self._nodes[name][1]

    def _add_frame(self, kind: str, name: str) -> Any:
        # A user's name may hold a slash, which would nest the nodes.
        return self._add(None, "", self._make_frame, f"{kind} {name}")

    def _make_frame(self, name: str, _identity: str, visible: bool) -> Any:
        return self._api.add_frame(name, show_axes=False, visible=visible)

    def _add_splats(self, layer: str, body: int, splats: Gaussians) -> None:
        if len(splats):
            axes = (compute_splat_axes(splats) * splats.log_scales.exp()[:, None]).numpy()
            opacities = splats.opacity_logits.sigmoid().numpy()[:, None]
            arrays = splats.means.numpy(), axes @ axes.mT, get_splat_colors(splats), opacities
            self._add(layer, self._frames[body].name, self._api.add_gaussian_splats, *arrays)

    def _add_mesh(self, layer: str, body: int, mesh: Mesh, illumination: Illumination) -> None:
        """Add each material in its mean color under the scene's light. The browser shades it."""
        corners = mesh.get_corners(MAX_MESH_CELL_M)
        white = np.sqrt(illumination.compute_irradiance(illumination.to_sky[None])[0]).clip(max=1)
        for material in np.unique(corners.materials[:, 0]):
            part = corners.select(corners.materials[:, 0] == material)
            vertices, faces = np.unique(part.positions.reshape(-1, 3), axis=0, return_inverse=True)
            color = tuple(np.rint(255 * white * part.colors.mean(axis=(0, 1))).astype(int).tolist())
            parent, add = self._frames[body].name, self._api.add_mesh_simple
            self._add(layer, parent, add, vertices, faces.reshape(-1, 3), color=color, flat_shading=True)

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
        for mesh in meshes:
            arrays = np.asarray(mesh.vertices), np.asarray(mesh.faces)
            parent, add = self._frames[body].name, self._api.add_mesh_simple
            self._add("Collision shapes", parent, add, *arrays, color=color, flat_shading=True)

    def _add_label(self, layer: str, parent: str, text: str, position: tuple[float, float, float]) -> None:
        style = {"anchor": "bottom-center", "font_screen_scale": 0.85}
        self._add(layer, parent, self._api.add_label, text, position=position, **style)

    def _add_frustum(self, layer: str, parent: str, camera: Camera, pose: Any, color: Any) -> Any:
        fov, aspect = 2 * np.arctan(camera.height / 2 / camera.intrinsics[1][1]), camera.width / camera.height
        style = {"scale": FRUSTUM_SIZE_M, "thickness": 0.002, "color": color}
        return self._add(
            layer, parent, self._api.add_camera_frustum, fov, aspect, **style, **to_viser_pose(pose)
        )
