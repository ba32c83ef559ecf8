"""Each calibration from end to end: read what the user gave, fit it, and store it in the scene."""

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
from simbridge.calibration.camera_pose import (
    MIN_SIMILARITY,
    WORKING_SIDE_PX,
    CameraImage,
    localize_camera,
    measure_similarity,
    read_camera_image,
    read_photo,
)
from simbridge.calibration.color_map import fit_color_map
from simbridge.calibration.icp import RobotFit, score_pose
from simbridge.calibration.joint_angles import Posture, read_postures
from simbridge.calibration.lamp import fit_lamp
from simbridge.calibration.robot_extraction import extract_scanned_robot
from simbridge.calibration.robot_pose import RobotViews, localize_robot, read_robot_views, render_robot_views
from simbridge.editing.concurrent_update import FitDependencies, select_robot_model, select_scan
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
    description = read_robot_description(robot)
    postures = read_postures(joints, description.tree, degrees)
    is_scene = (depth / MANIFEST_NAME).is_file()
    if is_scene and scene is not None and scene.resolve() != depth.resolve():
        raise InputError(f"{depth} is itself a scene, and is the one that is changed. Leave out --scene.")
    opened = load_scene(depth) if is_scene else None if scene is None else load_scene(scene)
    baseline = None
    if opened is not None:
        baseline = FitDependencies.record(
            opened.folder, place_robot_and_cameras(opened.folder, opened.manifest), _select_layout
        )
    if opened is not None and description.config is not None:
        measure_robot(description.tree, description.config)  # Refuses now what the scene could not take.
    if is_scene and opened is not None:
        source = render_robot_views(opened, _require_one_posture(postures, "A scene"))
    else:
        scan = read_scan_of_known_object(depth, **options)
        for warning in scan.warnings:
            logger.warning(warning)
        source = read_robot_views(scan, postures)
    fit = localize_robot(source.group_by_posture(description.tree))
    figures: CalibrationResult = {
        f"{source.world}_from_base": fit.world_from_base.tolist(),
        f"base_from_{source.world}": invert(fit.world_from_base).tolist(),
        "residual_m": fit.residual,
        "shown": fit.shown,
        "contradicted": fit.contradicted,
    }
    if opened is not None and baseline is not None:
        figures |= _store_robot(opened, baseline, description, source, fit)
    return figures


@report_if_slow("Calibrating the camera")
def calibrate_camera(
    scene: Path,
    frame: Path,
    intrinsics: str,
    name: str,
    size: int | None,
    joints: str | None,
    degrees: bool = False,
) -> CalibrationResult:
    shot, opened = read_camera_image(frame, intrinsics), load_scene(scene)
    manifest, mount_from_scene = place_robot_and_cameras(opened.folder, opened.manifest), np.eye(4)
    select = partial(_select_camera, name=name, is_on_hand=joints is not None)
    baseline = FitDependencies.record(opened.folder, manifest, select)
    if joints is not None:
        if manifest.robot is None or manifest.robot.source == "assumed":
            raise InputError(
                "A camera on the hand needs the robot's true place. Run `simbridge calibrate robot` first."
            )
        model = load_robot_model(opened.folder, manifest.robot)
        kinematics, positions = (
            Kinematics(model),
            model.tree.complete_positions(
                _require_one_posture(read_postures(joints, model.tree, degrees), "One frame")
            ),
        )
        base_from_tool = kinematics.forward(np.array([positions[joint] for joint in kinematics.names]))[0]
        mount_from_scene = invert(manifest.robot.scene_from_base @ base_from_tool)
    cameras, mount = (
        {camera.name: camera for camera in manifest.cameras},
        "scene" if joints is None else "tool",
    )
    if name in cameras and cameras[name].mount != mount:
        advice = "on the hand. Give --joints" if joints is None else "fixed. Leave out --joints"
        raise InputError(f"The camera {name} is {advice}, or name another with --camera.")
    fit = localize_camera(opened, shot)
    camera = Camera(
        name=name,
        mount="scene" if joints is None else "tool",
        mount_from_camera=(mount_from_scene @ fit.scene_from_camera).tolist(),
        intrinsics=shot.intrinsics.tolist(),
        width=shot.color.shape[1],
        height=shot.color.shape[0],
        calibrated=True,
        color_map=cameras[name].color_map if name in cameras else None,
    )
    camera = camera if size is None else resize_camera(camera, size)
    _store_camera(baseline, camera)
    return {f"{camera.mount}_from_camera": camera.mount_from_camera, "likeness": fit.similarity}


@report_if_slow("Calibrating the colours")
def calibrate_color(
    scene: Path, frames: Sequence[Path], name: str, intrinsics: str | None
) -> CalibrationResult:
    """With `intrinsics` each frame is placed by itself. Without, all are from where the camera stands."""
    opened = load_scene(scene)
    manifest = place_robot_and_cameras(opened.folder, opened.manifest)
    cameras = {camera.name: camera for camera in manifest.cameras}
    if name not in cameras:
        raise unknown_name_error("camera", name, cameras)
    baseline = FitDependencies.record(
        opened.folder, manifest, partial(_select_camera, name=name, is_on_hand=False)
    )
    if intrinsics is None:
        renders, photos = zip(
            *(_render_matching_view(opened, cameras[name], frame) for frame in frames), strict=True
        )
    else:
        shots = [read_camera_image(frame, intrinsics).downscale() for frame in frames]
        renders, photos = zip(
            *((localize_camera(opened, shot).render, shot.color) for shot in shots), strict=True
        )
    fit = fit_color_map(renders, photos)
    _store_camera(baseline, cameras[name].model_copy(update={"color_map": fit.color_map}))
    return {"error_before": fit.error_before, "error_after": fit.error_after, **fit.color_map.model_dump()}


def _select_camera(folder: Path, manifest: Manifest, name: str, is_on_hand: bool) -> dict[str, object]:
    camera = next((camera for camera in manifest.cameras if camera.name == name), None)
    parts = select_scan(manifest) | {f"the camera {name}": camera}
    if is_on_hand and manifest.robot is not None:
        parts |= select_robot_model(folder, manifest) | {"the robot's place": manifest.robot.scene_from_base}
    return parts


def _select_layout(folder: Path, manifest: Manifest) -> dict[str, object]:
    """The robot's fit replaces the robot and the light, and compares the scene's shapes with the depth."""
    objects = [
        (entry.name, entry.scene_from_object, entry.size) for entry in manifest.objects + manifest.fixtures
    ]
    parts = {
        "the robot's place or motors": manifest.robot,
        "the light": manifest.light,
        "the objects": objects,
    }
    return select_scan(manifest) | select_robot_model(folder, manifest) | parts


def _store_camera(baseline: FitDependencies, camera: Camera) -> None:
    with baseline.revise() as draft:
        cameras = {each.name: each for each in draft.manifest.cameras} | {camera.name: camera}
        draft.update_manifest(cameras=list(cameras.values()))


def _require_one_posture(postures: dict[int | None, Posture], what: str) -> Posture:
    if len(postures) > 1:
        raise InputError(f"{what} shows one posture, and --joints has {len(postures)}. Give that row alone.")
    return next(iter(postures.values()))


def _register_views_to_scene(scene: Scene, source: RobotViews) -> np.ndarray:
    origin, scan = scene.manifest.built_from, source.scan
    if scan is None:
        return np.eye(4)
    same = (origin.scan_name, origin.frames, origin.poses) == (get_scan_name(scan.path), len(scan), "given")
    if same and source.world == "scan" and not scan.tracked:
        return np.array(scene.manifest.scene_from_scan)
    refusal = InputError(f"{scan.path} has no colour image by which to place it in the scene. Add one.")
    for view, frame in zip(source.views, map(scan.__getitem__, source.frames), strict=True):
        try:
            if frame.color is not None:
                fit = localize_camera(scene, CameraImage(scan.path, frame.color, frame.color_intrinsics))
                return fit.scene_from_camera @ invert(view.world_from_camera)
        except InputError as error:
            refusal = error
    raise refusal


def _store_robot(
    scene: Scene, baseline: FitDependencies, description: RobotDescription, source: RobotViews, fit: RobotFit
) -> CalibrationResult:
    baseline.check()
    scene_from_world, posture, light = _register_views_to_scene(scene, source), source.postures[0], None
    scene_from_base = scene_from_world @ fit.world_from_base
    scanned = score_pose(
        scene_from_base, render_robot_views(scene, posture).group_by_posture(description.tree)
    ).is_acceptable
    with baseline.revise() as draft:
        robot = move_robot_entry(install_robot_in_draft(draft, description), scene_from_base, "identified")
        robot = robot.model_copy(update={"residual_m": fit.residual})
        if scanned:
            robot = extract_scanned_robot(draft, robot, posture)
        draft.manifest = place_robot_and_cameras(draft.folder, draft.manifest, newcomer=robot)
        if not scanned:  # Or its shadow was scanned too, and the photos show nothing new.
            stood = scene.manifest.model_copy(update={"robot": robot})
            light = fit_lamp(replace(scene, folder=draft.folder, manifest=stood), source, scene_from_world)
            if light is not None:
                draft.update_manifest(light=light)
    return {
        "scene_from_base": scene_from_base.tolist(),
        "taken_out_of_scene": scanned,
        "lamp_refitted": light is not None,
        "lamp_distance_m": None if light is None else light.lamp_distance,
    }


def _render_matching_view(scene: Scene, camera: Camera, frame: Path) -> tuple[np.ndarray, np.ndarray]:
    if camera.mount != "scene" or not camera.calibrated:
        raise InputError(
            f"It is not known where {camera.name} took its frames. Give --intrinsics, or first run "
            "`simbridge calibrate camera` for a fixed one."
        )
    photo, camera = read_photo(frame), resize_camera(camera, WORKING_SIDE_PX)
    if abs(photo.shape[1] / photo.shape[0] * camera.height / camera.width - 1) > MAX_ASPECT_RATIO_ERROR:
        raise InputError(
            f"{frame} has another shape than the images of {camera.name}. Give its frames uncropped."
        )
    photo = cv2.resize(photo, (camera.width, camera.height), interpolation=cv2.INTER_AREA)
    render = scene.render(camera.intrinsics, camera.mount_from_camera, camera.width, camera.height).rgb
    if measure_similarity(photo, render) < MIN_SIMILARITY:
        raise InputError(
            f"{frame} does not show what {camera.name} sees in the scene. Put the objects where they were "
            "scanned. If the camera has moved, or its lens bends lines, give --intrinsics."
        )
    return render, photo
