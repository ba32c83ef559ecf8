"""Point clouds of a fixed size, from batches of depth images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simbridge.rendering.images import beside, library_of, to_numpy


def back_project(depth: Any, intrinsics: np.ndarray, base_from_camera: np.ndarray) -> Any:
    """(3, V, pixels) points from (V, H, W) depth and (V, 4, 4) poses. Those without depth are NaN."""
    xp, (count, height, width) = library_of(depth), depth.shape
    per_column, per_row, first = (base_from_camera[:, :3, :3] @ np.linalg.inv(intrinsics)).T[..., None]
    across = beside(depth, per_column * np.arange(width) + first)
    down = beside(depth, per_row * np.arange(height))
    points = across[:, :, None] + down[..., None]
    points *= xp.where(depth > 0, depth, np.nan)
    points += beside(depth, base_from_camera[:, :3, 3].T.copy())[..., None, None]
    return points.reshape(3, count, -1)


def even_selection(clouds: Sequence[Any], radius: float, size: int) -> Any:
    """(V, size, 3) float32: evenly from the points of `back_project` within `radius`; zeros where none is."""
    xp = library_of(clouds[0])
    x, y, z = points = xp.concat(list(clouds), axis=2)
    within = x * x + y * y + z * z < radius**2
    counts = to_numpy(within.sum(axis=1))
    selection = xp.zeros((len(counts), size, 3), dtype=xp.float32, device=points.device)
    if counts.any():
        (seeing,), firsts = counts.nonzero(), counts.cumsum() - counts
        ranks = np.array([firsts[v] + np.linspace(0, counts[v] - 1, size).astype(int) for v in seeing])
        chosen = xp.where(within.reshape(-1))[0][beside(points, ranks)]
        picked = xp.moveaxis(points.reshape(3, -1)[:, chosen], 0, 2)
        selection[beside(points, seeing)] = xp.asarray(picked, dtype=xp.float32)
    return selection
