"""Give a scene another robot, or stand its robot elsewhere."""

import logging
from contextlib import closing
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert
from reconstruct.core.warnings import ROBOT_PLACEMENT
from reconstruct.runtime.config_files import beside
from reconstruct.runtime.progress import report_if_slow
from reconstruct.scene.manifest import Camera, Robot
from simbridge.editing.draft import DEEPEST_OVERLAP_M, Draft
from simbridge.editing.schema import RobotChange
from simbridge.editing.values import placed
from simbridge.placement import furnish, measure_stand, standing_at
from simbridge.robots.description import Description, describe_robot
from simbridge.robots.importing import install
from simbridge.robots.model import ROBOTS, RobotModel, robot_model
from simbridge.sim.world import ROBOT_NAME, World

logger = logging.getLogger(__name__)


def change_robot(draft: Draft, change: RobotChange, file: Path) -> None:
    """Its place counts as measured once both its position and its heading are known."""
    if change.description is not None:
        given = change.description if change.description in ROBOTS else str(beside(file, change.description))
        newcomer = installed(draft, describe_robot(given))
        with report_if_slow("Placing the robot"):
            draft.manifest = furnish(draft.folder, draft.manifest, newcomer)
    if change.position is None and change.yaw_degrees is None:
        return
    draft.manifest = furnish(draft.folder, draft.manifest)
    robot = draft.manifest.require_robot()
    known = robot.source != "assumed" or (change.position is not None and change.yaw_degrees is not None)
    # With x and y alone the robot stands on the main support. A third number is the z of its base's frame.
    on_support = change.position is not None and len(change.position) == 2
    above_underside = -robot_model(draft.folder, robot).foot_height if on_support else 0.0
    scene_from_base = placed(np.array(robot.scene_from_base), change, above_underside)
    may_need_stand = on_support or (change.position is None and robot.stand_height_m is not None)
    robot = standing_at(robot, scene_from_base, "measured" if known else "assumed")
    with closing(World(draft.folder, draft.manifest, {ROBOT_NAME: robot})) as world:
        for body, entry in zip(world.objects, draft.manifest.objects, strict=True):
            points = world.client.find_closest_points(world.robot.body, body, 0.0)
            if any(
                point.link in world.robot.base_links and point.distance < -DEEPEST_OVERLAP_M
                for point in points
            ):
                raise InputError(f"The robot's base would be inside {entry.name}. Give another `position`.")
        if may_need_stand:
            robot = standing_at(robot, scene_from_base, robot.source, measure_stand(world, scene_from_base))
    draft.forget(ROBOT_PLACEMENT)
    draft.change(robot=robot)


def installed(draft: Draft, description: Description) -> Robot:
    """Store a robot's files. One with the present robot's links keeps its place and its scanned splats."""
    old = draft.manifest.robot
    old_model = None if old is None else robot_model(draft.folder, old)
    same = old_model is not None and set(old_model.tree.links) == set(description.tree.links)
    robot, warnings = install(description, draft.folder, np.eye(4), keep_splats=same)
    if old is not None and not same and old.source != "assumed":
        logger.warning(
            "%s has other links than %s, so it does not keep that one's place.", robot.model, old.model
        )
    draft.forget(ROBOT_PLACEMENT)
    draft.warn(*warnings)
    if old is None or old_model is None or not same:
        _reset_hand_cameras(draft)
        return robot
    new_model = robot_model(draft.folder, robot)
    draft.change(cameras=[keep_on_hand(each, old_model, new_model) for each in draft.manifest.cameras])
    return old.model_copy(update={"model": robot.model, "description": robot.description})


def keep_on_hand(camera: Camera, old: RobotModel, new: RobotModel) -> Camera:
    """Keep a camera where it is on the hand when the same arm gets another tool frame."""
    if camera.mount != "tool":
        return camera
    new_from_old = invert(new.base_from_tool_at_zero()) @ old.base_from_tool_at_zero()
    if np.allclose(new_from_old, np.eye(4)):
        return camera
    pose = new_from_old @ np.array(camera.mount_from_camera)
    return camera.model_copy(update={"mount_from_camera": pose.tolist()})


def _reset_hand_cameras(draft: Draft) -> None:
    """A camera that was calibrated on one robot's hand is not calibrated on another's."""
    cameras = []
    for camera in draft.manifest.cameras:
        if camera.mount == "tool" and camera.calibrated:
            logger.warning("The camera %s was on another robot's hand. Calibrate it again.", camera.name)
            cameras.append(camera.model_copy(update={"calibrated": False}))
        else:
            cameras.append(camera)
    draft.change(cameras=cameras)
