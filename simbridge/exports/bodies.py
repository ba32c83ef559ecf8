"""Convert a scene into the textured bodies from which every mesh format is written."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh
from PIL import Image

from cuda_kernels.gaussians import Gaussians
from reconstruct.assets.mesh_files import read_link_meshes, subdivide_long_edges
from reconstruct.core.transforms import invert
from reconstruct.scene.entities import Entity, EntityTable
from reconstruct.scene.manifest import Manifest, SceneObject, Support
from reconstruct.scene.mass_properties import Inertial, get_object_inertial, read_link_inertial
from reconstruct.scene.reader import read_convex_pieces, read_triangles
from reconstruct.scene.splat_operations import interpolate_colors, transform_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.supports import decompose_support, make_support_mesh
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.urdf import Joint, Urdf
from simbridge.robots.model import load_robot_model, make_stand
from simbridge.sim.robot import MIN_FRICTION

CELL_TEXELS = 6  # Each face gets its own square cell of the texture, with a one-texel margin.
MIN_FACES_ON_DIAGONAL = 40  # Faces are subdivided until this many fit along the bounding box's diagonal.
COLOR_NEIGHBORS = 3

OPENCV_FROM_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])  # Cameras look along -z in all of these formats.
ROOT_NAME = "world"  # MuJoCo and trimesh give this name to the frame that holds every body.


class TexturedMesh(NamedTuple):
    corners: np.ndarray  # (3 F, 3): three consecutive corners form a face
    uv: np.ndarray  # (3 F, 2), with v up
    image: Image.Image


def bake_texture(mesh: Triangles, splats: Gaussians) -> TexturedMesh:
    """Bake the colors of the nearest splats into a texture. The mesh and the splats share one frame."""
    diagonal = float(np.linalg.norm(np.ptp(mesh.vertices, axis=0)))
    vertices, faces = subdivide_long_edges(*mesh, diagonal / MIN_FACES_ON_DIAGONAL)
    corners = vertices[faces]
    across = int(np.ceil(np.sqrt(len(faces))))
    down, right = (np.indices((CELL_TEXELS, CELL_TEXELS)) - 1).clip(0) / (CELL_TEXELS - 3)
    weights = np.dstack([(1 - right - down).clip(0), right, down])
    weights = (weights / weights.sum(axis=2, keepdims=True)).reshape(-1, 3)
    # Texels in a cell's margin repeat points of the face, and each point is looked up only once.
    distinct, texel_points = np.unique(weights, axis=0, return_inverse=True)
    points = np.einsum("pc,fcd->fpd", distinct, corners)
    cells = np.zeros((across**2, CELL_TEXELS**2, 3), np.uint8)
    colors = interpolate_colors(splats, points.reshape(-1, 3), COLOR_NEIGHBORS)
    cells[: len(faces)] = np.rint(255 * colors).reshape(points.shape)[:, texel_points]
    side = across * CELL_TEXELS
    image = cells.reshape(across, across, CELL_TEXELS, CELL_TEXELS, 3).swapaxes(1, 2).reshape(side, side, 3)
    origins = CELL_TEXELS * np.column_stack(np.divmod(np.arange(len(faces)), across)[::-1])
    texels = origins[:, None] + 1.5 + (CELL_TEXELS - 3) * np.array([(0, 0), (1, 0), (0, 1)])
    uv = texels.reshape(-1, 2) / len(image) * (1, -1) + (0, 1)
    return TexturedMesh(corners.reshape(-1, 3), uv, Image.fromarray(image))


@dataclass(frozen=True, eq=False)
class ExportBody:
    name: str
    scene_from_body: np.ndarray
    surface: Support | SceneObject  # It supplies the friction and the restitution.
    visual: TexturedMesh | None
    pieces: list[Triangles]  # The convex collision pieces.
    shell: Triangles | None = None  # A concave collision mesh, used in place of pieces.
    inertial: Inertial | None = None  # A static body has None.
    parent: "ExportBody | None" = None
    joint: Joint | None = None  # The joint that connects it to its parent.
    position: float = 0.0  # The joint's position.
    anchored: bool = False

    @property
    def can_move(self) -> bool:
        """Whether the body moves. Static bodies, anchored bases and links fixed to those do not."""
        if self.parent is None:
            return self.inertial is not None and not self.anchored
        return self.parent.can_move or (self.joint is not None and self.joint.kind != "fixed")

    @property
    def grip_friction(self) -> float:
        """The friction against fingers, which is stored apart from a friction identified on a support."""
        friction = self.surface.friction
        if friction.grip is None or self.inertial is None:
            return friction.value
        return max(friction.grip, MIN_FRICTION)


def list_export_bodies(folder: Path, manifest: Manifest) -> list[ExportBody]:
    """Return the scene's bodies with unique names, each after its parent."""
    splats = read_ply(folder / manifest.background.splats)
    bodies = []
    robot = manifest.robot
    stand = None if robot is None else make_stand(robot, load_robot_model(folder, robot))
    for support in filter(None, [*manifest.supports, stand]):
        pose = np.array(support.scene_from_support)
        visual = bake_texture(make_support_mesh(support), transform_splats(splats, invert(pose)))
        bodies.append(ExportBody(support.name, pose, support, visual, list(decompose_support(support))))
    if manifest.background.collision is not None:
        shell = read_triangles(folder / manifest.background.collision)
        visual = bake_texture(shell, splats)
        bodies.append(ExportBody("background", np.eye(4), manifest.supports[0], visual, [], shell))
    taken = {ROOT_NAME, *(entry.name for entry in manifest.objects + manifest.fixtures)}
    for number, body in enumerate(bodies):
        name = body.name
        while name in taken:
            name += " (fixed)"
        taken.add(name)
        bodies[number] = replace(body, name=name)
    bodies += [replace(_make_rigid_body(folder, entry), inertial=None) for entry in manifest.fixtures]
    entities = EntityTable(folder, manifest)
    for base, entry in zip(entities.of_kind("object"), manifest.objects, strict=True):
        if base.tree is None:
            bodies.append(_make_rigid_body(folder, entry))
        else:
            bodies += _make_link_bodies(folder, entry, base.tree, entities.links_of(base))
    return bodies


def _choose_body_name(entry: SceneObject) -> str:
    return f"{entry.name} (object)" if entry.name == ROOT_NAME else entry.name


def _read_hulls(path: Path) -> list[Triangles]:
    hulls = map(trimesh.convex.convex_hull, read_convex_pieces(path))
    return [Triangles(np.array(hull.vertices), np.array(hull.faces)) for hull in hulls]


def _concatenate_meshes(meshes: list[trimesh.Trimesh]) -> Triangles:
    return Triangles(*trimesh.util.append_faces([m.vertices for m in meshes], [m.faces for m in meshes]))


def _make_rigid_body(folder: Path, entry: SceneObject) -> ExportBody:
    visual = bake_texture(read_triangles(folder / entry.mesh), read_ply(folder / entry.splats))
    pose = np.array(entry.scene_from_object)
    hulls = _read_hulls(folder / entry.collision)
    inertial = get_object_inertial(entry)
    return ExportBody(_choose_body_name(entry), pose, entry, visual, hulls, inertial=inertial)


def _make_link_bodies(folder: Path, entry: SceneObject, tree: Urdf, links: list[Entity]) -> list[ExportBody]:
    """Return a body for each link of an articulated object, with its joints as stored."""
    bodies: dict[str, ExportBody] = {}
    positions = tree.complete_positions(entry.joints)
    object_from_links = tree.base_from_links(entry.joints)
    for entity in links:
        link, joint = entity.link, entity.joint
        meshes = read_link_meshes(tree, link)
        shapes = tree.links[link].findall("collision/geometry/mesh")
        bodies[link] = ExportBody(
            _choose_body_name(entry) if joint is None else entity.name,
            entry.scene_from_object @ object_from_links[link],
            entry,
            bake_texture(_concatenate_meshes(meshes), read_ply(folder / entity.splats)) if meshes else None,
            [hull for shape in shapes for hull in _read_hulls(tree.path.parent / shape.attrib["filename"])],
            inertial=read_link_inertial(tree, link),
            parent=None if joint is None else bodies[joint.parent],
            joint=joint,
            position=0.0 if joint is None else positions.get(joint.name, 0.0),
            anchored=entry.anchored and joint is None,
        )
    return list(bodies.values())
