"""Load the meshes of a robot's links for rendering, or their splats if the scan showed the robot."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from cuda_kernels.illumination import Illumination
from cuda_kernels.meshes import Mesh
from reconstruct.assets.mesh_baking import make_convex_mesh
from reconstruct.core.transforms import invert
from reconstruct.physics.bundled_models import PANDA_URDF
from reconstruct.scene.entities import EntityTable
from reconstruct.scene.manifest import Robot, Support
from reconstruct.scene.shadow_casters import fit_shadow_casters
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.supports import make_support_mesh
from reconstruct.scene.urdf import Urdf, read_urdf
from reconstruct.splats.illumination import find_surface_normals
from simbridge.rendering.mesh_cache import BakedModel, load_baked_model
from simbridge.rendering.robot_paint import apply_paints
from simbridge.rendering.scene_splats import BodyLook
from simbridge.robots.built_in import locate_panda_description
from simbridge.robots.model import RobotModel, load_robot_model, make_stand

if TYPE_CHECKING:
    from trimesh import Trimesh

ROBOT_GLOSS = 0.8
STAND_COLOR = (0.45, 0.46, 0.48)


def get_visual_tree(model: RobotModel) -> Urdf:
    """Return the URDF whose visual meshes are drawn. PyBullet's Panda has only hulls for two of its links."""
    return read_urdf(locate_panda_description()) if model.urdf == PANDA_URDF else model.tree


def load_link_meshes(model: RobotModel) -> BakedModel:
    """Return the drawable meshes of a robot's links, in the model's own colors."""
    if model.urdf == PANDA_URDF:
        return _load_panda_meshes()
    meshes = [model.urdf.parent / mesh.get("filename", "") for mesh in model.tree.document.iter("mesh")]
    return load_baked_model([model.urdf, *meshes], ROBOT_GLOSS, lambda: _read_links(model.tree))


@cache
def _load_panda_meshes() -> BakedModel:
    path = locate_panda_description()
    files = [path, *sorted((path.parents[1] / "meshes" / "visual").iterdir())]
    return load_baked_model(files, ROBOT_GLOSS, lambda: _read_links(read_urdf(path)))


def _read_links(tree: Urdf) -> dict[str, list["Trimesh"]]:
    from reconstruct.assets.mesh_files import read_link_meshes  # It loads trimesh, which is slow to load.

    return {link: read_link_meshes(tree, link) for link in tree.links}


def paint_link(baked: BakedModel, robot: Robot, link: str) -> Mesh:
    """Return a link's mesh with the colors and the gloss that the scene gives it."""
    mesh = baked.meshes[link]
    if paints := robot.colors.get(link):
        mesh = mesh.repaint(baked.palette, apply_paints(baked.palette, paints))
    return mesh if robot.gloss is None else mesh.with_gloss(robot.gloss)


def make_link_looks(entities: EntityTable, illumination: Illumination) -> dict[int, BodyLook]:
    """Return what is drawn for every robot link, by entity index. A base link includes its robot's stand."""
    looks = {}
    for base in entities.of_kind("robot"):
        assert base.robot is not None
        robot, model = base.robot, load_robot_model(entities.folder, base.robot)
        baked = load_link_meshes(model)
        for entity in entities.links_of(base):
            look = BodyLook(casters=[baked.casters[entity.link]] if entity.link in baked.casters else [])
            if entity.splats and entity.link not in robot.colors:
                look = look._replace(splats=read_ply(entities.folder / entity.splats))
                look = _add_scanned_surfaces(look, baked, robot, model.tree, entity.link, illumination)
            elif entity.link in baked.meshes:
                look = look._replace(meshes=[paint_link(baked, robot, entity.link)])
            looks[entity.index] = look
        if (stand := make_stand(robot, model)) is not None:
            looks[base.index] = _add_stand(looks[base.index], stand, np.array(robot.scene_from_base))
    return looks


def _add_scanned_surfaces(
    look: BodyLook, baked: BakedModel, robot: Robot, tree: Urdf, link: str, illumination: Illumination
) -> BodyLook:
    """Let a scanned link be shaded as it turns, if its posture in the scan is known."""
    if robot.scanned_posture is None or link not in baked.meshes or look.splats is None:
        return look
    corners = baked.meshes[link].get_corners()
    outer = corners.positions[corners.openness.mean(axis=1) >= min(0.5, np.median(corners.openness) / 2)]
    normals = find_surface_normals(look.splats.means.numpy(), outer)
    pose = robot.scene_from_base @ tree.base_from_links(robot.scanned_posture)[link]
    return look._replace(surfaces=illumination.describe_surfaces(normals, pose))


def _add_stand(look: BodyLook, stand: Support, scene_from_base: np.ndarray) -> BodyLook:
    vertices = make_support_mesh(stand).transform(invert(scene_from_base) @ stand.scene_from_support).vertices
    mesh = make_convex_mesh(vertices, STAND_COLOR, ROBOT_GLOSS)
    casters = [*look.casters, *fit_shadow_casters(vertices, cuts=0)]
    return look._replace(meshes=[*look.meshes, mesh], casters=casters)
