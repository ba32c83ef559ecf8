"""Replace the robot of a scene, keeping what is still valid of the old one's place and cameras."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reconstruct.core.transforms import invert
from reconstruct.core.warnings import BuildWarning
from reconstruct.scene.manifest import Camera, Manifest, Robot
from simbridge.robots.description import RobotDescription
from simbridge.robots.importing import install_robot
from simbridge.robots.model import RobotModel, load_robot_model

logger = logging.getLogger(__name__)


class RobotReplacement(NamedTuple):
    robot: Robot  # It has no place yet, unless it inherits the old robot's.
    cameras: list[Camera]
    warnings: list[BuildWarning]


def replace_robot(folder: Path, manifest: Manifest, description: RobotDescription) -> RobotReplacement:
    """Store a robot's files in a scene folder. One with the old robot's links keeps its place and splats."""
    old = manifest.robot
    old_model = None if old is None else load_robot_model(folder, old)
    same = old_model is not None and set(old_model.tree.links) == set(description.tree.links)
    robot, warnings = install_robot(description, folder, np.eye(4), keep_splats=same)
    if old is not None and not same and old.source != "assumed":
        logger.warning(
            "%s has other links than %s, so it does not keep that one's place.", robot.model, old.model
        )
    if old is None or old_model is None or not same:
        return RobotReplacement(
            robot, [_drop_hand_calibration(camera) for camera in manifest.cameras], warnings
        )
    new_model = load_robot_model(folder, robot)
    cameras = [remount_wrist_camera(camera, old_model, new_model) for camera in manifest.cameras]
    robot = old.model_copy(update={"model": robot.model, "description": robot.description})
    return RobotReplacement(robot, cameras, warnings)


def remount_wrist_camera(camera: Camera, old: RobotModel, new: RobotModel) -> Camera:
    """Keep a camera where it is on the hand when the same arm gets another tool frame."""
    if camera.mount != "tool":
        return camera
    new_from_old = invert(new.base_from_tool_at_zero()) @ old.base_from_tool_at_zero()
    if np.allclose(new_from_old, np.eye(4)):
        return camera
    pose = new_from_old @ np.array(camera.mount_from_camera)
    return camera.model_copy(update={"mount_from_camera": pose.tolist()})


def _drop_hand_calibration(camera: Camera) -> Camera:
    """A camera that was calibrated on one robot's hand is not calibrated on another's."""
    if camera.mount != "tool" or not camera.calibrated:
        return camera
    logger.warning("The camera %s was on another robot's hand. Calibrate it again.", camera.name)
    return camera.model_copy(update={"calibrated": False})
