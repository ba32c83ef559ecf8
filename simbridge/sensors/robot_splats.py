"""Splats of a robot's links: from the scan if it showed the robot, and else painted on its meshes."""

from functools import cache
from pathlib import Path

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.models.painting import Dots, dots_on
from reconstruct.models.shapes import link_meshes
from reconstruct.scene.manifest import Light, Robot
from reconstruct.splats.ply import read_ply
from simbridge.robots.model import PANDA, RobotModel, robot_model
from simbridge.sensors.kept_dots import kept

# The distance between splats grows with the size of the link: the wrist camera sees the small ones close up.
SPLATS_PER_LINK = 2400
SPLATS_PER_ROBOT = 26_000  # At least, however few its links.


def link_splats(
    folder: Path, robot: Robot, light: Light | None, posture: dict[str, np.ndarray]
) -> list[Gaussians]:
    """The splats of each link in its own frame, lit for its `scene_from_link` in `posture`."""
    model = robot_model(folder, robot)
    return [
        read_ply(folder / robot.splats[link])
        if link in robot.splats
        else link_dots(model)[link].splats(pose, light)
        for link, pose in posture.items()
    ]


@cache
def link_dots(model: RobotModel) -> dict[str, Dots]:
    return kept(lambda: _painted(model)) if model == PANDA else _painted(model)


def _painted(model: RobotModel) -> dict[str, Dots]:
    meshes = {link: link_meshes(model.tree, link) for link in model.tree.links}
    count = max(SPLATS_PER_LINK, SPLATS_PER_ROBOT // max(sum(map(bool, meshes.values())), 1))
    return {link: dots_on(own, count) for link, own in meshes.items()}
