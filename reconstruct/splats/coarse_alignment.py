"""First guesses at the similarity between two reconstructions of one place, which share no frame or unit."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
from scipy.spatial import KDTree

from reconstruct.core.transforms import about_z, look_at, rigid, transform_points
from reconstruct.scans.thumbnails import Glance
from reconstruct.tracking import feature_matching as features

CORE = 0.7  # The share of the points, nearest the middle, that give a cloud its axes.
TURNS, STEPS, POINTS_MOVED = 18, 14, 500
COLOR_WEIGHT = 0.8  # A difference from black to white counts as this many radii.
BEST_KEPT = 3

AZIMUTHS, ELEVATION = 8, np.radians(50)
DISTANCES = (1.2, 2.8)  # In radii.


def unit_from_cloud(points: np.ndarray) -> np.ndarray:
    """A similarity that centres a cloud, gives it a median radius of 1, and lays it flat in x and y."""
    middle = np.median(points, axis=0)
    radii = np.linalg.norm(points - middle, axis=1)
    core = points[radii <= np.quantile(radii, CORE)] - middle
    axes = np.linalg.eigh(core.T @ core)[1][:, ::-1].T
    axes[2] *= np.linalg.det(axes)
    return rigid(axes / max(np.median(radii), 1e-12)) @ rigid(None, -middle)


def by_shape(source: np.ndarray, target: np.ndarray) -> list[np.ndarray]:
    """From (N, 6) points with colours, each cloud in its unit frame: closest points, from every turn."""
    clouds = [
        np.hstack([c[:, :3], COLOR_WEIGHT * (c[:, 3:] - np.median(c[:, 3:], axis=0))])
        for c in (source, target)
    ]
    trees, results = [KDTree(cloud) for cloud in clouds], []
    for turn, side in product(range(TURNS), (1, -1)):
        motion = rigid(about_z(2 * np.pi * turn / TURNS) * (1, side, side))
        for _ in range(STEPS):
            # Partners are sought both ways, or else the source would shrink onto one spot of the target.
            starts, ends, gaps = [], [], []
            for own, carry in enumerate((motion, np.linalg.inv(motion))):
                some = clouds[own][:POINTS_MOVED]
                gap, rows = trees[1 - own].query(
                    np.hstack([transform_points(carry, some[:, :3]), some[:, 3:]]), eps=0.5
                )
                near = gap <= np.quantile(gap, CORE)
                pair = (some[near, :3], clouds[1 - own][rows[near], :3])
                starts.append(pair[own])
                ends.append(pair[1 - own])
                gaps.append(gap[near].mean())
            motion = features.best_motion(np.concatenate(starts), np.concatenate(ends), scaled=True)
        results.append((sum(gaps), motion))
    return _distinct([motion for _, motion in sorted(results, key=lambda result: result[0])])


def by_looks(
    draw: Callable[[np.ndarray], Glance], photos: Sequence[tuple[Glance, np.ndarray]]
) -> list[np.ndarray]:
    """From features. `draw` shows the source from a pose in its unit frame, and each photo has its pose."""
    seen, results = [(features.features_of(glance), pose) for glance, pose in photos], []
    for turn, side, distance in product(range(AZIMUTHS), (1, -1), DISTANCES):
        outward = about_z(2 * np.pi * turn / AZIMUTHS) @ (np.cos(ELEVATION), 0, side * np.sin(ELEVATION))
        camera = look_at(distance * outward, (0, 0, 0), (0, 0, side))
        drawn = features.features_of(draw(camera))
        for photo, pose in seen:
            if found := features.match(drawn, photo, scaled=True):
                results.append((found.inliers, pose @ found.target_from_source @ np.linalg.inv(camera)))
    return _distinct([motion for _, motion in sorted(results, key=lambda result: -result[0])])


def _distinct(motions: list[np.ndarray]) -> list[np.ndarray]:
    kept: list[np.ndarray] = []
    for motion in (motion for motion in motions if np.linalg.det(motion) > 1e-12):
        if all(np.abs(np.linalg.solve(other, motion) - np.eye(4)).max() > 0.1 for other in kept):
            kept.append(motion)
    return kept[:BEST_KEPT]
