"""Split the geometry above the support by a watershed on height, where sensor blur joins low objects."""

import numpy as np
from scipy.spatial import KDTree

from reconstruct.fusion.meshes import label_components
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface, group_by_label

BLUR_PIXELS = 6.0  # A phone's LiDAR smears a step over about this many pixels.
WATERSHED_LEVELS = 8
MIN_PROMINENCE = 0.2  # A peak must rise above the saddle by this share of its height.


def estimate_blur_height(surface: SceneSurface) -> float:
    """Return the height up to which a sensor's blur can join an object to its surroundings."""
    return max(BLUR_PIXELS * surface.resolution.pixel, surface.margin)


def split_at_saddles(surface: SceneSurface, candidates: np.ndarray) -> list[np.ndarray]:
    """Return the vertex indices of each basin of the vertices in the mask `candidates`."""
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
    """Return the parts of `rows` that only low saddles join. Each slice labels the pieces above a level."""
    for index, (level, labels) in enumerate(slices if len(rows) >= 2 * MIN_VERTICES else []):
        parts = [rows[group] for group in group_by_label(labels[rows], MIN_VERTICES)]
        parts = [part for part in parts if (1 - MIN_PROMINENCE) * heights[part].max() > level]
        if len(parts) > 1:
            return [peak for part in parts for peak in _find_peaks(part, heights, slices[index + 1 :])]
    return [rows]
