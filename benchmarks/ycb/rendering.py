"""Ray-cast a pile on the generated table, under a wide lamp and an even sky, with soft shadows."""

from dataclasses import dataclass

import cv2
import numpy as np
import open3d
import trimesh

from benchmarks.ycb.piles import Placement
from benchmarks.ycb.textures import make_texture
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert, transform_points
from simbridge.demo.ray_casting import GAMMA, LAMP_COLOR, LAMP_SPREAD_RAD, SKY_COLOR, TO_LAMP
from simbridge.demo.tabletop import Tabletop, make_ray_caster

LAMP_RAYS, SKY_RAYS = 16, 48
BOUNCE_SHARE = 0.35  # Whatever blocks the sky reflects this share of its light.
RAY_OFFSET_M = 0.001
MIN_SHADED_FACES = 10_000  # Light is computed at vertices, so coarser meshes are subdivided.
SHADOW_MAP_RADIUS_M, SHADOW_MAP_CELL_M = 0.5, 0.004
SPECULAR_STRENGTH, SPECULAR_EXPONENT = 0.18, 40


@dataclass(frozen=True)
class IdealView:
    """The images of a camera without noise or other faults."""

    color: np.ndarray  # (H, W, 3) sRGB in [0, 1].
    depth: np.ndarray  # (H, W) in meters along the optical axis.
    points: np.ndarray  # (H, W, 3) in the table's frame.
    incidence: np.ndarray  # (H, W) cosine of the angle between the ray and the surface's normal.


class PileRenderer:
    """Renders one pile. Diffuse light does not depend on the camera, so it is computed once."""

    def __init__(self, pile: list[Placement], seed: int) -> None:
        random = np.random.default_rng([seed, 2])
        self._room = make_ray_caster(Tabletop([], np.eye(4), seed))
        self._pile = pile
        self._textures = [make_texture(each.model.mesh, random) for each in pile]
        self._to_lamp = _normalize(TO_LAMP + LAMP_SPREAD_RAD * random.standard_normal((LAMP_RAYS, 3)))
        self._meshes = [_subdivide(each.posed_mesh()) for each in pile]
        self._scene = open3d.t.geometry.RaycastingScene()
        for vertices, faces, _ in self._meshes:
            self._scene.add_triangles(vertices.astype(np.float32), faces.astype(np.uint32))
        self._lights = [self._gather_light(vertices, normals) for vertices, _, normals in self._meshes]
        self._shadow_map = self._make_shadow_map()

    def render(
        self, intrinsics: np.ndarray, table_from_camera: np.ndarray, size: tuple[int, int]
    ) -> IdealView:
        """Cast one ray through each pixel of an image of `size` (width, height)."""
        eye = table_from_camera[:3, 3].astype(np.float32)
        directions = make_pixel_rays(intrinsics, size[::-1]) @ table_from_camera[:3, :3].T.astype(np.float32)
        color, depth, normals = self._room.cast(eye, directions)
        depth = np.nan_to_num(depth, posinf=10)  # A ray can slip between two walls.
        color *= self._look_up_shadow(eye + depth[..., None] * directions)

        hits = {
            key: value.numpy() for key, value in self._scene.cast_rays(_pack_rays(eye, directions)).items()
        }
        ids = np.where(hits["t_hit"] < depth, hits["geometry_ids"].astype(int), -1)
        depth = np.minimum(depth, hits["t_hit"])
        points = eye + depth[..., None] * directions
        to_eye = -_normalize(directions)
        for index in range(len(self._pile)):
            mask = ids == index
            normals[mask] = hits["primitive_normals"][mask]
            triangles, uv = hits["primitive_ids"][mask], hits["primitive_uvs"][mask]
            color[mask] = self._shade(index, triangles, uv, points[mask], to_eye[mask])
        return IdealView(color, depth, points, np.abs(np.einsum("ijk,ijk->ij", normals, to_eye)))

    def find_occluded(self, points: np.ndarray, eye: np.ndarray) -> np.ndarray:
        """Return which of (H, W, 3) surface points an object hides from `eye`."""
        return self._scene.test_occlusions(_pack_rays(eye, points - eye), tfar=0.995).numpy()

    def _shade(
        self, index: int, triangles: np.ndarray, uv: np.ndarray, points: np.ndarray, to_eye: np.ndarray
    ) -> np.ndarray:
        _, faces, vertex_normals = self._meshes[index]
        weights = np.column_stack([1 - uv.sum(axis=1), uv])
        normals = _normalize(np.einsum("nk,nkc->nc", weights, vertex_normals[faces[triangles]]))
        light = np.einsum("nk,nkc->nc", weights, self._lights[index][faces[triangles]])
        object_from_table = invert(self._pile[index].table_from_object)
        albedo = self._textures[index](
            transform_points(object_from_table, points), normals @ object_from_table[:3, :3].T
        )
        alignment = np.sum(normals * _normalize(to_eye + TO_LAMP), axis=1, keepdims=True).clip(0)
        highlight = SPECULAR_STRENGTH * alignment**SPECULAR_EXPONENT  # Blinn-Phong.
        return ((albedo.clip(0) ** GAMMA + highlight) * light.clip(0)) ** (1 / GAMMA)

    def _gather_light(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return the (N, 3) linear light that reaches surface points from the lamp and the sky."""
        origins = points + RAY_OFFSET_M * normals

        def visible_cosine(directions: np.ndarray) -> np.ndarray:
            cosines = (normals @ directions.T).clip(0)
            blocked = self._scene.test_occlusions(_pack_rays(origins[:, None], directions)).numpy()
            return np.where(blocked, 0, cosines).mean(axis=1, keepdims=True)

        sky = BOUNCE_SHARE + (1 - BOUNCE_SHARE) * 2 * visible_cosine(_spread_over_sky(SKY_RAYS))
        return visible_cosine(self._to_lamp) * LAMP_COLOR + sky * SKY_COLOR

    def _make_shadow_map(self) -> np.ndarray:
        """Return the factor by which the pile darkens the table top's sRGB color, on a grid."""
        steps = np.arange(-SHADOW_MAP_RADIUS_M, SHADOW_MAP_RADIUS_M, SHADOW_MAP_CELL_M)
        points = np.stack(np.meshgrid(steps, steps, [0.0]), axis=-1).reshape(-1, 3)
        light = self._gather_light(points, np.broadcast_to([0.0, 0.0, 1.0], points.shape))
        factors = (light / light.max(axis=0)).reshape(len(steps), len(steps), 3) ** (1 / GAMMA)
        return cv2.GaussianBlur(factors.astype(np.float32), (0, 0), 1.0)

    def _look_up_shadow(self, points: np.ndarray) -> np.ndarray:
        cells = (points[..., :2] + SHADOW_MAP_RADIUS_M) / SHADOW_MAP_CELL_M
        cells[np.abs(points[..., 2]) > RAY_OFFSET_M] = -2  # Only the table top is shadowed.
        return cv2.remap(
            self._shadow_map, cells[..., 0], cells[..., 1], cv2.INTER_LINEAR, borderValue=(1, 1, 1)
        )


def _subdivide(mesh: trimesh.Trimesh) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return vertices, faces and interpolated vertex normals of the same surface in smaller triangles."""
    vertices, faces = np.hstack([mesh.vertices, mesh.vertex_normals]), mesh.faces
    while len(faces) < MIN_SHADED_FACES:
        vertices, faces = trimesh.remesh.subdivide(vertices, faces)[:2]
    return vertices[:, :3], faces, _normalize(vertices[:, 3:])


def _spread_over_sky(count: int) -> np.ndarray:
    """Return directions on a Fibonacci spiral over the upper hemisphere."""
    heights = (np.arange(count) + 0.5) / count
    angles = np.arange(count) * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])


def _pack_rays(origins: np.ndarray, directions: np.ndarray) -> open3d.core.Tensor:
    packed = np.concatenate(np.broadcast_arrays(origins, directions), axis=-1, dtype=np.float32)
    return open3d.core.Tensor.from_numpy(packed)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
