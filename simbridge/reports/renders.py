"""Pictures of a whole scene: from the scan's cameras, with its objects named, and as the robot sees it."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from reconstruct.core.errors import InputError
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Camera
from simbridge.pages.images import DepthPicture, Picture
from simbridge.rendering.camera_rig import resized
from simbridge.rendering.cameras import CameraRig
from simbridge.rendering.images import View
from simbridge.rendering.snapshots import Snapshot
from simbridge.reports.outlines import Outline, outline_objects
from simbridge.reports.viewpoints import PICTURE_SIZE, numbered_cameras, upright_turns, viewpoints
from simbridge.scene import Scene
from simbridge.sim import clearance
from simbridge.sim.world import World

# The longer side of each kind of image, in pixels.
ROBOT_PICTURE_SIZE = 480
TRIAL_SIZE = 160

DEPTH_STEP_PIXELS = 8
MOST_SURVEYS = 3
LEAST_TRIAL_PIXELS = 4


@dataclass(frozen=True)
class Survey:
    """One view, in colour with the objects outlined, and in depth."""

    color: Picture
    outlines: list[Outline]
    depth: DepthPicture


@dataclass(frozen=True)
class NumberedPicture:
    """A render in which a user can point, with what the page needs to tell the 3D point under a pixel."""

    picture: Picture
    geometry: dict[str, object]


def numbered_pictures(scene: Scene) -> list[NumberedPicture]:
    """Render the pictures that `[[extract]]` refers to by number."""
    pictures = []
    for camera in numbered_cameras(scene.manifest):
        view = _draw(scene, camera, PICTURE_SIZE)
        geometry: dict[str, object] = {
            "intrinsics": camera.intrinsics,
            "pose": camera.mount_from_camera,
            "step": DEPTH_STEP_PIXELS,
            "millimeters": np.rint(1000 * view.depth[::DEPTH_STEP_PIXELS, ::DEPTH_STEP_PIXELS])
            .astype(int)
            .tolist(),
        }
        pictures.append(NumberedPicture(Picture.from_rgb(view.rgb), geometry))
    return pictures


def comparisons(scene: Scene) -> list[tuple[Picture, Picture]]:
    """Each stored held-out photo and the render from its camera, both turned upright."""
    pairs, turns = [], upright_turns(scene.manifest.held_out_cameras)
    for camera in (camera for camera in scene.manifest.held_out_cameras if camera.photo):
        try:
            with Image.open(scene.folder / str(camera.photo)) as image:
                photo = np.array(image.convert("RGB"))
        except OSError as error:
            raise InputError(
                f"{scene.folder / str(camera.photo)} is damaged. Copy or build the scene again."
            ) from error
        render = scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height).rgb
        pairs.append((Picture.from_rgb(np.rot90(photo, turns)), Picture.from_rgb(np.rot90(render, turns))))
    return pairs


def surveys(scene: Scene) -> list[Survey]:
    """The view that shows the objects best, then any that it takes to show those hidden in it."""
    names = {entity.index: entity.name for entity in scene.entities.of_kind("object")}
    views = [_draw(scene, camera, PICTURE_SIZE) for camera in _telling_cameras(scene)]
    return [
        Survey(
            Picture.from_rgb(view.rgb), outline_objects(view.ids, names), DepthPicture.from_depth(view.depth)
        )
        for view in views
    ]


def robot_views(scene: Scene) -> list[tuple[Camera, Picture]]:
    """What each of the policy's cameras sees while the robot waits for an episode, if there is a robot."""
    manifest = scene.manifest
    if manifest.robot is None:
        return []
    with closing(World(scene.folder, manifest)) as world:
        ready = clearance.ready_joints(world)
        arm = world.robot
        arm.teleport(arm.kinematics.rest if ready is None else ready, arm.model.gripper.max_opening)
        rig, snapshot = (
            CameraRig(scene.splats, world, marker=None),
            Snapshot.from_world(world, goal=np.zeros(3)),
        )
    return [
        (
            camera,
            Picture.from_rgb(rig.render(resized(camera, ROBOT_PICTURE_SIZE), [snapshot]).to_numpy().rgb[0]),
        )
        for camera in manifest.cameras
    ]


def _telling_cameras(scene: Scene) -> list[Camera]:
    cameras = viewpoints(scene.manifest)
    if not scene.manifest.objects:
        return [cameras[len(cameras) // 2]]
    areas = np.array(
        [_shown_areas(_draw(scene, camera, TRIAL_SIZE).ids, scene.entities) for camera in cameras]
    )
    # By the logarithm, one more object in view outweighs a closer look at the others.
    merits = np.where(areas >= LEAST_TRIAL_PIXELS, np.log1p(areas), 0)
    chosen: list[Camera] = []
    while not chosen or (merits.any() and len(chosen) < MOST_SURVEYS):
        best = int(merits.sum(axis=1).argmax())
        chosen.append(cameras[best])
        merits[:, merits[best] > 0] = 0
    return chosen


def _shown_areas(ids: np.ndarray, entities: EntityTable) -> np.ndarray:
    """Each object's pixels. They count for a quarter where the edge of the image cuts the object."""
    areas = np.bincount(ids.ravel(), minlength=len(entities)).astype(float)
    areas[np.unique(np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]]))] /= 4
    return areas[entities.indices("object")]


def _draw(scene: Scene, camera: Camera, longer_side: int) -> View[np.ndarray]:
    camera = resized(camera, longer_side)
    return scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height)
