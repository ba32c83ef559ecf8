"""Splats of a robot's links: from the scan if it showed the robot, and else painted on its meshes."""

from functools import cache
from pathlib import Path

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.assets.mesh_files import link_meshes
from reconstruct.assets.mesh_splats import Dots, dots_on
from reconstruct.core.transforms import invert
from reconstruct.scene.manifest import Light, Robot, Support
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.support_solids import support_mesh
from simbridge.rendering.robot_splat_cache import kept
from simbridge.robots.model import PANDA, RobotModel, robot_model
from simbridge.robots.stands import make_stand

# The distance between splats grows with the size of the link: the wrist camera sees the small ones close up.
SPLATS_PER_LINK = 2400
SPLATS_PER_ROBOT = 26_000  # At least, however few its links.
SPLATS_PER_STAND = 4000
STAND_COLOR = (0.45, 0.46, 0.48)


def link_splats(
    folder: Path, robot: Robot, light: Light | None, posture: dict[str, np.ndarray]
) -> list[Gaussians]:
    """The splats of each link in its own frame, lit for its `scene_from_link` in `posture`.

    Those of the base link include the robot's stand, if it has one.
    """
    model = robot_model(folder, robot)
    splats = {
        link: read_ply(folder / robot.splats[link])
        if link in robot.splats
        else link_dots(model)[link].splats(pose, light)
        for link, pose in posture.items()
    }
    stand, base = make_stand(robot, model), model.tree.base
    if stand is not None:
        splats[base] = concatenate([splats[base], _paint_stand(stand, posture[base], light)])
    return list(splats.values())


def _paint_stand(stand: Support, scene_from_link: np.ndarray, light: Light | None) -> Gaussians:
    """Return the stand's splats in the frame of the link that stands on it."""
    mesh = trimesh.Trimesh(*support_mesh(stand))
    mesh.apply_transform(invert(scene_from_link) @ stand.scene_from_support)
    dots = dots_on([mesh], SPLATS_PER_STAND)
    colors = np.broadcast_to(STAND_COLOR, dots.colors.shape)
    return dots._replace(colors=colors).splats(scene_from_link, light)


@cache
def link_dots(model: RobotModel) -> dict[str, Dots]:
    return kept(lambda: _painted(model)) if model == PANDA else _painted(model)


def _painted(model: RobotModel) -> dict[str, Dots]:
    meshes = {link: link_meshes(model.tree, link) for link in model.tree.links}
    count = max(SPLATS_PER_LINK, SPLATS_PER_ROBOT // max(sum(map(bool, meshes.values())), 1))
    return {link: dots_on(own, count) for link, own in meshes.items()}
