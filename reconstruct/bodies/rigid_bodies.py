"""The bodies stage: rigid bodies for the objects, supports beneath them, and a collision mesh of the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import trimesh

from cuda_kernels.tsdf import DepthView
from reconstruct.bodies.background_collision import build_fixed_mesh
from reconstruct.bodies.convex_decomposition import (
    decimate_closed_mesh,
    decompose_convex,
    remove_overlaps,
    to_triangles,
)
from reconstruct.bodies.evidence import measure_unseen_part
from reconstruct.bodies.mass_prior import MassEstimate, estimate_mass
from reconstruct.bodies.solids import Solid, complete_solids
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.warnings import BuildWarning
from reconstruct.fusion.region_of_interest import RegionOfInterest
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.fusion.supports import find_supports
from reconstruct.runtime.progress import track
from reconstruct.runtime.threads import prefetch_map
from reconstruct.scene.manifest import Support, Workspace
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody
from reconstruct.segmentation.instances import Segmentation

# A scan shows only shape. These values suit wood, plastic and cardboard alike to within a factor of a few.
DEFAULT_OBJECT_FRICTION = 0.6
DEFAULT_OBJECT_RESTITUTION = 0.0

MAX_OBJECT_TRIANGLES = 3000
# How far the convex pieces may stray from the surface, in meters, and how many there may be.
SOLID_LIMITS, CONTAINER_LIMITS = (0.008, 10), (0.004, 32)

WORKSPACE_SHARE = 0.9  # The workspace spans this share of the region of interest along each axis.


@dataclass(frozen=True)
class RigidBodies:
    """The rigid bodies, supports and background collision mesh that simulate a scene."""

    supports: list[Support]
    bodies: list[RigidBody]
    surface_points: list[SurfacePoints]  # One for each body.
    depthless: list[int]  # The indices of the bodies whose shapes come from silhouettes alone.
    balance_points: list[np.ndarray]  # For each body, the middle of the contacts that carry it.
    collision: Triangles | None
    workspace: Workspace
    support_rows: np.ndarray  # The indices of the main support's vertices in the fused surface.
    warnings: list[BuildWarning]
    assumed_floors: list[int]  # The indices of the containers that may be open rings instead.


def build_rigid_bodies(
    segmentation: Segmentation,
    surface: SceneSurface,
    views: Sequence[DepthView],
    region: RegionOfInterest,
    device: torch.device,
) -> RigidBodies:
    """Complete each instance to a rigid body, and make the rest of the surface static.

    All arguments are in the scene frame. Each object's depth is fused again on `device`.
    """
    completed = complete_solids(segmentation.instances, surface, views, device)
    pairs = [pair for pair in zip(segmentation.instances, completed, strict=True) if pair[1] is not None]
    solids = [solid for solid in completed if solid is not None]
    fixed = ~segmentation.noise
    for instance, _ in pairs:
        fixed[instance.rows] = False
    clouds = _make_surface_points(solids, 2 * surface.tolerance)
    bodies = list(track(prefetch_map(build_body_from_solid, solids), "Convex pieces", len(solids)))
    bodies = [
        replace(body, unseen=measure_unseen_part(cloud, views, surface.tolerance))
        for body, cloud in zip(remove_overlaps(bodies), clouds, strict=True)
    ]
    workspace = _find_workspace(region, [cloud.points for cloud in clouds])
    standing = [cloud for cloud, solid in zip(clouds, solids, strict=True) if solid.floor is not None]
    feet = [cloud.project_underside() for cloud in standing]
    supports = find_supports(surface, fixed, feet, workspace, views)
    no_objects = BuildWarning("no_objects", "No movable object was found. An object must be wholly in view.")
    return RigidBodies(
        supports=supports,
        bodies=bodies,
        surface_points=clouds,
        depthless=[number for number, (instance, _) in enumerate(pairs) if instance.normals is None],
        balance_points=[solid.balance_point for solid in solids],
        collision=build_fixed_mesh(surface, fixed, supports, bodies),
        workspace=workspace,
        support_rows=np.flatnonzero(surface.support),
        warnings=[] if bodies else [no_objects],
        assumed_floors=[number for number, solid in enumerate(solids) if solid.has_assumed_floor],
    )


def _make_surface_points(solids: Sequence[Solid], reach: float) -> list[SurfacePoints]:
    """Return each solid's surface points, with the index of any solid within `reach` that it rests on."""
    clouds = [solid.to_surface_points() for solid in solids]
    for number, cloud in enumerate(clouds):
        if cloud.base_height:
            foot = cloud.project_underside()
            gaps = [
                other.signed_distances(foot, reach).min() if other.base_height < cloud.base_height else np.inf
                for other in clouds
            ]
            if min(gaps) < reach:
                clouds[number] = replace(cloud, supporting_body=int(np.argmin(gaps)) + 1)
    return clouds


def _find_workspace(region: RegionOfInterest, objects: list[np.ndarray]) -> Workspace:
    ends = [region.quantile(region.points, 0.5 + side * WORKSPACE_SHARE / 2) for side in (-1, 1)]
    points = np.concatenate([ends, *objects])
    low, high = points.min(axis=0), points.max(axis=0)
    return Workspace(low=[*low[:2], 0.0], high=[*high[:2], max(high[2], 0)])


def build_body_from_solid(solid: Solid) -> RigidBody:
    """Decimate a solid, decompose it into convex pieces, and estimate its mass properties."""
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
    """Return a body of uniform density, with the default friction and restitution.

    The closed `mesh` and its convex `pieces` are in the object's frame. Without an `estimate`, the mass comes
    from the prior on household objects.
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
