"""Painted surfaces, and a ray caster that photographs them with their light baked in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import open3d as o3d
import trimesh
from scipy import ndimage

from reconstruct.core.transforms import transform_points

REVOLUTION_SECTIONS = 72  # Around a turned shape: within 0.07 mm of a circle, on a bowl 14 cm wide.

TO_LAMP = np.array([-0.42, -0.36, 0.83])
LAMP_SPREAD_RAD = 0.11  # Radians; sets how soft the shadows are.
LAMP_COLOR = np.array([0.62, 0.59, 0.53])
SKY_COLOR = np.array([0.52, 0.54, 0.58])
LAMP_RAYS, SKY_RAYS = 12, 20
LIGHT_SPACING_M = 0.003
MAX_LIGHT_SAMPLES = 260  # Along one side of a surface.
GAMMA = 2.2


@dataclass(frozen=True, eq=False)
class TexturedSurface:
    """A grid of points with a picture stretched over it. From outside, rows run down and columns right."""

    grid: np.ndarray  # (R, C, 3)
    picture: np.ndarray  # (H, W, 3) sRGB in [0, 1]

    def transform(self, new_from_old: np.ndarray) -> "TexturedSurface":
        return replace(self, grid=transform_points(new_from_old, self.grid))

    def triangulate(self) -> np.ndarray:
        index = np.arange(self.grid[..., 0].size).reshape(self.grid.shape[:2])
        a, b, c, d = index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]
        return np.stack([a, b, c, a, c, d], axis=-1).reshape(-1, 3)


def make_cuboid(
    low: Sequence[float], high: Sequence[float], pictures: Sequence[np.ndarray]
) -> list[TexturedSurface]:
    """A box's faces, with pictures for -y, +x, +y, -x, the top and the bottom."""
    corners = ("001 101 000 100", "101 111 100 110", "111 011 110 010", "011 001 010 000")
    corners_of_ends = ("011 111 001 101", "000 100 010 110")
    surfaces = []
    for face, picture in zip(corners + corners_of_ends, pictures, strict=True):
        is_high = np.array([[digit == "1" for digit in corner] for corner in face.split()])
        surfaces.append(TexturedSurface(np.where(is_high, high, low).reshape(2, 2, 3), picture))
    return surfaces


def revolve_profile(profile: Sequence[tuple[float, float]], picture: np.ndarray) -> TexturedSurface:
    """(radius, height) points swept about z. A profile that runs downward faces outward."""
    radius, height = np.array(profile).T[..., None]
    angles = np.linspace(0, 2 * np.pi, REVOLUTION_SECTIONS + 1)
    return TexturedSurface(
        np.dstack(np.broadcast_arrays(radius * np.cos(angles), radius * np.sin(angles), height)), picture
    )


def merge_surfaces(surfaces: Sequence[TexturedSurface]) -> trimesh.Trimesh:
    """One mesh, closed if the surfaces meet at their edges."""
    parts = [trimesh.Trimesh(surface.grid.reshape(-1, 3), surface.triangulate()) for surface in surfaces]
    mesh = trimesh.Trimesh(*trimesh.util.append_faces([p.vertices for p in parts], [p.faces for p in parts]))
    mesh.update_faces(mesh.nondegenerate_faces())
    return mesh


class RayCaster:
    """Casts rays at matt surfaces. Their colour is the same from every side, so it is worked out once."""

    def __init__(
        self,
        furniture: Sequence[TexturedSurface],
        room: Sequence[TexturedSurface],
        random: np.random.Generator,
    ):
        surfaces = [*furniture, *room]
        self._scene = _make_raycasting_scene(surfaces)
        shadow_casters = _make_raycasting_scene(furniture)  # The light comes from beyond the room's walls.
        pictures = [_bake_lighting(surface, shadow_casters, random) for surface in surfaces]
        # All pictures go in one column, and each triangle records where its corners lie in it.
        self._atlas = np.zeros((sum(map(len, pictures)), max(p.shape[1] for p in pictures), 3), np.float32)
        corners, top = [], 0
        for surface, picture in zip(surfaces, pictures, strict=True):
            height, width = picture.shape[:2]
            self._atlas[top : top + height, :width] = picture
            texels = _make_lattice(surface.grid.shape[:2], (height, width)).reshape(2, -1).T + np.array(
                [top, 0]
            )
            corners.append(texels[surface.triangulate()])
            top += height
        first, second, third = np.concatenate(corners).astype(np.float32).transpose(1, 2, 0)
        self._texel_maps = np.stack([first, second - first, third - first], axis=1)  # (2, 3, triangles)

    def cast(self, origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For (H, W, 3) directions: colour, distance in lengths of the direction, and the normal hit."""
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
    """One mesh, with its triangles in the order of the surfaces."""
    vertices = [surface.grid.reshape(-1, 3) for surface in surfaces]
    starts = np.cumsum([0, *map(len, vertices)])[:-1]
    faces = [surface.triangulate() + start for surface, start in zip(surfaces, starts, strict=True)]
    scene = o3d.t.geometry.RaycastingScene()
    scene.add_triangles(np.concatenate(vertices).astype(np.float32), np.concatenate(faces).astype(np.uint32))
    return scene


def _make_lattice(counts: Sequence[int], over: Sequence[int]) -> np.ndarray:
    """(2, *counts) rows and columns, spread from corner to corner over an array of shape `over`."""
    axes = (np.linspace(0, size - 1, count) for count, size in zip(counts, over, strict=True))
    return np.array(np.meshgrid(*axes, indexing="ij"))


def _resize_array(array: np.ndarray, shape: np.ndarray) -> np.ndarray:
    factors = (shape[0] / array.shape[0], shape[1] / array.shape[1])
    channels = [ndimage.zoom(array[..., axis], factors, order=1, mode="nearest") for axis in range(3)]
    return np.dstack(channels)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _bake_lighting(
    surface: TexturedSurface, casters: o3d.t.geometry.RaycastingScene, random: np.random.Generator
) -> np.ndarray:
    """The surface's picture under a lamp and an even sky, with the shadows of both."""
    sides = [np.linalg.norm(np.diff(surface.grid, axis=a), axis=2).sum(axis=a).max() for a in (0, 1)]
    most = np.minimum(np.maximum(surface.picture.shape[:2], 32), MAX_LIGHT_SAMPLES)
    counts = np.clip(np.divide(sides, LIGHT_SPACING_M), 4, most).astype(int)
    points = _resize_array(surface.grid, counts)
    # Drawn in from the border, where a turned shape's axis has no normal and a corner is in two faces.
    points[0], points[-1] = 0.9 * points[0] + 0.1 * points[1], 0.9 * points[-1] + 0.1 * points[-2]
    normals = _normalize(np.cross(*np.gradient(points, axis=(0, 1))))

    def unblocked(directions: np.ndarray) -> np.ndarray:
        rays = np.concatenate(np.broadcast_arrays(points + 5e-4 * normals, directions), axis=-1)
        blocked = casters.test_occlusions(o3d.core.Tensor(rays.astype(np.float32))).numpy()
        return ndimage.gaussian_filter(1 - blocked.mean(axis=0), 1.3)

    lamp = unblocked(TO_LAMP + LAMP_SPREAD_RAD * random.standard_normal((LAMP_RAYS, *points.shape)))
    sky = unblocked(normals + _normalize(random.standard_normal((SKY_RAYS, *points.shape))))
    lamp *= np.maximum(normals @ TO_LAMP, 0)
    sky = 0.35 + 0.65 * sky  # What blocks the sky also reflects some light.
    light = (lamp[..., None] * LAMP_COLOR + sky[..., None] * SKY_COLOR) ** (1 / GAMMA)
    shape = np.maximum(surface.picture.shape[:2], counts)
    return _resize_array(surface.picture, shape) * _resize_array(light, shape)
