"""Estimate the relative pose of two RGB-D views without an initial guess, by SIFT matching and RANSAC."""

from typing import NamedTuple

import cv2
import numpy as np

from reconstruct.scans.pyramid import Thumbnail

FEATURE_SIDE_PX = 480  # The longest side of the thumbnails in which features are detected.
MAX_FEATURES = 700
MIN_SIFT_CONTRAST = 0.015
LOWE_RATIO = 0.85  # The largest ratio of the best descriptor distance to the second best.
RANSAC_ITERATIONS = 600
MIN_INLIERS = 8
INLIER_TOLERANCE = 0.025  # The largest error of an inlier, as a fraction of its depth.


class Features(NamedTuple):
    points: np.ndarray  # (N, 3), in the camera's frame
    descriptors: np.ndarray  # (N, 128) uint8


class FeatureMatch(NamedTuple):
    target_from_source: np.ndarray
    inliers: int


def detect_features(thumbnail: Thumbnail) -> Features:
    """Detect the strongest SIFT features that have depth, and back-project them to the camera frame."""
    gray = cv2.cvtColor(thumbnail.rgba, cv2.COLOR_RGBA2GRAY)
    usable = (thumbnail.depth > 0) & (thumbnail.rgba[..., 3] > 0)
    sift = cv2.SIFT.create(contrastThreshold=MIN_SIFT_CONTRAST)
    keypoints, descriptors = sift.detectAndCompute(gray, usable.astype(np.uint8))
    if not keypoints:
        return Features(np.zeros((0, 3)), np.zeros((0, 128), np.uint8))
    ranks = [(-point.response, *point.pt, point.angle) for point in keypoints]
    strongest = sorted(range(len(keypoints)), key=lambda row: ranks[row])[:MAX_FEATURES]
    pixels = np.array([(*keypoints[row].pt, 1) for row in strongest])
    rows, columns = np.minimum(np.rint(pixels[:, 1::-1]).astype(int), np.subtract(gray.shape, 1)).T
    depths = thumbnail.depth[rows, columns]
    points = pixels @ np.linalg.inv(thumbnail.intrinsics).T * depths[:, None]
    return Features(points[depths > 0], descriptors[strongest][depths > 0].astype(np.uint8))


def match_descriptors(source: Features, target: Features) -> np.ndarray:
    """Return (N, 6) matched source and target points, by RootSIFT with ratio and mutual-nearest tests."""
    if min(len(source.points), len(target.points)) < MIN_INLIERS:
        return np.zeros((0, 6))
    source_roots, target_roots = (
        np.sqrt(d / (d.sum(axis=1, keepdims=True) + 1e-9), dtype=np.float32) for _, d in (source, target)
    )
    similarity = source_roots @ target_roots.T
    best = similarity.argmax(axis=1)
    second, first = np.partition(similarity, -2, axis=1)[:, -2:].T
    is_mutual = similarity.argmax(axis=0)[best] == np.arange(len(best))
    distinct = (1 - first < LOWE_RATIO**2 * (1 - second)) & is_mutual
    # SIFT lists a point once for each of its orientations.
    return np.unique(np.hstack([source.points[distinct], target.points[best[distinct]]]), axis=0)


def match_features(source: Features, target: Features, *, scaled: bool = False) -> FeatureMatch | None:
    """Fit a rigid transform, or with `scaled` a similarity, by RANSAC. Return None on too few inliers."""
    pairs = match_descriptors(source, target)
    if len(pairs) < MIN_INLIERS:
        return None
    starts, ends = pairs[:, :3], pairs[:, 3:]

    def find_inliers(motion: np.ndarray) -> np.ndarray:
        moved = starts @ motion[..., :3, :3].mT + motion[..., None, :3, 3]
        return np.linalg.norm(moved - ends, axis=-1) < INLIER_TOLERANCE * ends[:, 2]

    triples = np.random.default_rng(0).integers(len(pairs), size=(RANSAC_ITERATIONS, 3))
    votes = find_inliers(fit_kabsch(starts[triples], ends[triples], scaled=scaled))
    consensus = votes[votes.sum(axis=1).argmax()]
    if consensus.sum() < MIN_INLIERS:
        return None
    motion = fit_kabsch(starts[consensus], ends[consensus], scaled=scaled)
    return FeatureMatch(motion, int(find_inliers(motion).sum()))


def fit_kabsch(starts: np.ndarray, ends: np.ndarray, *, scaled: bool = False) -> np.ndarray:
    """Return the (..., 4, 4) transforms that best map (..., N, 3) `starts` to `ends` (Kabsch's method)."""
    centroids = [points.mean(axis=-2, keepdims=True) for points in (starts, ends)]
    starts, ends = starts - centroids[0], ends - centroids[1]
    left, _, right = np.linalg.svd(ends.mT @ starts)
    left[..., 2] *= np.sign(np.linalg.det(left @ right))[..., None]
    linear = left @ right
    if scaled:  # Unlike the least-squares scale, the ratio of spreads is not biased low by bad matches.
        spreads = [(points**2).sum(axis=(-2, -1), keepdims=True) + 1e-30 for points in (starts, ends)]
        linear *= np.sqrt(spreads[1] / spreads[0])
    motion = np.zeros((*linear.shape[:-2], 4, 4))
    motion[..., :3, :3], motion[..., 3, 3] = linear, 1
    motion[..., :3, 3] = (centroids[1] - centroids[0] @ linear.mT)[..., 0, :]
    return motion
