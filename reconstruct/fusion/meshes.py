"""Operations on triangle meshes that several stages need."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cuda_kernels.tsdf import Surface
from reconstruct.scene.triangles import Triangles

SMOOTHING_STEPS = 6


def label_components(faces: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Label each vertex with its connected component within the vertex mask `among`, or -1 outside it."""
    starts, ends = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    inside = among[starts] & among[ends]
    edges = coo_array((np.ones(inside.sum(), bool), (starts[inside], ends[inside])), shape=(len(among),) * 2)
    labels = np.full(len(among), -1)
    labels[among] = np.unique(connected_components(edges, directed=False)[1][among], return_inverse=True)[1]
    return labels


def extract_submesh(surface: Surface, kept: np.ndarray) -> Surface:
    """Return the part of a surface whose faces have all their vertices in the mask `kept`."""
    faces = surface.faces[kept[surface.faces].all(axis=1)]
    used = np.bincount(faces.ravel(), minlength=len(kept)) > 0
    renumbered = (np.cumsum(used) - 1)[faces]
    return Surface(surface.vertices[used], renumbered, surface.colors[used], surface.confidence[used])


def concatenate_surfaces(surfaces: Sequence[Surface]) -> Surface:
    offsets = np.cumsum([0, *(len(surface.vertices) for surface in surfaces[:-1])])
    return Surface(
        np.concatenate([surface.vertices for surface in surfaces]),
        np.concatenate([surface.faces + offset for surface, offset in zip(surfaces, offsets, strict=True)]),
        np.concatenate([surface.colors for surface in surfaces]),
        np.concatenate([surface.confidence for surface in surfaces]),
    )


def compute_normals_and_areas(mesh: Surface | Triangles) -> tuple[np.ndarray, np.ndarray]:
    """Return the (V, 3) unit normals of the vertices, and the (V,) surface area that each represents."""
    a, b, c = (mesh.vertices[corner] for corner in mesh.faces.T)
    products = np.repeat(np.cross(b - a, c - a) / 6, 3, axis=0)
    sums = np.stack([np.bincount(mesh.faces.ravel(), axis, len(mesh.vertices)) for axis in products.T], 1)
    areas = np.linalg.norm(sums, axis=1)
    return np.where(areas[:, None] > 0, sums / np.maximum(areas, 1e-30)[:, None], (0.0, 0.0, 1.0)), areas


def measure_concavity(mesh: Surface, normals: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return how far Laplacian smoothing moves each vertex along its normal, in vertex spacings."""
    starts, ends = mesh.faces.ravel(), np.roll(mesh.faces, 1, axis=1).ravel()
    edges = coo_array((np.ones(len(starts)), (starts, ends)), shape=(len(normals),) * 2).tocsr()
    edges = edges + edges.T
    mean = edges.multiply(1 / np.maximum(edges.sum(axis=1), 1)[:, None]).tocsr()
    smooth = np.column_stack([mesh.vertices, areas])
    for _ in range(SMOOTHING_STEPS):
        smooth = mean @ smooth
    return np.einsum("ij,ij->i", smooth[:, :3] - mesh.vertices, normals) / np.sqrt(smooth[:, 3] + 1e-20)


def decimate_mesh(mesh: Surface | Triangles, triangles: int, cell: float | None = None) -> Triangles:
    """Reduce a mesh to at most `triangles` faces by quadric decimation.

    If `cell` is given, vertices are first clustered in cells of that size, which speeds up a large mesh.
    """
    import open3d  # Imported late, so that TSDF fusion works on a host without Open3D.

    result = open3d.geometry.TriangleMesh(
        open3d.utility.Vector3dVector(mesh.vertices), open3d.utility.Vector3iVector(mesh.faces)
    )
    if cell is not None and len(mesh.faces):
        result = result.simplify_vertex_clustering(cell)
    if len(result.triangles) > triangles:
        result = result.simplify_quadric_decimation(triangles)
    result.remove_degenerate_triangles().remove_unreferenced_vertices()
    return Triangles(np.array(result.vertices), np.array(result.triangles, dtype=np.int64))
