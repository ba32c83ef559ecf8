"""Give a scene another robot, or stand its robot elsewhere."""

import logging
from contextlib import closing
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError
from reconstruct.records import beside
from reconstruct.scene.manifest import Robot
from simbridge.editing.draft import DEEPEST_OVERLAP_M, Draft
from simbridge.editing.forms import RobotChange
from simbridge.editing.values import placed
from simbridge.physics.world import World
from simbridge.placement import DOUBTS, furnish, standing_at
from simbridge.robots.description import Description, describe_robot
from simbridge.robots.importing import install
from simbridge.robots.model import ROBOTS, robot_model

logger = logging.getLogger(__name__)


def change_robot(draft: Draft, change: RobotChange, file: Path) -> None:
    """Its place counts as measured once both its position and its heading are known."""
    if change.description is not None:
        given = change.description if change.description in ROBOTS else str(beside(file, change.description))
        draft.manifest = furnish(
            draft.folder, draft.manifest, newcomer=installed(draft, describe_robot(given))
        )
    if change.position is None and change.yaw_degrees is None:
        return
    draft.manifest = furnish(draft.folder, draft.manifest)
    robot = draft.manifest.robot
    assert robot is not None
    known = robot.source != "assumed" or (change.position is not None and change.yaw_degrees is not None)
    robot = standing_at(
        robot, placed(np.array(robot.scene_from_base), change), "measured" if known else "assumed"
    )
    draft.forget(*DOUBTS)
    draft.change(robot=robot)
    with closing(World(draft.folder, draft.manifest, robot)) as world:
        for body, entry in zip(world.objects, draft.manifest.objects, strict=True):
            points = world.client.getClosestPoints(world.arm.body, body, 0.0)
            if any(point[3] in world.arm.base_links and point[8] < -DEEPEST_OVERLAP_M for point in points):
                raise InputError(f"The robot's base would be inside {entry.name}. Give another `position`.")


def installed(draft: Draft, description: Description) -> Robot:
    """Store a robot's files. One with the present robot's links keeps its place and its scanned splats."""
    old = draft.manifest.robot
    same = old is not None and set(robot_model(draft.folder, old).tree.links) == set(description.tree.links)
    robot, warnings = install(description, draft.folder, np.eye(4), keep_splats=same)
    if old is not None and not same and old.source != "assumed":
        logger.warning(
            "%s has other links than %s, so it does not keep that one's place.", robot.model, old.model
        )
    draft.forget(*DOUBTS)
    draft.warn(*warnings)
    if old is None or not same:
        return robot
    return old.model_copy(update={"model": robot.model, "description": robot.description})
