"""A scene as the list of painted bodies that every mesh format is written from."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import trimesh

from reconstruct.assets.mesh_files import link_meshes
from reconstruct.core.transforms import invert
from reconstruct.scene.entities import Entity, EntityTable
from reconstruct.scene.inertials import Inertial, link_inertial, object_inertial
from reconstruct.scene.manifest import Manifest, SceneObject, Support
from reconstruct.scene.reader import read_convex_pieces, read_triangles
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.splat_transforms import moved
from reconstruct.scene.support_solids import support_mesh, support_pieces
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.urdf import Joint, Tree
from simbridge.exports.textures import Painted, painted
from simbridge.robots.model import make_stand, robot_model
from simbridge.sim.robot import MIN_FRICTION

OPENCV_FROM_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])  # Cameras look along -z in all of these formats.
ROOT_NAME = "world"  # MuJoCo and trimesh give this name to the frame that holds every body.


@dataclass(frozen=True, eq=False)
class Body:
    name: str
    scene_from_body: np.ndarray
    surface: Support | SceneObject  # Has its friction and restitution.
    visual: Painted | None
    pieces: list[Triangles]  # Convex.
    shell: Triangles | None = None  # What collides as a mesh, in place of pieces.
    inertial: Inertial | None = None  # None for what never moves.
    parent: "Body | None" = None
    joint: Joint | None = None  # From its parent.
    position: float = 0.0  # Of the joint.
    anchored: bool = False

    @property
    def can_move(self) -> bool:
        """False for a static body, an anchored base, and a link that is fixed to one."""
        if self.parent is None:
            return self.inertial is not None and not self.anchored
        return self.parent.can_move or (self.joint is not None and self.joint.kind != "fixed")

    @property
    def grip_friction(self) -> float:
        """The friction that fingers meet. It differs from the surface's if that was fitted on a support."""
        friction = self.surface.friction
        if friction.grip is None or self.inertial is None:
            return friction.value
        return max(friction.grip, MIN_FRICTION)


def bodies_of(folder: Path, manifest: Manifest) -> list[Body]:
    """Each comes after its parent, and no two have one name."""
    splats, found = read_ply(folder / manifest.background.splats), []
    robot = manifest.robot
    stand = None if robot is None else make_stand(robot, robot_model(folder, robot))
    for support in filter(None, [*manifest.supports, stand]):
        pose = np.array(support.scene_from_support)
        look = painted(support_mesh(support), moved(splats, invert(pose)))
        found.append(Body(support.name, pose, support, look, list(support_pieces(support))))
    if manifest.background.collision is not None:
        shell = read_triangles(folder / manifest.background.collision)
        found.append(Body("background", np.eye(4), manifest.supports[0], painted(shell, splats), [], shell))
    taken = {ROOT_NAME, *(entry.name for entry in manifest.objects + manifest.fixtures)}
    for number, body in enumerate(found):
        name = body.name
        while name in taken:
            name += " (fixed)"
        taken.add(name)
        found[number] = replace(body, name=name)
    found += [replace(_rigid(folder, entry), inertial=None) for entry in manifest.fixtures]
    entities = EntityTable(folder, manifest)
    for base, entry in zip(entities.of_kind("object"), manifest.objects, strict=True):
        if base.tree is None:
            found.append(_rigid(folder, entry))
        else:
            found += _link_bodies(folder, entry, base.tree, entities.links_of(base))
    return found


def _name_of(entry: SceneObject) -> str:
    return f"{entry.name} (object)" if entry.name == ROOT_NAME else entry.name


def _hulls_in(path: Path) -> list[Triangles]:
    return [_plain(trimesh.convex.convex_hull(corners)) for corners in read_convex_pieces(path)]


def _plain(mesh: trimesh.Trimesh) -> Triangles:
    return Triangles(np.array(mesh.vertices), np.array(mesh.faces))


def _joined(meshes: list[trimesh.Trimesh]) -> Triangles:
    return Triangles(*trimesh.util.append_faces([m.vertices for m in meshes], [m.faces for m in meshes]))


def _rigid(folder: Path, entry: SceneObject) -> Body:
    look = painted(read_triangles(folder / entry.mesh), read_ply(folder / entry.splats))
    pose = np.array(entry.scene_from_object)
    return Body(
        _name_of(entry),
        pose,
        entry,
        look,
        _hulls_in(folder / entry.collision),
        inertial=object_inertial(entry),
    )


def _link_bodies(folder: Path, entry: SceneObject, tree: Tree, links: list[Entity]) -> list[Body]:
    """Return a body for each link of an articulated object, with its joints as stored."""
    bodies: dict[str, Body] = {}
    positions = tree.complete_positions(entry.joints)
    object_from_links = tree.base_from_links(entry.joints)
    for entity in links:
        link, joint = entity.link, entity.joint
        meshes = link_meshes(tree, link)
        shapes = tree.links[link].findall("collision/geometry/mesh")
        bodies[link] = Body(
            _name_of(entry) if joint is None else entity.name,
            entry.scene_from_object @ object_from_links[link],
            entry,
            painted(_joined(meshes), read_ply(folder / entity.splats)) if meshes else None,
            [hull for shape in shapes for hull in _hulls_in(tree.path.parent / shape.attrib["filename"])],
            inertial=link_inertial(tree, link),
            parent=None if joint is None else bodies[joint.parent],
            joint=joint,
            position=0.0 if joint is None else positions.get(joint.name, 0.0),
            anchored=entry.anchored and joint is None,
        )
    return list(bodies.values())
