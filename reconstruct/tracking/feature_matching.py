"""The motion between two views with no first guess, from SIFT features that have depth."""

from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.scans.pyramid import Thumbnail

FEATURE_SIDE_PX = 480  # Of the glances that features are found in.
MAX_FEATURES = 700
MIN_SIFT_CONTRAST = 0.015
LOWE_RATIO = 0.85  # Of the distances to the best match and to the second.
RANSAC_ITERATIONS, MIN_INLIERS = 600, 8
INLIER_TOLERANCE = 0.025  # As a share of depth.


class Features(NamedTuple):
    points: np.ndarray  # (N, 3), in the camera's frame
    descriptors: np.ndarray  # (N, 128) uint8


class FeatureMatch(NamedTuple):
    target_from_source: np.ndarray
    inliers: int


def detect_features(glance: Thumbnail) -> Features:
    grey = cv2.cvtColor(glance.rgba, cv2.COLOR_RGBA2GRAY)
    usable = (glance.depth > 0) & (glance.rgba[..., 3] > 0)
    sift = cv2.SIFT.create(contrastThreshold=MIN_SIFT_CONTRAST)
    found, descriptors = sift.detectAndCompute(grey, usable.astype(np.uint8))
    if not found:
        return Features(np.zeros((0, 3)), np.zeros((0, 128), np.uint8))
    order = sorted(
        range(len(found)), key=lambda row: (-found[row].response, *found[row].pt, found[row].angle)
    )
    kept, descriptors = [found[row] for row in order[:MAX_FEATURES]], descriptors[order[:MAX_FEATURES]]
    pixels = np.array([(*point.pt, 1) for point in kept])
    depths = glance.depth[
        tuple(np.minimum(np.rint(pixels[:, 1::-1]).astype(int), np.subtract(grey.shape, 1)).T)
    ]
    points = pixels @ np.linalg.inv(glance.intrinsics).T * depths[:, None]
    return Features(points[depths > 0], descriptors[depths > 0].astype(np.uint8))


def match_descriptors(source: Features, target: Features) -> np.ndarray:
    """(N, 6): points of the source, each beside the one of the target that alone looks like it."""
    if min(len(source.points), len(target.points)) < MIN_INLIERS:
        return np.zeros((0, 6))
    ours, theirs = (
        np.sqrt(d / (d.sum(axis=1, keepdims=True) + 1e-9), dtype=np.float32) for _, d in (source, target)
    )
    likeness = ours @ theirs.T
    best, (second, first) = likeness.argmax(axis=1), np.partition(likeness, -2, axis=1)[:, -2:].T
    distinct = (1 - first < LOWE_RATIO**2 * (1 - second)) & (
        likeness.argmax(axis=0)[best] == np.arange(len(best))
    )
    # SIFT lists a point once for each of its orientations.
    return np.unique(np.hstack([source.points[distinct], target.points[best[distinct]]]), axis=0)


def match_features(source: Features, target: Features, *, scaled: bool = False) -> FeatureMatch | None:
    """The rigid motion, or with `scaled` the similarity, that most pairs of like features agree on."""
    pairs = match_descriptors(source, target)
    if len(pairs) < MIN_INLIERS:
        return None
    starts, ends = pairs[:, :3], pairs[:, 3:]

    def inliers(motion: np.ndarray) -> np.ndarray:
        moved = starts @ motion[..., :3, :3].mT + motion[..., None, :3, 3]
        return np.linalg.norm(moved - ends, axis=-1) < INLIER_TOLERANCE * ends[:, 2]

    triples = np.random.default_rng(0).integers(len(pairs), size=(RANSAC_ITERATIONS, 3))
    votes = inliers(fit_kabsch(starts[triples], ends[triples], scaled=scaled))
    kept = votes[votes.sum(axis=1).argmax()]
    if kept.sum() < MIN_INLIERS:
        return None
    motion = fit_kabsch(starts[kept], ends[kept], scaled=scaled)
    return FeatureMatch(motion, int(inliers(motion).sum()))


def fit_kabsch(starts: np.ndarray, ends: np.ndarray, *, scaled: bool = False) -> np.ndarray:
    """(..., 4, 4): what carries (..., N, 3) points nearest to their partners."""
    middles = [points.mean(axis=-2, keepdims=True) for points in (starts, ends)]
    starts, ends = starts - middles[0], ends - middles[1]
    left, _, right = np.linalg.svd(ends.mT @ starts)
    left[..., 2] *= np.sign(np.linalg.det(left @ right))[..., None]
    linear = left @ right
    if scaled:  # The ratio of the spreads, which poor partners do not pull towards zero.
        spreads = [(points**2).sum(axis=(-2, -1), keepdims=True) + 1e-30 for points in (starts, ends)]
        linear *= np.sqrt(spreads[1] / spreads[0])
    motion = np.zeros((*linear.shape[:-2], 4, 4))
    motion[..., :3, :3], motion[..., 3, 3] = linear, 1
    motion[..., :3, 3] = (middles[1] - middles[0] @ linear.mT)[..., 0, :]
    return motion
