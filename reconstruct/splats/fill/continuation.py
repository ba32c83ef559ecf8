"""Continue a plane that the scan saw in part, with its own colors and texture, up to its seen edges."""

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import invert, make_pose, transform_points
from reconstruct.scene.splat_operations import select_splats
from reconstruct.splats.fill.coverage import Coverage
from reconstruct.splats.fill.tiling import SIGMA_PER_SIDE, Tiles, tile_plane
from reconstruct.splats.push_pull import extend_colors

# The plane's splats are rendered from straight ahead into a square image, the orthophoto.
ORTHOPHOTO_SIDE_PX = 384
THICKNESS_SHARE = 0.03  # Splats this near belong to the plane, as a share of their distance from the cameras.
MIN_SEEN_OPACITY, MIN_SOLID_OPACITY = 0.8, 0.93
OPENING_PX = 7  # Anything thinner is a fringe, or the section of something that crosses the plane.

EDGE_BEARINGS_RAD = np.radians(np.arange(0, 360, 2))
EDGE_STRIDE_PX = 3
EDGE_BAND_PX = 15  # Empty space counts for less as evidence of an edge beyond this distance from the plane.
MIN_EDGE_AREA_PX = 250
MAX_EDGES = 16

SHADING_SIGMA_PX = 8.0  # Coarser variation is shading, which is extrapolated. Finer variation is copied.
SHADING_RANGE_PX = 100.0  # Over this distance, the extrapolated shading fades to the plane's median color.
PATCH_SIDE_PX = 41
MAX_PATCH_CONTRAST_QUANTILE = 0.6  # Patches with more contrast show marks and things rather than texture.
MAX_TILE_ASPECT = 4.0
TEXTURE_GAIN = 1.4  # Overlapping discs average their colors, which this offsets.
GRAIN_SIGMA = 0.024  # Random brightness, which stands for texture too fine for the tiles.

SEEN_POINT_STRIDE, DEPTH_NEIGHBORS = 5, 24
SINKING_RANGE_SIGMAS = (2.0, 7.0)  # Between these distances from the seen part, tiles rise into the plane.


class SeenPlane:
    """The part of a plane that a scan saw. It was seen to end at the (K, 3) half-planes `edges`."""

    def __init__(self, scene_from_plane: np.ndarray, splats: Gaussians, coverage: Coverage) -> None:
        self.scene_from_plane, self._coverage = scene_from_plane, coverage
        means = splats.means.numpy()
        local = transform_points(invert(scene_from_plane), means)
        ranges = np.linalg.norm(means - coverage.eyes.mean(axis=0), axis=1)
        is_member = np.abs(local[:, 2]) < THICKNESS_SHARE * ranges.clip(coverage.typical_depth)
        places = local[is_member, :2] if is_member.any() else np.zeros((1, 2))
        low, high = np.quantile(places, (0.005, 0.995), axis=0)
        self._center = (low + high) / 2
        self._pixel = 1.3 * max(*(high - low), 0.1) / ORTHOPHOTO_SIDE_PX
        self._color, self._opacity = self._render_orthophoto(select_splats(splats, is_member))
        self._seen = _select_largest_region(self._opacity > MIN_SEEN_OPACITY)
        self._gaps = cv2.distanceTransform((~self._seen).astype(np.uint8), cv2.DIST_L2, 5)
        self.outline = self._to_places(np.argwhere(self._seen & ~ndimage.binary_erosion(self._seen))[:, ::-1])
        self.area = float(self._seen.sum() * self._pixel**2)
        self.edges = self._find_edges() if self.area else np.zeros((0, 3))

    def continue_within(
        self, bounds: np.ndarray, eyes: np.ndarray, angle: float, rng: np.random.Generator
    ) -> Gaussians:
        """Return splats for the unseen part of the plane inside the half-planes `bounds`.

        Each subtends about `angle` radians at `eyes[0]`. None lies where the scan saw through the plane.
        """
        interior = _erode(self._seen, OPENING_PX)
        interior = interior if interior.any() else self._seen
        shading = extend_colors(self._color, interior, SHADING_SIGMA_PX)
        detail = (self._color - shading) * interior[..., None]
        sources = _list_patch_sources(detail, interior)
        grain = _measure_grain(detail, sources)
        tiles = tile_plane(self.scene_from_plane, bounds, eyes, angle, *grain).trim(bounds)
        tiles = tiles.select(self._find_needed(tiles))

        pixels = self._to_pixels(tiles.places)
        outside = np.linalg.norm(pixels - pixels.clip(0, ORTHOPHOTO_SIDE_PX - 1), axis=1)
        gaps = _sample(self._gaps, pixels) + outside
        nearness = np.exp(-gaps / SHADING_RANGE_PX)[:, None]
        median = np.median(self._color[interior], axis=0)
        colors = nearness * _sample(shading, pixels) + (1 - nearness) * median
        colors += TEXTURE_GAIN * _copy_patches(detail, sources, pixels, rng)
        colors += rng.normal(0, GRAIN_SIGMA, (len(pixels), 1))
        return tiles.to_splats(colors, self._choose_depths(tiles))

    def _choose_depths(self, tiles: Tiles) -> np.ndarray:
        """Return how far behind the plane each tile lies, so that it is drawn after the seen surface near it.

        That surface is not exactly flat, and splats are blended in the order of their centers.
        """
        points = self._coverage.points[::SEEN_POINT_STRIDE]
        local = transform_points(invert(self.scene_from_plane), points)
        ranges = np.linalg.norm(points - self._coverage.eyes.mean(axis=0), axis=1)
        local = local[np.abs(local[:, 2]) < 2 * THICKNESS_SHARE * ranges]
        if len(local) < DEPTH_NEIGHBORS:
            return np.zeros(len(tiles.sides))
        gaps, nearest = KDTree(local[:, :2]).query(tiles.places, DEPTH_NEIGHBORS)
        sigmas = SIGMA_PER_SIDE * tiles.sides * np.sqrt(tiles.aspect)
        nearness = np.interp(gaps[:, 0] / sigmas, SINKING_RANGE_SIGMAS, (1, 0))
        return np.asarray(nearness * (sigmas - np.quantile(local[nearest, 2], 0.1, axis=1).clip(max=0)))

    def _render_orthophoto(self, members: Gaussians) -> tuple[np.ndarray, np.ndarray]:
        side = ORTHOPHOTO_SIDE_PX
        altitude = 20 * side * self._pixel  # So far away that the view is nearly parallel.
        pose = self.scene_from_plane @ make_pose(np.diag([1.0, -1.0, -1.0]), (*self._center, altitude))
        intrinsics = make_centered_intrinsics(altitude / self._pixel, side, side)
        image = render(members.with_degree(0), Views.from_poses(intrinsics, pose, side, side))
        opacity = image.opacity[0].numpy()[::-1].copy()
        color = image.color[0].permute(1, 2, 0).numpy()[::-1] / np.maximum(opacity, 1e-3)[..., None]
        return color.clip(0, 1), opacity

    def _to_places(self, pixels: np.ndarray) -> np.ndarray:
        return np.asarray(self._center + (pixels - (ORTHOPHOTO_SIDE_PX - 1) / 2) * self._pixel)

    def _to_pixels(self, places: np.ndarray) -> np.ndarray:
        return np.asarray((places - self._center) / self._pixel + (ORTHOPHOTO_SIDE_PX - 1) / 2)

    def _find_edges(self) -> np.ndarray:
        """Greedily choose the tangents of the seen part that cut off the most space seen to be empty."""
        rows, columns = EDGE_STRIDE_PX * np.argwhere(~self._seen[::EDGE_STRIDE_PX, ::EDGE_STRIDE_PX]).T
        places = self._to_places(np.column_stack([columns, rows]))
        is_empty = self._coverage.find_seen_through(self.scene_from_plane, places)
        areas = EDGE_STRIDE_PX**2 / (1 + (self._gaps[rows, columns][is_empty] / EDGE_BAND_PX) ** 2)
        normals = np.column_stack([np.cos(EDGE_BEARINGS_RAD), np.sin(EDGE_BEARINGS_RAD)])
        offsets = np.quantile(normals @ self.outline.T, 0.98, axis=1)
        is_beyond = (normals @ places[is_empty].T > offsets[:, None]).astype(np.float32)
        edges = []
        for _ in range(MAX_EDGES):
            scores = is_beyond @ areas.astype(np.float32)
            best = scores.argmax()
            if scores[best] < MIN_EDGE_AREA_PX:
                break
            edges.append((*normals[best], offsets[best]))
            areas *= 1 - is_beyond[best]
        return np.reshape(edges, (-1, 3))

    def _find_needed(self, tiles: Tiles) -> np.ndarray:
        """Return a mask of the tiles that seen splats do not wholly hide, and that hide nothing seen."""
        is_solid = np.pad(self._opacity > MIN_SOLID_OPACITY, 1).astype(np.uint8)
        margins = cv2.distanceTransform(is_solid, cv2.DIST_L2, 5) * self._pixel
        is_needed = _sample(margins, self._to_pixels(tiles.places) + 1) < 1.5 * tiles.sides
        for corner in np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)]) @ tiles.axes.T:
            places = tiles.places[is_needed] + tiles.sides[is_needed, None] * corner
            is_needed[is_needed] = ~self._coverage.find_seen_through(self.scene_from_plane, places)
        return np.asarray(is_needed)


def _erode(mask: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(ndimage.minimum_filter(mask, side, mode="constant"))


def _select_largest_region(mask: np.ndarray) -> np.ndarray:
    labels = ndimage.label(ndimage.maximum_filter(_erode(mask, OPENING_PX), OPENING_PX))[0]
    return np.asarray(labels == 1 + np.bincount(labels.ravel(), minlength=2)[1:].argmax())


def _sample(image: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return an image's values at the pixels nearest to (N, 2) coordinates (x, y)."""
    columns, rows = np.rint(pixels).clip(0, len(image) - 1).astype(int).T
    return np.asarray(image[rows, columns])


def _list_patch_sources(detail: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Return the (N, 2) centers of the patches that were seen whole and show the plane's usual texture."""
    is_whole = _erode(interior, PATCH_SIDE_PX)
    if not is_whole.any():
        return np.zeros((0, 2), int)
    contrast = ndimage.uniform_filter(np.abs(detail).sum(axis=2) ** 3, PATCH_SIDE_PX)
    is_usual = contrast <= np.quantile(contrast[is_whole], MAX_PATCH_CONTRAST_QUANTILE)
    return np.argwhere(is_whole & is_usual)[:, ::-1]


def _measure_grain(detail: np.ndarray, sources: np.ndarray) -> tuple[float, float]:
    """Return the direction and the elongation of a texture, such as wood's, from its structure tensor."""
    gradients = _sample(np.dstack(np.gradient(detail.mean(axis=2))[::-1]), sources)
    values, vectors = np.linalg.eigh(gradients.T @ gradients + 1e-9 * np.eye(2))
    return float(np.arctan2(vectors[1, 0], vectors[0, 0])), float(min(values[1] / values[0], MAX_TILE_ASPECT))


def _copy_patches(
    detail: np.ndarray, sources: np.ndarray, pixels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the (N, 3) texture at `pixels` of a mosaic of random patches of `detail`."""
    if not len(sources) or not len(pixels):
        return np.zeros((len(pixels), 3))
    cells = np.rint(pixels / PATCH_SIDE_PX)
    numbers = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
    chosen = sources[rng.integers(len(sources), size=numbers.max() + 1)]
    return _sample(detail, chosen[numbers] + pixels - PATCH_SIDE_PX * cells)
