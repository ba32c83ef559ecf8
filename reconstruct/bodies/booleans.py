"""Boolean operations on closed meshes, through Manifold."""

from collections.abc import Sequence

import manifold3d
import numpy as np
import trimesh


def unite_meshes(meshes: Sequence[trimesh.Trimesh]) -> trimesh.Trimesh:
    return _to_trimesh(manifold3d.Manifold.batch_boolean([*map(_to_manifold, meshes)], manifold3d.OpType.Add))


def split_mesh(mesh: trimesh.Trimesh, axis: int, at: float) -> list[trimesh.Trimesh]:
    """Cut a mesh at the coordinate `at` along an axis, and return the lower and the upper part."""
    return [*map(_to_trimesh, _to_manifold(mesh).split_by_plane(tuple(np.eye(3)[axis]), at)[::-1])]


def _to_manifold(mesh: trimesh.Trimesh) -> manifold3d.Manifold:
    """Convert a mesh to a Manifold solid. A mesh that is not closed is replaced by its convex hull."""
    vertices, faces = np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32)
    try:
        return manifold3d.Manifold(manifold3d.Mesh(vertices, faces))
    except manifold3d.ManifoldError:
        return manifold3d.Manifold.hull_points(np.array(mesh.vertices))


def _to_trimesh(solid: manifold3d.Manifold) -> trimesh.Trimesh:
    arrays = solid.to_mesh()
    vertices, faces = np.array(arrays.vert_properties[:, :3], float), np.array(arrays.tri_verts, int)
    return trimesh.Trimesh(vertices, faces, process=False)
