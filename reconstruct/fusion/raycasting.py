"""Ray casting and distance queries on triangle meshes, through Open3D."""

from collections.abc import Sequence

import numpy as np
import open3d

from cuda_kernels.tsdf import Surface
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.scene.triangles import Triangles


class Raycaster:
    """Ray and distance queries on meshes in one frame. Vertices are numbered across all the meshes."""

    def __init__(self, meshes: Sequence[Surface | Triangles]) -> None:
        firsts = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes)])[:-1]
        self._faces = np.concatenate([mesh.faces + first for mesh, first in zip(meshes, firsts, strict=True)])
        vertices = np.concatenate([mesh.vertices for mesh in meshes])
        self._scene = open3d.t.geometry.RaycastingScene()
        self._scene.add_triangles(vertices.astype(np.float32), self._faces.astype(np.uint32))

    def cast(self, origins: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each ray's parameter t at its first hit and the nearest vertex's index, or inf and -1."""
        packed = np.concatenate(np.broadcast_arrays(origins, directions), axis=-1).astype(np.float32)
        hits = self._scene.cast_rays(packed)
        distances = hits["t_hit"].numpy()
        hit = np.isfinite(distances)
        weights = hits["primitive_uvs"].numpy()[hit]
        corners = np.column_stack([1 - weights.sum(axis=1), weights]).argmax(axis=1)
        vertex_ids = np.full(hit.shape, -1)
        vertex_ids[hit] = self._faces[hits["primitive_ids"].numpy()[hit], corners]
        return distances, vertex_ids

    def render(
        self, intrinsics: np.ndarray, world_from_camera: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a depth image and an image of vertex indices, with 0 and -1 where nothing is hit."""
        directions = make_pixel_rays(intrinsics, shape) @ world_from_camera[:3, :3].T
        depth, vertex_ids = self.cast(world_from_camera[:3, 3], directions)
        return np.nan_to_num(depth, posinf=0), vertex_ids

    def signed_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the distance from (N, 3) points to closed meshes, negative inside."""
        return self._scene.compute_signed_distance(points.astype(np.float32), nsamples=3).numpy()
