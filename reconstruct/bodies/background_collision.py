"""Build the collision mesh of the fixed background."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import ConvexHull
from trimesh.remesh import subdivide_to_size

from reconstruct.bodies.convex_decomposition import get_scene_pieces
from reconstruct.core.transforms import transform_points
from reconstruct.fusion.meshes import decimate_mesh, extract_submesh, label_components
from reconstruct.fusion.scene_surface import SceneSurface
from reconstruct.fusion.tsdf import COARSE_VOXEL_RATIO
from reconstruct.scene.manifest import Support
from reconstruct.scene.supports import distance_outside_support
from reconstruct.scene.triangles import Triangles
from reconstruct.scene.writer import RigidBody

TRIANGLE_RANGE = (1000, 20_000)
# The mean area of a triangle. Much smaller triangles beside an object make physics many times slower.
TRIANGLE_AREA_M2 = 2e-4
FRAGMENT_REACH_VOXELS, CELL_VOXELS = 12, 3


def build_fixed_mesh(
    surface: SceneSurface, fixed: np.ndarray, supports: Sequence[Support], bodies: Sequence[RigidBody]
) -> Triangles | None:
    """Return the background's collision mesh from the vertex mask `fixed`, or None if nothing is left.

    Supports and faces that touch a body are left out, since a body that starts in the mesh never comes to
    rest.
    """
    vertices, voxel = surface.mesh.vertices, surface.voxel
    in_support = np.zeros(len(vertices), bool)
    for support in supports:
        heights = vertices[:, 2] - support.scene_from_support[2][3]
        level = (heights <= surface.clearances) & (heights > -np.maximum(surface.clearances, support.size[2]))
        in_support[level] |= distance_outside_support(support, vertices[level]) < 4 * voxel
    pieces = [piece for body in bodies for piece in get_scene_pieces(body)]
    fixed = fixed & ~in_support & ~_is_near_hulls(pieces, vertices, 2 * voxel)
    # A fragment that lies wholly in or beside a body was cut off from it, and would pin it in place.
    meshes = [transform_points(body.scene_from_object, body.mesh.vertices) for body in bodies]
    labels = label_components(surface.mesh.faces, fixed)
    beyond = fixed & ~_is_near_hulls(meshes, vertices, FRAGMENT_REACH_VOXELS * voxel)
    kept = np.isin(labels, labels[beyond])
    if not kept[surface.mesh.faces].all(axis=1).any():
        return None
    triangles = int(np.clip(surface.areas[kept].sum() / TRIANGLE_AREA_M2, *TRIANGLE_RANGE))
    mesh = decimate_mesh(_cluster_vertices(surface, labels, kept), triangles)
    mesh = remove_faces_in_hulls(pieces, mesh, voxel)
    return mesh if len(mesh.faces) else None


def _cluster_vertices(surface: SceneSurface, labels: np.ndarray, kept: np.ndarray) -> Triangles:
    """Simplify the surface's `kept` vertices by clustering, with larger cells where fusion was coarse."""
    mean_areas = np.bincount(labels + 1, surface.areas) / np.maximum(np.bincount(labels + 1), 1)
    is_far = mean_areas[labels + 1] > COARSE_VOXEL_RATIO * surface.voxel**2
    near, far = (
        decimate_mesh(extract_submesh(surface.mesh, kept & mask), len(surface.mesh.faces), CELL_VOXELS * size)
        for mask, size in ((~is_far, surface.voxel), (is_far, COARSE_VOXEL_RATIO * surface.voxel))
    )
    faces = np.vstack([near.faces, far.faces + len(near.vertices)])
    return Triangles(np.vstack([near.vertices, far.vertices]), faces)


def remove_faces_in_hulls(pieces: Sequence[np.ndarray], mesh: Triangles, margin: float) -> Triangles:
    """Remove the faces that come within `margin` of the convex hull of any (N, 3) array in `pieces`."""
    corners = mesh.vertices[mesh.faces]
    low, high = corners.min(axis=1) - margin, corners.max(axis=1) + margin
    kept = np.ones(len(corners), bool)
    for piece in pieces:
        rows = np.flatnonzero(((low <= piece.max(axis=0)) & (high >= piece.min(axis=0))).all(axis=1))
        if len(rows):
            points, faces, parents = subdivide_to_size(
                mesh.vertices, mesh.faces[rows], margin, max_iter=20, return_index=True
            )
            kept[rows[parents[_is_near_hulls([piece], points, margin)[faces].any(axis=1)]]] = False
    used, faces = np.unique(mesh.faces[kept], return_inverse=True)
    return Triangles(mesh.vertices[used], faces.reshape(-1, 3))


def _is_near_hulls(pieces: Sequence[np.ndarray], points: np.ndarray, margin: float) -> np.ndarray:
    near = np.zeros(len(points), bool)
    for piece in pieces:
        boxed = (points > piece.min(axis=0) - margin) & (points < piece.max(axis=0) + margin)
        rows = np.flatnonzero(boxed.all(axis=1))
        planes = ConvexHull(piece, qhull_options="QJ").equations
        near[rows] |= (points[rows] @ planes[:, :3].T + planes[:, 3] < margin).all(axis=1)
    return near
