"""Green marks that show a camera where the goal is. They are drawn, and nothing collides with them."""

import numpy as np

from cuda_kernels.gaussians import Gaussians
from reconstruct.splats.discs import discs

GREEN = np.array([0.1, 0.9, 0.25])
POINT_COUNT = 300
GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))

# Above the fuzz of a scanned surface's own splats.
SPOT_HEIGHT = 0.004


def ball(radius: float) -> Gaussians:
    height = np.linspace(-1, 1, POINT_COUNT)
    normals = _spiral(np.sqrt(1 - height**2), height)
    colors = GREEN * (0.8 + 0.2 * height[:, None])
    return discs(radius * normals, normals, colors, 0.7 * radius * np.sqrt(4 * np.pi / POINT_COUNT))


def spot(radius: float) -> Gaussians:
    """A filled circle that lies on the surface."""
    points = _spiral(radius * np.sqrt(np.linspace(0, 1, POINT_COUNT)), np.full(POINT_COUNT, SPOT_HEIGHT))
    up, colors = np.tile([0.0, 0.0, 1.0], (POINT_COUNT, 1)), np.tile(GREEN, (POINT_COUNT, 1))
    return discs(points, up, colors, 0.7 * radius * np.sqrt(np.pi / POINT_COUNT))


def _spiral(radii: np.ndarray, heights: np.ndarray) -> np.ndarray:
    angles = GOLDEN_ANGLE * np.arange(len(radii))
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])
