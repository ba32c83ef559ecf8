"""Guess where a known shape lies in a cloud, by the votes of point pairs (Drost et al. 2010).

Two points with normals have a distance and three angles that no motion changes. Each pair of the cloud looks
up the model's pairs that share them, and votes for a point of the model and a turn about its normal.
"""

import numpy as np
from scipy.spatial import KDTree

from reconstruct.core.transforms import about_z, invert, rigid
from simbridge.calibration.point_clouds import Cloud

ANGLE_BINS, TURN_BINS = 12, 24
LONGEST_PAIR = 0.6  # Of the model's size.
ANCHORS, PARTNERS = 500, 500
CROWDED = 400  # Features that more of the model's pairs share say nothing.
FLAT_REACH, FLAT_SHARE = 3.0, 0.85  # In spacings; and of the neighbours within that.


def guesses(model: Cloud, scene: Cloud, spacing: float) -> list[np.ndarray]:
    """`scene_from_model`, with the most votes first. Both clouds are thinned to `spacing`."""
    scene, random = _without_planes(scene, spacing), np.random.default_rng(0)
    if min(len(scene.points), len(model.points)) < 3:
        return []
    longest = LONGEST_PAIR * float(np.linalg.norm(np.ptp(model.points, axis=0)))
    pairs = [
        _pairs(model, anchor, np.arange(len(model.points)), spacing) for anchor in range(len(model.points))
    ]
    keys, turns = (np.concatenate(column) for column in zip(*pairs, strict=True))
    order = np.argsort(keys, kind="stable")
    keys, turns, anchors = keys[order], turns[order], order // len(model.points)
    tree, found = KDTree(scene.points), []
    for anchor in random.permutation(len(scene.points))[:ANCHORS]:
        partners = random.permutation(tree.query_ball_point(scene.points[anchor], longest))[:PARTNERS]
        own_keys, own_turns = _pairs(scene, anchor, partners, spacing)
        first = np.searchsorted(keys, own_keys)
        counts = np.searchsorted(keys, own_keys, "right") - first
        counts[counts > CROWDED] = 0
        rows = np.repeat(first - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        bins = (
            np.rint((np.repeat(own_turns, counts) - turns[rows]) / (2 * np.pi) * TURN_BINS).astype(int)
            % TURN_BINS
        )
        votes = np.bincount(anchors[rows] * TURN_BINS + bins, minlength=1)
        point, turn = divmod(int(votes.argmax()), TURN_BINS)
        about_normal = rigid(about_z(2 * np.pi * turn / TURN_BINS))
        found.append((votes.max(), _frame(scene, anchor) @ about_normal @ invert(_frame(model, point))))
    return [pose for _, pose in sorted(found, key=lambda pair: -pair[0])]


def _frame(cloud: Cloud, row: int) -> np.ndarray:
    """At a point, with z along its normal."""
    z = cloud.normals[row]
    x = np.cross(z, np.eye(3)[np.abs(z).argmin()])
    x /= np.linalg.norm(x)
    return rigid(np.column_stack([x, np.cross(z, x), z]), cloud.points[row])


def _pairs(cloud: Cloud, anchor: int, partners: np.ndarray, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's feature as one number, and the partner's bearing about the anchor's normal."""
    points, normals = cloud.select(partners).transform(invert(_frame(cloud, anchor)))
    lengths = np.linalg.norm(points, axis=1) + 1e-12
    cosines = np.array(
        [points[:, 2] / lengths, np.einsum("ij,ij->i", points, normals) / lengths, normals[:, 2]]
    )
    bins = np.rint(np.arccos(cosines.clip(-1, 1)) / np.pi * ANGLE_BINS).astype(int)
    keys = (lengths / spacing).astype(int) * 16**3 + np.array([1, 16, 16**2]) @ bins
    return keys, np.arctan2(points[:, 1], points[:, 0])


def _without_planes(cloud: Cloud, spacing: float) -> Cloud:
    """Tables and walls have most of the points, and would take most of the votes."""
    if len(cloud.points) < 30:
        return cloud
    gaps, near = KDTree(cloud.points).query(cloud.points, 24)
    heights = np.einsum("ijk,ik->ij", cloud.points[near] - cloud.points[:, None], cloud.normals)
    alike = np.einsum("ijk,ik->ij", cloud.normals[near], cloud.normals) > 0.9
    flat = alike & (np.abs(heights) < spacing / 2) & (gaps < FLAT_REACH * spacing)
    return cloud.select(flat.mean(axis=1) < FLAT_SHARE)
