"""Project world points to the pixels of a posed image."""

import numpy as np

from reconstruct.scans.depth import PosedDepth


def project_to_pixels(
    points: np.ndarray, view: PosedDepth
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each point's column, row and depth, and whether it is in the image.

    Columns and rows are clipped to the image, so they can always be used as indices.
    """
    matrix = view.intrinsics @ view.world_from_camera[:3, :3].T
    x, y, depths = (matrix @ (points - view.world_from_camera[:3, 3]).T).astype(np.float32)
    scale = 1 / np.maximum(depths, 1e-6)
    x, y = np.rint(x * scale), np.rint(y * scale)
    height, width = view.depth.shape
    inside = (depths > 0) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return x.clip(0, width - 1).astype(np.intp), y.clip(0, height - 1).astype(np.intp), depths, inside
