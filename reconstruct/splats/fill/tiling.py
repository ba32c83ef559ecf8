"""Tile a convex part of a plane with opaque disc splats, which grow with their distance from the viewer."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import Gaussians
from reconstruct.core.transforms import invert, rotation_about_z, transform_points
from reconstruct.scene.splat_operations import make_disc_splats

SIGMA_PER_SIDE = 0.68  # Smaller discs leave gaps, and larger ones cost render time.
TILE_OPACITY = 0.99
EDGE_INSET_SIGMAS = 1.3  # A row of discs is half opaque at this distance from its centers.
SLANT_EXPONENT = 0.4  # Tiles seen at a slant are larger. At 0.5, all would subtend the same solid angle.
MIN_EYE_HEIGHT_M = 0.2
# The rasterizer spreads a splat beside a camera over the whole image, unless it is a few sigmas away.
MAX_TILE_RAD = 0.25
QUADRANTS = np.array([(-1, -1), (1, -1), (-1, 1), (1, 1)]) / 4


@dataclass(frozen=True)
class Tiles:
    """Rectangles of one aspect ratio and direction on a plane."""

    scene_from_plane: np.ndarray
    places: np.ndarray  # (N, 2), their centers in the plane's frame
    sides: np.ndarray  # (N,), the square roots of their areas
    direction: float = 0.0  # The angle of their longer sides from the plane's x axis.
    aspect: float = 1.0

    @property
    def axes(self) -> np.ndarray:
        """The 2x2 matrix whose columns are the sides of a tile of unit area."""
        return np.asarray(rotation_about_z(self.direction)[:2, :2] * self.aspect ** np.array([0.5, -0.5]))

    @property
    def points(self) -> np.ndarray:
        """The tiles' (N, 3) centers in the scene frame."""
        return np.asarray(self.places @ self.scene_from_plane[:3, :2].T + self.scene_from_plane[:3, 3])

    def select(self, mask: np.ndarray) -> Self:
        return replace(self, places=self.places[mask], sides=self.sides[mask])

    def subdivide(self, bounds: np.ndarray, eyes: np.ndarray, angle: float) -> Self:
        """Split the tiles as a quadtree, until each subtends about `angle` radians at `eyes[0]`.

        `bounds` holds rows (a, b, c) of half-planes a x + b y <= c. Tiles wholly outside one are dropped.
        """
        eye, cameras = eyes[0], KDTree(eyes)
        height = _measure_height(self.scene_from_plane, eye)
        places, sides, tiles = [], [], self
        while len(tiles.sides):
            reach = tiles.sides[:, None] * np.abs(bounds[:, :2] @ self.axes).sum(axis=1) / 2
            tiles = tiles.select((tiles.places @ bounds[:, :2].T - reach < bounds[:, 2]).all(axis=1))
            ranges = (np.linalg.norm(tiles.points - eye, axis=1) - tiles.sides).clip(height)
            is_small = tiles.sides < np.sqrt(2) * angle * ranges * (ranges / height) ** SLANT_EXPONENT
            gaps = cameras.query(tiles.points)[0].clip(MIN_EYE_HEIGHT_M / 2)
            is_small &= tiles.sides * np.sqrt(self.aspect) < MAX_TILE_RAD * gaps
            places.append(tiles.places[is_small])
            sides.append(tiles.sides[is_small])
            tiles = tiles.select(~is_small)
            quarters = tiles.places[:, None] + tiles.sides[:, None, None] * (QUADRANTS @ self.axes.T)
            tiles = replace(tiles, places=quarters.reshape(-1, 2), sides=np.repeat(tiles.sides / 2, 4))
        return replace(self, places=np.concatenate(places), sides=np.concatenate(sides))

    def trim(self, edges: np.ndarray) -> Self:
        """Move the tiles that reach over any of the half-planes `edges` inward, so each edge is straight."""
        places = self.places.copy()
        for edge in edges:
            inset = EDGE_INSET_SIGMAS * SIGMA_PER_SIDE * self.sides * np.linalg.norm(edge[:2] @ self.axes)
            places -= (places @ edge[:2] + inset - edge[2]).clip(0)[:, None] * edge[:2]
        return replace(self, places=places)

    def to_splats(self, colors: np.ndarray, depths: np.ndarray | float = 0.0) -> Gaussians:
        """Return a disc for each tile, with (N, 3) `colors`, at `depths` behind the plane."""
        normals = np.tile(self.scene_from_plane[:3, 2], (len(self.sides), 1))
        points = self.points - np.reshape(depths, (-1, 1)) * normals
        discs = make_disc_splats(
            points, normals, colors.clip(0, 1), SIGMA_PER_SIDE * self.sides, TILE_OPACITY
        )
        rotation = Rotation.from_matrix(self.scene_from_plane[:3, :3] @ rotation_about_z(self.direction))
        wxyz = torch.tensor(rotation.as_quat(scalar_first=True), dtype=torch.float32).repeat(len(discs), 1)
        stretch = torch.tensor([0.5, -0.5, 0.0]) * float(np.log(self.aspect))
        return replace(discs, wxyz=wxyz, log_scales=discs.log_scales + stretch)


def tile_plane(
    scene_from_plane: np.ndarray,
    bounds: np.ndarray,
    eyes: np.ndarray,
    angle: float,
    direction: float = 0.0,
    aspect: float = 1.0,
) -> Tiles:
    """Cover the polygon inside the half-planes `bounds` with tiles that subtend about `angle` radians.

    The angle holds for the first of the (N, 3) `eyes`. The others are further places where a camera may be.
    """
    eye = eyes[0]
    foot = transform_points(invert(scene_from_plane), eye)
    # The root is so much larger than the tiles under the eye that those get exactly the size asked for.
    side = angle * _measure_height(scene_from_plane, eye) * 2**20
    root = Tiles(scene_from_plane, foot[None, :2], np.array([side]), direction, aspect)
    return root.subdivide(bounds, eyes, angle)


def _measure_height(scene_from_plane: np.ndarray, eye: np.ndarray) -> float:
    return max(abs(float(transform_points(invert(scene_from_plane), eye)[2])), MIN_EYE_HEIGHT_M)


def intersect_half_spaces(scene_from_plane: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
    """Return the (K, 3) half-planes of a plane that lie in front of the `others` that cross it."""
    rows = []
    for other in others:
        inward = other[:3, 2] @ scene_from_plane[:3, :2]
        if (length := np.linalg.norm(inward)) > 0.1:
            rows.append(np.array([*-inward, other[:3, 2] @ (scene_from_plane - other)[:3, 3]]) / length)
    return np.reshape(rows, (-1, 3))
