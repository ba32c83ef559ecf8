"""First guesses at the similarity between two reconstructions of one place, which share no frame or unit."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
from scipy.spatial import KDTree

from reconstruct.core.transforms import look_at, make_pose, rotation_about_z, transform_points
from reconstruct.scans.thumbnails import Thumbnail
from reconstruct.tracking import feature_matching as features

CORE_SHARE = 0.7  # The share of the points, nearest the middle, that give a cloud its axes.
ICP_START_YAWS, ICP_ITERATIONS, ICP_POINTS = 18, 14, 500
COLOR_WEIGHT = 0.8  # A difference from black to white counts as this many radii.
MAX_INITIAL_ALIGNMENTS = 3

VIEW_AZIMUTHS, VIEW_ELEVATION_RAD = 8, np.radians(50)
VIEW_DISTANCES_RADII = (1.2, 2.8)  # In radii.


def normalize_cloud(points: np.ndarray) -> np.ndarray:
    """A similarity that centres a cloud, gives it a median radius of 1, and lays it flat in x and y."""
    middle = np.median(points, axis=0)
    radii = np.linalg.norm(points - middle, axis=1)
    core = points[radii <= np.quantile(radii, CORE_SHARE)] - middle
    axes = np.linalg.eigh(core.T @ core)[1][:, ::-1].T
    axes[2] *= np.linalg.det(axes)
    return make_pose(axes / max(np.median(radii), 1e-12)) @ make_pose(None, -middle)


def align_by_icp(source: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
    """From (N, 6) points with colours, each cloud in its unit frame: closest points, from every turn."""
    clouds = [
        np.hstack([c[:, :3], COLOR_WEIGHT * (c[:, 3:] - np.median(c[:, 3:], axis=0))])
        for c in (source, target)
    ]
    trees, results = [KDTree(cloud) for cloud in clouds], []
    for turn, side in product(range(ICP_START_YAWS), (1, -1)):
        motion = make_pose(rotation_about_z(2 * np.pi * turn / ICP_START_YAWS) * (1, side, side))
        for _ in range(ICP_ITERATIONS):
            # Partners are sought both ways, or else the source would shrink onto one spot of the target.
            starts, ends, gaps = [], [], []
            for own, carry in enumerate((motion, np.linalg.inv(motion))):
                some = clouds[own][:ICP_POINTS]
                gap, rows = trees[1 - own].query(
                    np.hstack([transform_points(carry, some[:, :3]), some[:, 3:]]), eps=0.5
                )
                near = gap <= np.quantile(gap, CORE_SHARE)
                pair = (some[near, :3], clouds[1 - own][rows[near], :3])
                starts.append(pair[own])
                ends.append(pair[1 - own])
                gaps.append(gap[near].mean())
            motion = features.fit_kabsch(np.concatenate(starts), np.concatenate(ends), scaled=True)
        results.append((sum(gaps), motion))
    return _keep_distinct([motion for _, motion in sorted(results, key=lambda result: result[0])])


def align_by_features(
    draw: Callable[[np.ndarray], Thumbnail], photos: Sequence[tuple[Thumbnail, np.ndarray]]
) -> list[np.ndarray]:
    """From features. `draw` shows the source from a pose in its unit frame, and each photo has its pose."""
    seen, results = [(features.detect_features(glance), pose) for glance, pose in photos], []
    for turn, side, distance in product(range(VIEW_AZIMUTHS), (1, -1), VIEW_DISTANCES_RADII):
        outward = rotation_about_z(2 * np.pi * turn / VIEW_AZIMUTHS) @ (
            np.cos(VIEW_ELEVATION_RAD),
            0,
            side * np.sin(VIEW_ELEVATION_RAD),
        )
        camera = look_at(distance * outward, (0, 0, 0), (0, 0, side))
        drawn = features.detect_features(draw(camera))
        for photo, pose in seen:
            if found := features.match_features(drawn, photo, scaled=True):
                results.append((found.inliers, pose @ found.target_from_source @ np.linalg.inv(camera)))
    return _keep_distinct([motion for _, motion in sorted(results, key=lambda result: -result[0])])


def _keep_distinct(motions: list[np.ndarray]) -> list[np.ndarray]:
    kept: list[np.ndarray] = []
    for motion in (motion for motion in motions if np.linalg.det(motion) > 1e-12):
        if all(np.abs(np.linalg.solve(other, motion) - np.eye(4)).max() > 0.1 for other in kept):
            kept.append(motion)
    return kept[:MAX_INITIAL_ALIGNMENTS]
