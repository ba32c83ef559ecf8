"""Splats for a mesh, so that one rasteriser draws it with the scene and each hides the other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import trimesh

from cuda_kernels.gaussians import Gaussians
from reconstruct.assets.mesh_files import get_vertex_colors
from reconstruct.scene.manifest import Light
from reconstruct.scene.splat_operations import make_disc_splats

OVERSAMPLING = 12
# Splats hold no normals to be lit by, so shading is painted on, for one pose.
DEFAULT_LAMP_DIRECTION = np.array([0.35, 0.25, 0.9])
AMBIENT, DIFFUSE = 0.66, 0.26


class MeshSamples(NamedTuple):
    """Evenly spread over a surface."""

    points: np.ndarray
    normals: np.ndarray
    colors: np.ndarray
    spacing: float

    def to_splats(self, scene_from_mesh: np.ndarray, light: Light | None) -> Gaussians:
        lamp = (
            DEFAULT_LAMP_DIRECTION if light is None or light.source == "assumed" else np.array(light.to_lamp)
        )
        shade = AMBIENT + DIFFUSE * self.normals @ (scene_from_mesh[:3, :3].T @ lamp)
        return make_disc_splats(
            self.points, self.normals, self.colors * shade[:, None], 0.62 * self.spacing, opacity=0.98
        )


def sample_meshes(meshes: Sequence[trimesh.Trimesh], count: int) -> MeshSamples:
    """About `count` of them."""
    if not meshes:
        return MeshSamples(np.zeros((0, 3)), np.zeros((0, 3)), np.zeros((0, 3)), 1.0)
    area, random, samples = sum(mesh.area for mesh in meshes), np.random.default_rng(0), []
    for mesh in meshes:
        faces = random.choice(
            len(mesh.faces), int(OVERSAMPLING * count * mesh.area / area) + 1, p=mesh.area_faces / mesh.area
        )
        corners = np.hstack([mesh.vertices, get_vertex_colors(mesh)])[mesh.faces[faces]]
        mixed = np.einsum("nc,ncd->nd", random.dirichlet(np.ones(3), len(faces)), corners)
        samples.append(np.hstack([mixed, mesh.face_normals[faces]]))
    points, colors, normals = np.hsplit(np.vstack(samples), 3)
    # Random points clump and leave holes. The one nearest the middle of each cell of a grid does neither.
    spacing = float(np.sqrt(1.3 * area / count))
    cells = np.round(points / spacing)
    order = np.argsort(np.linalg.norm(points / spacing - cells, axis=1), kind="stable")
    numbers = np.ravel_multi_index(
        (cells - cells.min(axis=0)).astype(int).T, (np.ptp(cells, axis=0) + 1).astype(int)
    )
    kept = order[np.unique(numbers[order], return_index=True)[1]]
    return MeshSamples(points[kept], normals[kept], colors[kept], spacing)
