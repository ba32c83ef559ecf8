"""Splats of a robot's links: from the scan if it showed the robot, and else painted on its meshes."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.assets.mesh_files import read_link_meshes
from reconstruct.assets.mesh_splats import MeshSamples, sample_meshes
from reconstruct.core.transforms import invert
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Light, Support
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.support_solids import make_support_mesh
from simbridge.rendering.robot_splat_cache import cache_panda_samples
from simbridge.robots.model import PANDA, RobotModel, load_robot_model, make_stand

# The distance between splats grows with the size of the link: the wrist camera sees the small ones close up.
SPLATS_PER_LINK = 2400
MIN_SPLATS_PER_ROBOT = 26_000  # At least, however few its links.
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
        model, posture = load_robot_model(folder, base.robot), postures[base.name]
        for entity in entities.links_of(base):
            if entity.splats:
                splats[entity.index] = read_ply(folder / entity.splats)
            else:
                splats[entity.index] = get_link_samples(model)[entity.link].to_splats(
                    posture[entity.link], light
                )
        if (stand := make_stand(base.robot, model)) is not None:
            stand_splats = _paint_stand(stand, posture[base.link], light)
            splats[base.index] = concatenate([splats[base.index], stand_splats])
    return splats


def paint_mesh(mesh: trimesh.Trimesh, color: Sequence[float], count: int) -> MeshSamples:
    """Sample about `count` surface points of one color on a mesh."""
    dots = sample_meshes([mesh], count)
    return dots._replace(colors=np.broadcast_to(color, dots.colors.shape))


def _paint_stand(stand: Support, scene_from_link: np.ndarray, light: Light | None) -> Gaussians:
    """Return the stand's splats in the frame of the link that stands on it."""
    mesh = trimesh.Trimesh(*make_support_mesh(stand))
    mesh.apply_transform(invert(scene_from_link) @ stand.scene_from_support)
    return paint_mesh(mesh, STAND_COLOR, SPLATS_PER_STAND).to_splats(scene_from_link, light)


@cache
def get_link_samples(model: RobotModel) -> dict[str, MeshSamples]:
    return cache_panda_samples(lambda: _sample_links(model)) if model == PANDA else _sample_links(model)


def _sample_links(model: RobotModel) -> dict[str, MeshSamples]:
    meshes = {link: read_link_meshes(model.tree, link) for link in model.tree.links}
    count = max(SPLATS_PER_LINK, MIN_SPLATS_PER_ROBOT // max(sum(map(bool, meshes.values())), 1))
    return {link: sample_meshes(own, count) for link, own in meshes.items()}
