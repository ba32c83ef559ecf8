"""Scene folders made from exact shapes, so that tests of the simulator do not depend on reconstruction."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import trimesh

from reconstruct.core.transforms import look_at, make_pose, rotation_about_z
from reconstruct.scene.manifest import Camera, Manifest, Provenance, Support, Workspace
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody, write_background, write_manifest, write_object

INTRINSICS = np.array([[200.0, 0, 79.5], [0, 200.0, 59.5], [0, 0, 1]])
SCAN_EYES = [(0.6, 0.1, 0.5), (0.0, 0.2, 0.9), (-0.7, 0.0, 0.2)]
RED, BLUE, YELLOW, BROWN, GREY = (
    (0.9, 0.1, 0.1),
    (0.1, 0.2, 0.9),
    (0.9, 0.8, 0.1),
    (0.6, 0.4, 0.2),
    (0.3,) * 3,
)


@dataclass(frozen=True)
class Thing:
    pieces: list
    position: tuple = (0.0, 0.0)
    yaw: float = 0.0
    color: tuple = RED
    density: float = 500.0
    mass_range: tuple | None = None
    mass_source: str = "assumed"


def block(x, y, z, at=(0, 0, 0)):
    return [trimesh.creation.box((x, y, z)).apply_translation(np.add(at, (0, 0, z / 2)))]


def can(radius, height):
    return [trimesh.creation.cylinder(radius, height, sections=24).apply_translation((0, 0, height / 2))]


def vessel(foot, rim, height, wall=0.007, staves=12):
    """A cup or a bowl, from its outer radii."""
    angles = np.linspace(0, 2 * np.pi, staves + 1)
    profile = [(foot, 0), (foot - wall, 0), (rim, height), (rim - wall, height)]
    sides = [
        trimesh.convex.convex_hull([(r * np.cos(a), r * np.sin(a), z) for r, z in profile for a in pair])
        for pair in pairwise(angles)
    ]
    return sides + can(foot - wall, wall)


def board(x, y, thickness=0.018, bevel=0.008):
    """A board whose edges slope, as blurred depth makes them."""
    layers = [(0, 0), (0.001, thickness / 3), (bevel, thickness)]
    corners = [(i * (x / 2 - d), j * (y / 2 - d), z) for d, z in layers for i in (-1, 1) for j in (-1, 1)]
    return [trimesh.convex.convex_hull(corners)]


def tabletop():
    return {
        "box": Thing(block(0.07, 0.045, 0.05), (0.09, -0.1), 0.4, RED),
        "can": Thing(can(0.028, 0.1), (-0.08, -0.1), 0.0, BLUE),
        "cup": Thing(vessel(0.035, 0.035, 0.08), (0.1, 0.09), 0.0, YELLOW),
        "slab": Thing(block(0.16, 0.12, 0.03), (-0.1, 0.1), 0.2, BROWN),
    }


def boards():
    """A large board with seven small ones close around it."""
    ring = [(-0.11, 0.17), (0.0, 0.17), (0.11, 0.17), (-0.06, -0.17), (0.06, -0.17), (0.215, 0), (-0.215, 0)]
    sides = [0.09, 0.1, 0.08, 0.11, 0.07, 0.1, 0.09]
    small = {
        f"small_{i}": Thing(board(s, s), at, color=BROWN)
        for i, (at, s) in enumerate(zip(ring, sides, strict=True))
    }
    return {"large": Thing(board(0.3, 0.21), color=YELLOW)} | small


def write_scene(folder, things, table=(1.0, 1.0), fixtures=(), outline=None):
    """`fixtures` are meshes that become the background's collision mesh."""
    folder.mkdir(parents=True, exist_ok=True)
    top = block(*table, 0.05, at=(0, 0, -0.05))
    fixed = _triangles(trimesh.util.concatenate(fixtures)) if fixtures else None
    assumed = {"friction": {"value": 0.8}, "restitution": {"value": 0.1}}
    manifest = Manifest(
        scene_from_scan=np.eye(4),
        background=write_background(folder, _splats([*top, *fixtures], GREY, 0.012), (0.7, 0.7, 0.8), fixed),
        supports=[
            Support(
                name="table", scene_from_support=np.eye(4), size=[*table, 0.05], outline=outline, **assumed
            )
        ],
        objects=[_write_thing(folder, name, thing) for name, thing in things.items()],
        workspace=Workspace(low=[-0.25, -0.25, 0], high=[0.25, 0.25, 0.25]),
        scan_cameras=[
            Camera(
                name=f"scan_{index}",
                mount="scene",
                mount_from_camera=look_at(eye, (0, 0, 0)),
                intrinsics=INTRINSICS,
                width=160,
                height=120,
            )
            for index, eye in enumerate(SCAN_EYES)
        ],
        built_from=Provenance(
            scan_name="shapes",
            scan_format="none",
            frames=0,
            simbridge_version="0",
            quality="draft",
            device="cpu",
            hold_out=False,
            voxel_size_m=0.004,
            splat_filter="mip",
        ),
    )
    write_manifest(folder, manifest)
    return folder


def _write_thing(folder, name, thing):
    mesh = trimesh.util.concatenate(thing.pieces)
    mesh.density = thing.density
    body = RigidBody(
        scene_from_object=make_pose(rotation_about_z(thing.yaw), (*thing.position, 0)),
        mesh=_triangles(mesh),
        convex_pieces=[_triangles(piece) for piece in thing.pieces],
        mass=float(mesh.mass),
        center_of_mass=mesh.center_mass,
        inertia=mesh.moment_inertia,
        friction=0.6,
        restitution=0.1,
        mass_range=thing.mass_range,
    )
    entry = write_object(folder, name, body, _splats(thing.pieces, thing.color, 0.004))
    return entry.model_copy(update={"mass": entry.mass.model_copy(update={"source": thing.mass_source})})


def _triangles(mesh):
    return Triangles(np.asarray(mesh.vertices), np.asarray(mesh.faces))


def _splats(meshes, color, spacing):
    mesh = trimesh.util.concatenate(meshes)
    spacing = max(spacing, np.sqrt(mesh.area / 10_000))
    points, faces = trimesh.sample.sample_surface(mesh, int(2 * mesh.area / spacing**2), seed=0)
    return make_disc_splats(points, mesh.face_normals[faces], np.tile(color, (len(points), 1)), 0.7 * spacing)
