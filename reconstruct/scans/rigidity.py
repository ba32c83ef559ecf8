"""Score photos of a flat scene at depth frames by whether their matched features form one rigid shape there.

The homography between two photos of a plane depends on the plane's tilt and distance in each. So features
that are lifted to 3D by the right two depth images are congruent, and by others they are distorted.
This needs neither poses nor steps in depth.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from scipy.linalg import orthogonal_procrustes

from reconstruct.core.pinhole import scale_camera
from reconstruct.scans.edges import sample_image
from reconstruct.scans.images import BrokenFrameError, ImageSource, read_color
from reconstruct.scans.scan import Scan
from reconstruct.scans.thumbnails import Thumbnail, make_frame_thumbnail

SIFT_SIDE_PX, DEPTH_SIDE_PX = 400, 64
MAX_FEATURES, MIN_SIFT_CONTRAST = 500, 0.015
MAX_MATCH_ERROR_PX = 1.5
MIN_MATCHES = 20
MIN_FEATURE_SPREAD = (
    0.1  # As a share of depth. Across a smaller patch, the noise of depth looks like distortion.
)
# The median error of the fit, as a share of the points' spread, that scores a half. A phone's right pairs
# have 0.005 to 0.016.
STRAIN_TOLERANCE = 0.03
CACHED_FEATURE_SETS, CACHED_DEPTHS = 96, 1024


class _Features(NamedTuple):
    rays: np.ndarray  # (N, 3), with z = 1
    descriptors: np.ndarray
    focal_px: float


class FeatureRigidity:
    """Compares two photos, each laid on a depth frame."""

    def __init__(self, scan: Scan, photos: Mapping[int, ImageSource]) -> None:
        self._scan, self._photos = scan, photos
        self._features = lru_cache(maxsize=CACHED_FEATURE_SETS)(self._detect_features)
        self._matches = lru_cache(maxsize=CACHED_FEATURE_SETS)(self._match_features)
        self._depth = lru_cache(maxsize=CACHED_DEPTHS)(self._shrink_depth)

    def compare(self, first: tuple[int, int], second: tuple[int, int]) -> float | None:
        """Return how nearly congruent the matched points are, from 0 to 1, by Procrustes analysis.

        Each argument is a photo's key and a frame's index. The result is None if too few features match.
        """
        (photo, frame), (other_photo, other_frame) = sorted([first, second])
        if (rays := self._matches(photo, other_photo)) is None:
            return None
        points = np.stack([self._back_project(rays[0], frame), self._back_project(rays[1], other_frame)])
        points = points[:, np.isfinite(points).all(axis=(0, 2))]
        if points.shape[1] < MIN_MATCHES:
            return None
        source, target = points - points.mean(axis=1, keepdims=True)
        spread = np.linalg.norm(target, axis=1).mean()
        if spread < MIN_FEATURE_SPREAD * points[1, :, 2].mean():
            return None
        errors = np.linalg.norm(source @ orthogonal_procrustes(source, target)[0] - target, axis=1)
        strain = np.median(errors) / spread
        return float(1 / (1 + (strain / STRAIN_TOLERANCE) ** 2))

    def _back_project(self, rays: np.ndarray, frame: int) -> np.ndarray:
        """Return the (N, 3) points on the rays, with NaN where the frame has no depth."""
        glance = self._depth(frame)
        depth = np.where(glance.depth > 0, glance.depth, np.float32(np.nan))
        return rays * sample_image(depth[..., None], rays @ glance.intrinsics[:2].T, outside=np.nan)

    def _shrink_depth(self, frame: int) -> Thumbnail:
        return make_frame_thumbnail(self._scan.load_without_color(frame), DEPTH_SIDE_PX)

    def _match_features(self, first: int, second: int) -> np.ndarray | None:
        """Return (2, N, 3) rays of the matches that fit one homography."""
        source, target = self._features(first), self._features(second)
        if source is None or target is None:
            return None
        matches = cv2.BFMatcher(crossCheck=True).match(source.descriptors, target.descriptors)
        if len(matches) < MIN_MATCHES:
            return None
        rows = np.array([(match.queryIdx, match.trainIdx) for match in matches])
        rays = np.stack([source.rays[rows[:, 0]], target.rays[rows[:, 1]]])
        pixels = rays[..., :2] * source.focal_px
        _, inliers = cv2.findHomography(pixels[0], pixels[1], cv2.RANSAC, MAX_MATCH_ERROR_PX)
        return rays[:, inliers.ravel() > 0] if inliers.sum() >= MIN_MATCHES else None

    def _detect_features(self, photo: int) -> _Features | None:
        optics = self._scan.stored[self._scan.color_frames[0]].color_optics
        try:
            color = read_color(self._photos[photo])
        except BrokenFrameError:
            return None
        if color.shape[1::-1] != optics.size:
            return None
        gray = cv2.cvtColor(optics.undistort(color, smoothly=True), cv2.COLOR_RGB2GRAY)
        shape, intrinsics = scale_camera(
            gray.shape, optics.intrinsics(), min(SIFT_SIDE_PX / max(gray.shape), 1.0)
        )
        sift = cv2.SIFT.create(MAX_FEATURES, contrastThreshold=MIN_SIFT_CONTRAST)
        found, descriptors = sift.detectAndCompute(
            cv2.resize(gray, shape[::-1], interpolation=cv2.INTER_AREA), None
        )
        if len(found) < MIN_MATCHES:
            return None
        rays = np.array([(*point.pt, 1) for point in found]) @ np.linalg.inv(intrinsics).T
        return _Features(rays, descriptors, intrinsics[0, 0])
