"""Point clouds with normals, from depth images and from a robot's meshes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import open3d
import trimesh

from reconstruct.assets.mesh_splats import sample_meshes
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import transform_points
from reconstruct.scans.depth import estimate_depth_normals

MODEL_POINTS = 12_000
RAY_OFFSET_M = 1e-3
PROBE_DIRECTIONS = np.array([(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1), (0, 0, 0)])


class DepthImage(NamedTuple):
    depth: np.ndarray
    intrinsics: np.ndarray
    world_from_camera: np.ndarray


class OrientedPoints(NamedTuple):
    points: np.ndarray
    normals: np.ndarray

    def select(self, rows: np.ndarray | slice) -> "OrientedPoints":
        return OrientedPoints(self.points[rows], self.normals[rows])

    def transform(self, new_from_old: np.ndarray) -> "OrientedPoints":
        normals = self.normals @ new_from_old[:3, :3].T
        return OrientedPoints(transform_points(new_from_old, self.points), normals)

    def voxel_downsample(self, spacing: float) -> "OrientedPoints":
        """Average the points in each voxel, and drop the voxels whose normals disagree."""
        keys = np.floor(self.points / spacing).astype(np.int64) @ (1, 1 << 20, 1 << 40)
        cells = np.unique(keys, return_inverse=True)[1]
        sums = np.column_stack([np.bincount(cells, column) for column in np.hstack(self).T])
        points, directions = np.hsplit(sums / np.bincount(cells)[:, None], 2)
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        return OrientedPoints(points, directions / np.maximum(lengths, 1e-9)).select(lengths[:, 0] > 0.5)


def backproject_views(views: list[DepthImage], masks: list[np.ndarray] | None = None) -> OrientedPoints:
    parts = []
    for view, mask in zip(views, masks or [view.depth > 0 for view in views], strict=True):
        points = make_pixel_rays(view.intrinsics, view.depth.shape)[mask] * view.depth[mask, None]
        normals = estimate_depth_normals(view.depth, view.intrinsics)[mask]
        parts.append(OrientedPoints(points, normals).transform(view.world_from_camera))
    return OrientedPoints(*(np.concatenate(column) for column in zip(*parts, strict=True)))


class PosedRobot:
    """A robot's meshes and surface points in one posture, in its base frame."""

    def __init__(self, meshes: Sequence[trimesh.Trimesh]) -> None:
        self._caster = open3d.t.geometry.RaycastingScene()
        for mesh in meshes:
            self._caster.add_triangles(np.array(mesh.vertices, np.float32), np.array(mesh.faces, np.uint32))
        samples = sample_meshes(meshes, MODEL_POINTS)
        order = np.random.default_rng(0).permutation(len(samples.points))
        surface = OrientedPoints(samples.points, samples.normals).select(order)
        self.size = float(np.linalg.norm(np.ptp(surface.points, axis=0)))
        # A point from which no probing ray escapes lies inside the robot.
        probes = [self.size * (2 * surface.normals + direction) for direction in PROBE_DIRECTIONS]
        self.cloud = surface.select(np.any([self._is_unoccluded(surface, rays) for rays in probes], axis=0))

    def measure_facing(self, eye: np.ndarray, cloud: OrientedPoints) -> np.ndarray:
        """Return the cosine between each point's normal and its direction to `eye`, or 0 if it is hidden."""
        to_eye = eye - cloud.points
        facing = np.einsum("ij,ij->i", to_eye, cloud.normals) / np.linalg.norm(to_eye, axis=1)
        return facing.clip(0) * self._is_unoccluded(cloud, to_eye)

    def render_depth(
        self, base_from_camera: np.ndarray, intrinsics: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Ray cast a depth image of the robot. Pixels that miss it are 0."""
        directions = make_pixel_rays(intrinsics, shape) @ base_from_camera[:3, :3].T
        origins = np.broadcast_to(base_from_camera[:3, 3], directions.shape)
        lines = np.dstack([origins, directions]).astype(np.float32)
        return np.nan_to_num(self._caster.cast_rays(lines)["t_hit"].numpy(), posinf=0)

    def _is_unoccluded(self, cloud: OrientedPoints, directions: np.ndarray) -> np.ndarray:
        lines = np.hstack([cloud.points + RAY_OFFSET_M * cloud.normals, directions]).astype(np.float32)
        return ~np.array(self._caster.test_occlusions(lines, tfar=1.0).numpy(), bool)
