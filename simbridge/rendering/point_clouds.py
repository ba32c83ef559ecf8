"""Point clouds of a fixed size, from batches of depth images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simbridge.rendering.images import as_array_like, get_array_module, to_numpy


def back_project_batch(depth: Any, intrinsics: np.ndarray, base_from_camera: np.ndarray) -> Any:
    """(3, V, pixels) points from (V, H, W) depth and (V, 4, 4) poses. Those without depth are NaN."""
    xp, (count, height, width) = get_array_module(depth), depth.shape
    per_column, per_row, first = (base_from_camera[:, :3, :3] @ np.linalg.inv(intrinsics)).T[..., None]
    across = as_array_like(depth, per_column * np.arange(width) + first)
    down = as_array_like(depth, per_row * np.arange(height))
    points = across[:, :, None] + down[..., None]
    points *= xp.where(depth > 0, depth, np.nan)
    points += as_array_like(depth, base_from_camera[:, :3, 3].T.copy())[..., None, None]
    return points.reshape(3, count, -1)


def subsample_points(clouds: Sequence[Any], radius: float, size: int) -> Any:
    """(V, size, 3) float32: evenly from the points of `back_project_batch` within `radius`; zeros where none is."""
    xp = get_array_module(clouds[0])
    x, y, z = points = xp.concat(list(clouds), axis=2)
    within = x * x + y * y + z * z < radius**2
    counts = to_numpy(within.sum(axis=1))
    selection = xp.zeros((len(counts), size, 3), dtype=xp.float32, device=points.device)
    if counts.any():
        (seeing,), firsts = counts.nonzero(), counts.cumsum() - counts
        ranks = np.array([firsts[v] + np.linspace(0, counts[v] - 1, size).astype(int) for v in seeing])
        chosen = xp.where(within.reshape(-1))[0][as_array_like(points, ranks)]
        picked = xp.moveaxis(points.reshape(3, -1)[:, chosen], 0, 2)
        selection[as_array_like(points, seeing)] = xp.asarray(picked, dtype=xp.float32)
    return selection
