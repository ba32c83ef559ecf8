"""Close the room with a box that lies behind everything the scan saw.

Next to what was seen, the box continues the seen colors. Elsewhere it has plain walls with a few panels in
the scan's colors, which look like doors and furniture out of focus.
"""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.splats.fill.planes import make_wall_pose, thin_points
from reconstruct.splats.fill.tiling import Tiles, intersect_half_spaces, tile_plane

MIN_HALF_WIDTH_M = 2.2
MIN_CEILING_HEIGHT_M = 2.6  # Above the main support.
CLEARANCE_M = 1.0  # From the cameras and the robot's base.
MARGIN_SHARE = 0.1  # The box is this much farther away than the farthest seen point.

# The angles that tiles subtend. Cameras seldom see the ceiling, and see the bottom only if it is the floor.
WALL_TILE_RAD, FLOOR_TILE_RAD, COARSE_TILE_RAD = 0.052, 0.04, 0.12

PANORAMA_CELL_RAD = 0.04
PANORAMA_NEIGHBORS = 12
COLOR_RANGE_RAD = 0.2  # Over this angle, seen colors fade to the room's own.

PANEL_WIDTHS_M, PANEL_HEIGHTS_M = (0.5, 1.3), (0.0, 0.0, 0.75, 0.9, 2.0)
SKIRTING_HEIGHT_M, SKIRTING_SHADE = 0.12, 0.7
FLOOR_PANEL_M, FLOOR_PANEL_SHADE_SIGMA = 0.5, 0.04
CORNER_RANGE_M, CORNER_DARKENING = 0.35, 0.2  # Ambient occlusion where two faces meet.
MAX_WALL_TINT = 0.04  # One colorful thing in the scan does not paint the whole room.
WALL_SHADES = (1.0, 0.92, 0.86, 0.96)
GRAIN_SIGMA = 0.028


@dataclass(frozen=True)
class Box:
    """An upright box. Each face is a `scene_from_plane` whose z axis points inward."""

    walls: list[np.ndarray]
    bottom: np.ndarray
    top: np.ndarray

    @classmethod
    def around(cls, seen: np.ndarray, inside: np.ndarray, floor_height: float, yaw: float) -> Self:
        """Return a box, turned by `yaw`, that holds the `seen` points and leaves room around `inside`."""
        rotation = rotation_about_z(yaw)
        center = inside.mean(axis=0) @ rotation
        far = center + (1 + MARGIN_SHARE) * (seen @ rotation - center)
        near = np.vstack([inside @ rotation - CLEARANCE_M, inside @ rotation + CLEARANCE_M])
        points = np.vstack([far, near, center - MIN_HALF_WIDTH_M, center + MIN_HALF_WIDTH_M])
        ends = points.min(axis=0), points.max(axis=0)
        walls = [
            make_wall_pose(ends[end][axis] * rotation[:, axis], (1 - 2 * end) * rotation[:, axis])
            for axis, end in product((0, 1), (0, 1))
        ]
        lowest = min(floor_height, far[:, 2].min(initial=0), inside[:, 2].min() - 0.1)
        highest = max(MIN_CEILING_HEIGHT_M, far[:, 2].max(initial=0), near[:, 2].max())
        upside_down = rotation @ np.diag([1.0, -1.0, -1.0])
        return cls(walls, make_pose(rotation, (0, 0, lowest)), make_pose(upside_down, (0, 0, highest)))

    @property
    def faces(self) -> list[np.ndarray]:
        return [*self.walls, self.bottom, self.top]


class Panorama:
    """Seen colors by their direction from `eye`. `typical` is the color far from all of them."""

    def __init__(self, points: np.ndarray, colors: np.ndarray, eye: np.ndarray, fallback: np.ndarray) -> None:
        self._eye = eye
        directions = _normalize(points - eye)
        rows = thin_points(directions, PANORAMA_CELL_RAD)
        self._tree, self.colors = KDTree(directions[rows]), colors[rows]
        self._is_empty = len(rows) < PANORAMA_NEIGHBORS
        self.typical = fallback if self._is_empty else np.median(self.colors, axis=0)

    def blend(self, points: np.ndarray, colors: np.ndarray) -> np.ndarray:
        """Return the (N, 3) `colors` of points, changed to the seen colors where those are near."""
        if self._is_empty:
            return colors
        angles, nearest = self._tree.query(_normalize(points - self._eye), PANORAMA_NEIGHBORS)
        weights = 1 / (angles + PANORAMA_CELL_RAD) ** 2
        seen = np.einsum("nk,nkc->nc", weights / weights.sum(axis=1, keepdims=True), self.colors[nearest])
        nearness = np.exp(-angles.mean(axis=1, keepdims=True) / COLOR_RANGE_RAD)
        return np.asarray(nearness * seen + (1 - nearness) * colors)


def make_enclosure(
    box: Box,
    floor_height: float | None,
    around: Panorama,
    below: Panorama,
    eyes: np.ndarray,
    rng: np.random.Generator,
) -> Gaussians:
    """Return the splats of the box's faces. Without a `floor_height`, its bottom is the room's floor."""
    ground = box.bottom[2, 3] if floor_height is None else floor_height
    light = around.typical if len(around.colors) < PANORAMA_NEIGHBORS else _choose_wall_color(around.colors)
    palette = np.vstack([around.colors, below.typical, 0.6 * light])

    def tile(face: np.ndarray, angle: float) -> Tiles:
        return tile_plane(face, intersect_half_spaces(face, box.faces), eyes, angle)

    def finish(tiles: Tiles, colors: np.ndarray, panorama: Panorama) -> Gaussians:
        bounds = intersect_half_spaces(tiles.scene_from_plane, box.faces)
        gaps = (bounds[:, 2] - tiles.places @ bounds[:, :2].T).min(axis=1, keepdims=True).clip(0)
        shaded = panorama.blend(
            tiles.points, colors * (1 - CORNER_DARKENING * np.exp(-gaps / CORNER_RANGE_M))
        )
        return tiles.to_splats(shaded + rng.normal(0, GRAIN_SIGMA, (len(shaded), 1)))

    parts = []
    for wall, shade in zip(box.walls, WALL_SHADES, strict=True):
        tiles = tile(wall, WALL_TILE_RAD)
        parts.append(finish(tiles, shade * _paint_wall(tiles, ground, light, palette, rng), around))
    tiles = tile(box.bottom, FLOOR_TILE_RAD if floor_height is None else COARSE_TILE_RAD)
    panels = np.unique(np.floor(tiles.places / FLOOR_PANEL_M), axis=0, return_inverse=True)[1].ravel()
    shades = rng.normal(1, FLOOR_PANEL_SHADE_SIGMA, (panels.max() + 1, 1))
    parts.append(finish(tiles, shades[panels] * below.typical, below))
    parts.append(finish(tile(box.top, COARSE_TILE_RAD), light, around))
    return concatenate(parts)


def _choose_wall_color(colors: np.ndarray) -> np.ndarray:
    """Return the median of the brighter half of the colors, since walls are lighter than furniture."""
    brightness = colors.mean(axis=1)
    color = np.median(colors[brightness >= np.median(brightness)], axis=0)
    return np.asarray(color.mean() + (color - color.mean()).clip(-MAX_WALL_TINT, MAX_WALL_TINT))


def _paint_wall(
    tiles: Tiles, ground: float, color: np.ndarray, palette: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the tiles' (N, 3) colors: a plain wall with a skirting board, behind panels on the floor."""
    along, heights = tiles.places[:, 0], tiles.points[:, 2] - ground
    colors = color * np.where(heights < SKIRTING_HEIGHT_M, SKIRTING_SHADE, 1.0)[:, None]
    count = int(np.ptp(along) / PANEL_WIDTHS_M[0]) + 1
    panels = np.searchsorted(along.min() + rng.uniform(*PANEL_WIDTHS_M, count).cumsum(), along)
    is_covered = heights.clip(0) < rng.choice(PANEL_HEIGHTS_M, count)[panels]
    tints = (rng.choice(palette, count) + color) / 2
    return np.where(is_covered[:, None], tints[panels], colors)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9))
