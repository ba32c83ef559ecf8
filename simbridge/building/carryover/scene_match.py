"""How a scene relates to the one that was built in its place."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from reconstruct.core.transforms import invert, transform_points
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.splat_ply import read_ply
from simbridge.editing.draft import Draft

TRANSFORM_TOLERANCE = 1e-4  # Of a transform. Fusion on a GPU sums in no fixed order.
MAX_MEDIAN_GAP_VOXELS = 3.0  # The median between the two backgrounds.
MAX_TILT_RAD, MAX_HEIGHT_CHANGE_M = np.radians(2), 0.01
MAX_COMPARED_POINTS = 5000


@dataclass(frozen=True)
class AlignedScene:
    folder: Path
    manifest: Manifest
    new_from_old: np.ndarray | None  # None if the new scan is of another place, or in another frame.
    same_shapes: bool  # Whether fusion gave the same, as it does at any quality.

    @classmethod
    def align(cls, draft: Draft, folder: Path, manifest: Manifest) -> Self:
        voxel = draft.manifest.built_from.voxel_size_m
        moved = np.array(draft.manifest.scene_from_scan) @ invert(np.array(manifest.scene_from_scan))
        if np.allclose(moved, np.eye(4), 0, TRANSFORM_TOLERANCE) and np.isclose(
            voxel, manifest.built_from.voxel_size_m
        ):
            return cls(folder, manifest, np.eye(4), True)
        old = read_ply(folder / manifest.background.splats).means.numpy()
        new = read_ply(draft.folder / draft.manifest.background.splats).means.numpy()
        # Any two tables coincide, and most floors, so it is first of all the things above them that must.
        telling = (old[heights > MAX_MEDIAN_GAP_VOXELS * voxel] for heights in (old[:, 2], np.abs(old[:, 2])))
        sample = next((points for points in telling if len(points) >= MAX_COMPARED_POINTS // 10), old)
        gaps = KDTree(new).query(transform_points(moved, sample[:: len(sample) // MAX_COMPARED_POINTS + 1]))[
            0
        ]
        level = moved[2, 2] > np.cos(MAX_TILT_RAD) and abs(moved[2, 3]) < MAX_HEIGHT_CHANGE_M
        return cls(
            folder,
            manifest,
            moved if level and np.median(gaps) < MAX_MEDIAN_GAP_VOXELS * voxel else None,
            False,
        )

    def to_new_frame(self, pose: list[list[float]]) -> list[list[float]]:
        assert self.new_from_old is not None
        return (self.new_from_old @ pose).tolist()
