"""The frames and the settings that both fusion benchmarks use."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.data_folder import list_real_scans
from cuda_kernels.tsdf import COLOR_CONFIDENCE, CONFIDENCE, DepthView, TsdfVolume
from reconstruct.scans.formats import read_scan

VOXEL_SIZE_M = 0.004
TRUNCATION_VOXELS = 3
TRUNCATION_M = TRUNCATION_VOXELS * VOXEL_SIZE_M
MAX_DEPTH_M = 3.0  # Open3D's default.
DEPTH_UNITS_PER_M = 1000.0


def read_fusion_views(data: Path, max_frames: int) -> Iterator[tuple[str, list[DepthView]]]:
    """Yield the first posed color frames of each scan, with depth in whole millimeters and equal weights."""
    for path in list_real_scans(data):
        scan, views = read_scan(path), []
        for frame in (scan[index] for index in scan.color_frames[:max_frames]):
            if frame.world_from_camera is not None:
                depth = (
                    np.round(frame.depth * (frame.depth < MAX_DEPTH_M) * DEPTH_UNITS_PER_M)
                    / DEPTH_UNITS_PER_M
                )
                camera = (frame.depth_intrinsics, frame.world_from_camera)
                views.append(
                    DepthView(depth, *camera, np.ones_like(depth), frame.color, frame.color_intrinsics)
                )
        if views:
            yield path.name, views


def count_blocks(views: list[DepthView], device: torch.device) -> int:
    """Count the blocks that the views need. Both volumes of a comparison start with this capacity."""
    volume = TsdfVolume(VOXEL_SIZE_M, TRUNCATION_M, device)
    volume.reserve(*views)
    return volume.block_count


def count_voxel_bytes(volume: TsdfVolume) -> int:
    """Count the bytes that fusing the volume's only frame reads and writes.

    Each observed voxel has two floats, and each colored voxel has four more.
    """
    seen, painted = (int(volume.voxels[:, plane].count_nonzero()) for plane in (CONFIDENCE, COLOR_CONFIDENCE))
    return 2 * 4 * (2 * seen + 4 * painted)
