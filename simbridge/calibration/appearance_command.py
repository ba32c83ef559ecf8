"""The command `calibrate appearance`, which fits the robot's look to one photo and stores it."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from cuda_kernels.shadows import ShadowCaster, Shadows
from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.entities import ROBOT_KINDS, EntityTable
from reconstruct.scene.manifest import Camera, FittedIllumination, Manifest
from reconstruct.scene.splat_ply import read_ply
from reconstruct.splats.illumination import estimate_illumination
from simbridge.calibration import camera_pose
from simbridge.calibration.appearance import PhotoModel, fit_appearance
from simbridge.calibration.camera_pose import CameraImage
from simbridge.calibration.commands import MAX_ASPECT_RATIO_ERROR, require_one_posture
from simbridge.calibration.joint_angles import Posture, read_postures
from simbridge.calibration.robot_pixels import RobotPixels, find_robot_pixels
from simbridge.editing.draft import FitDependencies, select_robot_model, select_scan
from simbridge.placement import place_robot_and_cameras
from simbridge.rendering.camera_placement import resize_camera
from simbridge.rendering.robot_meshes import ROBOT_GLOSS, load_link_meshes
from simbridge.rendering.robot_paint import format_color, store_colors
from simbridge.robots.model import RobotModel, load_robot_model
from simbridge.scene import Scene, load_scene
from simbridge.sysid.validation import CalibrationResult

MAX_PHOTO_SIDE_PX = 960


@report_if_slow("Calibrating the robot's appearance")
def calibrate_appearance(
    scene: Path, photo: Path, joints: str, name: str, intrinsics: str | None, degrees: bool = False
) -> CalibrationResult:
    """Fit and store the robot's colors and gloss, and the light on it.

    With `intrinsics`, the photo is localized in the scene. Otherwise the camera `name` must have taken it.
    """
    opened = load_scene(scene, "cpu").without_fill()
    manifest = place_robot_and_cameras(opened.folder, opened.manifest)
    robot, cameras = manifest.require_robot(), {camera.name: camera for camera in manifest.cameras}
    if name not in cameras:
        raise unknown_name_error("camera", name, cameras)
    dependencies = FitDependencies.record(opened.folder, manifest, partial(_select_inputs, name=name))
    model = load_robot_model(opened.folder, robot)
    posture = require_one_posture(read_postures(joints, model.tree, degrees, model), "One photo")
    entities = EntityTable(opened.folder, manifest, {robot.model: (robot, model.tree)})
    base_from_links = model.tree.base_from_links(posture)
    links = {entity.index: entity.link for entity in entities.of_kind(*ROBOT_KINDS)}
    poses = entities.poses({body: robot.scene_from_base @ base_from_links[links[body]] for body in links})
    if intrinsics is None:
        image, scene_from_camera = _read_camera_photo(photo, cameras[name]), np.eye(4)
        if cameras[name].mount == "tool":
            link_from_tool = np.reshape(model.link_from_tool, (4, 4))
            scene_from_camera = robot.scene_from_base @ base_from_links[model.tool_link] @ link_from_tool
        scene_from_camera = scene_from_camera @ cameras[name].mount_from_camera
    else:
        image = camera_pose.read_camera_image(photo, intrinsics).downscale()
        scene_from_camera = camera_pose.localize_camera(opened, image).scene_from_camera
    baked = load_link_meshes(model)
    meshes = {body: baked.meshes[link] for body, link in links.items() if link in baked.meshes}
    depth = opened.render(image.intrinsics, scene_from_camera, *image.color.shape[1::-1]).depth
    posed = {body: mesh for body, mesh in meshes.items() if _is_posed(model, links[body], posture)}
    sighting = find_robot_pixels(image, scene_from_camera, posed, poses, depth)
    casters = [[baked.casters[link]] if link in baked.casters else [] for link in links.values()]
    gains = _compute_shadow_gains(opened, casters, sighting.pixels, poses)
    photo_model = PhotoModel(sighting.pixels, gains, cameras[name].color_map)
    prior = estimate_illumination(read_ply(opened.folder / manifest.background.splats), manifest.light)
    is_lamp_known = manifest.light is not None and manifest.light.source == "identified"
    fit = fit_appearance(photo_model, sighting, baked.palette, ROBOT_GLOSS, prior, is_lamp_known)

    by_material = {material: color.tolist() for material, color in fit.material_colors.items()}
    by_link = {(links[body], material): color.tolist() for (body, material), color in fit.link_colors.items()}
    with dependencies.revise() as draft:
        robot = store_colors(draft.manifest.require_robot(), baked, by_material, by_link)
        # A link that the scan showed keeps its splats, which have more of its real look.
        earlier = draft.manifest.require_robot().colors
        colors = {
            link: robot.colors[link] for link in robot.colors if link in earlier or link not in robot.splats
        }
        illumination = FittedIllumination.model_validate(fit.illumination._asdict())
        robot = robot.model_copy(update={"colors": colors, "gloss": fit.gloss})
        draft.update_manifest(robot=robot, illumination=illumination)
    before = photo_model.predict(sighting.pixels.colors, ROBOT_GLOSS, prior)
    after = photo_model.predict(fit.paint(sighting.pixels, baked.palette), fit.gloss, fit.illumination)
    return {
        "colors": {format_color(baked.palette[m]): format_color(c) for m, c in fit.material_colors.items()},
        "link_colors": {links[body]: format_color(color) for (body, _), color in fit.link_colors.items()},
        "gloss": fit.gloss,
        "shift_px": list(sighting.shift_px),
        "error_before": 255 * float(np.abs(before - sighting.pixels.observed).mean()),
        "error_after": 255 * float(np.abs(after - sighting.pixels.observed).mean()),
    }


def _select_inputs(folder: Path, manifest: Manifest, name: str) -> dict[str, object]:
    camera = next((camera for camera in manifest.cameras if camera.name == name), None)
    places = {f"the camera {name}": camera, "the robot's place": manifest.require_robot().scene_from_base}
    return select_scan(manifest) | select_robot_model(folder, manifest) | places


def _read_camera_photo(path: Path, camera: Camera) -> CameraImage:
    photo = camera_pose.read_photo(path)
    if abs(photo.shape[1] / photo.shape[0] * camera.height / camera.width - 1) > MAX_ASPECT_RATIO_ERROR:
        raise InputError(f"{path} differs in shape from the images of {camera.name}. Give --intrinsics.")
    camera = resize_camera(camera, min(max(photo.shape), MAX_PHOTO_SIDE_PX))
    photo = cv2.resize(photo, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
    return CameraImage(path, photo, np.array(camera.intrinsics))


def _is_posed(model: RobotModel, link: str, posture: Posture) -> bool:
    """Tell whether `posture` has every joint that moves a link. The gripper's is often left out."""
    joints = (joint for joint in model.tree.chain_to(link) if joint.kind != "fixed")
    return all((joint.mimic.leader if joint.mimic else joint.name) in posture for joint in joints)


def _compute_shadow_gains(
    scene: Scene, link_casters: list[list[ShadowCaster]], pixels: RobotPixels, poses: np.ndarray
) -> np.ndarray:
    if (lighting := scene.splats.lighting) is None:
        return np.ones_like(pixels.points)
    casters = [*scene.splats.casters, *link_casters]
    shadows = Shadows.from_casters(casters, lighting, torch.device("cpu"))
    return lighting.compute_gains(
        shadows.compute_occlusion(pixels.points, pixels.bodies, poses[: len(casters)])
    )
