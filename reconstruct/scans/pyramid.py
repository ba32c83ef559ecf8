"""Carry one frame's points into another, and tell how well they agree with what that one saw."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.core.pinhole import make_pixel_rays, scale_camera
from reconstruct.scans.depth import MAX_DEPTH_SLOPE, NORMAL_WINDOW_PX, estimate_depth_normals
from reconstruct.scans.scan import Frame

MIN_KNOWN_PIXEL_SHARE = 0.45  # Of the pixels that are merged into one.


@dataclass(frozen=True, eq=False)
class Thumbnail:
    depth: np.ndarray  # (H, W) float32; 0 where unknown
    rgba: np.ndarray  # (H, W, 4) uint8; alpha is 255 where there is colour
    intrinsics: np.ndarray

    def downsample(self, longest_side: float) -> "Thumbnail":
        if longest_side >= max(self.depth.shape):
            return self
        depth, intrinsics = _downsample_depth(self.depth, self.intrinsics, longest_side)
        return Thumbnail(
            depth, cv2.resize(self.rgba, depth.shape[::-1], interpolation=cv2.INTER_AREA), intrinsics
        )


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
    """It is never larger than the depth image."""
    if color_intrinsics is None:
        color_intrinsics = intrinsics
    depth, intrinsics = _downsample_depth(depth.astype(np.float32, copy=False), intrinsics, longest_side)
    if color is None:
        return Thumbnail(depth, np.zeros((*depth.shape, 4), np.uint8), intrinsics)
    shape, own = scale_camera(
        color.shape, color_intrinsics, min(intrinsics[0, 0] / color_intrinsics[0, 0], 1)
    )
    rgba = cv2.cvtColor(cv2.resize(color, shape[::-1], interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2RGBA)
    return Thumbnail(
        depth, cv2.warpAffine(rgba, (intrinsics @ np.linalg.inv(own))[:2], depth.shape[::-1]), intrinsics
    )


def _downsample_depth(
    depth: np.ndarray, intrinsics: np.ndarray, side: float
) -> tuple[np.ndarray, np.ndarray]:
    """Inverse depth is averaged, which keeps planes flat. A pixel that would span an edge is unknown."""
    if side >= max(depth.shape):
        return depth, intrinsics
    shape, intrinsics = scale_camera(depth.shape, intrinsics, side / max(depth.shape))
    known = (depth > 0).astype(np.float32)
    inverse = known / np.maximum(depth, np.float32(1e-9))
    share, total, squares = (
        cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA) for image in (known, inverse, inverse**2)
    )
    most_spread = np.float32(MAX_DEPTH_SLOPE / 4 / intrinsics[0, 0])
    kept = (share > MIN_KNOWN_PIXEL_SHARE) & (squares * share < total**2 * (1 + most_spread**2))
    return kept * share / np.maximum(total, np.float32(1e-20)), intrinsics


BLACK_LEVEL = 12.0  # Out of 255. It keeps the noise of dark pixels from swelling in the logarithm.
SHADE_BLUR_PX = 0.8  # Pixels.
MIN_EDGE_DEPTH_STEP = (
    0.025  # A pixel is at an edge if its depth differs by this share from the mean around it.
)
NORMAL_BINS = 4  # Normals are counted in a grid of twice this many cells a side.

# A point that is off by this much counts half.
DEPTH_TOLERANCE = 0.02  # As a share of depth.
SHADE_TOLERANCE = 0.15  # In the logarithm of brightness.
MAX_EXPOSURE_STEP = 0.7
OCCLUDED_TOLERANCES = 2.0  # Tolerances behind the target's surface.
PRIOR_POINTS = 10
FULL_OVERLAP = 0.3  # With less, a score is cut in proportion.

SURFACE_TOLERANCE = 0.005  # The distance from a surface, as a share of depth, that counts half.
OCCLUDED_DEPTH_SHARE = 0.1  # A point this share of the depth behind a surface is hidden by it.
MIN_SHARED_POINTS = 100
RIG_DEPTH_TOLERANCE = 0.04  # As a share of depth. It allows for two cameras' biases.
MIN_VISIBLE_OVERLAP = 0.1  # With a smaller share of the points in both views, a score is cut in proportion.


class PyramidLevel:
    """A glance's surface and brightness, and a sample of its points that favours those which fix a pose.

    A bare table meets itself under many wrong poses, so rare normals and sharp shading are drawn more often.
    """

    def __init__(self, glance: Thumbnail, samples: int) -> None:
        self.thumbnail, depth = glance, glance.depth
        self.pinhole = glance.intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]].astype(np.float32)
        points = make_pixel_rays(glance.intrinsics, depth.shape) * depth[..., None]
        facing = estimate_depth_normals(depth, glance.intrinsics)
        self.smooth, in_front = _classify_depth_pixels(depth)
        offsets = np.einsum("ijk,ijk->ij", points, facing)
        self.planes = np.dstack([facing, offsets]).reshape(-1, 4)  # n and d of the plane n.x = d
        self.shading = compute_shading(glance.rgba)
        rows = _sample_pixels(self.smooth | in_front, facing, self.shading, samples)
        self.points = np.ascontiguousarray(points.reshape(-1, 3)[rows].T)  # (3, N)
        self.is_off_plane = _flag_off_dominant_plane(self.points, self.planes[rows])
        self.shades, self.colors = self.shading.reshape(-1, 3)[rows, 0], glance.rgba.reshape(-1, 4)[rows]

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For (..., 3, N) points: u, v, the nearest pixel's index, and its depth (0 off the image)."""
        (fx, fy, cx, cy), (height, width) = self.pinhole, self.thumbnail.depth.shape
        x, y, z = points[..., 0, :], points[..., 1, :], points[..., 2, :]
        nearness = 1 / np.maximum(z, np.float32(1e-9))
        u, v = (fx * x * nearness + cx).clip(-1, width), (fy * y * nearness + cy).clip(-1, height)
        inside = (z > 0) & (u > -0.5) & (u < width - 0.51) & (v > -0.5) & (v < height - 0.51)
        pixels = ((v + 0.5).astype(np.intp) * width + (u + 0.5).astype(np.intp)) * inside
        return u, v, pixels, self.thumbnail.depth.take(pixels) * inside


class Agreement(NamedTuple):
    """Shares from 0 to 1. All but the first are of the points that land on known depth."""

    overlap: np.ndarray  # Of all the points.
    in_depth: np.ndarray
    in_both: np.ndarray  # In depth, and in brightness where both frames have colour.
    off_plane: np.ndarray  # In depth, among those that are not on the main plane.
    in_free_space: np.ndarray  # Where the target saw through.

    @property
    def score(self) -> np.ndarray:
        return self.in_both * np.minimum(self.overlap / FULL_OVERLAP, 1)


def transform_level_points(layer: PyramidLevel, target_from_source: np.ndarray) -> np.ndarray:
    """A layer's points as (..., 3, N), under (..., 4, 4) matrices."""
    matrices = target_from_source.astype(np.float32)
    return matrices[..., :3, :3] @ layer.points + matrices[..., :3, 3:]


def measure_agreement(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> Agreement:
    """For each of (..., 4, 4) matrices, which need not be rigid."""
    points = transform_level_points(source, target_from_source)
    _, _, pixels, depth = target.project(points)
    landed = depth > 0
    behind = (points[..., 2, :] / np.where(landed, depth, np.inf) - 1).clip(-1, 1) / DEPTH_TOLERANCE
    near = landed / (1 + behind**4)
    brighter = target.shading.reshape(-1, 3)[pixels, 0] - source.shades
    shaded = np.isfinite(brighter)
    brighter, weights = np.where(shaded, brighter, 0), near * shaded
    exposure = (weights * brighter).sum(-1, keepdims=True) / (weights.sum(-1, keepdims=True) + 1e-6)
    unlike = shaded * (brighter - exposure.clip(-MAX_EXPOSURE_STEP, MAX_EXPOSURE_STEP)) / SHADE_TOLERANCE
    count = landed.sum(-1)
    in_depth, in_both, in_the_air = (
        part.sum(-1) / np.maximum(count, 1) for part in (near, near / (1 + unlike**2), landed & (behind < -2))
    )
    # What is hidden in the target says nothing. With few points left, this tends to `in_depth`.
    judged = source.is_off_plane & landed & (behind < OCCLUDED_TOLERANCES)
    in_relief = ((near * judged).sum(-1) + PRIOR_POINTS * in_depth) / (judged.sum(-1) + PRIOR_POINTS)
    return Agreement(count / max(source.points.shape[1], 1), in_depth, in_both, in_relief, in_the_air)


def measure_mutual_agreement(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> Agreement:
    """The mean of both directions."""
    there = measure_agreement(source, target, target_from_source)
    back = measure_agreement(target, source, np.linalg.inv(target_from_source))
    return Agreement(*((a + b) / 2 for a, b in zip(there, back, strict=True)))


def measure_visible_agreement(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
) -> np.ndarray:
    """Return a score from 0 to 1 for cameras far apart, under each of (..., 4, 4) matrices.

    It is the share of points that agree in depth, among those that are not hidden from the other camera.
    """
    near, judged = np.zeros((2, *target_from_source.shape[:-2]))
    for moving, fixed, matrices in _list_both_directions(source, target, target_from_source):
        points = transform_level_points(moving, matrices)
        depth = fixed.project(points)[3]
        behind = (points[..., 2, :] / np.where(depth > 0, depth, np.inf) - 1).clip(
            -1, 1
        ) / RIG_DEPTH_TOLERANCE
        near += ((depth > 0) / (1 + behind**4)).sum(-1)
        judged += ((depth > 0) & (behind < OCCLUDED_TOLERANCES)).sum(-1)
    enough = MIN_VISIBLE_OVERLAP * (source.points.shape[1] + target.points.shape[1])
    return np.minimum(near / np.maximum(judged, enough + 1), 1)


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
    """The pixels that have a normal, and those on the near side of an edge, whose outline moves with them."""
    known, window = (depth > 0).astype(np.float32), (NORMAL_WINDOW_PX, NORMAL_WINDOW_PX)
    share, total = cv2.blur(known, window), cv2.blur(known / np.maximum(depth, np.float32(1e-9)), window)
    behind = total * depth - share
    return (share > 0.5) & (np.abs(behind) < MIN_EDGE_DEPTH_STEP * share), (depth > 0) & (behind <= 0)


def _flag_off_dominant_plane(points: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Of some of the points' own planes, the main one is that on which most of them lie."""
    tried = planes[:: len(planes) // 24 + 1]
    off = np.abs(tried[:, :3] @ points - tried[:, 3:]) > DEPTH_TOLERANCE * points[2]
    return off[off.sum(axis=1).argmin()] if len(tried) else np.zeros(0, bool)


def compute_shading(rgba: np.ndarray) -> np.ndarray:
    """(H, W, 3): the logarithm of brightness, and its slopes. NaN where there is no colour."""
    grey = cv2.cvtColor(rgba, cv2.COLOR_RGBA2GRAY).astype(np.float32)
    grey[rgba[..., 3] < 250] = np.nan
    shade = np.log(cv2.GaussianBlur(grey, (5, 5), SHADE_BLUR_PX) + np.float32(BLACK_LEVEL))
    return cv2.merge(
        [shade, *(cv2.Sobel(shade, -1, *order, ksize=1, scale=0.5) for order in ((1, 0), (0, 1)))]
    )


def _sample_pixels(usable: np.ndarray, facing: np.ndarray, shading: np.ndarray, count: int) -> np.ndarray:
    rows = np.flatnonzero(usable)
    if len(rows) <= count:
        return rows
    cells = (facing.reshape(-1, 3)[rows, :2] * (NORMAL_BINS - 0.01) + NORMAL_BINS).astype(np.intp) @ (
        1,
        2 * NORMAL_BINS,
    )
    slopes = np.nan_to_num(np.hypot(*shading.reshape(-1, 3)[rows, 1:].T))
    favours = (np.bincount(cells)[cells] ** -0.5, slopes)
    totals = np.cumsum(sum(np.minimum(favour / (favour.mean() + 1e-9), 6) for favour in favours) + 0.2)
    # One from each equal stretch, at a random place in it, so that the sample has no pattern.
    places = (np.arange(count) + np.random.default_rng(0).random(count)) * (totals[-1] / count)
    return rows[np.unique(np.searchsorted(totals, places).clip(max=len(rows) - 1))]
