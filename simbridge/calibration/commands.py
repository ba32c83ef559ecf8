"""The commands `calibrate robot`, `camera` and `color`. Each reads its input, fits, and stores the result."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import invert
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scans.formats import get_scan_name, read_scan_of_known_object
from reconstruct.scene.manifest import Camera, Manifest
from reconstruct.scene.reader import MANIFEST_NAME
from simbridge.calibration import camera_pose
from simbridge.calibration.color_map import fit_color_map
from simbridge.calibration.icp import RobotFit, score_pose
from simbridge.calibration.joint_angles import Posture, PostureTable, read_postures
from simbridge.calibration.lamp import fit_lamp
from simbridge.calibration.robot_extraction import extract_scanned_robot
from simbridge.calibration.robot_pose import RobotViews, localize_robot, read_robot_views, render_robot_views
from simbridge.editing.backdrops import WRIST_REFUSAL, set_backdrop
from simbridge.editing.draft import FitDependencies, select_robot_model, select_scan
from simbridge.editing.robot import install_robot_in_draft
from simbridge.placement import move_robot_entry, place_robot_and_cameras
from simbridge.rendering.camera_placement import resize_camera
from simbridge.robots.description import RobotDescription, read_robot_description
from simbridge.robots.importing import measure_robot
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import load_robot_model
from simbridge.scene import Scene, load_scene
from simbridge.sysid.validation import CalibrationResult

logger = logging.getLogger(__name__)

MAX_ASPECT_RATIO_ERROR = 0.02


@report_if_slow("Calibrating the robot")
def calibrate_robot(
    depth: Path, robot: str, joints: str, scene: Path | None, degrees: bool = False, **options: Any
) -> CalibrationResult:
    """Find the robot's base pose in a scan or a scene. If a scene is given, store the robot in it."""
    description = read_robot_description(robot)
    tree, config = description.tree, description.config
    native = None if config is None or config.native is None else measure_robot(tree, config)
    postures = read_postures(joints, tree, degrees, native)
    is_scene = (depth / MANIFEST_NAME).is_file()
    if is_scene and scene is not None and scene.resolve() != depth.resolve():
        raise InputError(f"{depth} is itself a scene, and is the one that is changed. Leave out --scene.")
    opened = load_scene(depth) if is_scene else None if scene is None else load_scene(scene)
    dependencies = None
    if opened is not None:
        manifest = place_robot_and_cameras(opened.folder, opened.manifest)
        dependencies = FitDependencies.record(opened.folder, manifest, _select_layout)
        if config is not None and native is None:
            measure_robot(tree, config)  # Refuse an unusable robot before the fit.
    if is_scene and opened is not None:
        source = render_robot_views(opened, require_one_posture(postures, "A scene"))
    else:
        scan = read_scan_of_known_object(depth, **options)
        for warning in scan.warnings:
            logger.warning(warning)
        source = read_robot_views(scan, postures)
    fit = localize_robot(source.group_by_posture(description.tree))
    result: CalibrationResult = {
        f"{source.world}_from_base": fit.world_from_base.tolist(),
        f"base_from_{source.world}": invert(fit.world_from_base).tolist(),
        "residual_m": fit.residual,
        "shown": fit.shown,
        "contradicted": fit.contradicted,
    }
    if opened is not None and dependencies is not None:
        result |= _store_robot(opened, dependencies, description, source, fit)
    return result


@report_if_slow("Calibrating the camera")
def calibrate_camera(
    scene: Path,
    frame: Path,
    intrinsics: str,
    name: str,
    size: int | None,
    joints: str | None,
    degrees: bool = False,
    backdrop: bool = False,
) -> CalibrationResult:
    """Estimate and store a camera's pose from one image. Give `joints` for an end-effector camera.

    With `backdrop`, the image also becomes a fixed camera's backdrop.
    """
    if backdrop and joints is not None:
        raise InputError(WRIST_REFUSAL)
    image = camera_pose.read_camera_image(frame, intrinsics)
    opened = load_scene(scene)
    manifest = place_robot_and_cameras(opened.folder, opened.manifest)
    mount_from_scene = np.eye(4)
    select = partial(_select_camera, name=name, is_on_hand=joints is not None)
    dependencies = FitDependencies.record(opened.folder, manifest, select)
    if joints is not None:
        if manifest.robot is None or manifest.robot.source == "assumed":
            raise InputError("A wrist camera needs the robot's pose. Run `simbridge calibrate robot` first.")
        model = load_robot_model(opened.folder, manifest.robot)
        kinematics = Kinematics(model)
        posture = require_one_posture(read_postures(joints, model.tree, degrees, model), "One frame")
        positions = model.tree.complete_positions(posture)
        base_from_tool = kinematics.forward(np.array([positions[joint] for joint in kinematics.names]))[0]
        mount_from_scene = invert(manifest.robot.scene_from_base @ base_from_tool)
    cameras = {camera.name: camera for camera in manifest.cameras}
    mount = "scene" if joints is None else "tool"
    if name in cameras and cameras[name].mount != mount:
        if backdrop:
            raise InputError(WRIST_REFUSAL)
        advice = "on the hand. Give --joints" if joints is None else "fixed. Leave out --joints"
        raise InputError(f"The camera {name} is {advice}, or name another with --camera.")
    fit = camera_pose.localize_camera(opened, image)
    camera = Camera(
        name=name,
        mount="scene" if joints is None else "tool",
        mount_from_camera=(mount_from_scene @ fit.scene_from_camera).tolist(),
        intrinsics=image.intrinsics.tolist(),
        width=image.color.shape[1],
        height=image.color.shape[0],
        calibrated=True,
        color_map=cameras[name].color_map if name in cameras else None,
    )
    camera = camera if size is None else resize_camera(camera, size)
    if name in cameras and cameras[name].backdrop is not None and not backdrop:
        logger.warning("The camera %s has a new pose, so its backdrop is removed. See --backdrop.", name)
    _store_camera(dependencies, camera, image if backdrop else None)
    return {f"{camera.mount}_from_camera": camera.mount_from_camera, "likeness": fit.similarity}


@report_if_slow("Calibrating the colors")
def calibrate_color(
    scene: Path, frames: Sequence[Path], name: str, intrinsics: str | None
) -> CalibrationResult:
    """Fit and store a camera's color map.

    With `intrinsics`, each frame is localized. Otherwise, the frames must be taken from the stored pose.
    """
    opened = load_scene(scene)
    manifest = place_robot_and_cameras(opened.folder, opened.manifest)
    cameras = {camera.name: camera for camera in manifest.cameras}
    if name not in cameras:
        raise unknown_name_error("camera", name, cameras)
    select = partial(_select_camera, name=name, is_on_hand=False)
    dependencies = FitDependencies.record(opened.folder, manifest, select)
    if intrinsics is None:
        pairs = [_render_matching_view(opened.without_fill(), cameras[name], frame) for frame in frames]
    else:
        images = [camera_pose.read_camera_image(frame, intrinsics).downscale() for frame in frames]
        pairs = [(camera_pose.localize_camera(opened, image).render, image.color) for image in images]
    fit = fit_color_map(*zip(*pairs, strict=True))
    _store_camera(dependencies, cameras[name].model_copy(update={"color_map": fit.color_map}))
    return {"error_before": fit.error_before, "error_after": fit.error_after, **fit.color_map.model_dump()}


def _select_camera(folder: Path, manifest: Manifest, name: str, is_on_hand: bool) -> dict[str, object]:
    camera = next((camera for camera in manifest.cameras if camera.name == name), None)
    parts = select_scan(manifest) | {f"the camera {name}": camera}
    if is_on_hand and manifest.robot is not None:
        parts |= select_robot_model(folder, manifest) | {"the robot's place": manifest.robot.scene_from_base}
    return parts


def _select_layout(folder: Path, manifest: Manifest) -> dict[str, object]:
    """Return what a robot calibration depends on: the scene frame, the robot, the light and the objects."""
    entries = manifest.objects + manifest.fixtures
    parts = {"the robot's place or motors": manifest.robot, "the light": manifest.light}
    objects = {"the objects": [(entry.name, entry.scene_from_object, entry.size) for entry in entries]}
    return select_scan(manifest) | select_robot_model(folder, manifest) | parts | objects


def _store_camera(
    dependencies: FitDependencies, camera: Camera, backdrop: camera_pose.CameraImage | None = None
) -> None:
    with dependencies.revise() as draft:
        if backdrop is not None:
            camera = set_backdrop(draft.folder, draft.manifest, camera, backdrop.color, backdrop.intrinsics)
        cameras = {other.name: other for other in draft.manifest.cameras} | {camera.name: camera}
        draft.update_manifest(cameras=list(cameras.values()))


def require_one_posture(postures: PostureTable, what: str) -> Posture:
    if len(postures) > 1:
        raise InputError(f"{what} shows one posture, and --joints has {len(postures)}. Give that row alone.")
    return next(iter(postures.values()))


def _register_views_to_scene(scene: Scene, source: RobotViews) -> np.ndarray:
    """Return the transform from the views' world frame to the scene's, by localizing an image if needed."""
    origin, scan = scene.manifest.built_from, source.scan
    if scan is None:
        return np.eye(4)
    same = (origin.scan_name, origin.frames, origin.poses) == (get_scan_name(scan.path), len(scan), "given")
    if same and source.world == "scan" and not scan.tracked:
        return np.array(scene.manifest.scene_from_scan)
    refusal = InputError(f"{scan.path} has no color image by which to place it in the scene. Add one.")
    for view, frame in zip(source.views, (scan[index] for index in source.frames), strict=True):
        try:
            if frame.color is not None:
                fit = camera_pose.localize_camera(
                    scene, camera_pose.CameraImage(scan.path, frame.color, frame.color_intrinsics)
                )
                return fit.scene_from_camera @ invert(view.world_from_camera)
        except InputError as error:
            refusal = error
    raise refusal


def _store_robot(
    scene: Scene,
    dependencies: FitDependencies,
    description: RobotDescription,
    source: RobotViews,
    fit: RobotFit,
) -> CalibrationResult:
    dependencies.check()
    scene_from_world = _register_views_to_scene(scene, source)
    scene_from_base = scene_from_world @ fit.world_from_base
    posture = source.postures[0]
    rendered = render_robot_views(scene, posture).group_by_posture(description.tree)
    was_scanned = score_pose(scene_from_base, rendered).is_acceptable
    light = None
    with dependencies.revise() as draft:
        robot = move_robot_entry(install_robot_in_draft(draft, description), scene_from_base, "identified")
        robot = robot.model_copy(update={"residual_m": fit.residual})
        if was_scanned:
            robot = extract_scanned_robot(draft, robot, posture)
        draft.manifest = place_robot_and_cameras(draft.folder, draft.manifest, new_robot=robot)
        if not was_scanned:  # A scanned robot's shadow is already part of the scene's light fit.
            manifest = scene.manifest.model_copy(update={"robot": robot})
            scanned = replace(scene.without_fill(), folder=draft.folder, manifest=manifest.without_fill())
            light = fit_lamp(scanned, source, scene_from_world)
            if light is not None:
                draft.update_manifest(light=light)
    return {
        "scene_from_base": scene_from_base.tolist(),
        "taken_out_of_scene": was_scanned,
        "lamp_refitted": light is not None,
        "lamp_distance_m": None if light is None else light.lamp_distance,
    }


def _render_matching_view(scene: Scene, camera: Camera, frame: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return a calibrated fixed camera's render, and the real photo `frame` resized to match it."""
    if camera.mount != "scene" or not camera.calibrated:
        raise InputError(
            f"The pose of the camera {camera.name} is not known. Give --intrinsics, or first run "
            "`simbridge calibrate camera` for a fixed one."
        )
    photo = camera_pose.read_photo(frame)
    camera = resize_camera(camera, camera_pose.WORKING_SIDE_PX)
    if abs(photo.shape[1] / photo.shape[0] * camera.height / camera.width - 1) > MAX_ASPECT_RATIO_ERROR:
        raise InputError(f"{frame} differs in shape from the images of {camera.name}. Do not crop it.")
    photo = cv2.resize(photo, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
    render = scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height).rgb
    if camera_pose.measure_similarity(photo, render) < camera_pose.MIN_SIMILARITY:
        raise InputError(
            f"{frame} does not show what {camera.name} sees in the scene. Put the objects where they were "
            "scanned. If the camera has moved, or has lens distortion, give --intrinsics."
        )
    return render, photo
