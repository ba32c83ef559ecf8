"""Fusion on the CPU, against Open3D's `VoxelBlockGrid`."""

from itertools import cycle
from pathlib import Path

import numpy as np
import open3d as o3d
import torch
from scipy.spatial import KDTree

from benchmarks.fusion_frames import (
    DEPTH_UNITS,
    FARTHEST,
    TRUNCATION,
    TRUNCATION_VOXELS,
    VOXEL,
    room_needed,
    scans_to_fuse,
)
from benchmarks.timing import RACE_COLUMNS, Rows, agreement, in_turns, race_cells
from cuda_kernels.tsdf import BLOCK_SIDE, DepthView, TsdfVolume

SIZE = (480, 640)
FRAMES = 48
CHECKED_FRAMES = 4
WARM_UP = 2
BLOCK_SIDES = (8, 16)  # Both appear in Open3D's documentation. The faster is reported.


class Open3dVolume:
    """With 16-bit weights and colours, as in Open3D's own reconstruction system."""

    def __init__(self, views: list[DepthView], block_side: int, our_blocks: int) -> None:
        types = (o3d.core.float32, o3d.core.uint16, o3d.core.uint16)
        blocks = 2 * our_blocks * BLOCK_SIDE**2 // block_side**2
        self._grid = o3d.t.geometry.VoxelBlockGrid(
            ("tsdf", "weight", "color"), types, (1, 1, 3), VOXEL, block_side, blocks
        )
        self._frames = cycle([self._converted(view) for view in views])

    def integrate_next(self) -> None:
        depth, color, intrinsics, color_intrinsics, pose = next(self._frames)
        settings = (DEPTH_UNITS, FARTHEST, float(TRUNCATION_VOXELS))
        blocks = self._grid.compute_unique_block_coordinates(depth, intrinsics, pose, *settings)
        self._grid.integrate(blocks, depth, color, intrinsics, color_intrinsics, pose, *settings)

    def surface_points(self) -> np.ndarray:
        return np.asarray(self._grid.extract_point_cloud(weight_threshold=0.5).point.positions.numpy())

    @staticmethod
    def _converted(view: DepthView) -> tuple[object, ...]:
        images = (np.round(view.depth * DEPTH_UNITS).astype(np.uint16), view.color)
        to_halves = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])  # Where Open3D has its pixel centres.
        return (
            *(o3d.t.geometry.Image(o3d.core.Tensor(np.array(image))) for image in images),
            *(o3d.core.Tensor(to_halves + pinhole) for pinhole in (view.intrinsics, view.color_intrinsics)),
            o3d.core.Tensor(np.linalg.inv(view.world_from_camera)),
        )


def fusion(data: Path, out: Path) -> Rows:
    """Each side fuses a scan's frames once, in turns, into a volume that starts empty."""
    o3d.utility.set_max_threads(torch.get_num_threads())
    yield ["Scan", "Blocks", *RACE_COLUMNS]
    for name, views in scans_to_fuse(data, FRAMES):
        if views[0].depth.shape == SIZE and len(views) > WARM_UP:
            blocks = room_needed(views, torch.device("cpu"))
            yield [name, f"{blocks:,}", *_race(views, blocks)]


def _race(views: list[DepthView], blocks: int) -> list[str]:
    finding = _compare_surfaces(views[:CHECKED_FRAMES], blocks)
    volume, frames = TsdfVolume(VOXEL, TRUNCATION, capacity=blocks), iter(views)
    ours, *peers = in_turns(
        lambda: volume.integrate(next(frames)),
        *(Open3dVolume(views, side, blocks).integrate_next for side in BLOCK_SIDES),
        rounds=len(views) - WARM_UP,
        warm_up=WARM_UP,
    )
    return race_cells(ours, min(peers, key=lambda times: times.median), finding)


def _compare_surfaces(views: list[DepthView], blocks: int) -> str:
    """They cannot be equal: we give less weight to what lies behind a surface, and Open3D does not."""
    volume, peer = TsdfVolume(VOXEL, TRUNCATION), Open3dVolume(views, BLOCK_SIDE, blocks)
    for view in views:
        volume.integrate(view)
        peer.integrate_next()
    ours, theirs = volume.extract().vertices, peer.surface_points()
    gap = max(np.median(KDTree(a).query(b[::16])[0]) for a, b in ((ours, theirs), (theirs, ours)))
    return agreement(gap < VOXEL / 4, f"surfaces a median {1000 * gap:.2f} mm apart")
