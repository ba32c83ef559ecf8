"""Install or replace a scene's robot. Values that its description leaves out are measured from the URDF."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.assets.urdf_import import import_urdf
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, make_pose, transform_points
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Camera, Manifest, Robot
from reconstruct.scene.urdf import Urdf
from simbridge.robots.cache import write_cached_robot
from simbridge.robots.config import CameraConfig, RobotConfig, WristCameraConfig
from simbridge.robots.controllers import find_controller
from simbridge.robots.description import RobotDescription
from simbridge.robots.grippers import HandGeometry
from simbridge.robots.hand_inference import infer_hand
from simbridge.robots.model import PANDA, CameraModel, RobotModel, load_robot_model, write_robot_model
from simbridge.robots.native import make_conventions
from simbridge.robots.pads import add_pad_contacts
from simbridge.robots.rest_posture import (
    add_rest_posture,
    check_posture,
    measure_reach,
    measure_span,
    turn_to_front,
)

logger = logging.getLogger(__name__)


ROBOT_FOLDER, ROBOT_SPLATS_FOLDER = "robot", "robot_splats"
# The packages' meshes have up to 100,000 triangles a link, which would add 60 MB to every scene.
BUILT_IN_LINK_TRIANGLES = 8000

SAME_ARM_TOLERANCE = 2e-3  # Two models of one arm agree on its joints' frames to this, in meters or radians.
FOOT_THICKNESS_M = 0.03  # The base's radius is measured over this much of its height.
MIN_BASE_RADIUS_M = 0.05
MIN_FOOT_OFFSET_M = 0.005  # An underside nearer than this to the base's origin is level with it.
# Shapes that reach farther below the origin, as a fraction of the arm's span, are a pedestal that stands
# beside the table. The origin is then level with the table.
MAX_FOOT_DEPTH_FRACTION = 0.15


def measure_robot(tree: Urdf, config: RobotConfig) -> RobotModel:
    """Derive an arm's gripper, rest posture, reach and payload. Raise `InputError` if it is unusable."""
    config = infer_hand(tree, config)
    link = str(config.tool_link)
    chain = [joint for joint in tree.chain_to(link) if joint.kind != "fixed"]
    if not chain or (config.gripper and config.gripper.joint in [joint.name for joint in chain]):
        raise InputError(
            f"{link} in {tree.path} is not on the hand. Give a `tool_link` between arm and fingers."
        )
    hand = HandGeometry(tree, link, make_pose(Rotation.from_euler("xyz", config.tool_rpy).as_matrix()))
    gripper = hand.measure_flange() if config.gripper is None else hand.measure_gripper(config.gripper)
    link_from_tool = tuple(hand.link_from_tool.ravel().tolist())
    model = RobotModel(tree.path, link, gripper, (), 0.0, (0.0, 0.0), 0.0, (0.0, 0.0, 0.0), link_from_tool)
    model = replace(model, source_tree=tree)
    if tree.home is not None:
        keyframe = [tree.home[name] for name in model.joint_names]
        rest = config.rest or turn_to_front(model, keyframe)
        config = config.model_copy(update={"home": config.home or keyframe, "rest": rest})
    span = measure_span(model)
    foot_height, base_radius = _measure_foot(tree, span)
    model = add_rest_posture(replace(model, foot_height=foot_height), span, config.rest)
    model = replace(model, reach=measure_reach(model, span))
    gripper = model.gripper
    force = (config.gripper.force or PANDA.gripper.force * model.reach_scale) if config.gripper else 0.0
    if config.home is not None:
        check_posture(model, "home", config.home)
    camera_z = gripper.tip - gripper.finger_length - 0.025
    return replace(
        model,
        gripper=replace(gripper, force=force),
        base_radius=base_radius,
        payload=config.payload or PANDA.payload * model.reach_scale**2,
        wrist_camera_position=(gripper.palm_size[0] / 2 + 0.048, gripper.middles[-1] / 2, camera_z),
        inertia_from_urdf=True,
        native=None if config.native is None else make_conventions(model, config.native, config.gripper),
        controller=config.controller,
        home=None if config.home is None else tuple(config.home),
        fixed_camera=_make_camera_model(model, config.fixed_camera),
        wrist_camera=_make_camera_model(model, config.wrist_camera),
    )


def _make_camera_model(model: RobotModel, config: CameraConfig | None) -> CameraModel | None:
    if config is None:
        return None
    camera = CameraModel(config.size[0], config.size[1], float(np.radians(config.fov_degrees)))
    if not isinstance(config, WristCameraConfig):
        return camera
    link_from_camera = make_pose(Rotation.from_euler("xyz", config.rpy).as_matrix(), config.position)
    tool_from_camera = invert(np.reshape(model.link_from_tool, (4, 4))) @ link_from_camera
    return replace(camera, tool_from_camera=tuple(tool_from_camera.ravel().tolist()))


def install_robot(
    description: RobotDescription, folder: Path, scene_from_base: np.ndarray, keep_splats: bool = False
) -> tuple[Robot, list[BuildWarning]]:
    """Write a robot's files to a scene folder, replacing the old ones. Return its entry and warnings."""
    for name in (ROBOT_FOLDER,) if keep_splats else (ROBOT_FOLDER, ROBOT_SPLATS_FOLDER):
        shutil.rmtree(folder / name, ignore_errors=True)
    robot = Robot(model=description.name, scene_from_base=scene_from_base.tolist())
    if description.config is None:
        return robot, []
    write = partial(_write_robot_files, description, description.config, folder / ROBOT_FOLDER)
    if description.is_built_in:
        warnings = write_cached_robot(description.name, folder / ROBOT_FOLDER, write)
    else:
        warnings = write()
    return robot.model_copy(update={"description": f"{ROBOT_FOLDER}/robot.json"}), warnings


def _write_robot_files(
    description: RobotDescription, config: RobotConfig, folder: Path
) -> list[BuildWarning]:
    with report_if_slow(f"Measuring {description.name}"):
        model = measure_robot(description.tree, config)
    urdf, fingers = folder / "robot.urdf", model.gripper.fingers
    tree = add_pad_contacts(description.tree, [link for side in fingers for link in side])
    triangles = BUILT_IN_LINK_TRIANGLES if description.is_built_in else None
    with report_if_slow(f"Copying the meshes of {description.name}"):
        warnings = import_urdf(tree, urdf, [side[0] for side in fingers], link_triangles=triangles)
    write_robot_model(urdf.with_suffix(".json"), replace(model, urdf=urdf))
    return warnings


def _measure_foot(tree: Urdf, span: float) -> tuple[float, float]:
    """Return the z of the base's underside, and the radius of the base there."""
    poses = tree.base_from_links({})
    shapes = [
        transform_points(poses[link], mesh.vertices)
        for link in tree.base_links
        for mesh in read_link_meshes(tree, link, "collision")
    ]
    if not shapes:
        return 0.0, MIN_BASE_RADIUS_M
    points = np.concatenate(shapes)
    height = float(points[:, 2].min())
    if abs(height) < MIN_FOOT_OFFSET_M or height < -MAX_FOOT_DEPTH_FRACTION * span:
        height = 0.0
    radii = np.linalg.norm(points[points[:, 2] < height + FOOT_THICKNESS_M, :2], axis=1)
    return height, float(radii.max(initial=MIN_BASE_RADIUS_M))


class RobotReplacement(NamedTuple):
    robot: Robot  # It has no base pose yet, unless it inherits the old robot's.
    cameras: list[Camera]
    warnings: list[BuildWarning]


def replace_robot(folder: Path, manifest: Manifest, description: RobotDescription) -> RobotReplacement:
    """Install another robot. If it is the same arm as the old one, it keeps the base pose and the cameras."""
    old = manifest.robot
    old_model = None if old is None else load_robot_model(folder, old)
    has_same_links = old_model is not None and set(old_model.tree.links) == set(description.tree.links)
    robot, warnings = install_robot(description, folder, np.eye(4), keep_splats=has_same_links)
    new_model = load_robot_model(folder, robot)
    if old is None or old_model is None or not is_same_arm(old_model, new_model):
        if old is not None and old.source != "assumed":
            logger.warning(
                "%s has other links than %s, so it does not keep that base pose.", robot.model, old.model
            )
        if old is not None and (old.home or old.finger_friction or old.motors):
            logger.warning(
                "%s does not keep the home posture, finger friction or motors of %s.", robot.model, old.model
            )
        if old is not None and (old.colors or old.gloss is not None):
            logger.warning("%s does not keep the colors or the gloss of %s.", robot.model, old.model)
        return RobotReplacement(robot, list(map(_drop_hand_calibration, manifest.cameras)), warnings)
    cameras = [remount_wrist_camera(camera, old_model, new_model) for camera in manifest.cameras]
    changes: dict[str, object] = {"model": robot.model, "description": robot.description}
    if not has_same_links:
        changes["splats"] = {}
    for name, lost in find_outdated_settings(old, old_model, new_model).items():
        logger.warning("%s does not keep %s.", robot.model, lost)
        changes[name] = Robot.model_fields[name].default
    return RobotReplacement(old.model_copy(update=changes), cameras, warnings)


def find_outdated_settings(old: Robot, old_model: RobotModel, new_model: RobotModel) -> dict[str, str]:
    """Return the fields of `old` that do not hold for another model of its arm, each with a description."""
    outdated = {}
    # Identified motors describe the real arm, unless it changes between position and impedance control.
    controllers = map(find_controller, (old_model, new_model))
    impedances = {controller and controller.impedance for controller in controllers}
    if old.motors is not None and len(impedances) > 1:
        outdated["motors"] = f"the motors of {old.model}, since the controller is of another kind"
    if old.finger_friction is not None and old_model.gripper.fingers != new_model.gripper.fingers:
        outdated["finger_friction"] = f"the finger friction of {old.model}, since the fingers are different"
    if old.colors and set(old_model.tree.links) != set(new_model.tree.links):
        outdated["colors"] = f"the colors of {old.model}, since the links are different"
    return outdated


def is_same_arm(old: RobotModel, new: RobotModel) -> bool:
    """Tell whether two models have the same links, or differ only in the hand, as `panda` and `droid` do."""
    if set(old.tree.links) == set(new.tree.links):
        return True
    return old.joint_names == new.joint_names and np.allclose(
        _locate_joints(old), _locate_joints(new), atol=SAME_ARM_TOLERANCE
    )


def _locate_joints(model: RobotModel) -> list[np.ndarray]:
    poses = model.tree.base_from_links({})
    return [poses[model.tree.joints[name].child] for name in model.joint_names]


def remount_wrist_camera(camera: Camera, old: RobotModel, new: RobotModel) -> Camera:
    """Re-express a wrist camera's pose in the `new` model's tool frame, so that it does not move."""
    if camera.mount != "tool":
        return camera
    new_from_old = invert(new.base_from_tool_at_zero()) @ old.base_from_tool_at_zero()
    if np.allclose(new_from_old, np.eye(4)):
        return camera
    pose = new_from_old @ np.array(camera.mount_from_camera)
    return camera.model_copy(update={"mount_from_camera": pose.tolist()})


def _drop_hand_calibration(camera: Camera) -> Camera:
    """Mark a wrist camera as uncalibrated and unedited, since its pose was for another robot's hand."""
    if camera.mount != "tool" or not (camera.calibrated or camera.edited):
        return camera
    logger.warning("The camera %s was on another robot's hand. Calibrate or set it again.", camera.name)
    return camera.model_copy(update={"calibrated": False, "edited": False})
