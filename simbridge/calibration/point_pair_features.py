"""Guess where a known shape lies in a cloud, by the votes of point pairs (Drost et al. 2010).

Two points with normals have a distance and three angles that no motion changes. Each pair of the cloud looks
up the model's pairs that share them, and votes for a point of the model and a turn about its normal.
"""

import numpy as np
from scipy.spatial import KDTree

from reconstruct.core.transforms import invert, make_pose, rotation_about_z
from simbridge.calibration.point_clouds import OrientedPoints

ANGLE_BINS, ROTATION_BINS = 12, 24
MAX_PAIR_LENGTH_SHARE = 0.6  # Of the model's size.
MAX_REFERENCE_POINTS, MAX_PARTNERS = 500, 500
MAX_PAIRS_PER_FEATURE = 400  # Features that more of the model's pairs share say nothing.
PLANE_RADIUS_SPACINGS, MAX_COPLANAR_SHARE = 3.0, 0.85  # In spacings; and of the neighbours within that.


def match_point_pair_features(
    model: OrientedPoints, scene: OrientedPoints, spacing: float
) -> list[np.ndarray]:
    """`scene_from_model`, with the most votes first. Both clouds are thinned to `spacing`."""
    scene, random = _remove_planes(scene, spacing), np.random.default_rng(0)
    if min(len(scene.points), len(model.points)) < 3:
        return []
    longest = MAX_PAIR_LENGTH_SHARE * float(np.linalg.norm(np.ptp(model.points, axis=0)))
    pairs = [
        _compute_pair_features(model, anchor, np.arange(len(model.points)), spacing)
        for anchor in range(len(model.points))
    ]
    keys, turns = (np.concatenate(column) for column in zip(*pairs, strict=True))
    order = np.argsort(keys, kind="stable")
    keys, turns, anchors = keys[order], turns[order], order // len(model.points)
    tree, found = KDTree(scene.points), []
    for anchor in random.permutation(len(scene.points))[:MAX_REFERENCE_POINTS]:
        partners = random.permutation(tree.query_ball_point(scene.points[anchor], longest))[:MAX_PARTNERS]
        own_keys, own_turns = _compute_pair_features(scene, anchor, partners, spacing)
        first = np.searchsorted(keys, own_keys)
        counts = np.searchsorted(keys, own_keys, "right") - first
        counts[counts > MAX_PAIRS_PER_FEATURE] = 0
        rows = np.repeat(first - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        bins = (
            np.rint((np.repeat(own_turns, counts) - turns[rows]) / (2 * np.pi) * ROTATION_BINS).astype(int)
            % ROTATION_BINS
        )
        votes = np.bincount(anchors[rows] * ROTATION_BINS + bins, minlength=1)
        point, turn = divmod(int(votes.argmax()), ROTATION_BINS)
        about_normal = make_pose(rotation_about_z(2 * np.pi * turn / ROTATION_BINS))
        found.append(
            (
                votes.max(),
                _make_local_frame(scene, anchor) @ about_normal @ invert(_make_local_frame(model, point)),
            )
        )
    return [pose for _, pose in sorted(found, key=lambda pair: -pair[0])]


def _make_local_frame(cloud: OrientedPoints, row: int) -> np.ndarray:
    """At a point, with z along its normal."""
    z = cloud.normals[row]
    x = np.cross(z, np.eye(3)[np.abs(z).argmin()])
    x /= np.linalg.norm(x)
    return make_pose(np.column_stack([x, np.cross(z, x), z]), cloud.points[row])


def _compute_pair_features(
    cloud: OrientedPoints, anchor: int, partners: np.ndarray, spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's feature as one number, and the partner's bearing about the anchor's normal."""
    points, normals = cloud.select(partners).transform(invert(_make_local_frame(cloud, anchor)))
    lengths = np.linalg.norm(points, axis=1) + 1e-12
    cosines = np.array(
        [points[:, 2] / lengths, np.einsum("ij,ij->i", points, normals) / lengths, normals[:, 2]]
    )
    bins = np.rint(np.arccos(cosines.clip(-1, 1)) / np.pi * ANGLE_BINS).astype(int)
    keys = (lengths / spacing).astype(int) * 16**3 + np.array([1, 16, 16**2]) @ bins
    return keys, np.arctan2(points[:, 1], points[:, 0])


def _remove_planes(cloud: OrientedPoints, spacing: float) -> OrientedPoints:
    """Tables and walls have most of the points, and would take most of the votes."""
    if len(cloud.points) < 30:
        return cloud
    gaps, near = KDTree(cloud.points).query(cloud.points, 24)
    heights = np.einsum("ijk,ik->ij", cloud.points[near] - cloud.points[:, None], cloud.normals)
    alike = np.einsum("ijk,ik->ij", cloud.normals[near], cloud.normals) > 0.9
    flat = alike & (np.abs(heights) < spacing / 2) & (gaps < PLANE_RADIUS_SPACINGS * spacing)
    return cloud.select(flat.mean(axis=1) < MAX_COPLANAR_SHARE)
