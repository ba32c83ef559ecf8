"""Find the geometry that could be objects, and segment it without a learned model."""

from dataclasses import dataclass

import numpy as np

from reconstruct.fusion.scene_surface import MIN_VERTICES, SceneSurface
from reconstruct.segmentation.creases import find_convex_patches, split_touching_objects
from reconstruct.segmentation.sheets import find_sheets
from reconstruct.segmentation.watershed import split_at_saddles

MAX_OBJECT_SIZE_M = 1.5
MAX_OBJECT_RANGE = (
    1.5  # From the origin, in camera distances. Beyond this the surface is too coarse for objects.
)
RIPPLE_CLEARANCES = 1.5
RIPPLE_TOLERANCES = 2.5


@dataclass(frozen=True)
class Candidates:
    """Each array has one value for each vertex of the surface, and a label of -1 means none."""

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
    crests = np.maximum(RIPPLE_CLEARANCES * surface.clearances, RIPPLE_TOLERANCES * surface.tolerance)
    ripples, basins = np.zeros(len(vertices), bool), []
    for rows in split_at_saddles(surface, surface.raised & in_range):
        if len(rows) < MIN_VERTICES or (vertices[rows, 2] < crests[rows]).all():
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
