"""Operations on one depth image: projection, cleaning, normals, fusion weights and reprojection."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import invert, transform_points

# Neighboring pixels lie on different surfaces if depth steps by this many pixel widths (85 degrees).
MAX_DEPTH_SLOPE = 12.0
NORMAL_WINDOW_PX = 5
MIN_INCIDENCE_COSINE = 0.1

MAX_PARALLAX_ERROR_PX = 0.75


class PosedDepth(Protocol):
    """A depth image with its intrinsics and camera pose."""

    @property
    def depth(self) -> np.ndarray: ...

    @property
    def intrinsics(self) -> np.ndarray: ...

    @property
    def world_from_camera(self) -> np.ndarray: ...


def project_normalized(points: np.ndarray, view: PosedDepth) -> tuple[np.ndarray, np.ndarray]:
    """Return world points' (N, 2) image coordinates (-0.5 to 0.5 inside the image) and their depths."""
    local = transform_points(invert(view.world_from_camera), points)
    pixels = local / np.maximum(local[:, 2:], 1e-9) @ view.intrinsics[:2].T
    return np.where(local[:, 2:] > 0, (pixels + 0.5) / view.depth.shape[::-1] - 0.5, 1.0), local[:, 2]


def measure_depth_gaps(points: np.ndarray, view: PosedDepth) -> tuple[np.ndarray, np.ndarray]:
    """Return the measured depth minus each world point's depth (NaN if unknown), and the points' depths."""
    coordinates, depths = project_normalized(points, view)
    inside = (np.abs(coordinates) < 0.5).all(axis=1)
    measured = np.zeros(len(points))
    x, y = ((coordinates[inside] + 0.5) * view.depth.shape[::-1] - 0.5).round().astype(int).T
    measured[inside] = view.depth[y, x]
    return np.where(measured > 0, measured - depths, np.nan), depths


def clean_depth(depth: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """Fill single-pixel holes in a depth image, and remove the flying pixels between two surfaces."""
    known = depth > 0
    nearest = _reduce_neighborhood(np.where(known, depth, np.float32(np.inf)), np.minimum)
    farthest = _reduce_neighborhood(depth, np.maximum)
    step = np.float32(MAX_DEPTH_SLOPE / intrinsics[0, 0]) * farthest
    neighbors = _reduce_neighborhood(known.astype(np.float32), np.add)
    small_hole = ~known & (neighbors >= 4) & (farthest - nearest < step)
    flying = (depth - nearest > step) & (farthest - depth > step)
    local_mean = _reduce_neighborhood(depth, np.add) / np.maximum(neighbors, 1)
    return np.where(small_hole, local_mean, depth * ~flying)


def estimate_depth_normals(depth: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """Return (H, W, 3) camera-facing unit normals in the camera frame. They are invalid where depth is 0."""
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
    """Return each pixel's weight in TSDF fusion: 1 for a surface seen head-on at the typical depth."""
    directions = make_pixel_rays(intrinsics, depth.shape)
    along = -np.einsum("ijk,ijk->ij", estimate_depth_normals(depth, intrinsics), directions)
    facing = along / np.sqrt(np.einsum("ijk,ijk->ij", directions, directions))
    nearness = typical_depth / np.maximum(depth, typical_depth / 2)
    return (depth > 0) * np.maximum(facing, MIN_INCIDENCE_COSINE) * nearness**2


def resample_nearest(
    image: np.ndarray, intrinsics: np.ndarray, new_intrinsics: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Resample an image to other intrinsics at the same pose, by nearest neighbor, with 0 outside it."""
    indices, inside = [], []
    for axis, size, new_size in ((1, image.shape[0], shape[0]), (0, image.shape[1], shape[1])):
        slopes = (np.arange(new_size) - new_intrinsics[axis, 2]) / new_intrinsics[axis, axis]
        index = np.floor(slopes * intrinsics[axis, axis] + intrinsics[axis, 2] + 0.5).astype(int)
        indices.append(index.clip(0, size - 1))
        inside.append(indices[-1] == index)
    return image[np.ix_(*indices)] * np.outer(*inside)


def _reduce_neighborhood(image: np.ndarray, combine: np.ufunc) -> np.ndarray:
    """Reduce each pixel's 3x3 neighborhood with `combine`."""
    padded = np.pad(image, 1, mode="edge")
    rows = combine(combine(padded[:-2], padded[1:-1]), padded[2:])
    return combine(combine(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


class ReprojectedDepth(NamedTuple):
    """A depth image resampled into a second camera, with each pixel's position in the first."""

    depth: np.ndarray  # (H, W) float32; 0 where the first camera did not see what the second does
    sources: np.ndarray  # (H, W, 2) float32: where each pixel lies in the first image

    def resample(self, image: np.ndarray) -> np.ndarray:
        """Warp another image of the first camera, such as a confidence image, into the second camera."""
        return cv2.remap(image, self.sources[..., 0], self.sources[..., 1], cv2.INTER_NEAREST)


def reproject_depth(
    depth: np.ndarray,
    intrinsics: np.ndarray,
    new_from_old: np.ndarray,
    new_intrinsics: np.ndarray,
    shape: tuple[int, ...],
) -> ReprojectedDepth:
    """Return the depth that a second camera would measure, as when a driver aligns depth to color.

    A z-buffer gives the nearest and the farthest depth around each new pixel. The pixel is projected back
    into the old image at both depths, which leaves no cracks and neither dilates nor blurs an outline.
    """
    inverse = _invert_known(depth)
    z_buffer = _render_z_buffer(depth, intrinsics, new_from_old, new_intrinsics, shape)
    radius = int(np.ceil(new_intrinsics[0, 0] / intrinsics[0, 0] / 2 + 0.01))
    window = np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
    nearest = cv2.dilate(z_buffer, window)
    farthest = np.minimum(cv2.erode(np.where(z_buffer > 0, z_buffer, np.float32(np.inf)), window), nearest)

    surface = cv2.merge([inverse, *_measure_slopes(inverse, intrinsics[0, 0])])
    projection = (intrinsics @ invert(new_from_old)[:3]).astype(np.float32)
    directions = cv2.split(cv2.transform(make_pixel_rays(new_intrinsics, shape), projection[:, :3]))
    near = _look_up_depth(surface, directions, projection[:, 3], nearest)
    far = _look_up_depth(surface, directions, projection[:, 3], farthest)
    hidden = near.depth == 0
    np.copyto(near.depth, far.depth, where=hidden)
    np.copyto(near.sources, far.sources, where=hidden[..., None])
    return near


def _invert_known(image: np.ndarray) -> np.ndarray:
    return np.divide(1, image, out=np.zeros(image.shape, np.float32), where=image > 0)


def _render_z_buffer(
    depth: np.ndarray,
    intrinsics: np.ndarray,
    new_from_old: np.ndarray,
    new_intrinsics: np.ndarray,
    shape: tuple[int, ...],
) -> np.ndarray:
    """Return the inverse depth of the nearest point that lands on each new pixel, or 0."""
    points = make_pixel_rays(intrinsics, depth.shape) * depth[..., None].astype(np.float32)
    x, y, z = cv2.split(cv2.transform(points, new_intrinsics @ new_from_old[:3]))
    inverse = _invert_known(np.where((depth > 0) & (z > 1e-3), z, 0))
    u, v = np.rint(x * inverse), np.rint(y * inverse)
    inside = (inverse > 0) & (u >= 0) & (u < shape[1]) & (v >= 0) & (v < shape[0])
    z_buffer = np.zeros(shape[0] * shape[1], np.float32)
    np.maximum.at(z_buffer, v[inside].astype(np.intp) * shape[1] + u[inside].astype(np.intp), inverse[inside])
    return z_buffer.reshape(shape[:2])


def _measure_slopes(inverse: np.ndarray, focal_length: float) -> list[np.ndarray]:
    """Return the x and y gradients of inverse depth, with 0 at depth discontinuities and beside holes."""
    slopes = (cv2.Sobel(inverse, -1, *order, ksize=1, scale=0.5) for order in ((1, 0), (0, 1)))
    limit = np.float32(MAX_DEPTH_SLOPE / 2 / focal_length) * inverse
    return [slope * (np.abs(slope) < limit) for slope in slopes]


def _look_up_depth(
    surface: np.ndarray, directions: Sequence[np.ndarray], origin: np.ndarray, guess: np.ndarray
) -> ReprojectedDepth:
    """Project each new pixel at inverse depth `guess` into the old camera, and return the depth there.

    `directions` and `origin` are the new camera's rays and center in the old camera's homogeneous pixels.
    """
    x, y, z = (direction + offset * guess for direction, offset in zip(directions, origin, strict=True))
    scale = _invert_known(z)
    u, v = x * scale, y * scale
    columns, rows = np.rint(u), np.rint(v)
    value, across, down = cv2.split(cv2.remap(surface, columns, rows, cv2.INTER_NEAREST))
    measured = _invert_known(value + across * (u - columns) + down * (v - rows))
    depth = (measured - origin[2]) * _invert_known(directions[2])
    # If the measured depth leads to another pixel, the ray passes in front of or behind that surface.
    parallax = np.abs(origin[0] - origin[2] * u) + np.abs(origin[1] - origin[2] * v)
    on_ray = np.abs(_invert_known(depth) - guess) * parallax < MAX_PARALLAX_ERROR_PX
    known = on_ray & (guess > 0) & (measured > 0) & (depth > 0) & (scale > 0)
    return ReprojectedDepth(depth * known, cv2.merge([u, v]))
