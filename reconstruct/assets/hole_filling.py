"""Close the holes that a scanner leaves in a mesh, so that it counts as a solid and not as a thin shell."""

import numpy as np
import trimesh
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

MAX_HOLE_FRACTION = 0.15  # As a fraction of the mesh's diagonal. A wider opening may be real, as a cup's is.
UNDERSIDE_HEIGHT_FRACTION = (
    0.1  # As a fraction of the mesh's height. A hole of any size below this was not scanned.
)
MIN_VOLUME_FRACTION = 0.01  # Of the bounding box. A closed mesh with less volume is a flat sheet.


def close_scan_holes(mesh: trimesh.Trimesh) -> trimesh.Trimesh:
    """Cap small holes and an open underside with fans of triangles.

    Args:
        mesh: A mesh with z up, whose repeated vertices are merged.

    Returns:
        The closed mesh, or `mesh` itself if it has another opening or cannot be closed.
    """
    rim = mesh.edges[trimesh.grouping.group_rows(mesh.edges_sorted, require_count=1)]
    if not len(rim):
        return mesh
    graph = coo_array((np.ones(len(rim), bool), tuple(rim.T)), shape=(len(mesh.vertices),) * 2)
    holes = np.unique(connected_components(graph, directed=False)[1][rim[:, 0]], return_inverse=True)[1]
    corners = mesh.vertices[rim[:, 0]]
    centers = np.column_stack([np.bincount(holes, axis) for axis in corners.T]) / np.bincount(holes)[:, None]
    is_wide = 2 * np.linalg.norm(corners - centers[holes], axis=1) > MAX_HOLE_FRACTION * mesh.scale
    is_high = corners[:, 2] > mesh.bounds[0, 2] + UNDERSIDE_HEIGHT_FRACTION * mesh.extents[2]
    if np.intersect1d(holes[is_wide], holes[is_high]).size:
        return mesh
    caps = np.column_stack([rim[:, ::-1], len(mesh.vertices) + holes])
    closed = trimesh.Trimesh(
        np.vstack([mesh.vertices, centers]), np.vstack([mesh.faces, caps]), process=False
    )
    is_solid = closed.is_watertight and abs(closed.volume) > MIN_VOLUME_FRACTION * mesh.extents.prod()
    return closed if is_solid else mesh
