"""What follows from one depth image: points, normals, and which pixels to believe."""

from typing import Protocol

import cv2
import numpy as np

from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert, transform_points

# Neighbouring pixels are on different surfaces where depth steps by this many pixel widths (85 degrees).
MAX_DEPTH_SLOPE = 12.0
NORMAL_WINDOW_PX = 5
MIN_INCIDENCE_COSINE = 0.1


class PosedDepth(Protocol):
    @property
    def depth(self) -> np.ndarray: ...

    @property
    def intrinsics(self) -> np.ndarray: ...

    @property
    def world_from_camera(self) -> np.ndarray: ...


def project_normalized(points: np.ndarray, view: PosedDepth) -> tuple[np.ndarray, np.ndarray]:
    """Where world points fall in a view's depth image, from -0.5 to 0.5 inside it, and their depths."""
    local = transform_points(invert(view.world_from_camera), points)
    pixels = local / np.maximum(local[:, 2:], 1e-9) @ view.intrinsics[:2].T
    return np.where(local[:, 2:] > 0, (pixels + 0.5) / view.depth.shape[::-1] - 0.5, 1.0), local[:, 2]


def measure_depth_gaps(points: np.ndarray, view: PosedDepth) -> tuple[np.ndarray, np.ndarray]:
    """How far behind each world point the view measured a surface, or NaN; and the points' depths."""
    places, depths = project_normalized(points, view)
    inside, measured = (np.abs(places) < 0.5).all(axis=1), np.zeros(len(points))
    x, y = ((places[inside] + 0.5) * view.depth.shape[::-1] - 0.5).round().astype(int).T
    measured[inside] = view.depth[y, x]
    return np.where(measured > 0, measured - depths, np.nan), depths


def clean_depth(depth: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """Depth with its pinholes filled, and without the pixels that fly between two surfaces."""
    known = depth > 0
    nearest = _reduce_neighborhood(np.where(known, depth, np.float32(np.inf)), np.minimum)
    farthest = _reduce_neighborhood(depth, np.maximum)
    step = np.float32(MAX_DEPTH_SLOPE / intrinsics[0, 0]) * farthest
    neighbours = _reduce_neighborhood(known.astype(np.float32), np.add)
    pinhole = ~known & (neighbours >= 4) & (farthest - nearest < step)
    flying = (depth - nearest > step) & (farthest - depth > step)
    return np.where(pinhole, _reduce_neighborhood(depth, np.add) / np.maximum(neighbours, 1), depth * ~flying)


def estimate_depth_normals(depth: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """(H, W, 3) unit normals in the camera's frame, facing it. They mean nothing where depth is unknown."""
    known = (depth > 0).astype(np.float32)
    total, count = (
        cv2.blur(image, (NORMAL_WINDOW_PX, NORMAL_WINDOW_PX), borderType=cv2.BORDER_REFLECT)
        for image in (known / np.maximum(depth, 1e-6), known)
    )
    inverse = total / np.maximum(count, 1e-3)  # On a plane, inverse depth is linear in the pixel.
    down, across = np.gradient(inverse) if min(depth.shape) > 1 else (0 * inverse, 0 * inverse)
    x, y = across * np.float32(intrinsics[0, 0]), down * np.float32(intrinsics[1, 1])
    directions = make_pixel_rays(intrinsics, depth.shape)
    z = inverse - x * directions[..., 0] - y * directions[..., 1]
    return np.stack([x, y, z], axis=-1) / -np.sqrt(x * x + y * y + z * z + 1e-12)[..., None]


def compute_fusion_weights(depth: np.ndarray, intrinsics: np.ndarray, typical_depth: float) -> np.ndarray:
    """Each pixel's weight in fusion: 1 for a surface seen head-on at the typical depth."""
    directions = make_pixel_rays(intrinsics, depth.shape)
    along = -np.einsum("ijk,ijk->ij", estimate_depth_normals(depth, intrinsics), directions)
    facing = along / np.sqrt(np.einsum("ijk,ijk->ij", directions, directions))
    nearness = typical_depth / np.maximum(depth, typical_depth / 2)
    return (depth > 0) * np.maximum(facing, MIN_INCIDENCE_COSINE) * nearness**2


def resample_nearest(
    image: np.ndarray, intrinsics: np.ndarray, new_intrinsics: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """The nearest pixels of `image` for another pinhole at the same place, and 0 beyond its edge."""
    indices, inside = [], []
    for axis, size, new_size in ((1, image.shape[0], shape[0]), (0, image.shape[1], shape[1])):
        slopes = (np.arange(new_size) - new_intrinsics[axis, 2]) / new_intrinsics[axis, axis]
        index = np.floor(slopes * intrinsics[axis, axis] + intrinsics[axis, 2] + 0.5).astype(int)
        indices.append(index.clip(0, size - 1))
        inside.append(indices[-1] == index)
    return image[np.ix_(*indices)] * np.outer(*inside)


def _reduce_neighborhood(image: np.ndarray, combine: np.ufunc) -> np.ndarray:
    """`combine` over each pixel's 3x3 neighbourhood."""
    padded = np.pad(image, 1, mode="edge")
    rows = combine(combine(padded[:-2], padded[1:-1]), padded[2:])
    return combine(combine(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])
