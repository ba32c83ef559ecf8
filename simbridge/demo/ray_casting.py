"""Textured surfaces, and a ray caster that renders them with baked lighting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import open3d as o3d
import trimesh
from scipy import ndimage

from reconstruct.core.transforms import transform_points

REVOLUTION_SECTIONS = 72  # This keeps a bowl 14 cm wide within 0.07 mm of a circle.

TO_LAMP = np.array([-0.42, -0.36, 0.83])
LAMP_SPREAD_RAD = 0.11  # This sets how soft the shadows are.
LAMP_COLOR = np.array([0.62, 0.59, 0.53])
SKY_COLOR = np.array([0.52, 0.54, 0.58])
LAMP_RAYS, SKY_RAYS = 12, 20
LIGHT_SPACING_M = 0.003
MAX_LIGHT_SAMPLES = 260  # The most lighting samples along each side of a surface.
GAMMA = 2.2


@dataclass(frozen=True, eq=False)
class TexturedSurface:
    """A textured grid of 3D points. Seen from outside, row indices run down and column indices right."""

    grid: np.ndarray  # (R, C, 3)
    texture: np.ndarray  # (H, W, 3) sRGB in [0, 1]

    def transform(self, new_from_old: np.ndarray) -> "TexturedSurface":
        return replace(self, grid=transform_points(new_from_old, self.grid))

    def triangulate(self) -> np.ndarray:
        index = np.arange(self.grid[..., 0].size).reshape(self.grid.shape[:2])
        a, b, c, d = index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]
        return np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)


def make_cuboid(
    low: Sequence[float], high: Sequence[float], textures: Sequence[np.ndarray]
) -> list[TexturedSurface]:
    """Return a box's faces, with textures in the order -y, +x, +y, -x, top and bottom."""
    corners = ("001 101 000 100", "101 111 100 110", "111 011 110 010", "011 001 010 000")
    corners_of_ends = ("011 111 001 101", "000 100 010 110")
    surfaces = []
    for face, texture in zip(corners + corners_of_ends, textures, strict=True):
        is_high = np.array([[digit == "1" for digit in corner] for corner in face.split()])
        surfaces.append(TexturedSurface(np.where(is_high, high, low).reshape(2, 2, 3), texture))
    return surfaces


def revolve_profile(profile: Sequence[tuple[float, float]], texture: np.ndarray) -> TexturedSurface:
    """Revolve (radius, height) points about the z axis. List them top to bottom for outward normals."""
    radius, height = np.array(profile).T[..., None]
    angles = np.linspace(0, 2 * np.pi, REVOLUTION_SECTIONS + 1)
    return TexturedSurface(
        np.dstack(np.broadcast_arrays(radius * np.cos(angles), radius * np.sin(angles), height)), texture
    )


def merge_surfaces(surfaces: Sequence[TexturedSurface]) -> trimesh.Trimesh:
    """Merge surfaces into one mesh, which is watertight if they meet at their edges."""
    parts = [trimesh.Trimesh(surface.grid.reshape(-1, 3), surface.triangulate()) for surface in surfaces]
    mesh = trimesh.Trimesh(*trimesh.util.append_faces([p.vertices for p in parts], [p.faces for p in parts]))
    mesh.update_faces(mesh.nondegenerate_faces())
    return mesh


class RayCaster:
    """Renders diffuse surfaces. Their color does not depend on the view, so lighting is baked once."""

    def __init__(
        self, furniture: Sequence[TexturedSurface], room: Sequence[TexturedSurface], rng: np.random.Generator
    ):
        surfaces = [*furniture, *room]
        self._scene = _make_raycasting_scene(surfaces)
        shadow_casters = _make_raycasting_scene(furniture)  # The light comes from beyond the room's walls.
        textures = [_bake_lighting(surface, shadow_casters, rng) for surface in surfaces]
        # The textures are stacked into one atlas, and each triangle records its corners' texels.
        self._atlas = np.zeros((sum(map(len, textures)), max(p.shape[1] for p in textures), 3), np.float32)
        corners, top = [], 0
        for surface, texture in zip(surfaces, textures, strict=True):
            height, width = texture.shape[:2]
            self._atlas[top : top + height, :width] = texture
            texels = _make_lattice(surface.grid.shape[:2], (height, width)).reshape(2, -1).T + np.array(
                [top, 0]
            )
            corners.append(texels[surface.triangulate()])
            top += height
        first, second, third = np.concatenate(corners).astype(np.float32).transpose(1, 2, 0)
        self._texel_maps = np.stack([first, second - first, third - first], axis=1)  # (2, 3, triangles)

    def cast(self, origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cast rays along (H, W, 3) directions, and return each hit's color, ray parameter and normal."""
        rays = np.empty((*directions.shape[:2], 6), np.float32)
        rays[..., :3], rays[..., 3:] = origin, directions
        hits = {name: value.numpy() for name, value in self._scene.cast_rays(o3d.core.Tensor(rays)).items()}
        triangle, (u, v) = hits["primitive_ids"].astype(np.intp), np.moveaxis(hits["primitive_uvs"], -1, 0)
        rows, columns = (
            start.take(triangle, mode="clip")
            + u * along_u.take(triangle, mode="clip")
            + v * along_v.take(triangle, mode="clip")
            for start, along_u, along_v in self._texel_maps
        )
        color = cv2.remap(self._atlas, columns, rows, cv2.INTER_LINEAR)
        return color, hits["t_hit"], hits["primitive_normals"]


def _make_raycasting_scene(surfaces: Sequence[TexturedSurface]) -> o3d.t.geometry.RaycastingScene:
    """Return an Open3D scene of one mesh, whose triangles are in the order of the surfaces."""
    vertices = [surface.grid.reshape(-1, 3) for surface in surfaces]
    starts = np.cumsum([0, *map(len, vertices)])[:-1]
    faces = [surface.triangulate() + start for surface, start in zip(surfaces, starts, strict=True)]
    scene = o3d.t.geometry.RaycastingScene()
    scene.add_triangles(np.concatenate(vertices).astype(np.float32), np.concatenate(faces).astype(np.uint32))
    return scene


def _make_lattice(counts: Sequence[int], over: Sequence[int]) -> np.ndarray:
    """Return (2, *counts) row and column coordinates, spread evenly over an array of shape `over`."""
    axes = (np.linspace(0, size - 1, count) for count, size in zip(counts, over, strict=True))
    return np.array(np.meshgrid(*axes, indexing="ij"))


def _resize_array(array: np.ndarray, shape: np.ndarray) -> np.ndarray:
    factors = (shape[0] / array.shape[0], shape[1] / array.shape[1])
    channels = [ndimage.zoom(array[..., axis], factors, order=1, mode="nearest") for axis in range(3)]
    return np.dstack(channels)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _bake_lighting(
    surface: TexturedSurface, casters: o3d.t.geometry.RaycastingScene, rng: np.random.Generator
) -> np.ndarray:
    """Return the surface's texture lit by a lamp and a uniform sky, with soft shadows from both."""
    sides = [np.linalg.norm(np.diff(surface.grid, axis=a), axis=2).sum(axis=a).max() for a in (0, 1)]
    max_counts = np.minimum(np.maximum(surface.texture.shape[:2], 32), MAX_LIGHT_SAMPLES)
    counts = np.clip(np.divide(sides, LIGHT_SPACING_M), 4, max_counts).astype(int)
    points = _resize_array(surface.grid, counts)
    # Move samples in from the border, since normals are undefined on an axis of revolution and at corners.
    points[0], points[-1] = 0.9 * points[0] + 0.1 * points[1], 0.9 * points[-1] + 0.1 * points[-2]
    normals = _normalize(np.cross(*np.gradient(points, axis=(0, 1))))

    def measure_visibility(directions: np.ndarray) -> np.ndarray:
        rays = np.concatenate(np.broadcast_arrays(points + 5e-4 * normals, directions), axis=-1)
        blocked = casters.test_occlusions(o3d.core.Tensor(rays.astype(np.float32))).numpy()
        return ndimage.gaussian_filter(1 - blocked.mean(axis=0), 1.3)

    lamp = measure_visibility(TO_LAMP + LAMP_SPREAD_RAD * rng.standard_normal((LAMP_RAYS, *points.shape)))
    sky = measure_visibility(normals + _normalize(rng.standard_normal((SKY_RAYS, *points.shape))))
    lamp *= np.maximum(normals @ TO_LAMP, 0)
    sky = 0.35 + 0.65 * sky  # What blocks the sky also reflects some light.
    light = (lamp[..., None] * LAMP_COLOR + sky[..., None] * SKY_COLOR) ** (1 / GAMMA)
    shape = np.maximum(surface.texture.shape[:2], counts)
    return _resize_array(surface.texture, shape) * _resize_array(light, shape)
