"""Reduce a large mesh, such as a scanner's, to what a scene needs to store and to collide with."""

import logging

import numpy as np
import trimesh
from manifold3d import Manifold, Mesh
from scipy.spatial import KDTree

from reconstruct.assets.mesh_files import get_vertex_colors
from reconstruct.fusion.meshes import decimate_mesh
from reconstruct.scene.triangles import Triangles

logger = logging.getLogger(__name__)

MAX_KEPT_TRIANGLES = 100_000  # A model with more is simplified.
SIMPLIFIED_TRIANGLES = 30_000
MIN_PART_TRIANGLES = 100
# Quadric decimation is slow, so vertex clustering first brings a large open mesh down to about this size.
CLUSTERED_TRIANGLES = 200_000
SOLID_TOLERANCES = (0.0005, 0.001, 0.002, 0.004)  # Tried in turn, as fractions of the mesh's diagonal.


def simplify_large_model(meshes: list[trimesh.Trimesh], name: str) -> list[trimesh.Trimesh]:
    """Simplify the parts of a model that has too many triangles, keeping their vertex colors.

    Args:
        meshes: The parts, as `read_meshes` gives them.
        name: What the model is called in the message to the user.
    """
    total = sum(len(mesh.faces) for mesh in meshes)
    if total <= MAX_KEPT_TRIANGLES:
        return meshes
    logger.info("Simplifying %s, which has %s triangles.", name, f"{total:,}")
    return [
        _simplify(mesh, max(MIN_PART_TRIANGLES, SIMPLIFIED_TRIANGLES * len(mesh.faces) // total))
        for mesh in meshes
    ]


def _simplify(mesh: trimesh.Trimesh, triangles: int) -> trimesh.Trimesh:
    if len(mesh.faces) <= triangles:
        return mesh
    # STL files and texture seams repeat vertices, and decimation would tear the surface open there.
    kept, renumbered = trimesh.grouping.unique_rows(mesh.vertices / mesh.scale, digits=8)
    faces = renumbered[mesh.faces]
    welded = Triangles(np.array(mesh.vertices[kept]), faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)])
    surface = trimesh.Trimesh(*welded, process=False)
    if surface.is_watertight and surface.is_winding_consistent:
        vertices, faces = _simplify_solid(welded, triangles, float(mesh.scale))
    else:
        is_huge = len(mesh.faces) > 2 * CLUSTERED_TRIANGLES
        cell = float(np.sqrt(2.5 * mesh.area / CLUSTERED_TRIANGLES)) if is_huge else None
        vertices, faces = decimate_mesh(welded, triangles, cell)
    vertices = vertices.clip(*mesh.bounds)
    nearest = KDTree(welded.vertices, balanced_tree=False).query(vertices)[1]
    colors = np.rint(255 * get_vertex_colors(mesh)[kept[nearest]]).astype(np.uint8)
    return trimesh.Trimesh(vertices, faces, vertex_colors=colors, process=False)


def _simplify_solid(closed: Triangles, triangles: int, diagonal: float) -> Triangles:
    """Simplify a closed surface so that it stays closed, which its volume and its hollows depend on."""
    solid = Manifold(Mesh(closed.vertices.astype(np.float32), closed.faces.astype(np.uint32)))
    for tolerance in SOLID_TOLERANCES:
        solid = solid.simplify(tolerance * diagonal)
        if solid.num_tri() <= triangles:
            break
    result = solid.to_mesh()
    return Triangles(np.array(result.vert_properties, float), np.array(result.tri_verts, np.int64))
