"""What physics needs of a solid: a light mesh, convex pieces and mass properties."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import trimesh

from reconstruct.bodies.convex_decomposition import decimate_closed_mesh, decompose_convex, to_triangles
from reconstruct.bodies.mass_prior import MassEstimate, estimate_mass
from reconstruct.bodies.solids import Solid
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody

# A scan shows only shape. These suit wood, plastic and cardboard alike to within a factor of a few.
DEFAULT_OBJECT_FRICTION = 0.6
DEFAULT_OBJECT_RESTITUTION = 0.0

MAX_OBJECT_TRIANGLES = 3000
# How far the convex pieces may stray from the surface, in meters, and how many there may be.
SOLID_LIMITS, CONTAINER_LIMITS = (0.008, 10), (0.004, 32)


def build_body_from_solid(solid: Solid) -> RigidBody:
    mesh = decimate_closed_mesh(solid.mesh, MAX_OBJECT_TRIANGLES)
    limits = CONTAINER_LIMITS if solid.is_container else SOLID_LIMITS
    pieces = decompose_convex(mesh, solid.voxel, *limits)
    return replace(make_rigid_body(mesh, pieces.hulls, solid.scene_from_object), coarse=pieces.coarse)


def make_rigid_body(
    mesh: trimesh.Trimesh,
    pieces: Sequence[Triangles],
    scene_from_object: np.ndarray,
    estimate: MassEstimate | None = None,
) -> RigidBody:
    """Give a solid its assumed physical values, with its mass spread evenly through it.

    Args:
        mesh: The closed surface, in the object's frame.
        pieces: The convex pieces with which it collides.
        scene_from_object: Its pose.
        estimate: Its mass, if that is not to come from the prior on household objects.
    """
    mass, mass_range = estimate or estimate_mass(mesh)
    mesh.density = mass / abs(mesh.volume)
    return RigidBody(
        scene_from_object=scene_from_object,
        mesh=to_triangles(mesh),
        convex_pieces=pieces,
        mass=mass,
        mass_range=mass_range,
        center_of_mass=mesh.center_mass,
        inertia=mesh.moment_inertia,
        friction=DEFAULT_OBJECT_FRICTION,
        restitution=DEFAULT_OBJECT_RESTITUTION,
    )
