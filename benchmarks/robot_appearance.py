"""Fit the robot's look to the first real view of an xArm7, and score it on the other views.

The error is the mean absolute difference of 8-bit RGB, at the photos' size and the data's reference pose. It
is taken where the data's mask and the URDF's ray-cast silhouette overlap, less a margin along the outline.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from benchmarks.product import run_simbridge
from benchmarks.timing import Rows
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.scans.intrinsics import parse_calibration
from reconstruct.scene.entities import BACKGROUND_INDEX, ROBOT_KINDS, EntityTable
from reconstruct.scene.manifest import Camera, Manifest
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.scene.writer import write_background, write_manifest
from reconstruct.splats.lighting import OVERHEAD_LIGHT
from simbridge.calibration.icp import pose_robot_meshes
from simbridge.calibration.joint_angles import Posture, read_postures
from simbridge.rendering.robot_meshes import make_link_looks
from simbridge.robots.description import RobotDescription, read_robot_description
from simbridge.robots.importing import install_robot
from simbridge.robots.model import load_robot_model
from simbridge.scene import load_scene

OUTLINE_MARGIN_PX = 2
REMOVED_MARGIN_PX = 8  # Around the robot, when it is cut out of the scene.
SPLAT_STRIDE_PX = 4
UNKNOWN_DEPTH_M = 4.0


class RobotView(NamedTuple):
    frame: int
    posture: Posture
    photo: np.ndarray
    silhouette: np.ndarray
    scored: np.ndarray


def robot_appearance(data: Path, out: Path) -> Rows:
    """Report the error with the model's own colors, and after `calibrate appearance` on the first view."""
    folder = data / "robot_views" / "xarm7"
    description = read_robot_description(str(next((data / "robots" / "xarm7").glob("*.urdf"))))
    camera, views = read_views(folder, description)
    first, scene = views[0], out / "robot_appearance"
    write_room(scene, folder, description, camera, first)
    yield ["Robot", "Fitted view", *(f"View {view.frame}" for view in views[1:]), "Mean of the others"]
    yield ["The model's colors", *format_errors(views, render_robot(scene, views))]
    joints = ",".join(map(repr, first.posture.values()))
    run_simbridge(
        "calibrate", "appearance", scene, _find_image(folder, "color", first.frame), f"--joints={joints}"
    )
    renders = render_robot(scene, views)
    yield ["Fitted", *format_errors(views, renders)]
    pairs = [np.hstack([view.photo, render]) for view, render in zip(views, renders, strict=True)]
    Image.fromarray(np.vstack(pairs)).save(out / "robot_appearance.jpg")


def read_views(folder: Path, description: RobotDescription) -> tuple[Camera, list[RobotView]]:
    postures = read_postures(str(folder / "joints.csv"), description.tree)
    intrinsics = parse_calibration(folder / "camera_info.yaml").matrix
    pose, views = np.loadtxt(folder / "reference_base_from_camera.txt"), []
    robots = pose_robot_meshes(description.tree, list(postures.values()))
    for (frame, posture), robot in zip(postures.items(), robots, strict=True):
        assert frame is not None
        photo = np.array(Image.open(_find_image(folder, "color", frame)).convert("RGB"))
        mask = np.array(Image.open(_find_image(folder, "mask", frame)).convert("L")) > 0
        silhouette = robot.render_depth(pose, intrinsics, mask.shape) > 0
        scored = cv2.erode((mask & silhouette).astype(np.uint8), _make_square(OUTLINE_MARGIN_PX)) > 0
        views.append(RobotView(frame, posture, photo, silhouette, scored))
    height, width = views[0].scored.shape
    lens = {"intrinsics": intrinsics, "width": width, "height": height, "calibrated": True}
    return Camera.model_validate(
        {"name": "fixed", "mount": "scene", "mount_from_camera": pose, **lens}
    ), views


def write_room(
    scene: Path, folder: Path, description: RobotDescription, camera: Camera, view: RobotView
) -> None:
    """Write a scene whose splats are one view's pixels around the robot. The data has no scan of the room."""
    shutil.rmtree(scene, ignore_errors=True)
    scene.mkdir(parents=True)
    depth = np.array(Image.open(_find_image(folder, "depth", view.frame))) / 1000
    depth[(depth == 0) | (depth > UNKNOWN_DEPTH_M)] = UNKNOWN_DEPTH_M
    kept = np.zeros(depth.shape, bool)
    kept[::SPLAT_STRIDE_PX, ::SPLAT_STRIDE_PX] = True
    kept &= cv2.dilate(view.silhouette.astype(np.uint8), _make_square(REMOVED_MARGIN_PX)) == 0
    pose, intrinsics = np.array(camera.mount_from_camera), np.array(camera.intrinsics)
    points = transform_points(pose, (make_pixel_rays(intrinsics, depth.shape) * depth[..., None])[kept])
    colors, sigmas = view.photo[kept] / 255, 0.7 * SPLAT_STRIDE_PX * depth[kept] / intrinsics[0, 0]
    splats = make_disc_splats(points, np.tile(-pose[:3, 2], (len(points), 1)), colors, sigmas)
    robot, _ = install_robot(description, scene, np.eye(4))
    table = {"name": "table", "scene_from_support": np.eye(4), "size": [2, 2, 0.05]}
    origin = {"scan_name": folder.name, "scan_format": "none", "frames": 1, "simbridge_version": "none"}
    manifest = {
        "scene_from_scan": np.eye(4),
        "background": write_background(scene, splats, colors.mean(axis=0).tolist(), None),
        "supports": [{**table, "friction": {"value": 0.8}, "restitution": {"value": 0.1}}],
        "objects": [],
        "light": OVERHEAD_LIGHT,
        "workspace": {"low": [0.2, -0.2, 0], "high": [0.6, 0.2, 0.3]},
        "scan_cameras": [camera],
        "cameras": [camera],
        "robot": robot.model_copy(update={"source": "measured"}),
        "built_from": {
            **origin,
            "quality": "draft",
            "device": "cpu",
            "hold_out": False,
            "voxel_size_m": 0.004,
        },
    }
    write_manifest(scene, Manifest.model_validate(manifest))


def render_robot(folder: Path, views: list[RobotView]) -> list[np.ndarray]:
    """Render the robot in each view's posture, without the room, whose depth is too rough to occlude it."""
    scene = load_scene(folder, "cpu")
    robot, camera = scene.manifest.require_robot(), scene.manifest.cameras[0]
    tree = load_robot_model(folder, robot).tree
    entities = EntityTable(folder, scene.manifest, {robot.model: (robot, tree)})
    bodies = scene.splats.add_entities(make_link_looks(entities, scene.splats.illumination))
    bodies, renders = replace(bodies, hidden_bodies=[BACKGROUND_INDEX]), []
    for view in views:
        links = tree.base_from_links(view.posture)
        poses = entities.poses(
            {entity.index: links[entity.link] for entity in entities.of_kind(*ROBOT_KINDS)}
        )
        lens = np.array(camera.intrinsics), np.array(camera.mount_from_camera), camera.width, camera.height
        renders.append(bodies.render(*lens, poses[None]).rgb[0])
    return renders


def format_errors(views: list[RobotView], renders: list[np.ndarray]) -> list[str]:
    pairs = zip(views, renders, strict=True)
    errors = [np.abs(render.astype(int) - view.photo)[view.scored].mean() for view, render in pairs]
    return [f"{error:.1f}" for error in (*errors, np.mean(errors[1:]))]


def _find_image(folder: Path, kind: str, frame: int) -> Path:
    return next(path for path in folder.glob(f"{kind}_*") if int(path.stem.rpartition("_")[2]) == frame)


def _make_square(radius_px: int) -> np.ndarray:
    return np.ones((2 * radius_px + 1,) * 2, np.uint8)
