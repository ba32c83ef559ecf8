"""The frames and the settings that both fusion benchmarks use."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.data_folder import real_scans
from cuda_kernels.tsdf import COLOR_CONFIDENCE, CONFIDENCE, DepthView, TsdfVolume
from reconstruct.scans.formats import read_scan

VOXEL = 0.004
TRUNCATION_VOXELS = 3
TRUNCATION = TRUNCATION_VOXELS * VOXEL
FARTHEST = 3.0  # Metres: Open3D's default.
DEPTH_UNITS = 1000.0  # To a metre.


def scans_to_fuse(data: Path, most_frames: int) -> Iterator[tuple[str, list[DepthView]]]:
    """The first colour frames of each scan with poses. Depth is in whole millimetres, and of equal weight."""
    for path in real_scans(data):
        scan, views = read_scan(path), []
        for frame in (scan[index] for index in scan.color_frames[:most_frames]):
            if frame.world_from_camera is not None:
                depth = np.round(frame.depth * (frame.depth < FARTHEST) * DEPTH_UNITS) / DEPTH_UNITS
                camera = (frame.depth_intrinsics, frame.world_from_camera)
                views.append(
                    DepthView(depth, *camera, np.ones_like(depth), frame.color, frame.color_intrinsics)
                )
        if views:
            yield path.name, views


def room_needed(views: list[DepthView], device: torch.device) -> int:
    """The number of blocks with which a volume need not grow. Both sides of a race are given that room."""
    volume = TsdfVolume(VOXEL, TRUNCATION, device)
    volume.reserve(*views)
    return volume.block_count


def voxel_bytes_moved(volume: TsdfVolume) -> int:
    """What a volume's one frame must read and write: two floats of each voxel seen, four more if painted."""
    seen, painted = (int(volume.voxels[:, plane].count_nonzero()) for plane in (CONFIDENCE, COLOR_CONFIDENCE))
    return 2 * 4 * (2 * seen + 4 * painted)
