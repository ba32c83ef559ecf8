"""The scene's physical layout: the supports, the rigid bodies on them, and a collision mesh of the rest."""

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


WORKSPACE_SHARE = 0.9  # The workspace spans this share of the region of interest along each axis.


@dataclass(frozen=True)
class RigidBodies:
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

    Args:
        segmentation: The object instances.
        surface: The fused surface.
        views: The frames.
        region: What the cameras looked at. It is in the scene frame, like the other arguments.
        device: Where depth is fused.
    """
    completed = complete_solids(segmentation.instances, surface, views, device)
    found = [pair for pair in zip(segmentation.instances, completed, strict=True) if pair[1] is not None]
    solids = [solid for solid in completed if solid is not None]
    fixed = ~segmentation.noise
    for instance, _ in found:
        fixed[instance.rows] = False
    skins = _make_surface_points(solids, surface.tolerance)
    bodies = remove_overlaps(
        list(track(prefetch_map(build_body_from_solid, solids), "Convex pieces", len(solids)))
    )
    bodies = [
        replace(body, unseen=measure_unseen_part(skin, views, surface.tolerance))
        for body, skin in zip(bodies, skins, strict=True)
    ]
    workspace = _find_workspace(region, [skin.points for skin in skins])
    feet = [
        skin.project_underside() for skin, solid in zip(skins, solids, strict=True) if solid.floor is not None
    ]
    supports = find_supports(surface, fixed, feet, workspace, views)
    collision = build_fixed_mesh(surface, fixed, supports, bodies)
    depthless = [number for number, (instance, _) in enumerate(found) if instance.normals is None]
    warnings = (
        []
        if bodies
        else [BuildWarning("no_objects", "No movable object was found. An object must be wholly in view.")]
    )
    balance_points = [solid.balance_point for solid in solids]
    ground = np.flatnonzero(surface.support)
    assumed_floors = [number for number, solid in enumerate(solids) if solid.has_assumed_floor]
    return RigidBodies(
        supports,
        bodies,
        skins,
        depthless,
        balance_points,
        collision,
        workspace,
        ground,
        warnings,
        assumed_floors,
    )


def _make_surface_points(solids: Sequence[Solid], tolerance: float) -> list[SurfacePoints]:
    """Return the solids' skins, each with the number of the object that it stands on."""
    skins = [solid.to_surface_points() for solid in solids]

    def find_carrier(skin: SurfacePoints) -> int:
        foot = skin.project_underside()
        gaps = [
            other.signed_distances(foot, 2 * tolerance).min()
            if other.base_height < skin.base_height
            else np.inf
            for other in skins
        ]
        return int(np.argmin(gaps)) + 1 if min(gaps) < 2 * tolerance else 0

    return [replace(skin, supporting_body=find_carrier(skin)) if skin.base_height else skin for skin in skins]


def _find_workspace(region: RegionOfInterest, objects: list[np.ndarray]) -> Workspace:
    ends = [region.quantile(region.points, 0.5 + side * WORKSPACE_SHARE / 2) for side in (-1, 1)]
    points = np.concatenate([ends, *objects])
    return Workspace(
        low=[*points.min(axis=0)[:2], 0.0], high=[*points.max(axis=0)[:2], max(points[:, 2].max(), 0)]
    )
