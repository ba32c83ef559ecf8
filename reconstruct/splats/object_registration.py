"""Register two scans of one object by shape and color, from any relative pose.

ICP from many starting rotations finds the poses in which the shapes fit. Colored ICP refines the best, and a
likelihood ratio of the colors tells a symmetric shape's poses apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import invert, look_at, make_pose, rotation_about_z, transform_points
from reconstruct.splats.object_surface import ObjectSurface
from reconstruct.splats.surface_symmetry import solve_rigid_step, step_icp

COARSE_POINTS, FINE_POINTS = 150, 1200
YAWS_ON_FACE, YAWS_TILTED = 24, 6
SHAPE_ROUNDS, COLOR_ROUNDS = 7, 5
REFINED_POSES = 24
MIN_POSE_DIFFERENCE_RAD = np.radians(10)
BLUR_STEPS = (16, 3)  # Colored ICP runs from coarse to fine.
VOXELS_PER_COLOR = 8.0  # A color difference of 1 weighs as much as this distance.
MAX_COLOR_RESIDUAL = 0.15

SEEN_GAP_VOXELS, GUESSED_GAP_VOXELS = 2.0, 4.0
MIN_MATCH_COSINE = 0.5
OUTLIER_SHARE = 0.15  # The share of a true match's samples that may disagree.
GUESS_TRUST = 0.25  # A misfit with guessed surface counts this much.
MAX_EXPOSURE_RATIO, MAX_WHITE_BALANCE_RATIO = 3.0, 1.3
# Turning an object changes its shading, so brightness may differ more than hue.
DARK_LEVEL, LOG_BRIGHTNESS_SIGMA, CHROMA_SIGMA = 0.08, 0.22, 0.13
PALETTE_POINTS, MIN_COLOR_DENSITY = 200, 0.01


@dataclass(frozen=True)
class ScannedSurface:
    surface: ObjectSurface
    colors: np.ndarray  # (N, 3), valid where `seen`
    seen: np.ndarray  # (N,) bool, with at least one true

    @cached_property
    def seen_rows(self) -> np.ndarray:
        """The seen samples in random order, so that any first few are a fair subset."""
        return np.random.default_rng(0).permutation(np.flatnonzero(self.seen))

    @cached_property
    def pyramid(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The blurred (N, 3) colors and their (N, 3, 3) gradients along the surface, from coarse to fine."""
        return [_blur_with_gradients(self, steps) for steps in BLUR_STEPS]


class Match(NamedTuple):
    first_from_second: np.ndarray
    gains: np.ndarray  # (3,): the factors that give the second scan's colors the first one's exposure.
    score: float  # The log-likelihood ratio of a match to chance, per seen sample.
    misfit: float  # The share of the seen surface that lies off the other scan's shape.
    overlap: float  # The share of the second scan's seen surface that the first one saw too.
    mismatch: float  # The share of that overlap whose colors disagree.


def list_start_poses(first: ObjectSurface, second: ObjectSurface) -> list[np.ndarray]:
    """Return poses that align the bounding boxes' centers, with every side of the first object up in turn."""
    poses = []
    target = (first.points.min(axis=0) + first.points.max(axis=0)) / 2
    corners = second.points[:: len(second) // FINE_POINTS + 1]
    for up in (up for up in product((0, 1, -1), repeat=3) if any(up)):
        count = YAWS_ON_FACE if np.count_nonzero(up) == 1 else YAWS_TILTED
        for yaw in np.arange(count) * 2 * np.pi / count:
            rotation = look_at((0, 0, 0), up)[:3, :3] @ rotation_about_z(yaw)
            turned = corners @ rotation.T
            poses.append(make_pose(rotation, target - (turned.min(axis=0) + turned.max(axis=0)) / 2))
    return poses


def register_object(
    first: ScannedSurface, second: ScannedSurface, starts: Sequence[np.ndarray]
) -> list[Match]:
    """Return the distinct matches that the poses `starts` lead to, the best first."""
    points = second.surface.points[second.seen_rows[:COARSE_POINTS]]
    coarse = []
    for pose in starts:
        for _ in range(SHAPE_ROUNDS):
            pose = step_icp(first.surface, transform_points(pose, points)) @ pose
        coarse.append(_score_pose(first, second, pose, 2 * COARSE_POINTS))
    poses = [_refine_pose(first, second, match) for match in _list_distinct(coarse)[:REFINED_POSES]]
    return _list_distinct([_score_pose(first, second, pose, FINE_POINTS) for pose in poses])


def transfer_colors(
    surface: ObjectSurface, second: ScannedSurface, match: Match
) -> tuple[np.ndarray, np.ndarray]:
    """Return the second scan's colors at the samples of `surface`, and a mask of those that it saw."""
    rows, gaps = _find_partners(second.surface, surface, invert(match.first_from_second), slice(None))
    seen = second.seen[rows] & (gaps < GUESSED_GAP_VOXELS * surface.voxel)
    return (second.colors[rows] * match.gains).clip(0, 1), seen


def _list_distinct(matches: list[Match]) -> list[Match]:
    matches = sorted(matches, key=lambda match: -match.score)
    xyzw = Rotation.from_matrix([match.first_from_second[:3, :3] for match in matches]).as_quat()
    kept: list[int] = []
    for index in range(len(matches)):
        if (np.abs(xyzw[kept] @ xyzw[index]) < np.cos(MIN_POSE_DIFFERENCE_RAD / 2)).all():
            kept.append(index)
    return [matches[index] for index in kept]


def _find_partners(
    target: ObjectSurface, source: ObjectSurface, target_from_source: np.ndarray, rows: np.ndarray | slice
) -> tuple[np.ndarray, np.ndarray]:
    """Return the target's samples nearest to the source's, and the distances, inf where they face apart."""
    gaps, partners = target.tree.query(transform_points(target_from_source, source.points[rows]), eps=0.1)
    cosines = np.einsum(
        "ij,ij->i", source.normals[rows] @ target_from_source[:3, :3].T, target.normals[partners]
    )
    return partners, np.where(cosines > MIN_MATCH_COSINE, gaps, np.inf)


def _score_pose(first: ScannedSurface, second: ScannedSurface, pose: np.ndarray, count: int) -> Match:
    voxel = max(first.surface.voxel, second.surface.voxel)
    misfits = []
    for target, source, transform in ((second, first, invert(pose)), (first, second, pose)):
        rows = source.seen_rows[:count]
        partners, gaps = _find_partners(target.surface, source.surface, transform, rows)
        is_seen = target.seen[partners]
        is_off = gaps > np.where(is_seen, SEEN_GAP_VOXELS, GUESSED_GAP_VOXELS) * voxel
        misfits.append(np.mean(is_off * np.where(is_seen, 1, GUESS_TRUST)))
    misfit, shared = float(np.mean(misfits)), is_seen & ~is_off
    shape_score = 2 * misfit * np.log(OUTLIER_SHARE)
    if not shared.any():
        return Match(pose, np.ones(3), shape_score, misfit, 0.0, 0.0)
    ours, theirs = first.pyramid[-1][0][partners[shared]], second.pyramid[-1][0][rows[shared]]
    gains = _fit_gains(ours, theirs)
    ours, theirs = _to_features(ours), _to_features((theirs * gains).clip(0, 1))
    palette = _to_features(first.pyramid[-1][0][first.seen_rows[:PALETTE_POINTS]])
    by_chance = np.exp(-cdist(theirs, palette, "sqeuclidean") / 2).mean(axis=1) + MIN_COLOR_DENSITY
    squared = np.square(ours - theirs).sum(axis=1)
    ratios = np.log(OUTLIER_SHARE + (1 - OUTLIER_SHARE) * np.exp(-squared / 2) / by_chance)
    score = float(shape_score + ratios.sum() / len(rows))
    return Match(pose, gains, score, misfit, float(shared.mean()), float(np.mean(squared > 2.5**2)))


def _fit_gains(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return the RGB factors from `theirs` to `ours`, within what exposure and white balance can explain."""
    logs = np.log((ours + DARK_LEVEL / 4) / (theirs + DARK_LEVEL / 4))
    exposure = np.median(logs.mean(axis=1))
    balance = np.median(logs - logs.mean(axis=1, keepdims=True), axis=0)
    limits = np.log([MAX_EXPOSURE_RATIO, MAX_WHITE_BALANCE_RATIO])
    return np.exp(np.clip(exposure, -limits[0], limits[0]) + balance.clip(-limits[1], limits[1]))


def _to_features(colors: np.ndarray) -> np.ndarray:
    """Convert colors to log brightness and chroma, in units of their noise."""
    brightness = colors.mean(axis=1, keepdims=True)
    chroma = (colors - brightness) / (brightness + DARK_LEVEL)
    return np.hstack([np.log(brightness + DARK_LEVEL) / LOG_BRIGHTNESS_SIGMA, chroma / CHROMA_SIGMA])


def _refine_pose(first: ScannedSurface, second: ScannedSurface, match: Match) -> np.ndarray:
    """Refine a pose by colored ICP (Park et al. 2017), with Cauchy weights."""
    pose, surface, rows = match.first_from_second, first.surface, second.seen_rows[: FINE_POINTS // 2]
    for (ours, gradients), (theirs, _) in zip(first.pyramid, second.pyramid, strict=True):
        for _ in range(COLOR_ROUNDS):
            points = transform_points(pose, second.surface.points[rows])
            partners, heights, sideways = surface.locate(points)
            is_seen = first.seen[partners]
            weights = np.where(is_seen, 1, GUESS_TRUST) / np.hypot(1, heights / surface.voxel)
            errors = ours[partners] + np.einsum("nci,ni->nc", gradients[partners], sideways)
            errors -= theirs[rows] * match.gains
            color_weights = (is_seen * weights)[:, None] / np.hypot(1, errors / MAX_COLOR_RESIDUAL)
            all_weights = np.column_stack([weights, VOXELS_PER_COLOR * surface.voxel * color_weights])
            directions = np.concatenate([surface.normals[partners, None], gradients[partners]], axis=1)
            directions = (all_weights[..., None] * directions).reshape(-1, 3)
            residuals = all_weights * np.column_stack([heights, errors])
            pose = solve_rigid_step(points.repeat(4, axis=0), directions, residuals.ravel()) @ pose
    return pose


def _blur_with_gradients(scan: ScannedSurface, steps: int) -> tuple[np.ndarray, np.ndarray]:
    surface = scan.surface
    sums = np.column_stack([scan.colors, np.ones(len(surface))]) * scan.seen[:, None]
    for _ in range(steps):
        sums = surface.smooth(sums)
    colors = sums[:, :3] / np.maximum(sums[:, 3:], 1e-12)
    rows, columns = surface.adjacency.nonzero()
    offsets = (surface.points[columns] - surface.points[rows]) * scan.seen[columns, None]
    spreads, changes = np.zeros((2, len(surface), 3, 3))
    np.add.at(spreads, rows, offsets[:, :, None] * offsets[:, None])
    np.add.at(changes, rows, offsets[:, :, None] * (colors[columns] - colors[rows])[:, None])
    # The first term keeps the gradient in the tangent plane.
    spreads += surface.spacing**2 * (
        10 * surface.normals[:, :, None] * surface.normals[:, None] + 0.1 * np.eye(3)
    )
    return colors, np.linalg.solve(spreads, changes).mT
