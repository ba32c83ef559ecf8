"""Score how well a photo fits a depth image: by the depth's contours, or by the neighboring photos."""

from collections import defaultdict
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple, Protocol

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.pinhole import scale_camera
from reconstruct.scans.convention_scores import measure_depth_change
from reconstruct.scans.depth import clean_depth, resample_nearest
from reconstruct.scans.edges import compute_edge_field, encode_double_angles, find_contours, sample_image
from reconstruct.scans.images import BrokenFrameError, ImageSource, read_color
from reconstruct.scans.listing import Listing
from reconstruct.scans.photo_consistency import PhotoConsistency
from reconstruct.scans.rigidity import FeatureRigidity
from reconstruct.scans.scan import Scan
from reconstruct.scans.thumbnails import make_frame_thumbnail
from reconstruct.scans.validation import sample_indices

CONTOUR_SIDE_PX = 320
MIN_CONTOUR_POINTS = 40
TOLERANCE_PX = np.array([-1.0, 0.0, 1.0])
CACHED_PHOTOS, CACHED_OUTLINES = 20, 400
# A color camera that is merely not registered to the depth moves all contours alike, by up to this much.
SHIFTS_PX = np.arange(-24.0, 25.0, 2.0)
MAX_SHIFTED_SCORE_RATIO = 0.9

# Photos that are closer together agree at any frame. Without poses, the relative change of depth tells.
MIN_TURN_RAD, MIN_DEPTH_CHANGE, MAX_STRIDE = 0.05, 0.1, 30
CHANGE_SIDE_PX, CHANGE_SAMPLES = 32, 5


class Slot(NamedTuple):
    """A place in the order of the capture."""

    frame: int | None  # The index in the scan of its depth image.
    photo: ImageSource | None


class _ProjectedContours(NamedTuple):
    pixels: np.ndarray  # (N, 2), in the reduced photo
    normals: np.ndarray


class PairScorer(Protocol):
    def score(self, place: int, offset: int) -> float:
        """Return how well the photo in one slot fits the depth that is `offset` slots later."""

    def is_readable(self, place: int) -> bool:
        """Tell whether the photo in a slot can be decoded, and has its camera's size."""


def list_slots(scan: Scan, listing: Listing) -> list[Slot]:
    """Frames that were skipped keep their places, so that an offset stays the same across them."""
    indices = {id(frame.images): index for index, frame in enumerate(scan.stored)}
    slots = [
        (entry.number, Slot(indices.get(id(entry.images)), entry.images.color)) for entry in listing.entries
    ]
    slots += [(number, Slot(None, photo)) for number, photo in listing.unpaired_photos.items()]
    return [slot for _, slot in sorted(slots, key=lambda item: item[0])]


class ContourScorer:
    """Scores the photo in one slot against the depth in another. Recent images are kept."""

    def __init__(self, scan: Scan, slots: list[Slot]) -> None:
        self._scan, self._slots = scan, slots
        self._optics = scan.stored[scan.color_frames[0]].color_optics
        shape = tuple(side - 2 * self._optics.lens.border for side in self._optics.size[::-1])
        self._shape, self._scale = shape, min(CONTOUR_SIDE_PX / max(shape), 1.0)
        self.edges = lru_cache(maxsize=CACHED_PHOTOS)(self._compute_edges)
        self.outline = lru_cache(maxsize=CACHED_OUTLINES)(self._find_outline)

    def score(self, place: int, offset: int) -> float:
        """Return the mean edge strength under the contours, or 0 if there are too few to tell."""
        return float(self._score_shifted(place, offset, np.zeros((1, 2)))[0])

    def is_readable(self, place: int) -> bool:
        return self.edges(place) is not None

    def is_explained_by_registration(self, displaced: dict[int, int]) -> bool:
        """Tell whether one shift of all photos makes the stated pairs about as good as the displaced ones."""
        shifts = (
            np.array(list(product(SHIFTS_PX, repeat=2))) * max(self._shape) * self._scale / CONTOUR_SIDE_PX
        )
        shifted = np.mean([self._score_shifted(place, 0, shifts) for place in displaced], axis=0)
        moved = np.mean([self.score(place, offset) for place, offset in displaced.items()])
        return bool(shifted.max() > MAX_SHIFTED_SCORE_RATIO * moved)

    def _score_shifted(self, place: int, offset: int, shifts: np.ndarray) -> np.ndarray:
        outline = self.outline(place + offset)
        if outline is None or (edges := self.edges(place)) is None:
            return np.zeros(len(shifts))
        across = outline.pixels[:, None] + TOLERANCE_PX[:, None] * outline.normals[:, None]
        field = sample_image(edges, across[:, None] + shifts[:, None]).mean(axis=2)
        return np.einsum("nsc,nc->s", field, encode_double_angles(outline.normals)) / len(field)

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
        depth = clean_depth(
            resample_nearest(frame.depth, frame.depth_intrinsics, intrinsics, shape), intrinsics
        )
        contours = find_contours(depth, intrinsics)
        photo_shape, photo_intrinsics = scale_camera(self._shape, frame.color_intrinsics, self._scale)
        to_photo = photo_intrinsics @ np.linalg.inv(intrinsics)
        pixels = contours.pixels @ to_photo[:2, :2].T + to_photo[:2, 2]
        inside = ((pixels >= 0) & (pixels < photo_shape[::-1])).all(axis=1)
        return (
            _ProjectedContours(pixels[inside], contours.normals[inside])
            if inside.sum() >= MIN_CONTOUR_POINTS
            else None
        )


class TextureScorer:
    """Scores a photo against the photos a stride before and after it, with all three at the same offset."""

    def __init__(
        self,
        scan: Scan,
        slots: list[Slot],
        comparison: type[PhotoConsistency | FeatureRigidity],
        contours: ContourScorer,
    ) -> None:
        photos = {place: slot.photo for place, slot in enumerate(slots) if slot.photo is not None}
        self._slots, self._comparison = slots, comparison(scan, photos)
        self.is_readable = contours.is_readable
        self._neighbors = defaultdict(list)
        for earlier, later in zip(photos, list(photos)[_choose_stride(scan) :], strict=False):
            self._neighbors[earlier].append(later)
            self._neighbors[later].append(earlier)

    def score(self, place: int, offset: int) -> float:
        """Return the better of the two agreements, since a frame may have been dropped on one side."""
        own, *others = (self._pair_with_frame(each, offset) for each in (place, *self._neighbors[place]))
        return max(
            (self._comparison.compare(own, other) or 0.0 for other in others if own and other), default=0.0
        )

    def _pair_with_frame(self, place: int, offset: int) -> tuple[int, int] | None:
        frame = self._slots[place + offset].frame if 0 <= place + offset < len(self._slots) else None
        return None if frame is None else (place, frame)


def _choose_stride(scan: Scan) -> int:
    """Return after how many photos the view has usually changed enough to compare them."""
    frames = scan.color_frames
    longest = max(min(MAX_STRIDE, len(frames) // 8), 1)
    if (poses := scan.poses) is not None:
        turns = Rotation.from_matrix(poses[frames, :3, :3])
        step = float(np.median((turns[:-1].inv() * turns[1:]).magnitude()))
        return max(min(round(MIN_TURN_RAD / (step + 1e-9)), longest), 1)
    glance = cache(lambda row: make_frame_thumbnail(scan.load_without_color(frames[row]), CHANGE_SIDE_PX))
    rows, stride = sample_indices(len(frames) - longest, CHANGE_SAMPLES), 1
    while stride < longest:
        if (
            np.median([measure_depth_change(glance(row), glance(row + stride)) for row in rows])
            > MIN_DEPTH_CHANGE
        ):
            return stride
        stride *= 2
    return longest
