"""The conventions in which a scan's poses, depth and intrinsics may be stored, and how well each one fits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations

import numpy as np

from reconstruct.core.pinhole import make_intrinsics, scale_intrinsics
from reconstruct.core.transforms import make_pose
from reconstruct.scans.calibration import CameraOptics
from reconstruct.scans.options import AXES, CAMERA_FROM_WORLD, WORLD_FROM_CAMERA, format_length_unit
from reconstruct.scans.pyramid import (
    PyramidLevel,
    Thumbnail,
    make_frame_thumbnail,
    measure_mutual_agreement,
    measure_visible_agreement,
)
from reconstruct.scans.scan import Scan

SCORED_PAIRS = 12
SCORING_SIDE_PX, SCORING_POINTS = 128, 400
# Consecutive video frames agree under any convention. So two frames form a pair only once the camera has
# turned by this angle, or a tenth of the pixels have changed their depth by this share.
MIN_PAIR_ROTATION_RAD, MIN_PAIR_DEPTH_CHANGE = 0.17, 0.15
MIN_COLOR_FRAME_SHARE = 0.1  # If fewer frames than this have color, depth-only frames are scored too.

# Thresholds on `ConventionScorer.score`. Three real scans score 0.46 to 0.65, at most 0.14 with wrong axes or
# direction, and 0.11 to 0.24 with their poses disturbed by 2 cm and 2 degrees.
GOOD_FIT_SCORE, FIT_SCORE, WEAK_FIT_SCORE, MIN_FIT_SCORE = 0.55, 0.3, 0.2, 0.08
FEATURELESS_SCORE = 0.9  # Frames that agree this well without any motion cannot judge a convention.
# Thresholds on the odds ratio between two scores.
CLEAR_ODDS_RATIO, LIKELY_ODDS_RATIO, SLIGHT_ODDS_RATIO = 2.0, 1.45, 1.2


@dataclass(frozen=True)
class ScanConvention:
    """One interpretation of a scan's stored numbers: pose direction, camera axes, units and calibration."""

    poses: str = WORLD_FROM_CAMERA
    axes: str = "opencv"
    pose_unit: float = 1.0
    depth_scale: float = 1.0  # A factor on the format's depth unit.
    focal_scale: float = 1.0
    image_scale: float = 1.0  # The image size divided by the size that the intrinsics describe.
    # `tool_from_camera`, for scans whose stored poses belong to a robot's tool.
    hand_eye: np.ndarray = field(default_factory=lambda: np.eye(4), compare=False)
    hand_eye_inverted: bool = False
    hand_eye_ignored: bool = False
    # The remaining fields are facts about the format, and are never varied.
    is_hand_eye_guessed: bool = False  # The stored poses may be the camera's own after all.
    is_depth_unit_stated: bool = False
    has_arbitrary_scale: bool = False  # Whether the format's poses often come from structure from motion.

    def world_from_cameras(self, stored: np.ndarray) -> np.ndarray:
        """Convert (N, 4, 4) stored poses to `world_from_camera` in meters and OpenCV axes."""
        poses = np.linalg.inv(stored) if self.poses == CAMERA_FROM_WORLD else stored.copy()
        poses[:, :3, 3] *= self.pose_unit
        tool_from_camera = np.linalg.inv(self.hand_eye) if self.hand_eye_inverted else self.hand_eye
        return poses @ (np.eye(4) if self.hand_eye_ignored else tool_from_camera) @ AXES[self.axes]

    def points_from_stored(self, intrinsics: np.ndarray) -> np.ndarray:
        """Return the 4x4 map that corrects camera-frame points for this depth scale and intrinsics."""
        return make_pose(self.depth_scale * np.linalg.solve(self._correct_intrinsics(intrinsics), intrinsics))

    def apply_to(self, scan: Scan) -> Scan:
        """Return the scan with its stored poses, depth unit and intrinsics converted by this convention."""
        if (stored := scan.poses) is not None:
            scan = scan.with_frame_poses(dict(enumerate(self.world_from_cameras(stored))))
        frames = [replace(frame, depth_unit=frame.depth_unit * self.depth_scale) for frame in scan.stored]
        if (self.focal_scale, self.image_scale) != (1, 1):
            correct = self._correct_optics
            frames = [
                replace(f, color_optics=correct(f.color_optics), depth_optics=correct(f.depth_optics))
                for f in frames
            ]
        return replace(scan, stored=frames)

    def format_flags(self, default: "ScanConvention", depth_unit: float) -> str:
        """Describe how this convention differs from the default, as command-line flags if possible."""
        depth_text = format_length_unit(depth_unit * self.depth_scale)
        flags = {
            f"--poses {self.poses}": self.poses != default.poses,
            f"--axes {self.axes}": self.axes != default.axes,
            f"--depth-unit {depth_text}": self.depth_scale != 1,
            f"--pose-unit {format_length_unit(self.pose_unit)}": self.pose_unit != default.pose_unit,
            "the inverse of the hand-eye matrix": self.hand_eye_inverted,
            "the poses taken as the camera's own": self.hand_eye_ignored,
            f"the intrinsics scaled by {self.image_scale:.3g}": self.image_scale != 1,
        }
        return " ".join(flag for flag, differs in flags.items() if differs)

    def _correct_intrinsics(self, stored: np.ndarray) -> np.ndarray:
        zoom = np.diag([self.focal_scale, self.focal_scale, 1])
        return scale_intrinsics(stored, self.image_scale, self.image_scale) @ zoom

    def _correct_optics(self, stored: CameraOptics) -> CameraOptics:
        matrix = self._correct_intrinsics(make_intrinsics(*stored.focal_and_center))
        return replace(stored, focal_and_center=tuple(matrix[[0, 1, 0, 1], [0, 1, 2, 2]].tolist()))


class ConventionScorer:
    """Scores conventions by reprojection between a fixed sample of frame pairs, given the stored poses."""

    def __init__(self, scan: Scan, stored: np.ndarray) -> None:
        colored = len(scan.color_frames) >= max(MIN_COLOR_FRAME_SHARE * len(scan), 3)
        usable = scan.color_frames if colored else list(range(len(scan)))
        thumbnail = cache(lambda k: make_frame_thumbnail(scan.load_without_color(k), SCORING_SIDE_PX // 4))
        starts = np.unique(np.linspace(0, len(usable) - 2, SCORED_PAIRS).astype(int))
        # Every other pair is twice as far apart, which shows a small error of scale.
        pairs = {
            (usable[start], _find_pair_partner(usable, start, stored, thumbnail, 1 + number % 2))
            for number, start in enumerate(starts)
        }
        self._load(scan, stored, sorted({(min(pair), max(pair)) for pair in pairs}))

    def _load(self, scan: Scan, stored: np.ndarray, pairs: list[tuple[int, int]]) -> None:
        self._pairs = pairs
        self._frames = sorted({index for pair in self._pairs for index in pair})
        self._levels = {index: make_scoring_level(scan, index) for index in self._frames}
        self._stored, self._intrinsics = stored, scan.stored[0].depth_optics.intrinsics()

    def score_identity(self) -> float:
        """Return the mean score of the pairs under the identity transform, as if the camera had not moved."""
        pairs = ((self._levels[a], self._levels[b]) for a, b in self._pairs)
        return float(np.mean([measure_mutual_agreement(*pair, np.eye(4)).score for pair in pairs]))

    def score(self, conventions: Sequence[ScanConvention], offset: int = 0) -> np.ndarray:
        """Return, for each convention, the share of reprojected points that agree in depth and brightness.

        With an `offset`, each frame takes the pose that is stored that many frames later.
        """
        stored = self._stored.take(np.add(self._frames, offset), axis=0, mode="clip")
        # Another depth unit or other intrinsics amount to a linear map of the points as stored.
        poses = [c.world_from_cameras(stored) @ c.points_from_stored(self._intrinsics) for c in conventions]
        by_frame = dict(zip(self._frames, np.stack(poses).swapaxes(0, 1), strict=True))
        with np.errstate(all="ignore"):
            scores = [
                self._score_pair(self._levels[a], self._levels[b], np.linalg.solve(by_frame[b], by_frame[a]))
                for a, b in self._pairs
            ]
        return self._combine(np.nan_to_num(scores))

    def _score_pair(
        self, source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
    ) -> np.ndarray:
        return measure_mutual_agreement(source, target, target_from_source).score

    def _combine(self, scores: np.ndarray) -> np.ndarray:
        """Reduce (pairs, conventions) scores to one for each convention."""
        return scores.mean(axis=0)


class RigConventionScorer(ConventionScorer):
    """A scorer for a few widely spaced cameras in any order. Each camera is scored by its best pair."""

    def __init__(self, scan: Scan, stored: np.ndarray) -> None:
        self._load(scan, stored, list(combinations([frames[0] for frames in scan.viewpoints], 2)))

    def _score_pair(
        self, source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
    ) -> np.ndarray:
        return measure_visible_agreement(source, target, target_from_source)

    def _combine(self, scores: np.ndarray) -> np.ndarray:
        best = [scores[[frame in pair for pair in self._pairs]].max(axis=0) for frame in self._frames]
        return np.mean(best, axis=0)


def make_scoring_level(scan: Scan, index: int) -> PyramidLevel:
    return PyramidLevel(make_frame_thumbnail(scan[index], SCORING_SIDE_PX), SCORING_POINTS)


def score_conventions(
    scorer: ConventionScorer, conventions: list[ScanConvention], default: ScanConvention
) -> np.ndarray:
    """Return the conventions' scores, with 0 for one that fits only by shrinking the camera's path.

    Without that rule, a bare table would favor whichever convention makes the camera stand still.
    """
    stationary = list(dict.fromkeys(_remove_translation(c) for c in conventions))
    scores = scorer.score(conventions)
    baselines = dict(zip(stationary, scorer.score(stationary), strict=True))
    shorter = np.array(
        [c.pose_unit / c.depth_scale < 0.99 * default.pose_unit / default.depth_scale for c in conventions]
    )
    leads = compute_odds_ratio(scores, np.array([baselines[_remove_translation(c)] for c in conventions]))
    return np.where(shorter & (leads < SLIGHT_ODDS_RATIO), 0, scores)


def _remove_translation(convention: ScanConvention) -> ScanConvention:
    return replace(convention, pose_unit=0.0, depth_scale=1.0, focal_scale=1.0)


def compute_odds_ratio(score: float | np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the odds ratio of two scores, smoothed so that two very high or very low scores tie."""
    return (score + 0.01) / (1.05 - score) * (1.05 - others) / (others + 0.01)


def _find_pair_partner(
    usable: list[int], start: int, stored: np.ndarray, thumbnail: Callable[[int], Thumbnail], multiple: int
) -> int:
    """Return a frame to compare with `start`, at `multiple` times the gap at which the view changes."""
    first, farthest, step = usable[start], max(len(usable) // 4, 1), 1
    direction = 1 if start + farthest < len(usable) else -1
    while True:
        other = usable[start + direction * step]
        cosine = (np.trace(stored[first, :3, :3].T @ stored[other, :3, :3]) - 1) / 2
        if (
            step == farthest
            or cosine < np.cos(MIN_PAIR_ROTATION_RAD)
            or measure_depth_change(thumbnail(first), thumbnail(other)) > MIN_PAIR_DEPTH_CHANGE
        ):
            return usable[start + direction * min(multiple * step, farthest)]
        step = min(2 * step, farthest)


def measure_depth_change(first: Thumbnail, second: Thumbnail) -> float:
    """Return the 90th percentile of the relative depth change per pixel between two frames."""
    if first.depth.shape != second.depth.shape:  # The frames are from different cameras.
        return np.inf
    both = (first.depth > 0) & (second.depth > 0)
    changes = np.abs(np.log(first.depth[both] / second.depth[both]))
    return float(np.quantile(changes, 0.9)) if both.any() else 0.0
