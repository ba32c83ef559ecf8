"""Flat, round Gaussians that lie on a surface."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from cuda_kernels.gaussians import SH_DC, Gaussians

# A disc's thickness as a share of its radius.
DISC_THICKNESS_RATIO = 0.1


def make_disc_splats(
    points: np.ndarray, normals: np.ndarray, colors: np.ndarray, sigma: ArrayLike, opacity: float = 0.95
) -> Gaussians:
    """Discs at (N, 3) `points`, facing unit `normals`, with `colors` in [0, 1].

    `sigma`, one value or N, is the standard deviation in the plane. About 0.7 of the distance between
    neighbouring points closes a surface.
    """
    upward = np.where(normals[:, 2:] < 0, -normals, normals)  # A disc has no front, and -z is singular below.
    wxyz = np.stack([1 + upward[:, 2], -upward[:, 1], upward[:, 0], np.zeros(len(points))], axis=1)
    columns = (
        points,
        np.log(np.broadcast_to(sigma, len(points))[:, None] * np.array([1.0, 1.0, DISC_THICKNESS_RATIO])),
        wxyz / np.linalg.norm(wxyz, axis=1, keepdims=True),
        np.full(len(points), np.log(opacity / (1 - opacity))),
        (colors - 0.5) / SH_DC,
        np.zeros((len(points), 0, 3)),
    )
    return Gaussians(*(torch.tensor(np.ascontiguousarray(column, dtype=np.float32)) for column in columns))
