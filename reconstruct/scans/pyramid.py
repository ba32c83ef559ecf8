"""Downsampled RGB-D frames, and measures of how well two of them agree under a relative pose."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.core.pinhole import make_pixel_rays, scale_camera
from reconstruct.scans.depth import MAX_DEPTH_SLOPE, NORMAL_WINDOW_PX, estimate_depth_normals
from reconstruct.scans.scan import Frame

MIN_KNOWN_PIXEL_SHARE = 0.45  # A downsampled pixel has depth if this share of its source pixels do.

BLACK_LEVEL = 12.0  # Added to brightness (of 255) so that the logarithm does not amplify dark noise.
SHADE_BLUR_PX = 0.8
MIN_EDGE_DEPTH_STEP = 0.025  # The relative difference from the local mean depth that marks an edge.
NORMAL_BINS = 4  # Normals are binned in a square grid with twice this many cells per side.

# A point whose error equals the tolerance counts half.
DEPTH_TOLERANCE = 0.02  # The depth error, as a share of depth.
SHADE_TOLERANCE = 0.15  # The error in log brightness.
MAX_EXPOSURE_STEP = 0.7
OCCLUDED_TOLERANCES = 2.0  # A point this many tolerances behind the target's surface is occluded.
PRIOR_POINTS = 10
FULL_OVERLAP = 0.3  # Below this overlap, a score is reduced in proportion.

SURFACE_TOLERANCE = 0.005  # The distance from a surface, as a share of depth, that counts half.
OCCLUDED_DEPTH_SHARE = 0.1  # A point this share of the depth behind a surface is hidden by it.
MIN_SHARED_POINTS = 100
RIG_DEPTH_TOLERANCE = 0.04  # The depth error, as a share of depth, allowed for two cameras' biases.
MIN_VISIBLE_OVERLAP = 0.1  # With a smaller share of the points in both views, a score is cut in proportion.


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """A small copy of a frame, with its color resampled onto the depth image's pixels."""

    depth: np.ndarray  # (H, W) float32; 0 where unknown
    rgba: np.ndarray  # (H, W, 4) uint8; alpha is 255 where there is color
    intrinsics: np.ndarray

    def downsample(self, longest_side: float) -> "Thumbnail":
        if longest_side >= max(self.depth.shape):
            return self
        depth, intrinsics = _downsample_depth(self.depth, self.intrinsics, longest_side)
        rgba = cv2.resize(self.rgba, depth.shape[::-1], interpolation=cv2.INTER_AREA)
        return Thumbnail(depth, rgba, intrinsics)


def make_frame_thumbnail(frame: Frame, longest_side: int) -> Thumbnail:
    images = (frame.depth, frame.depth_intrinsics, frame.color, frame.color_intrinsics)
    return make_thumbnail(*images, longest_side)


def make_thumbnail(
    depth: np.ndarray,
    intrinsics: np.ndarray,
    color: np.ndarray | None,
    color_intrinsics: np.ndarray | None,
    longest_side: int,
) -> Thumbnail:
    """Downsample depth to at most `longest_side` pixels, and resample the color image to match it."""
    if color_intrinsics is None:
        color_intrinsics = intrinsics
    depth, intrinsics = _downsample_depth(depth.astype(np.float32, copy=False), intrinsics, longest_side)
    if color is None:
        return Thumbnail(depth, np.zeros((*depth.shape, 4), np.uint8), intrinsics)
    scale = min(intrinsics[0, 0] / color_intrinsics[0, 0], 1)
    shape, small_intrinsics = scale_camera(color.shape, color_intrinsics, scale)
    rgba = cv2.cvtColor(cv2.resize(color, shape[::-1], interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2RGBA)
    depth_from_color = (intrinsics @ np.linalg.inv(small_intrinsics))[:2]
    return Thumbnail(depth, cv2.warpAffine(rgba, depth_from_color, depth.shape[::-1]), intrinsics)


def _downsample_depth(
    depth: np.ndarray, intrinsics: np.ndarray, side: float
) -> tuple[np.ndarray, np.ndarray]:
    """Downsample by averaging inverse depth, which keeps planes flat. Pixels that span an edge become 0."""
    if side >= max(depth.shape):
        return depth, intrinsics
    shape, intrinsics = scale_camera(depth.shape, intrinsics, side / max(depth.shape))
    known = (depth > 0).astype(np.float32)
    inverse = known / np.maximum(depth, np.float32(1e-9))
    share, total, squares = (
        cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA) for image in (known, inverse, inverse**2)
    )
    max_spread = np.float32(MAX_DEPTH_SLOPE / 4 / intrinsics[0, 0])
    is_valid = (share > MIN_KNOWN_PIXEL_SHARE) & (squares * share < total**2 * (1 + max_spread**2))
    return is_valid * share / np.maximum(total, np.float32(1e-20)), intrinsics


class PyramidLevel:
    """One level of a frame's image pyramid, with normals, shading and a sample of points for alignment.

    A bare table matches itself under many wrong poses, so the sample favors rare normals (normal-space
    sampling) and strong brightness gradients.
    """

    def __init__(self, thumbnail: Thumbnail, samples: int) -> None:
        self.thumbnail, depth = thumbnail, thumbnail.depth
        self.pinhole = thumbnail.intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]].astype(np.float32)
        points = make_pixel_rays(thumbnail.intrinsics, depth.shape) * depth[..., None]
        normals = estimate_depth_normals(depth, thumbnail.intrinsics)
        self.smooth, in_front = _classify_depth_pixels(depth)
        offsets = np.einsum("ijk,ijk->ij", points, normals)
        self.planes = np.dstack([normals, offsets]).reshape(-1, 4)  # n and d of the plane n.x = d
        self.shading = compute_shading(thumbnail.rgba)
        rows = _sample_pixels(self.smooth | in_front, normals, self.shading, samples)
        self.points = np.ascontiguousarray(points.reshape(-1, 3)[rows].T)  # (3, N)
        self.is_off_plane = _flag_off_dominant_plane(self.points, self.planes[rows])
        self.shades, self.colors = self.shading.reshape(-1, 3)[rows, 0], thumbnail.rgba.reshape(-1, 4)[rows]

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Project (..., 3, N) points. Return u, v, the nearest pixel's index, and its depth (0 outside)."""
        (fx, fy, cx, cy), (height, width) = self.pinhole, self.thumbnail.depth.shape
        x, y, z = points[..., 0, :], points[..., 1, :], points[..., 2, :]
        nearness = 1 / np.maximum(z, np.float32(1e-9))
        u, v = (fx * x * nearness + cx).clip(-1, width), (fy * y * nearness + cy).clip(-1, height)
        inside = (z > 0) & (u > -0.5) & (u < width - 0.51) & (v > -0.5) & (v < height - 0.51)
        pixels = ((v + 0.5).astype(np.intp) * width + (u + 0.5).astype(np.intp)) * inside
        return u, v, pixels, self.thumbnail.depth.take(pixels) * inside


class Agreement(NamedTuple):
    """How well two frames match. All fields but `overlap` are shares of the overlapping points."""

    overlap: np.ndarray  # The share of all points that project onto known depth.
    in_depth: np.ndarray
    in_both: np.ndarray  # The share that agrees in depth, and in brightness where both frames have color.
    off_plane: np.ndarray  # The share that agrees in depth, counting only points off the dominant plane.
    in_free_space: np.ndarray  # The share that lies in space that the target saw to be empty.

    @property
    def score(self) -> np.ndarray:
        return self.in_both * np.minimum(self.overlap / FULL_OVERLAP, 1)


def transform_level_points(level: PyramidLevel, target_from_source: np.ndarray) -> np.ndarray:
    """Transform a level's sampled points by (..., 4, 4) matrices, and return them as (..., 3, N)."""
    matrices = target_from_source.astype(np.float32)
    return matrices[..., :3, :3] @ level.points + matrices[..., :3, 3:]


def measure_agreement(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> Agreement:
    """Return how well the source's points match the target frame under each of (..., 4, 4) transforms."""
    points = transform_level_points(source, target_from_source)
    _, _, pixels, depth = target.project(points)
    overlaps = depth > 0
    behind = (points[..., 2, :] / np.where(overlaps, depth, np.inf) - 1).clip(-1, 1) / DEPTH_TOLERANCE
    near = overlaps / (1 + behind**4)
    brighter = target.shading.reshape(-1, 3)[pixels, 0] - source.shades
    shaded = np.isfinite(brighter)
    brighter, weights = np.where(shaded, brighter, 0), near * shaded
    exposure = (weights * brighter).sum(-1, keepdims=True) / (weights.sum(-1, keepdims=True) + 1e-6)
    shade_error = shaded * (brighter - exposure.clip(-MAX_EXPOSURE_STEP, MAX_EXPOSURE_STEP)) / SHADE_TOLERANCE
    count = overlaps.sum(-1)
    in_depth, in_both, in_free_space = (
        part.sum(-1) / np.maximum(count, 1)
        for part in (near, near / (1 + shade_error**2), overlaps & (behind < -2))
    )
    # Occluded points are ignored. With few points left, the result tends to `in_depth`.
    visible = source.is_off_plane & overlaps & (behind < OCCLUDED_TOLERANCES)
    off_plane = ((near * visible).sum(-1) + PRIOR_POINTS * in_depth) / (visible.sum(-1) + PRIOR_POINTS)
    return Agreement(count / max(source.points.shape[1], 1), in_depth, in_both, off_plane, in_free_space)


def measure_mutual_agreement(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> Agreement:
    """Average the agreement from source to target and from target to source."""
    forward = measure_agreement(source, target, target_from_source)
    backward = measure_agreement(target, source, np.linalg.inv(target_from_source))
    return Agreement(*((a + b) / 2 for a, b in zip(forward, backward, strict=True)))


def measure_visible_agreement(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> np.ndarray:
    """Score the depth agreement of two distant cameras from 0 to 1, under each of (..., 4, 4) transforms.

    The score is the fraction of points that agree in depth, among those not hidden from the other camera.
    """
    near, visible = np.zeros((2, *target_from_source.shape[:-2]))
    for moving, fixed, matrices in _list_both_directions(source, target, target_from_source):
        points = transform_level_points(moving, matrices)
        depth = fixed.project(points)[3]
        error = points[..., 2, :] / np.where(depth > 0, depth, np.inf) - 1
        behind = error.clip(-1, 1) / RIG_DEPTH_TOLERANCE
        near += ((depth > 0) / (1 + behind**4)).sum(-1)
        visible += ((depth > 0) & (behind < OCCLUDED_TOLERANCES)).sum(-1)
    min_points = MIN_VISIBLE_OVERLAP * (source.points.shape[1] + target.points.shape[1])
    return np.minimum(near / np.maximum(visible, min_points + 1), 1)


def measure_depth_disagreement(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> float:
    """Return a robust mean of the point-to-plane distances between two frames, from 0 to 1.

    It is taken in both directions, and color plays no part. It is NaN if the frames hardly overlap.
    """
    costs = []
    for moving, fixed, pose in _list_both_directions(source, target, target_from_source):
        points = transform_level_points(moving, pose)
        _, _, pixels, depth = fixed.project(points)
        rows = (depth > 0) & fixed.smooth.take(pixels) & (points[2] < (1 + OCCLUDED_DEPTH_SHARE) * depth)
        planes = fixed.planes[pixels[rows]]
        distances = (np.einsum("ni,in->n", planes[:, :3], points[:, rows]) - planes[:, 3]) / points[2, rows]
        costs.append(distances**2 / (distances**2 + SURFACE_TOLERANCE**2))
    together = np.concatenate(costs)
    return float(together.mean()) if len(together) >= MIN_SHARED_POINTS else np.nan


def _list_both_directions(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> list[tuple[PyramidLevel, PyramidLevel, np.ndarray]]:
    return [(source, target, target_from_source), (target, source, np.linalg.inv(target_from_source))]


def _classify_depth_pixels(depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the pixels that have a reliable normal, and of those on the near side of an edge."""
    known, window = (depth > 0).astype(np.float32), (NORMAL_WINDOW_PX, NORMAL_WINDOW_PX)
    share, total = cv2.blur(known, window), cv2.blur(known / np.maximum(depth, np.float32(1e-9)), window)
    behind = total * depth - share
    return (share > 0.5) & (np.abs(behind) < MIN_EDGE_DEPTH_STEP * share), (depth > 0) & (behind <= 0)


def _flag_off_dominant_plane(points: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Flag the points that are off the dominant plane: the sampled tangent plane with the most inliers."""
    tried = planes[:: len(planes) // 24 + 1]
    off = np.abs(tried[:, :3] @ points - tried[:, 3:]) > DEPTH_TOLERANCE * points[2]
    return off[off.sum(axis=1).argmin()] if len(tried) else np.zeros(0, bool)


def compute_shading(rgba: np.ndarray) -> np.ndarray:
    """Return (H, W, 3) log brightness and its x and y gradients, with NaN where there is no color."""
    gray = cv2.cvtColor(rgba, cv2.COLOR_RGBA2GRAY).astype(np.float32)
    gray[rgba[..., 3] < 250] = np.nan
    shade = np.log(cv2.GaussianBlur(gray, (5, 5), SHADE_BLUR_PX) + np.float32(BLACK_LEVEL))
    gradients = (cv2.Sobel(shade, -1, *order, ksize=1, scale=0.5) for order in ((1, 0), (0, 1)))
    return cv2.merge([shade, *gradients])


def _sample_pixels(usable: np.ndarray, normals: np.ndarray, shading: np.ndarray, count: int) -> np.ndarray:
    rows = np.flatnonzero(usable)
    if len(rows) <= count:
        return rows
    bins = (normals.reshape(-1, 3)[rows, :2] * (NORMAL_BINS - 0.01) + NORMAL_BINS).astype(np.intp)
    cells = bins @ (1, 2 * NORMAL_BINS)
    slopes = np.nan_to_num(np.hypot(*shading.reshape(-1, 3)[rows, 1:].T))
    weights = (np.bincount(cells)[cells] ** -0.5, slopes)
    totals = np.cumsum(sum(np.minimum(weight / (weight.mean() + 1e-9), 6) for weight in weights) + 0.2)
    # Stratified sampling with jitter avoids a regular pattern.
    draws = (np.arange(count) + np.random.default_rng(0).random(count)) * (totals[-1] / count)
    return rows[np.unique(np.searchsorted(totals, draws).clip(max=len(rows) - 1))]
