"""Find a known shape in a point cloud by point pair feature (PPF) voting (Drost et al. 2010).

Two oriented points have a distance and three angles that are invariant to rigid motion. Each scene pair looks
up the model pairs with the same feature, and votes for a model point and a rotation about its normal.
"""

import numpy as np
from scipy.spatial import KDTree

from reconstruct.core.transforms import invert, make_pose, rotation_about_z
from simbridge.calibration.point_clouds import OrientedPoints

ANGLE_BINS = 12
ROTATION_BINS = 24
MAX_PAIR_LENGTH_SHARE = 0.6  # The longest point pair, as a share of the model's diagonal.
MAX_REFERENCE_POINTS = 500
MAX_PARTNERS = 500
MAX_PAIRS_PER_FEATURE = 400  # A feature that more model pairs share is too common to vote.
PLANE_RADIUS_SPACINGS = 3.0
MAX_COPLANAR_SHARE = 0.85  # A point with a larger share of coplanar neighbors lies on a plane.


def match_point_pair_features(model: OrientedPoints, scene: OrientedPoints, voxel: float) -> list[np.ndarray]:
    """Return `scene_from_model` candidates, most voted first, for two clouds downsampled to `voxel`."""
    scene = _remove_planes(scene, voxel)
    rng = np.random.default_rng(0)
    if min(len(scene.points), len(model.points)) < 3:
        return []
    max_length = MAX_PAIR_LENGTH_SHARE * float(np.linalg.norm(np.ptp(model.points, axis=0)))
    model_rows = np.arange(len(model.points))
    pairs = [_compute_pair_features(model, anchor, model_rows, voxel) for anchor in range(len(model_rows))]
    keys, angles = (np.concatenate(column) for column in zip(*pairs, strict=True))
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    angles = angles[order]
    anchors = order // len(model.points)
    tree = KDTree(scene.points)
    candidates = []
    for anchor in rng.permutation(len(scene.points))[:MAX_REFERENCE_POINTS]:
        partners = rng.permutation(tree.query_ball_point(scene.points[anchor], max_length))[:MAX_PARTNERS]
        scene_keys, scene_angles = _compute_pair_features(scene, anchor, partners, voxel)
        first = np.searchsorted(keys, scene_keys)
        counts = np.searchsorted(keys, scene_keys, "right") - first
        counts[counts > MAX_PAIRS_PER_FEATURE] = 0
        rows = np.repeat(first - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        rotations = np.repeat(scene_angles, counts) - angles[rows]
        bins = np.rint(rotations / (2 * np.pi) * ROTATION_BINS).astype(int) % ROTATION_BINS
        votes = np.bincount(anchors[rows] * ROTATION_BINS + bins, minlength=1)
        point, angle_bin = divmod(int(votes.argmax()), ROTATION_BINS)
        about_normal = make_pose(rotation_about_z(2 * np.pi * angle_bin / ROTATION_BINS))
        pose = _make_local_frame(scene, anchor) @ about_normal @ invert(_make_local_frame(model, point))
        candidates.append((votes.max(), pose))
    return [pose for _, pose in sorted(candidates, key=lambda pair: -pair[0])]


def _make_local_frame(cloud: OrientedPoints, row: int) -> np.ndarray:
    """Return the pose of a frame that has its origin at a point and its z axis along the point's normal."""
    z = cloud.normals[row]
    x = np.cross(z, np.eye(3)[np.abs(z).argmin()])
    x /= np.linalg.norm(x)
    return make_pose(np.column_stack([x, np.cross(z, x), z]), cloud.points[row])


def _compute_pair_features(
    cloud: OrientedPoints, anchor: int, partners: np.ndarray, spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's quantized feature as an integer, and its angle about the anchor's normal."""
    points, normals = cloud.select(partners).transform(invert(_make_local_frame(cloud, anchor)))
    lengths = np.linalg.norm(points, axis=1) + 1e-12
    along_normal = np.einsum("ij,ij->i", points, normals)
    cosines = np.array([points[:, 2] / lengths, along_normal / lengths, normals[:, 2]])
    bins = np.rint(np.arccos(cosines.clip(-1, 1)) / np.pi * ANGLE_BINS).astype(int)
    keys = (lengths / spacing).astype(int) * 16**3 + np.array([1, 16, 16**2]) @ bins
    return keys, np.arctan2(points[:, 1], points[:, 0])


def _remove_planes(cloud: OrientedPoints, spacing: float) -> OrientedPoints:
    """Remove the points of tables and walls, which would otherwise cast most of the votes."""
    if len(cloud.points) < 30:
        return cloud
    gaps, neighbors = KDTree(cloud.points).query(cloud.points, 24)
    heights = np.einsum("ijk,ik->ij", cloud.points[neighbors] - cloud.points[:, None], cloud.normals)
    parallel = np.einsum("ijk,ik->ij", cloud.normals[neighbors], cloud.normals) > 0.9
    flat = parallel & (np.abs(heights) < spacing / 2) & (gaps < PLANE_RADIUS_SPACINGS * spacing)
    return cloud.select(flat.mean(axis=1) < MAX_COPLANAR_SHARE)
