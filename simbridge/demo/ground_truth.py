"""Compare a built scene with the ground truth from which its scan was generated."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from trimesh.bounds import oriented_bounds_2D

from reconstruct.core.transforms import transform_points
from reconstruct.scene.manifest import Manifest, SceneObject
from simbridge.demo.tabletop import Tabletop, TrueObject

# A reconstructed object that is farther than this from a true object does not match it.
MAX_MATCH_OFFSET_M = 0.04


@dataclass(frozen=True)
class ObjectMatch:
    true: TrueObject
    true_size: np.ndarray  # The length, width and height in meters, as in a manifest.
    found: SceneObject | None
    offset: float | None  # The distance between the centers of the two undersides, in meters.

    @property
    def size_error(self) -> float | None:
        """The largest error among length, width and height, in meters."""
        return None if self.found is None else float(np.abs(self.found.size - self.true_size).max())


@dataclass(frozen=True)
class GroundTruthComparison:
    matches: list[ObjectMatch]  # One for each true object.
    extras: list[SceneObject]  # Reconstructed objects that match no true object.
    tilt: float  # The angle between the scene's z axis and the true vertical, in radians.
    height_error: float  # The distance of the table top's center from z = 0, in meters.

    def found_name(self, true_name: str) -> str | None:
        """Return the build's name for a ground-truth object, or None if the build missed the object."""
        return next((m.found.name for m in self.matches if m.true.name == true_name and m.found), None)


def compare_with_ground_truth(tabletop: Tabletop, manifest: Manifest) -> GroundTruthComparison:
    """Match objects by position with the Hungarian algorithm, and measure the errors of the build."""
    scene_from_table = manifest.scene_from_scan @ tabletop.scan_from_table
    bases, sizes = zip(*map(_measure_base_and_size, tabletop.objects), strict=True)
    found_bases = np.reshape([entry.scene_from_object for entry in manifest.objects], (-1, 4, 4))[:, :3, 3]
    offsets = np.linalg.norm(
        transform_points(scene_from_table, np.array(bases))[:, None] - found_bases, axis=2
    )
    pairs = zip(*linear_sum_assignment(np.minimum(offsets, MAX_MATCH_OFFSET_M)), strict=True)
    partners = {int(true): int(found) for true, found in pairs if offsets[true, found] < MAX_MATCH_OFFSET_M}
    matches = [
        ObjectMatch(true, size, manifest.objects[partners[index]], float(offsets[index, partners[index]]))
        if index in partners
        else ObjectMatch(true, size, None, None)
        for index, (true, size) in enumerate(zip(tabletop.objects, sizes, strict=True))
    ]
    up = scene_from_table[:3, 2]
    return GroundTruthComparison(
        matches,
        extras=[entry for index, entry in enumerate(manifest.objects) if index not in partners.values()],
        tilt=float(np.arctan2(np.linalg.norm(up[:2]), up[2])),
        height_error=float(abs(scene_from_table[2, 3])),
    )


def _measure_base_and_size(true: TrueObject) -> tuple[np.ndarray, np.ndarray]:
    box_from_table, sides = oriented_bounds_2D(true.mesh.vertices[:, :2])
    middle = np.linalg.inv(box_from_table)[:2, 2]
    return np.array([*middle, 0.0]), np.array([*sorted(sides, reverse=True), true.mesh.extents[2]])
