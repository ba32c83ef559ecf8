"""Make the cameras of a fixed rig agree in depth, by multi-view ICP on their poses and depth biases.

Each camera measures `depth * scale + offset`. Overlapping surfaces show only how the cameras differ, so the
biases have a mean of zero, which keeps the mean scale metric.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations

import numpy as np

from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.progress import console
from reconstruct.scans.pyramid import (
    PyramidLevel,
    Thumbnail,
    make_frame_thumbnail,
    measure_depth_disagreement,
    transform_level_points,
)
from reconstruct.scans.scan import Scan
from reconstruct.tracking.twists import twist_to_pose

SIDE_PX = 240
SAMPLED_POINTS = 3000
# A camera's unknowns are a twist in its own frame, then the scale and the offset that correct its depth.
UNKNOWN_COUNT = 8
SCALE, OFFSET = 6, 7
# Standard deviations of the prior on the unknowns. Lengths are fractions of the typical depth.
PRIOR_SIGMAS = np.array([0.005, 0.005, 0.005, 0.005, 0.005, 0.005, 0.015, 0.005])
GAUGE_TOLERANCE = 1e-6
# The scale of the Cauchy loss in each iteration, as a fraction of depth.
ROBUST_SCALES = (0.03, 0.03, 0.02, 0.01, 0.01, 0.005, 0.005, 0.003, 0.003, 0.003)
MAX_MATCH_DISTANCE = 4.0  # The largest gap along the ray between matched points, in Cauchy scales.
MIN_NORMAL_COSINE = 0.8  # Below this, two cameras see different sides of an object.
INDEPENDENT_POINTS = 300  # Neighboring points share their errors, so a view counts as this many.
MAX_DISAGREEMENT_RATIO = 0.9  # The adjustment is made only if it lowers the disagreement to this share.
MIN_OUTLIER_DISAGREEMENT = 0.75  # The unit is defined by `measure_depth_disagreement`.
MAX_INLIER_DISAGREEMENT = 0.5


@dataclass(frozen=True, eq=False)
class _Camera:
    measured: Thumbnail
    given_pose: np.ndarray
    unknowns: np.ndarray

    @property
    def pose(self) -> np.ndarray:
        return np.asarray(self.given_pose @ twist_to_pose(self.unknowns[:6]))

    def make_surface(self) -> PyramidLevel:
        depth = self.measured.depth
        corrected = (depth > 0) * (depth * (1 + self.unknowns[SCALE]) + self.unknowns[OFFSET])
        return PyramidLevel(replace(self.measured, depth=corrected.astype(np.float32)), SAMPLED_POINTS)


def adjust_rig(scan: Scan, typical_depth: float) -> Scan:
    """Return a camera rig's scan with the cameras' pose errors and relative depth biases removed.

    The scan is unchanged unless that makes its depths agree clearly better. A camera that contradicts all
    others is left out, with a warning. A viewpoint that has only held-out frames stays as it was measured.
    """
    poses, held_out = scan.poses, set(scan.held_out)
    assert poses is not None
    viewpoints = [frames for frames in scan.viewpoints if not held_out.issuperset(frames)]
    cameras = []
    for frames in viewpoints:
        index = min(set(frames) - held_out)
        pose = np.linalg.solve(poses[0], poses[index])
        thumbnail = make_frame_thumbnail(scan.load_without_color(index), SIDE_PX)
        cameras.append(_Camera(thumbnail, pose, np.zeros(UNKNOWN_COUNT)))
    before = _measure_disagreements(cameras)
    if not np.isfinite(before).any():
        return scan
    adjusted = _run_icp(cameras, typical_depth)
    after = _measure_disagreements(adjusted)
    if outliers := [viewpoints[number] for number in _find_outliers(after)]:
        return _drop_cameras(scan, outliers, typical_depth)
    overlapping = np.isfinite(before)
    if np.nan_to_num(after[overlapping], nan=1).mean() > MAX_DISAGREEMENT_RATIO * before[overlapping].mean():
        return scan

    stored = list(scan.stored)
    for frames, camera in zip(viewpoints, adjusted, strict=True):
        for index in frames:
            stored[index] = replace(
                stored[index],
                depth_unit=stored[index].depth_unit * (1 + camera.unknowns[SCALE]),
                depth_offset=float(camera.unknowns[OFFSET]),
                world_from_camera=poses[index] @ twist_to_pose(camera.unknowns[:6]),
            )
    biases = (-1000 * (cam.unknowns[SCALE] * typical_depth + cam.unknowns[OFFSET]) for cam in adjusted)
    listed = ", ".join(f"{bias:+.1f}" for bias in biases)
    console.print(f"Removed the cameras' relative depth biases: {listed} mm at {typical_depth:.2f} m.")
    return replace(scan, stored=stored)


def _drop_cameras(scan: Scan, outliers: Sequence[list[int]], typical_depth: float) -> Scan:
    names = ", ".join(str(frames[0]) for frames in outliers)
    warning = BuildWarning(
        "frames_skipped",
        f"Left out the camera of frame {names}, whose depth contradicts every other's. "
        "Check its pose, its intrinsics and its depth unit.",
    )
    rest = scan.drop_frames([index for frames in outliers for index in frames])
    return adjust_rig(rest.with_warnings(warning), typical_depth)


def _measure_disagreements(cameras: Sequence[_Camera]) -> np.ndarray:
    """Return the (N, N) depth disagreement of each pair of cameras, with NaN where they do not overlap."""
    surfaces = [camera.make_surface() for camera in cameras]
    table = np.full((len(cameras), len(cameras)), np.nan)
    for first, second in combinations(range(len(cameras)), 2):
        pose = np.linalg.solve(cameras[second].pose, cameras[first].pose)
        disagreement = measure_depth_disagreement(surfaces[first], surfaces[second], pose)
        table[first, second] = table[second, first] = disagreement
    return table


def _find_outliers(disagreements: np.ndarray) -> list[int]:
    """Return the cameras that disagree with every camera they overlap, if most others are consistent."""
    best = np.nan_to_num(disagreements, nan=np.inf).min(axis=1)
    if np.mean(best < MAX_INLIER_DISAGREEMENT) <= 0.5:
        return []
    return [int(number) for number in np.flatnonzero(np.isfinite(best) & (best > MIN_OUTLIER_DISAGREEMENT))]


def _run_icp(cameras: Sequence[_Camera], typical_depth: float) -> list[_Camera]:
    """Fit all cameras' poses and depth biases jointly, by Gauss-Newton on point-to-plane distances."""
    count = len(cameras)
    lengths = np.array([typical_depth] * 3 + [1.0] * 4 + [typical_depth])
    prior = np.diag(np.tile(PRIOR_SIGMAS * lengths, count) ** -2.0)
    for bias in (SCALE, OFFSET):
        mean = np.tile(np.eye(UNKNOWN_COUNT)[bias], count) / count
        prior += np.outer(mean, mean) / GAUGE_TOLERANCE**2
    for robust_scale in ROBUST_SCALES:
        unknowns = np.concatenate([camera.unknowns for camera in cameras])
        hessian, gradient = prior.copy(), prior @ unknowns
        surfaces = [camera.make_surface() for camera in cameras]
        for source, target in permutations(range(count), 2):
            pose = np.linalg.solve(cameras[target].pose, cameras[source].pose)
            residuals, jacobian = _match_surfaces(surfaces[source], surfaces[target], pose, robust_scale)
            weights = INDEPENDENT_POINTS / SAMPLED_POINTS / (robust_scale**2 + residuals**2)
            columns = np.arange(count * UNKNOWN_COUNT).reshape(count, -1)[[source, target]].ravel()
            hessian[np.ix_(columns, columns)] += (jacobian.T * weights) @ jacobian
            gradient[columns] += (jacobian.T * weights) @ residuals
        rows = (unknowns - np.linalg.solve(hessian, gradient)).reshape(count, UNKNOWN_COUNT)
        cameras = [replace(camera, unknowns=row) for camera, row in zip(cameras, rows, strict=True)]
    return list(cameras)


def _match_surfaces(
    source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray, robust_scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return point-to-plane distances as fractions of depth, and their (N, 16) Jacobian for both cameras."""
    points = transform_level_points(source, target_from_source)
    _, _, pixels, depths = target.project(points)
    own_pixels = source.project(source.points)[2]
    normals = target.planes[pixels, :3]
    source_normals = normals @ target_from_source[:3, :3]  # The target's normals, in the source's frame.
    rows = np.flatnonzero(
        (np.abs(points[2] - depths) < MAX_MATCH_DISTANCE * robust_scale * depths)
        & target.smooth.take(pixels)
        & source.smooth.take(own_pixels)
        & ((source_normals * source.planes[own_pixels, :3]).sum(axis=1) > MIN_NORMAL_COSINE)
    )
    distances = np.einsum("ni,in->n", normals[rows], points[:, rows]) - target.planes[pixels[rows], 3]
    by_source = _differentiate(source.points.T[rows], source_normals[rows])
    by_target = -_differentiate(points.T[rows], normals[rows])
    return distances / depths[rows], np.hstack([by_source, by_target]) / depths[rows, None]


def _differentiate(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the (N, 8) Jacobian of points' motion along their normals by a camera's pose and depth bias."""
    along = (points * normals).sum(axis=1, dtype=float)
    return np.column_stack([normals, np.cross(points, normals), along, along / points[:, 2]])
