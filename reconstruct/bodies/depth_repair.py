"""Replace missing or wrong sensor depth on objects with their completed shapes, for splat training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from trimesh.remesh import subdivide_to_size

from cuda_kernels.tsdf import DepthView, Surface
from reconstruct.fusion.meshes import compute_normals_and_areas
from reconstruct.fusion.raycasting import Raycaster
from reconstruct.fusion.visibility import project_to_pixels
from reconstruct.scans.views import get_view_color
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody

OCCLUSION_MARGIN_M = 0.02  # A measured surface this far in front of an object hides the object.
VERTICES_ALONG = 30


def paint_depth(views: Sequence[DepthView], bodies: Sequence[RigidBody]) -> list[DepthView]:
    """Return the views with the sensor's depth replaced by rendered depth wherever `bodies` are visible."""
    if not bodies:
        return list(views)
    raycaster = Raycaster([body.mesh.transform(body.scene_from_object) for body in bodies])
    painted = []
    for view in views:
        depth = raycaster.render(view.intrinsics, view.world_from_camera, view.depth.shape)[0]
        shown = (depth > 0) & ((view.depth == 0) | (view.depth > depth - OCCLUSION_MARGIN_M))
        painted.append(replace(view, depth=np.where(shown, depth, view.depth)))
    return painted


def color_surface(body: RigidBody, views: Sequence[DepthView]) -> Surface:
    """Return a body's surface in the scene frame, with the mean color that the photos show on it."""
    mesh = body.mesh.transform(body.scene_from_object)
    mesh = Triangles(*subdivide_to_size(*mesh, np.ptp(mesh.vertices, axis=0).max() / VERTICES_ALONG))
    normals = compute_normals_and_areas(mesh)[0]
    totals, weights = np.zeros((len(normals), 3)), np.zeros(len(normals))
    for view in (view for view in views if view.color is not None):
        color, intrinsics = get_view_color(view)
        photo = DepthView(color[..., 0], intrinsics, view.world_from_camera, color[..., 0])
        x, y, depths, inside = project_to_pixels(mesh.vertices, photo)
        facing = np.einsum("ij,ij->i", view.world_from_camera[:3, 3] - mesh.vertices, normals) / depths
        weight = inside * facing.clip(0.01)
        totals += weight[:, None] * color[y, x] / 255
        weights += weight
    return Surface(*mesh, totals / np.maximum(weights, 1e-9)[:, None], np.ones(len(normals)))
