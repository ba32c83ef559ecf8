"""Splats of a robot's links: from the scan if it showed the robot, and else painted on its meshes."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.assets.mesh_files import link_meshes
from reconstruct.assets.mesh_splats import Dots, dots_on
from reconstruct.core.transforms import invert
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Light, Support
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.support_solids import support_mesh
from simbridge.rendering.robot_splat_cache import kept
from simbridge.robots.model import PANDA, RobotModel, make_stand, robot_model

# The distance between splats grows with the size of the link: the wrist camera sees the small ones close up.
SPLATS_PER_LINK = 2400
SPLATS_PER_ROBOT = 26_000  # At least, however few its links.
SPLATS_PER_STAND = 4000
STAND_COLOR = (0.45, 0.46, 0.48)


def make_link_splats(
    entities: EntityTable, postures: Mapping[str, Mapping[str, np.ndarray]]
) -> dict[int, Gaussians]:
    """Return the splats of every robot link in its own frame, by entity index.

    Args:
        entities: The table that holds the robots. A base link's splats include its robot's stand.
        postures: For each robot by name, the `scene_from_link` for which each of its links is lit.
    """
    folder, light = entities.folder, entities.manifest.light
    splats = {}
    for base in entities.of_kind("robot"):
        assert base.robot is not None
        model, posture = robot_model(folder, base.robot), postures[base.name]
        for entity in entities.links_of(base):
            if entity.splats:
                splats[entity.index] = read_ply(folder / entity.splats)
            else:
                splats[entity.index] = link_dots(model)[entity.link].to_splats(posture[entity.link], light)
        if (stand := make_stand(base.robot, model)) is not None:
            stand_splats = _paint_stand(stand, posture[base.link], light)
            splats[base.index] = concatenate([splats[base.index], stand_splats])
    return splats


def paint_mesh(mesh: trimesh.Trimesh, color: Sequence[float], count: int) -> Dots:
    """Sample about `count` surface points of one color on a mesh."""
    dots = dots_on([mesh], count)
    return dots._replace(colors=np.broadcast_to(color, dots.colors.shape))


def _paint_stand(stand: Support, scene_from_link: np.ndarray, light: Light | None) -> Gaussians:
    """Return the stand's splats in the frame of the link that stands on it."""
    mesh = trimesh.Trimesh(*support_mesh(stand))
    mesh.apply_transform(invert(scene_from_link) @ stand.scene_from_support)
    return paint_mesh(mesh, STAND_COLOR, SPLATS_PER_STAND).to_splats(scene_from_link, light)


@cache
def link_dots(model: RobotModel) -> dict[str, Dots]:
    return kept(lambda: _painted(model)) if model == PANDA else _painted(model)


def _painted(model: RobotModel) -> dict[str, Dots]:
    meshes = {link: link_meshes(model.tree, link) for link in model.tree.links}
    count = max(SPLATS_PER_LINK, SPLATS_PER_ROBOT // max(sum(map(bool, meshes.values())), 1))
    return {link: dots_on(own, count) for link, own in meshes.items()}
