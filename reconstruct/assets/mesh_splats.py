"""Sample points on meshes, and convert them to splats where a mesh itself cannot be drawn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.illumination import Illumination
from reconstruct.assets.mesh_files import get_vertex_colors
from reconstruct.scene.splat_operations import make_disc_splats

OVERSAMPLING = 12  # Random points are drawn at this multiple of the requested count, and then thinned.


class MeshSamples(NamedTuple):
    """Evenly spaced points on a mesh, with normals and colors. Each array has shape (N, 3)."""

    points: np.ndarray
    normals: np.ndarray
    colors: np.ndarray
    spacing: float

    def to_splats(self, scene_from_mesh: np.ndarray, illumination: Illumination) -> Gaussians:
        """Return disc splats in the mesh's frame, shaded as if the mesh were at `scene_from_mesh`."""
        normals = self.normals @ scene_from_mesh[:3, :3].T
        colors = illumination.shade(normals, normals, self.colors)
        return make_disc_splats(self.points, self.normals, colors, 0.62 * self.spacing, opacity=0.98)


def sample_meshes(meshes: Sequence[trimesh.Trimesh], count: int) -> MeshSamples:
    """Sample about `count` evenly spaced points on the meshes. The result is deterministic."""
    if not meshes:
        return MeshSamples(np.zeros((0, 3)), np.zeros((0, 3)), np.zeros((0, 3)), 1.0)
    area = sum(mesh.area for mesh in meshes)
    rng = np.random.default_rng(0)
    samples = []
    for mesh in meshes:
        draws = int(OVERSAMPLING * count * mesh.area / area) + 1
        faces = rng.choice(len(mesh.faces), draws, p=mesh.area_faces / mesh.area)
        corners = np.hstack([mesh.vertices, get_vertex_colors(mesh)])[mesh.faces[faces]]
        interpolated = np.einsum("nc,ncd->nd", rng.dirichlet(np.ones(3), len(faces)), corners)
        samples.append(np.hstack([interpolated, mesh.face_normals[faces]]))
    points, colors, normals = np.hsplit(np.vstack(samples), 3)
    # Random points clump and leave holes. Keep only the point nearest to the center of each voxel.
    spacing = float(np.sqrt(1.3 * area / count))
    cells = np.round(points / spacing)
    order = np.argsort(np.linalg.norm(points / spacing - cells, axis=1), kind="stable")
    grid_shape = (np.ptp(cells, axis=0) + 1).astype(int)
    cell_ids = np.ravel_multi_index((cells - cells.min(axis=0)).astype(int).T, grid_shape)
    chosen = order[np.unique(cell_ids[order], return_index=True)[1]]
    return MeshSamples(points[chosen], normals[chosen], colors[chosen], spacing)
