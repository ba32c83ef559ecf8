"""Time TSDF fusion on the CPU against Open3D's `VoxelBlockGrid`."""

from itertools import cycle
from pathlib import Path

import numpy as np
import open3d as o3d
import torch
from scipy.spatial import KDTree

from benchmarks.fusion_frames import (
    DEPTH_UNITS_PER_M,
    MAX_DEPTH_M,
    TRUNCATION_M,
    TRUNCATION_VOXELS,
    VOXEL_SIZE_M,
    count_blocks,
    read_fusion_views,
)
from benchmarks.timing import COMPARISON_COLUMNS, Rows, format_comparison, require_agreement, time_alternately
from cuda_kernels.tsdf import BLOCK_SIDE, DepthView, TsdfVolume

IMAGE_SHAPE = (480, 640)
FRAMES = 48
CHECKED_FRAMES = 4
WARM_UP = 2
BLOCK_SIDES = (8, 16)  # Both appear in Open3D's documentation. The faster is reported.


class Open3dVolume:
    """A TSDF volume with 16-bit weights and colors, as in Open3D's reconstruction system."""

    def __init__(self, views: list[DepthView], block_side: int, our_blocks: int) -> None:
        types = (o3d.core.float32, o3d.core.uint16, o3d.core.uint16)
        blocks = 2 * our_blocks * BLOCK_SIDE**2 // block_side**2
        self._grid = o3d.t.geometry.VoxelBlockGrid(
            ("tsdf", "weight", "color"), types, (1, 1, 3), VOXEL_SIZE_M, block_side, blocks
        )
        self._frames = cycle([self._convert_view(view) for view in views])

    def integrate_next(self) -> None:
        depth, color, intrinsics, color_intrinsics, pose = next(self._frames)
        settings = (DEPTH_UNITS_PER_M, MAX_DEPTH_M, float(TRUNCATION_VOXELS))
        blocks = self._grid.compute_unique_block_coordinates(depth, intrinsics, pose, *settings)
        self._grid.integrate(blocks, depth, color, intrinsics, color_intrinsics, pose, *settings)

    def surface_points(self) -> np.ndarray:
        return np.asarray(self._grid.extract_point_cloud(weight_threshold=0.5).point.positions.numpy())

    @staticmethod
    def _convert_view(view: DepthView) -> tuple[object, ...]:
        images = (np.round(view.depth * DEPTH_UNITS_PER_M).astype(np.uint16), view.color)
        to_halves = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])  # Open3D's pixel centers are at 0.5.
        return (
            *(o3d.t.geometry.Image(o3d.core.Tensor(np.array(image))) for image in images),
            *(o3d.core.Tensor(to_halves + pinhole) for pinhole in (view.intrinsics, view.color_intrinsics)),
            o3d.core.Tensor(np.linalg.inv(view.world_from_camera)),
        )


def fusion(data: Path, out: Path) -> Rows:
    """Fuse each scan's frames once into an empty volume, alternating between simbridge and Open3D."""
    o3d.utility.set_max_threads(torch.get_num_threads())
    yield ["Scan", "Blocks", *COMPARISON_COLUMNS]
    for name, views in read_fusion_views(data, FRAMES):
        if views[0].depth.shape == IMAGE_SHAPE and len(views) > WARM_UP:
            blocks = count_blocks(views, torch.device("cpu"))
            yield [name, f"{blocks:,}", *_time_both(views, blocks)]


def _time_both(views: list[DepthView], blocks: int) -> list[str]:
    finding = _compare_surfaces(views[:CHECKED_FRAMES], blocks)
    volume, frames = TsdfVolume(VOXEL_SIZE_M, TRUNCATION_M, capacity=blocks), iter(views)
    ours, *peers = time_alternately(
        lambda: volume.integrate(next(frames)),
        *(Open3dVolume(views, side, blocks).integrate_next for side in BLOCK_SIDES),
        rounds=len(views) - WARM_UP,
        warm_up=WARM_UP,
    )
    return format_comparison(ours, min(peers, key=lambda times: times.median), finding)


def _compare_surfaces(views: list[DepthView], blocks: int) -> str:
    """Check that the surfaces are close. They differ since only simbridge downweights voxels behind one."""
    volume, peer = TsdfVolume(VOXEL_SIZE_M, TRUNCATION_M), Open3dVolume(views, BLOCK_SIDE, blocks)
    for view in views:
        volume.integrate(view)
        peer.integrate_next()
    ours, theirs = volume.extract().vertices, peer.surface_points()
    gap = max(np.median(KDTree(a).query(b[::16])[0]) for a, b in ((ours, theirs), (theirs, ours)))
    return require_agreement(gap < VOXEL_SIZE_M / 4, f"surfaces a median {1000 * gap:.2f} mm apart")
