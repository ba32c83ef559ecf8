"""The scene's physical layout: a box for the support, rigid bodies on it, and a mesh of everything else."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree

from cuda_kernels.tsdf import DepthView
from reconstruct.geometry.attention import Attention
from reconstruct.geometry.bodies import RESTITUTION, rigid_body, stands_up
from reconstruct.geometry.collision import fixed_mesh
from reconstruct.geometry.footprints import enclosing_rectangle
from reconstruct.geometry.fragments import find_relief
from reconstruct.geometry.fusion import Fused
from reconstruct.geometry.objects import sort_fragments
from reconstruct.geometry.solids import Solid, close_shape
from reconstruct.progress import track
from reconstruct.scene.manifest import Physical, Support, Workspace
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody
from reconstruct.transforms import about_z, rigid, transform_points

SUPPORT_THICKNESS_M = 0.05
SUPPORT_FRICTION = 0.8
WORKSPACE_SHARE = 0.9  # Of the attention, along each axis.


@dataclass(frozen=True)
class Layout:
    support: Support
    solids: list[Solid]
    bodies: list[RigidBody]  # One for each solid.
    collision: Triangles | None
    workspace: Workspace
    warnings: list[str]


def lay_out(
    fused: Fused, views: Sequence[DepthView], seen: Attention, noise: float, device: torch.device
) -> Layout:
    """All are in the scene frame. `noise` is how far the support's surface strays from z = 0."""
    relief = find_relief(fused.whole(), fused.resolution, noise, seen.distance)
    sorting = sort_fragments(relief, views, seen.distance)
    vertices, fixed = relief.surface.vertices, ~sorting.noise
    solids, bodies, warnings = [], [], list(sorting.warnings)
    for fragment in track(sorting.objects, "Shaping objects"):
        others = (vertices[:, 2] > relief.clearances) & ~sorting.noise
        others[fragment.rows] = False
        solid = close_shape(
            vertices[fragment.core], KDTree(vertices[others]), views, fused.resolution, device
        )
        if solid is None or not stands_up(solid):
            x, y, _ = vertices[fragment.core].mean(axis=0)
            warnings.append(
                f"Too little was seen of the thing at x = {x:.2f}, y = {y:.2f} m for it to stand, so it is "
                "fixed. To make it movable, scan it from all sides."
            )
            continue
        solids.append(solid)
        bodies.append(rigid_body(solid))
        fixed[fragment.rows] = False
    if not solids:
        warnings.append("No movable object was found. An object must stand clear of others, wholly in view.")
    corners = [transform_points(body.scene_from_object, body.mesh.vertices) for body in bodies]
    workspace = _workspace(seen, corners)
    ground = vertices[relief.support] if relief.support.any() else np.array([workspace.low, workspace.high])
    support = _support(np.concatenate([ground, *corners]))
    collision = fixed_mesh(relief, fixed, support, bodies)
    return Layout(support, solids, bodies, collision, workspace, warnings)


def _workspace(seen: Attention, corners: list[np.ndarray]) -> Workspace:
    ends = [seen.quantile(seen.points, 0.5 + side * WORKSPACE_SHARE / 2) for side in (-1, 1)]
    points = np.concatenate([ends, *corners])
    return Workspace(
        low=[*points.min(axis=0)[:2], 0.0], high=[*points.max(axis=0)[:2], max(points[:, 2].max(), 0)]
    )


def _support(points: np.ndarray) -> Support:
    centre, sides, angle = enclosing_rectangle(points[:, :2])
    return Support(
        name="support",
        scene_from_support=rigid(about_z(angle), (*centre, 0)).tolist(),
        size=[*np.maximum(sides, SUPPORT_THICKNESS_M), SUPPORT_THICKNESS_M],
        friction=Physical(value=SUPPORT_FRICTION),
        restitution=Physical(value=RESTITUTION),
    )
