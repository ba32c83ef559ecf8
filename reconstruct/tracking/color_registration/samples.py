"""The sampled frames and pairs of frames from which color registration is estimated.

In one frame, depth contours should lie on the photo's edges. In a pair, a surface point should have the same
brightness in both photos.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.core.pinhole import make_pixel_rays, scale_camera
from reconstruct.core.transforms import transform_points
from reconstruct.scans import edges as edge_maps
from reconstruct.scans.depth import clean_depth, resample_nearest
from reconstruct.scans.pyramid import (
    DEPTH_TOLERANCE,
    PyramidLevel,
    compute_shading,
    make_thumbnail,
    measure_agreement,
)
from reconstruct.scans.scan import Frame
from reconstruct.tracking import icp_odometry as icp
from reconstruct.tracking.color_registration.camera_model import (
    PARAMETER_COUNT,
    TWIST,
    CameraMotion,
    ColorCamera,
    Projection,
)
from reconstruct.tracking.twists import make_twist_units, pose_to_twist, twist_to_pose, view_distances

PYRAMID_SIDES_PX = (128, 320, 640)  # The longest side of each level. Photos are never enlarged.
# A depth sensor's contours are ragged, so an edge within this many pixels of one counts for it.
CONTOUR_TOLERANCE_PX = np.array([-1.0, 0.0, 1.0])
DISPLACEMENT_GRID = 32

DEPTH_SIDE_PX = 240
CANDIDATE_POINTS = 8000
TEXTURED_POINTS = 1500
MIN_POINTS = 100
PAIR_VIEW_DISTANCE = 0.3  # Views this far apart have enough parallax to show an error, and still overlap.
POSE_PRIOR_SIGMA = 0.01  # The assumed error of a given motion, in radians and as a fraction of depth.
SHADE_TOLERANCE = 0.05  # The difference in log brightness that counts as half a mismatch.


@dataclass(frozen=True, eq=False)
class PhotoLevel:
    intrinsics: np.ndarray  # The intrinsics as the scan states them.
    edges: np.ndarray  # (H, W, 2), from `compute_edge_field`
    shading: np.ndarray  # (H, W, 3): log brightness and its gradient


@dataclass(frozen=True, eq=False)
class FrameSample:
    """A frame reduced to its depth contours and a pyramid of its photo."""

    index: int  # The frame's index in the scan.
    depth: np.ndarray
    depth_intrinsics: np.ndarray
    contours: edge_maps.Contours
    levels: list[PhotoLevel]  # The coarsest level is first.
    motion: CameraMotion

    def project_contours(self, camera: ColorCamera, level: int) -> Projection:
        points = self.contours.points(self.depth_intrinsics)
        return camera.project(points, self.levels[level].intrinsics, self.motion)

    def edge_responses(self, pixels: np.ndarray, level: int, offsets: np.ndarray) -> np.ndarray:
        """Return the (N, M) photo edge strength at M `offsets` along the normals of N contour `pixels`."""
        normals = self.contours.normals
        field = edge_maps.sample_image(
            self.levels[level].edges, pixels[:, None] + offsets[:, None] * normals[:, None]
        )
        return np.einsum("nmc,nc->nm", field, edge_maps.encode_double_angles(normals))

    def score_contours(self, camera: ColorCamera) -> np.ndarray:
        """Return the photo's edge strength under each contour point. Unrelated images give about 0."""
        pixels = self.project_contours(camera, 1).pixels
        return self.edge_responses(pixels, 1, CONTOUR_TOLERANCE_PX).mean(axis=1)

    def measure_displacement(self, camera: ColorCamera, other: ColorCamera) -> float:
        """Return the median pixel shift between two color cameras, as a fraction of the photo's size."""
        step = max(max(self.depth.shape) // DISPLACEMENT_GRID, 1)
        rays = make_pixel_rays(self.depth_intrinsics, self.depth.shape)
        points = (rays * self.depth[..., None])[::step, ::step]
        points = points[points[..., 2] > 0]
        if not len(points):
            return 0.0
        photo = self.levels[0]
        first = camera.project(points, photo.intrinsics, self.motion).pixels
        second = other.project(points, photo.intrinsics, self.motion).pixels
        return float(np.median(np.linalg.norm(first - second, axis=1))) / max(photo.edges.shape)

    def with_depth_zoom(self, zoom: np.ndarray) -> "FrameSample":
        return replace(self, depth_intrinsics=self.depth_intrinsics @ zoom)

    def with_contours(self, rows: np.ndarray) -> "FrameSample":
        return replace(self, contours=self.contours.select(rows))


def make_sample(index: int, frame: Frame, motion: CameraMotion) -> FrameSample:
    """Reduce a color frame to its depth contours and photo pyramid, for color registration."""
    assert frame.color is not None
    scale = min(PYRAMID_SIDES_PX[-1] / max(frame.depth.shape), 1.0)
    shape, intrinsics = scale_camera(frame.depth.shape, frame.depth_intrinsics, scale)
    depth = clean_depth(resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, shape), intrinsics)
    sides = [min(side, max(frame.color.shape)) for side in PYRAMID_SIDES_PX]
    levels = {side: _make_level(frame.color, frame.color_intrinsics, side) for side in set(sides)}
    contours = edge_maps.find_contours(depth, intrinsics)
    return FrameSample(index, depth, intrinsics, contours, [levels[side] for side in sides], motion)


def _make_level(color: np.ndarray, intrinsics: np.ndarray, side: int) -> PhotoLevel:
    shape, intrinsics = scale_camera(color.shape, intrinsics, side / max(color.shape))
    color = cv2.resize(color, shape[::-1], interpolation=cv2.INTER_AREA)
    shading = compute_shading(cv2.cvtColor(color, cv2.COLOR_RGB2RGBA))
    return PhotoLevel(intrinsics, edge_maps.compute_edge_field(color), shading)


def make_depth_pyramid(sample: FrameSample) -> icp.Pyramid:
    return icp.build_pyramid(make_thumbnail(sample.depth, sample.depth_intrinsics, None, None, DEPTH_SIDE_PX))


class Residuals(NamedTuple):
    values: np.ndarray  # (N,)
    jacobian: np.ndarray  # (N, 16): by the color camera's parameters, then by a twist of the pair's motion


@dataclass(eq=False)
class FramePair:
    """Two overlapping frames, whose relative pose is refined together with the color camera."""

    source: FrameSample
    target: FrameSample
    surfaces: tuple[PyramidLevel, PyramidLevel]
    given: np.ndarray  # `target_from_source` of the depth cameras, from the scan's poses
    prior: np.ndarray  # (6,): the information in `given`
    target_from_source: np.ndarray
    points: np.ndarray  # (N, 3) source points on smooth surfaces that the target also sees

    def select_textured(self, camera: ColorCamera, level: int) -> np.ndarray:
        """Return the 3D points where brightness changes most sharply in the source frame's photo."""
        photo = self.source.levels[level]
        pixels = camera.project(self.points, photo.intrinsics, self.source.motion).pixels
        slopes = np.linalg.norm(edge_maps.sample_image(photo.shading, pixels)[:, 1:], axis=1)
        return self.points[np.argsort(-slopes)[:TEXTURED_POINTS]]

    def compare_photos(self, camera: ColorCamera, points: np.ndarray, level: int) -> Residuals:
        """Return the photos' exposure-corrected log brightness residuals at `points`, with the Jacobian."""
        shades, jacobians = [], []
        target_points = transform_points(self.target_from_source, points)
        for sample, local in ((self.source, points), (self.target, target_points)):
            photo = sample.levels[level]
            projection = camera.project(local, photo.intrinsics, sample.motion)
            shading = edge_maps.sample_image(photo.shading, projection.pixels, np.nan)
            shades.append(shading[:, 0])
            jacobians.append(projection.jacobian(shading[:, 1:]))
        values = shades[1] - shades[0]
        seen = np.isfinite(values)
        jacobian = np.hstack([jacobians[1] - jacobians[0], jacobians[1][:, TWIST]])[seen]
        return Residuals(values[seen] - (np.median(values[seen]) if seen.any() else 0), jacobian)

    def build_equations(
        self, camera: ColorCamera, points: np.ndarray, level: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (16, 16) Hessian and (16,) gradient for the camera's parameters and the motion."""
        hessian, gradient = np.zeros((PARAMETER_COUNT + 6,) * 2), np.zeros(PARAMETER_COUNT + 6)
        values, jacobian = self.compare_photos(camera, points, level)
        if len(values) >= MIN_POINTS:
            sigma = max(1.48 * float(np.median(np.abs(values))), icp.SHADE_NOISE)
            weights = 1 / (1 + (values / (icp.ROBUST_SCALE * sigma)) ** 2)
            jacobian = jacobian - weights @ jacobian / weights.sum()
            weighted = jacobian.T * (weights * icp.INDEPENDENT_POINTS / len(points) / sigma**2)
            hessian, gradient = weighted @ jacobian, weighted @ values
        by_depth = icp.build_normal_equations(*self.surfaces, self.target_from_source, noise_multiplier=1.0)
        drift = pose_to_twist(self.target_from_source @ np.linalg.inv(self.given))
        hessian[PARAMETER_COUNT:, PARAMETER_COUNT:] += by_depth[0][:6, :6] + np.diag(self.prior)
        gradient[PARAMETER_COUNT:] += by_depth[1][:6] + self.prior * drift
        return hessian, gradient

    def move(self, twist: np.ndarray) -> None:
        self.target_from_source = twist_to_pose(twist) @ self.target_from_source

    def measure_mismatch(self, camera: ColorCamera, level: int) -> float:
        """Return the share of textured points whose brightness differs, or NaN if too few are seen."""
        values = self.compare_photos(camera, self.select_textured(camera, level), level).values
        if len(values) < MIN_POINTS:
            return np.nan
        return float(np.mean(values**2 / (values**2 + SHADE_TOLERANCE**2)))


def choose_pairs(
    anchors: Iterable[int], frames: Sequence[int], poses: np.ndarray, typical_depth: float
) -> list[tuple[int, int]]:
    """Pair each anchor with the one of `frames` whose view distance is closest to `PAIR_VIEW_DISTANCE`."""
    pairs = set()
    for anchor in anchors:
        if others := [index for index in frames if index != anchor]:
            distances = view_distances(poses[anchor], poses[others], typical_depth)
            partner = others[int(np.abs(np.log((distances + 1e-6) / PAIR_VIEW_DISTANCE)).argmin())]
            pairs.add((min(anchor, partner), max(anchor, partner)))
    return sorted(pairs)


def make_pairs(
    samples: Mapping[int, FrameSample],
    indices: Iterable[tuple[int, int]],
    poses: Mapping[int, np.ndarray],
    typical_depth: float,
) -> list[FramePair]:
    """Return a `FramePair` for each index pair that ICP can align. `poses` are the depth camera's."""
    pairs = []
    for first, second in indices:
        if first in samples and second in samples:
            given = np.linalg.solve(poses[second], poses[first])
            pairs.append(_make_pair(samples[first], samples[second], given, typical_depth))
    return [pair for pair in pairs if pair is not None]


def _make_pair(
    source: FrameSample, target: FrameSample, given: np.ndarray, typical_depth: float
) -> FramePair | None:
    """Align two frames by ICP on depth alone, from their `given` motion. Return None if they do not fit."""
    moving, fixed = make_depth_pyramid(source), make_depth_pyramid(target)
    prior = (POSE_PRIOR_SIGMA * make_twist_units(typical_depth)) ** -2
    pose = icp.align_rgbd(moving, fixed, given, typical_depth, prior).target_from_source
    agreement = measure_agreement(moving[1], fixed[1], pose)
    if agreement.overlap < icp.MIN_FIT_OVERLAP or agreement.in_depth < icp.MIN_DEPTH_INLIERS:
        return None
    points = _sample_smooth_points(source, moving[0])
    target_points = transform_points(pose, points).T.astype(np.float32)
    _, _, pixels, depths = fixed[0].project(target_points)
    shared = (np.abs(target_points[2] - depths) < DEPTH_TOLERANCE * depths) & fixed[0].smooth.take(pixels)
    if shared.sum() < MIN_POINTS:
        return None
    return FramePair(source, target, (moving[0], fixed[0]), given, prior, pose, points[shared])


def _sample_smooth_points(sample: FrameSample, surface: PyramidLevel) -> np.ndarray:
    depth, intrinsics = surface.thumbnail.depth, surface.thumbnail.intrinsics
    rows = np.flatnonzero(surface.smooth & (depth > 0))
    rows = np.random.default_rng(sample.index).permutation(rows)[:CANDIDATE_POINTS]
    y, x = np.unravel_index(rows, depth.shape)
    return np.column_stack([x, y, np.ones(len(rows))]) @ np.linalg.inv(intrinsics).T * depth[y, x, None]
