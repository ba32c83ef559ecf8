"""Photo-consistency: a point that two frames' depths share must have one brightness in both photos."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reconstruct.core.transforms import transform_points
from reconstruct.scans.edges import sample_image
from reconstruct.scans.pyramid import DEPTH_TOLERANCE, PyramidLevel, measure_agreement
from reconstruct.scans.thumbnails import make_thumbnail
from reconstruct.tracking.registration.model import PARAMETER_COUNT, TWIST, ColorCamera
from reconstruct.tracking.registration.samples import FrameSample
from reconstruct.tracking.rgbd_odometry import (
    INDEPENDENT_POINTS,
    MIN_DEPTH_INLIERS,
    MIN_FIT_OVERLAP,
    ROBUST_SCALE,
    SHADE_NOISE,
    Pyramid,
    align_rgbd,
    build_normal_equations,
    build_pyramid,
)
from reconstruct.tracking.twists import make_twist_units, pose_to_twist, twist_to_pose, view_distances

DEPTH_SIDE_PX = 240
CANDIDATE_POINTS, TEXTURED_POINTS = 8000, 1500
MIN_POINTS = 100
PAIR_VIEW_DISTANCE = (
    0.3  # As `view_distances` measures it: enough parallax to show an error, and still much overlap.
)
POSE_PRIOR_SIGMA = (
    0.01  # What a pair's given motion is taken to be off by, in radians and as a share of depth.
)
SHADE_TOLERANCE = 0.05  # The difference in log brightness that counts as half a mismatch.


def make_depth_pyramid(sample: FrameSample) -> Pyramid:
    return build_pyramid(make_thumbnail(sample.depth, sample.depth_intrinsics, None, None, DEPTH_SIDE_PX))


class Residuals(NamedTuple):
    values: np.ndarray  # (N,)
    jacobian: np.ndarray  # (N, 16): by the color camera's parameters, then by a twist of the pair's motion


@dataclass(eq=False)
class FramePair:
    """Two overlapping frames. Their motion is fitted with the color camera, since poses have errors."""

    source: FrameSample
    target: FrameSample
    surfaces: tuple[PyramidLevel, PyramidLevel]
    given: np.ndarray  # `target_from_source` of the depth cameras, from the scan's poses
    trust: np.ndarray  # (6,): the information in `given`
    target_from_source: np.ndarray
    points: np.ndarray  # (N, 3): of the source, on smooth surfaces that the target sees too

    def select_textured(self, camera: ColorCamera, level: int) -> np.ndarray:
        """Return those of the points where the source's photo has the steepest gradient."""
        photo = self.source.levels[level]
        pixels = camera.project(self.points, photo.intrinsics, self.source.motion).pixels
        slopes = np.linalg.norm(sample_image(photo.shading, pixels)[:, 1:], axis=1)
        return self.points[np.argsort(-slopes)[:TEXTURED_POINTS]]

    def compare_photos(self, camera: ColorCamera, points: np.ndarray, level: int) -> Residuals:
        """Return the differences in log brightness at the points, less the change of exposure."""
        shades, jacobians = [], []
        carried = transform_points(self.target_from_source, points)
        for sample, own in ((self.source, points), (self.target, carried)):
            photo = sample.levels[level]
            projection = camera.project(own, photo.intrinsics, sample.motion)
            shading = sample_image(photo.shading, projection.pixels, np.nan)
            shades.append(shading[:, 0])
            jacobians.append(projection.jacobian(shading[:, 1:]))
        values = shades[1] - shades[0]
        seen = np.isfinite(values)
        jacobian = np.hstack([jacobians[1] - jacobians[0], jacobians[1][:, TWIST]])[seen]
        return Residuals(values[seen] - (np.median(values[seen]) if seen.any() else 0), jacobian)

    def build_equations(
        self, camera: ColorCamera, points: np.ndarray, level: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (16, 16) and (16,) normal equations of brightness, depth and the given motion."""
        hessian, gradient = np.zeros((PARAMETER_COUNT + 6,) * 2), np.zeros(PARAMETER_COUNT + 6)
        values, jacobian = self.compare_photos(camera, points, level)
        if len(values) >= MIN_POINTS:
            scatter = max(1.48 * float(np.median(np.abs(values))), SHADE_NOISE)
            weights = 1 / (1 + (values / (ROBUST_SCALE * scatter)) ** 2)
            jacobian = jacobian - weights @ jacobian / weights.sum()
            weighted = jacobian.T * (weights * INDEPENDENT_POINTS / len(points) / scatter**2)
            hessian, gradient = weighted @ jacobian, weighted @ values
        by_depth = build_normal_equations(*self.surfaces, self.target_from_source, lenience=1.0)
        drift = pose_to_twist(self.target_from_source @ np.linalg.inv(self.given))
        hessian[PARAMETER_COUNT:, PARAMETER_COUNT:] += by_depth[0][:6, :6] + np.diag(self.trust)
        gradient[PARAMETER_COUNT:] += by_depth[1][:6] + self.trust * drift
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
    """Pair each anchor with the one of the other `frames` whose view differs from it by a useful amount."""
    pairs = set()
    for anchor in anchors:
        if others := [index for index in frames if index != anchor]:
            gaps = view_distances(poses[anchor], poses[others], typical_depth)
            partner = others[int(np.abs(np.log((gaps + 1e-6) / PAIR_VIEW_DISTANCE)).argmin())]
            pairs.add((min(anchor, partner), max(anchor, partner)))
    return sorted(pairs)


def make_pairs(
    samples: Mapping[int, FrameSample],
    indices: Iterable[tuple[int, int]],
    poses: Mapping[int, np.ndarray],
    typical_depth: float,
) -> list[FramePair]:
    """Return those of the pairs that are among the samples and whose depths fit. `poses` are the depth's."""
    pairs = (
        _make_pair(
            samples[first], samples[second], np.linalg.solve(poses[second], poses[first]), typical_depth
        )
        for first, second in indices
        if first in samples and second in samples
    )
    return [pair for pair in pairs if pair is not None]


def _make_pair(
    source: FrameSample, target: FrameSample, given: np.ndarray, typical_depth: float
) -> FramePair | None:
    """Align two frames by ICP on depth alone, from their `given` motion. Return None if they do not fit."""
    moving, fixed = make_depth_pyramid(source), make_depth_pyramid(target)
    trust = (POSE_PRIOR_SIGMA * make_twist_units(typical_depth)) ** -2
    pose = align_rgbd(moving, fixed, given, typical_depth, trust).target_from_source
    found = measure_agreement(moving[1], fixed[1], pose)
    if found.overlap < MIN_FIT_OVERLAP or found.in_depth < MIN_DEPTH_INLIERS:
        return None
    points = _sample_smooth_points(source, moving[0])
    carried = transform_points(pose, points).T.astype(np.float32)
    _, _, pixels, depths = fixed[0].project(carried)
    shared = (np.abs(carried[2] - depths) < DEPTH_TOLERANCE * depths) & fixed[0].smooth.take(pixels)
    if shared.sum() < MIN_POINTS:
        return None
    return FramePair(source, target, (moving[0], fixed[0]), given, trust, pose, points[shared])


def _sample_smooth_points(sample: FrameSample, surface: PyramidLevel) -> np.ndarray:
    depth, intrinsics = surface.thumbnail.depth, surface.thumbnail.intrinsics
    rows = np.flatnonzero(surface.smooth & (depth > 0))
    rows = np.random.default_rng(sample.index).permutation(rows)[:CANDIDATE_POINTS]
    y, x = np.unravel_index(rows, depth.shape)
    return np.column_stack([x, y, np.ones(len(rows))]) @ np.linalg.inv(intrinsics).T * depth[y, x, None]
