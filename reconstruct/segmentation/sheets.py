"""Find objects that are too thin to rise clear of the support, such as a coaster or a ruler."""

import numpy as np
from scipy.spatial import KDTree

from reconstruct.fusion.footprints import enclosing_rectangle
from reconstruct.fusion.meshes import label_components
from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface, group_by_label
from reconstruct.segmentation.creases import colors_differ

MIN_SHEET_CLEARANCES = 0.2
MAX_SHEET_ROUGHNESS = 0.25  # As a share of the thickness.
MIN_SHEET_WIDTH_TOLERANCES, RING_RADII_TOLERANCES = 5.0, (2.0, 5.0)  # In tolerances.


def find_sheets(surface: SceneSurface, taken: np.ndarray) -> list[np.ndarray]:
    """Return the vertex indices of each flat, slightly raised region whose color differs from the support's.

    `taken` masks the vertices of the taller geometry, which a sheet may not touch.
    """
    vertices, colors, tolerance = surface.vertices, surface.mesh.colors, surface.tolerance
    heights = vertices[:, 2]
    min_heights = np.maximum(MIN_SHEET_CLEARANCES * surface.clearances, surface.resolution.scatter / 2)
    labels = label_components(surface.mesh.faces, heights > min_heights)
    labels[np.isin(labels, labels[taken])] = -1
    ground, sheets = np.flatnonzero(surface.support), []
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
