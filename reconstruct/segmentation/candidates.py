"""Segment the geometry above the support without a learned model, by a watershed on height."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from reconstruct.fusion.footprints import enclosing_rectangle
from reconstruct.fusion.meshes import label_components
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface, group_by_label
from reconstruct.segmentation.creases import colors_differ, find_convex_patches, split_touching_objects

MIN_SHEET_CLEARANCES = 0.2
MAX_SHEET_ROUGHNESS = 0.25  # The scatter of a sheet's top, as a share of its thickness.
MIN_SHEET_WIDTH_TOLERANCES, RING_RADII_TOLERANCES = 5.0, (2.0, 5.0)

BLUR_PIXELS = 6.0  # A phone's LiDAR smears a step over about this many pixels.
WATERSHED_LEVELS = 8
MIN_PROMINENCE = 0.2  # A peak must rise above the saddle by this share of its height.

MAX_OBJECT_SIZE_M = 1.5
MAX_OBJECT_RANGE = 1.5  # In camera distances from the origin. Farther surface is too coarse for objects.
RIPPLE_CLEARANCES = 1.5
RIPPLE_TOLERANCES = 2.5


@dataclass(frozen=True)
class Candidates:
    """The geometry that could be objects. Each array has a value for each vertex, and -1 means no label."""

    segments: np.ndarray  # The objects according to geometry alone.
    patches: np.ndarray  # The regions between concave creases.
    ripples: np.ndarray  # A mask of the bumps that sensor noise leaves on the support.

    @property
    def mask(self) -> np.ndarray:
        return self.segments >= 0


def find_candidates(surface: SceneSurface) -> Candidates:
    """Segment the geometry above the support by a watershed on height, and then along concave creases."""
    vertices = surface.vertices
    in_range = np.linalg.norm(vertices[:, :2], axis=1) < (MAX_OBJECT_RANGE + 0.5) * surface.camera_distance
    ripple_tops = np.maximum(RIPPLE_CLEARANCES * surface.clearances, RIPPLE_TOLERANCES * surface.tolerance)
    ripples = np.zeros(len(vertices), bool)
    basins = []
    for rows in split_at_saddles(surface, surface.raised & in_range):
        if len(rows) < MIN_VERTICES or (vertices[rows, 2] < ripple_tops[rows]).all():
            ripples[rows] = True
        else:
            basins.append(rows)
    basins += find_sheets(surface, surface.raised & ~ripples)
    patches = find_convex_patches(surface, basins)
    segments = np.full(len(vertices), -1)
    objects = (rows for basin in basins for rows in split_touching_objects(surface, basin, patches))
    for number, rows in enumerate(objects):
        segments[rows] = number
    return Candidates(segments, patches, ripples & (segments < 0))


def find_sheets(surface: SceneSurface, taken: np.ndarray) -> list[np.ndarray]:
    """Return the vertex indices of each object that barely rises from the support, such as a coaster.

    Such an object is flat, differs from the support in color, and does not touch the vertex mask `taken`.
    """
    vertices, colors, tolerance = surface.vertices, surface.mesh.colors, surface.tolerance
    heights = vertices[:, 2]
    min_heights = np.maximum(MIN_SHEET_CLEARANCES * surface.clearances, surface.resolution.scatter / 2)
    labels = label_components(surface.mesh.faces, heights > min_heights)
    labels[np.isin(labels, labels[taken])] = -1
    ground = np.flatnonzero(surface.support)
    sheets = []
    for rows in group_by_label(labels, MIN_VERTICES):
        thickness = np.median(heights[rows])
        top = rows[heights[rows] > thickness / 2]
        if thickness < 2 * min_heights[rows].max() or len(top) < MIN_VERTICES:
            continue
        if enclosing_rectangle(vertices[top, :2])[1][1] < MIN_SHEET_WIDTH_TOLERANCES * tolerance:
            continue
        inner, outer = np.multiply(RING_RADII_TOLERANCES, tolerance)
        gaps = KDTree(vertices[top, :2]).query(vertices[ground, :2], distance_upper_bound=outer)[0]
        ring = ground[np.isfinite(gaps) & (gaps > inner)]
        if len(ring) < MIN_VERTICES:
            continue
        roughness = max(np.median(np.abs(heights[top] - thickness)), np.quantile(np.abs(heights[ring]), 0.8))
        if roughness < MAX_SHEET_ROUGHNESS * thickness and colors_differ(colors[top], colors[ring]):
            sheets.append(top)
    return sheets


def estimate_blur_height(surface: SceneSurface) -> float:
    """Return the height up to which a sensor's blur can join an object to its surroundings."""
    return max(BLUR_PIXELS * surface.resolution.pixel, surface.margin)


def split_at_saddles(surface: SceneSurface, candidates: np.ndarray) -> list[np.ndarray]:
    """Split the vertex mask `candidates` by a watershed on height, and return each basin's vertex indices."""
    heights = surface.vertices[:, 2]
    faces = surface.mesh.faces[candidates[surface.mesh.faces].all(axis=1)]
    levels = np.unique(np.linspace(surface.margin, estimate_blur_height(surface), WATERSHED_LEVELS))[1:]
    slices = [(level, label_components(faces, candidates & (heights > level))) for level in levels]
    basins = []
    for rows in group_by_label(label_components(faces, candidates)):
        peaks = _find_peaks(rows, heights, slices)
        if len(peaks) == 1:
            basins.append(rows)
            continue
        distances = [KDTree(surface.vertices[peak]).query(surface.vertices[rows])[0] for peak in peaks]
        basins += [rows[group] for group in group_by_label(np.argmin(distances, axis=0))]
    return basins


def _find_peaks(
    rows: np.ndarray, heights: np.ndarray, slices: list[tuple[float, np.ndarray]]
) -> list[np.ndarray]:
    """Split the vertices `rows` into height peaks by a watershed, and return each peak's vertex indices.

    Each of `slices` is a height, and the labels of the connected components above that height.
    """
    for index, (level, labels) in enumerate(slices if len(rows) >= 2 * MIN_VERTICES else []):
        parts = [rows[group] for group in group_by_label(labels[rows], MIN_VERTICES)]
        parts = [part for part in parts if (1 - MIN_PROMINENCE) * heights[part].max() > level]
        if len(parts) > 1:
            return [peak for part in parts for peak in _find_peaks(part, heights, slices[index + 1 :])]
    return [rows]
