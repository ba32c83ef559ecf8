"""What physics needs of a solid: a light mesh, convex pieces and mass properties."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import trimesh

from reconstruct.bodies.convex_decomposition import convex_pieces, lighter, triangles_of
from reconstruct.bodies.mass_prior import MassEstimate, estimate_mass
from reconstruct.bodies.solids import Solid
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody

# A scan shows only shape. These suit wood, plastic and cardboard alike to within a factor of a few.
FRICTION = 0.6
RESTITUTION = 0.0

MESH_TRIANGLES = 3000
# How far the convex pieces may stray from the surface, in meters, and how many there may be.
SOLID_LIMITS, CONTAINER_LIMITS = (0.008, 10), (0.004, 32)


def rigid_body(solid: Solid) -> RigidBody:
    mesh = lighter(solid.mesh, MESH_TRIANGLES)
    limits = CONTAINER_LIMITS if solid.is_container else SOLID_LIMITS
    pieces = convex_pieces(mesh, solid.voxel, *limits)
    return replace(body_of(mesh, pieces.hulls, solid.scene_from_object), coarse=pieces.coarse)


def body_of(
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
        mesh=triangles_of(mesh),
        convex_pieces=pieces,
        mass=mass,
        mass_range=mass_range,
        center_of_mass=mesh.center_mass,
        inertia=mesh.moment_inertia,
        friction=FRICTION,
        restitution=RESTITUTION,
    )
