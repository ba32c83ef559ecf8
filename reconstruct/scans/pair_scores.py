"""Score how well a photo matches a depth image: by contours, photo-consistency or feature rigidity."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.transform import Rotation

from reconstruct.core.pinhole import make_pixel_rays, scale_camera
from reconstruct.core.transforms import invert, transform_points
from reconstruct.scans.conventions import measure_depth_change
from reconstruct.scans.depth import clean_depth, resample_nearest
from reconstruct.scans.edges import compute_edge_field, encode_double_angles, find_contours, sample_image
from reconstruct.scans.images import BrokenFrameError, ImageSource, read_color
from reconstruct.scans.listing import Listing
from reconstruct.scans.pyramid import DEPTH_TOLERANCE, Thumbnail, compute_shading, make_frame_thumbnail
from reconstruct.scans.scan import Scan
from reconstruct.scans.validation import sample_indices

TEXTURE_SIDE_PX = 128
TEXTURE_WINDOW_PX = 15  # Brightness that varies more slowly is lighting.
MIN_SHARED_PIXELS = 500
CACHED_VIEWS = 256

SIFT_SIDE_PX, DEPTH_SIDE_PX = 400, 64
MAX_FEATURES, MIN_SIFT_CONTRAST = 500, 0.015
MAX_MATCH_ERROR_PX = 1.5
MIN_MATCHES = 20
MIN_FEATURE_SPREAD = 0.1  # In a patch smaller than this share of depth, noise looks like distortion.
# The median error of the rigid fit, as a share of the points' spread, that scores 0.5. Correct pairs from a
# phone have 0.005 to 0.016.
STRAIN_TOLERANCE = 0.03
CACHED_FEATURE_SETS, CACHED_DEPTHS = 96, 1024

CONTOUR_SIDE_PX = 320
MIN_CONTOUR_POINTS = 40
TOLERANCE_PX = np.array([-1.0, 0.0, 1.0])
CACHED_PHOTOS, CACHED_OUTLINES = 20, 400
# A color camera that is merely not registered to the depth moves all contours alike, by up to this much.
SHIFTS_PX = np.arange(-24.0, 25.0, 2.0)
MAX_SHIFTED_SCORE_RATIO = 0.9

# Photos with less motion between them agree on any depth frame. Without poses, motion is measured by the
# relative change of depth.
MIN_TURN_RAD, MIN_DEPTH_CHANGE, MAX_STRIDE = 0.05, 0.1, 30
CHANGE_SIDE_PX, CHANGE_SAMPLES = 32, 5


class Slot(NamedTuple):
    """One capture instant, with a depth image, a photo or both. A `place` is an index in a list of slots."""

    frame: int | None  # The depth image's index in the scan.
    photo: ImageSource | None


class _ProjectedContours(NamedTuple):
    pixels: np.ndarray  # (N, 2), in the reduced photo
    normals: np.ndarray


class _TexturedView(NamedTuple):
    thumbnail: Thumbnail
    texture: np.ndarray  # (H, W), NaN where there is no color
    pose: np.ndarray


class _Features(NamedTuple):
    rays: np.ndarray  # (N, 3), with z = 1
    descriptors: np.ndarray
    focal_px: float


class PairScorer(Protocol):
    def score(self, place: int, offset: int) -> float:
        """Return how well the photo in one slot fits the depth that is `offset` slots later."""

    def is_readable(self, place: int) -> bool:
        """Tell whether the photo in a slot can be decoded, and has its camera's size."""


def list_slots(scan: Scan, listing: Listing) -> list[Slot]:
    """Return a scan's slots in capture order, including skipped frames so that offsets stay constant."""
    indices = {id(frame.images): index for index, frame in enumerate(scan.stored)}
    slots = [
        (entry.number, Slot(indices.get(id(entry.images)), entry.images.color)) for entry in listing.entries
    ]
    slots += [(number, Slot(None, photo)) for number, photo in listing.unpaired_photos.items()]
    return [slot for _, slot in sorted(slots, key=lambda item: item[0])]


class ContourScorer:
    """Scores a photo by the strength of its edges under a depth image's occluding contours."""

    def __init__(self, scan: Scan, slots: list[Slot]) -> None:
        self._scan, self._slots = scan, slots
        self._optics = scan.stored[scan.color_frames[0]].color_optics
        shape = tuple(side - 2 * self._optics.lens.border for side in self._optics.size[::-1])
        self._shape, self._scale = shape, min(CONTOUR_SIDE_PX / max(shape), 1.0)
        self.edges = lru_cache(maxsize=CACHED_PHOTOS)(self._compute_edges)
        self.outline = lru_cache(maxsize=CACHED_OUTLINES)(self._find_outline)

    def score(self, place: int, offset: int) -> float:
        """Return photo `place`'s edge strength under the contours of the depth at `place + offset`, or 0."""
        return float(self._score_shifted(place, offset, np.zeros((1, 2)))[0])

    def is_readable(self, place: int) -> bool:
        return self.edges(place) is not None

    def is_explained_by_registration(self, displaced: dict[int, int]) -> bool:
        """Tell whether shifting all photos by some pixels fits about as well as the offsets `displaced`."""
        shifts = (
            np.array(list(product(SHIFTS_PX, repeat=2))) * max(self._shape) * self._scale / CONTOUR_SIDE_PX
        )
        shifted = np.mean([self._score_shifted(place, 0, shifts) for place in displaced], axis=0)
        moved = np.mean([self.score(place, offset) for place, offset in displaced.items()])
        return bool(shifted.max() > MAX_SHIFTED_SCORE_RATIO * moved)

    def _score_shifted(self, place: int, offset: int, shifts: np.ndarray) -> np.ndarray:
        projected = self.outline(place + offset)
        if projected is None or (edges := self.edges(place)) is None:
            return np.zeros(len(shifts))
        across = projected.pixels[:, None] + TOLERANCE_PX[:, None] * projected.normals[:, None]
        field = sample_image(edges, across[:, None] + shifts[:, None]).mean(axis=2)
        return np.einsum("nsc,nc->s", field, encode_double_angles(projected.normals)) / len(field)

    def _compute_edges(self, place: int) -> np.ndarray | None:
        photo = self._slots[place].photo
        assert photo is not None
        try:
            color = read_color(photo)
        except BrokenFrameError:
            return None
        if color.shape[1::-1] != self._optics.size:
            return None
        color = self._optics.undistort(color, smoothly=True)
        shape, _ = scale_camera(self._shape, np.eye(3), self._scale)
        return compute_edge_field(cv2.resize(color, shape[::-1], interpolation=cv2.INTER_AREA))

    def _find_outline(self, place: int) -> _ProjectedContours | None:
        if not 0 <= place < len(self._slots) or (index := self._slots[place].frame) is None:
            return None
        frame = self._scan.load_without_color(index)
        scale = min(CONTOUR_SIDE_PX / max(frame.depth.shape), 1.0)
        shape, intrinsics = scale_camera(frame.depth.shape, frame.depth_intrinsics, scale)
        depth = resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, shape)
        contours = find_contours(clean_depth(depth, intrinsics), intrinsics)
        photo_shape, photo_intrinsics = scale_camera(self._shape, frame.color_intrinsics, self._scale)
        to_photo = photo_intrinsics @ np.linalg.inv(intrinsics)
        pixels = contours.pixels @ to_photo[:2, :2].T + to_photo[:2, 2]
        inside = ((pixels >= 0) & (pixels < photo_shape[::-1])).all(axis=1)
        projected = _ProjectedContours(pixels[inside], contours.normals[inside])
        return projected if inside.sum() >= MIN_CONTOUR_POINTS else None


class PhotoConsistency:
    """Compares two photos' textures after warping one into the other by depth and poses.

    This needs no depth discontinuities, so it also works on flat scenes under a phone's LiDAR.
    """

    def __init__(self, scan: Scan, photos: Mapping[int, ImageSource]) -> None:
        self._scan = scan
        self._view = lru_cache(maxsize=CACHED_VIEWS)(self._make_view)
        self._photo = lru_cache(maxsize=4)(lambda key: read_color(photos[key]))

    def compare(self, first: tuple[int, int], second: tuple[int, int]) -> float | None:
        """Return the correlation of two photos' textures on the surface that both of their frames see.

        Each argument is a photo's key and a frame's index. The result is None if they share too little.
        """
        source, target = self._view(*first), self._view(*second)
        if source is None or target is None:
            return None
        depth = source.thumbnail.depth
        points = (make_pixel_rays(source.thumbnail.intrinsics, depth.shape) * depth[..., None])[depth > 0]
        points = transform_points(invert(target.pose) @ source.pose, points)
        pixels = points @ target.thumbnail.intrinsics[:2].T / np.maximum(points[:, 2:], 1e-6)
        seen_depth, warped = sample_image(np.dstack([target.thumbnail.depth, target.texture]), pixels).T
        texture = source.texture[depth > 0]
        same_depth = np.abs(seen_depth - points[:, 2]) < DEPTH_TOLERANCE * seen_depth
        shared = same_depth & np.isfinite(texture + warped)
        if shared.sum() < MIN_SHARED_PIXELS or not texture[shared].std() * warped[shared].std():
            return None
        return float(np.corrcoef(texture[shared], warped[shared])[0, 1])

    def _make_view(self, photo: int, index: int) -> _TexturedView | None:
        frame, optics = self._scan.load_without_color(index), self._scan.stored[index].color_optics
        try:
            color = self._photo(photo)
        except BrokenFrameError:
            return None
        if color.shape[1::-1] != optics.size or frame.world_from_camera is None:
            return None
        color = optics.undistort(color, smoothly=True)
        thumbnail = make_frame_thumbnail(replace(frame, color=color), TEXTURE_SIDE_PX)
        shade = compute_shading(thumbnail.rgba)[..., 0]
        total, share = (
            cv2.blur(image, (TEXTURE_WINDOW_PX, TEXTURE_WINDOW_PX))
            for image in (np.nan_to_num(shade), np.isfinite(shade).astype(np.float32))
        )
        texture = shade - total / np.maximum(share, np.float32(1e-6))
        return _TexturedView(thumbnail, texture, frame.world_from_camera)


class FeatureRigidity:
    """Compares two photos of a flat scene by whether their SIFT matches form one rigid shape in 3D.

    Matches that are back-projected with the right two depth images are congruent, whereas other depth images
    distort them. This needs neither poses nor depth discontinuities.
    """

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
        thumbnail = self._depth(frame)
        depth = np.where(thumbnail.depth > 0, thumbnail.depth, np.float32(np.nan))
        return rays * sample_image(depth[..., None], rays @ thumbnail.intrinsics[:2].T, outside=np.nan)

    def _shrink_depth(self, frame: int) -> Thumbnail:
        return make_frame_thumbnail(self._scan.load_without_color(frame), DEPTH_SIDE_PX)

    def _match_features(self, first: int, second: int) -> np.ndarray | None:
        """Return the (2, N, 3) rays of two photos' SIFT matches that fit one homography, or None."""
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
        scale = min(SIFT_SIDE_PX / max(gray.shape), 1.0)
        shape, intrinsics = scale_camera(gray.shape, optics.intrinsics(), scale)
        sift = cv2.SIFT.create(MAX_FEATURES, contrastThreshold=MIN_SIFT_CONTRAST)
        gray = cv2.resize(gray, shape[::-1], interpolation=cv2.INTER_AREA)
        keypoints, descriptors = sift.detectAndCompute(gray, None)
        if len(keypoints) < MIN_MATCHES:
            return None
        rays = np.array([(*point.pt, 1) for point in keypoints]) @ np.linalg.inv(intrinsics).T
        return _Features(rays, descriptors, intrinsics[0, 0])


class TextureScorer:
    """Scores a photo and depth pairing by how well the photo agrees with an earlier and a later photo."""

    def __init__(
        self,
        scan: Scan,
        slots: list[Slot],
        comparison: type[PhotoConsistency | FeatureRigidity],
        contours: ContourScorer,
    ) -> None:
        photos = {place: slot.photo for place, slot in enumerate(slots) if slot.photo is not None}
        self._slots = slots
        self._comparison = comparison(scan, photos)
        self.is_readable = contours.is_readable
        self._neighbors = defaultdict(list)
        for earlier, later in zip(photos, list(photos)[_choose_stride(scan) :], strict=False):
            self._neighbors[earlier].append(later)
            self._neighbors[later].append(earlier)

    def score(self, place: int, offset: int) -> float:
        """Return a photo's best agreement with a nearby photo, each using the depth `offset` slots later."""
        pair, *others = (self._pair_with_frame(index, offset) for index in (place, *self._neighbors[place]))
        scores = (self._comparison.compare(pair, other) or 0.0 for other in others if pair and other)
        return max(scores, default=0.0)

    def _pair_with_frame(self, place: int, offset: int) -> tuple[int, int] | None:
        frame = self._slots[place + offset].frame if 0 <= place + offset < len(self._slots) else None
        return None if frame is None else (place, frame)


def _choose_stride(scan: Scan) -> int:
    """Return the typical gap, in photos, at which two photos' views differ enough to be compared."""
    frames = scan.color_frames
    longest = max(min(MAX_STRIDE, len(frames) // 8), 1)
    if (poses := scan.poses) is not None:
        turns = Rotation.from_matrix(poses[frames, :3, :3])
        step = float(np.median((turns[:-1].inv() * turns[1:]).magnitude()))
        return max(min(round(MIN_TURN_RAD / (step + 1e-9)), longest), 1)
    thumbnail = cache(lambda row: make_frame_thumbnail(scan.load_without_color(frames[row]), CHANGE_SIDE_PX))
    rows = sample_indices(len(frames) - longest, CHANGE_SAMPLES)
    stride = 1
    while stride < longest:
        changes = [measure_depth_change(thumbnail(row), thumbnail(row + stride)) for row in rows]
        if np.median(changes) > MIN_DEPTH_CHANGE:
            return stride
        stride *= 2
    return longest
