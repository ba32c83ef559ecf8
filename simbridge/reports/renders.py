"""Pictures of a whole scene: from the scan's cameras, with its objects named, and as the robot sees it."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from reconstruct.core.errors import InputError
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Camera
from simbridge.pages.images import EmbeddedDepth, EmbeddedImage
from simbridge.rendering.camera_rig import resize_camera
from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.images import View
from simbridge.rendering.snapshots import Snapshot
from simbridge.reports.outlines import Outline, outline_objects
from simbridge.reports.viewpoints import (
    PICTURE_SIZE_PX,
    count_upright_turns,
    list_numbered_cameras,
    list_viewpoints,
)
from simbridge.scene import Scene
from simbridge.sim import clearance
from simbridge.sim.world import World

# The longer side of each kind of image, in pixels.
ROBOT_VIEW_SIZE_PX = 480
PREVIEW_SIZE_PX = 160

DEPTH_STEP_PX = 8
MAX_OVERVIEWS = 3
MIN_PREVIEW_AREA_PX = 4


@dataclass(frozen=True)
class Overview:
    """One view, in colour with the objects outlined, and in depth."""

    color: EmbeddedImage
    outlines: list[Outline]
    depth: EmbeddedDepth


@dataclass(frozen=True)
class NumberedPicture:
    """A render in which a user can point, with what the page needs to tell the 3D point under a pixel."""

    picture: EmbeddedImage
    geometry: dict[str, object]


def render_numbered_pictures(scene: Scene) -> list[NumberedPicture]:
    """Render the pictures that `[[extract]]` refers to by number."""
    pictures = []
    for camera in list_numbered_cameras(scene.manifest):
        view = _render_view(scene, camera, PICTURE_SIZE_PX)
        geometry: dict[str, object] = {
            "intrinsics": camera.intrinsics,
            "pose": camera.mount_from_camera,
            "step": DEPTH_STEP_PX,
            "millimeters": np.rint(1000 * view.depth[::DEPTH_STEP_PX, ::DEPTH_STEP_PX]).astype(int).tolist(),
        }
        pictures.append(NumberedPicture(EmbeddedImage.from_rgb(view.rgb), geometry))
    return pictures


def render_held_out_pairs(scene: Scene) -> list[tuple[EmbeddedImage, EmbeddedImage]]:
    """Each stored held-out photo and the render from its camera, both turned upright."""
    pairs, turns = [], count_upright_turns(scene.manifest.held_out_cameras)
    for camera in (camera for camera in scene.manifest.held_out_cameras if camera.photo):
        try:
            with Image.open(scene.folder / str(camera.photo)) as image:
                photo = np.array(image.convert("RGB"))
        except OSError as error:
            raise InputError(
                f"{scene.folder / str(camera.photo)} is damaged. Copy or build the scene again."
            ) from error
        render = scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height).rgb
        pairs.append(
            (EmbeddedImage.from_rgb(np.rot90(photo, turns)), EmbeddedImage.from_rgb(np.rot90(render, turns)))
        )
    return pairs


def render_overviews(scene: Scene) -> list[Overview]:
    """The view that shows the objects best, then any that it takes to show those hidden in it."""
    names = {entity.index: entity.name for entity in scene.entities.of_kind("object")}
    views = [_render_view(scene, camera, PICTURE_SIZE_PX) for camera in _choose_overview_cameras(scene)]
    return [
        Overview(
            EmbeddedImage.from_rgb(view.rgb),
            outline_objects(view.ids, names),
            EmbeddedDepth.from_depth(view.depth),
        )
        for view in views
    ]


def render_robot_views(scene: Scene) -> list[tuple[Camera, EmbeddedImage]]:
    """What each of the policy's cameras sees while the robot waits for an episode, if there is a robot."""
    manifest = scene.manifest
    if manifest.robot is None:
        return []
    with closing(World(scene.folder, manifest)) as world:
        ready = clearance.find_ready_joints(world)
        arm = world.robot
        arm.teleport(arm.kinematics.rest if ready is None else ready, arm.model.gripper.max_opening)
        rig, snapshot = (
            CameraRig(scene.splats, world, marker=None),
            Snapshot.from_world(world, goal=np.zeros(3)),
        )
    return [
        (
            camera,
            EmbeddedImage.from_rgb(
                rig.render(resize_camera(camera, ROBOT_VIEW_SIZE_PX), [snapshot]).to_numpy().rgb[0]
            ),
        )
        for camera in manifest.cameras
    ]


def _choose_overview_cameras(scene: Scene) -> list[Camera]:
    cameras = list_viewpoints(scene.manifest)
    if not scene.manifest.objects:
        return [cameras[len(cameras) // 2]]
    areas = np.array(
        [
            _measure_visible_areas(_render_view(scene, camera, PREVIEW_SIZE_PX).ids, scene.entities)
            for camera in cameras
        ]
    )
    # By the logarithm, one more object in view outweighs a closer look at the others.
    merits = np.where(areas >= MIN_PREVIEW_AREA_PX, np.log1p(areas), 0)
    chosen: list[Camera] = []
    while not chosen or (merits.any() and len(chosen) < MAX_OVERVIEWS):
        best = int(merits.sum(axis=1).argmax())
        chosen.append(cameras[best])
        merits[:, merits[best] > 0] = 0
    return chosen


def _measure_visible_areas(ids: np.ndarray, entities: EntityTable) -> np.ndarray:
    """Each object's pixels. They count for a quarter where the edge of the image cuts the object."""
    areas = np.bincount(ids.ravel(), minlength=len(entities)).astype(float)
    areas[np.unique(np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]]))] /= 4
    return areas[entities.indices("object")]


def _render_view(scene: Scene, camera: Camera, longer_side: int) -> View[np.ndarray]:
    camera = resize_camera(camera, longer_side)
    return scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height)
