"""Join closed meshes, or cut one in two."""

from collections.abc import Sequence

import manifold3d
import numpy as np
import trimesh


def unite_meshes(meshes: Sequence[trimesh.Trimesh]) -> trimesh.Trimesh:
    return _to_trimesh(manifold3d.Manifold.batch_boolean([*map(_to_manifold, meshes)], manifold3d.OpType.Add))


def split_mesh(mesh: trimesh.Trimesh, axis: int, at: float) -> list[trimesh.Trimesh]:
    """What lies below `at` along an axis, and what lies above."""
    return [*map(_to_trimesh, _to_manifold(mesh).split_by_plane(tuple(np.eye(3)[axis]), at)[::-1])]


def _to_manifold(mesh: trimesh.Trimesh) -> manifold3d.Manifold:
    """Convert a mesh. One that is not closed is replaced by its convex hull."""
    vertices, faces = np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32)
    try:
        return manifold3d.Manifold(manifold3d.Mesh(vertices, faces))
    except manifold3d.ManifoldError:
        return manifold3d.Manifold.hull_points(np.array(mesh.vertices))


def _to_trimesh(solid: manifold3d.Manifold) -> trimesh.Trimesh:
    arrays = solid.to_mesh()
    return trimesh.Trimesh(
        np.array(arrays.vert_properties[:, :3], float), np.array(arrays.tri_verts, int), process=False
    )
