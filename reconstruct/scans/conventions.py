"""What a scan's stored numbers mean."""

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


@dataclass(frozen=True)
class ScanConvention:
    poses: str = WORLD_FROM_CAMERA
    axes: str = "opencv"
    pose_unit: float = 1.0
    depth_scale: float = 1.0  # Times the unit that the format gives to depth.
    focal_scale: float = 1.0
    image_scale: float = 1.0  # How much larger the images are than those that the intrinsics were made for.
    # Where the stored poses are those of a robot's tool.
    hand_eye: np.ndarray = field(default_factory=lambda: np.eye(4), compare=False)
    hand_eye_inverted: bool = False
    hand_eye_ignored: bool = False
    # What the format says about itself.
    is_hand_eye_guessed: bool = False  # The stored poses may be the camera's own after all.
    is_depth_unit_stated: bool = False
    has_arbitrary_scale: bool = False  # Its poses often come from structure from motion.

    def world_from_cameras(self, stored: np.ndarray) -> np.ndarray:
        """From (N, 4, 4) poses as stored."""
        poses = np.linalg.inv(stored) if self.poses == CAMERA_FROM_WORLD else stored.copy()
        poses[:, :3, 3] *= self.pose_unit
        tool_from_camera = np.linalg.inv(self.hand_eye) if self.hand_eye_inverted else self.hand_eye
        return poses @ (np.eye(4) if self.hand_eye_ignored else tool_from_camera) @ AXES[self.axes]

    def points_from_stored(self, intrinsics: np.ndarray) -> np.ndarray:
        """The 4x4 map from a camera's points, with depth and intrinsics as stored, to this reading's."""
        return make_pose(self.depth_scale * np.linalg.solve(self._correct_intrinsics(intrinsics), intrinsics))

    def apply_to(self, scan: Scan) -> Scan:
        """`scan` has its poses as stored."""
        if (stored := scan.poses) is not None:
            scan = scan.with_frame_poses(dict(enumerate(self.world_from_cameras(stored))))
        frames = [replace(frame, depth_unit=frame.depth_unit * self.depth_scale) for frame in scan.stored]
        if (self.focal_scale, self.image_scale) != (1, 1):
            frames = [
                replace(
                    f,
                    color_optics=self._correct_optics(f.color_optics),
                    depth_optics=self._correct_optics(f.depth_optics),
                )
                for f in frames
            ]
        return replace(scan, stored=frames)

    def format_flags(self, usual: "ScanConvention", depth_unit: float) -> str:
        """What a user would give to get this reading where the format has the `usual` one."""
        flags = {
            f"--poses {self.poses}": self.poses != usual.poses,
            f"--axes {self.axes}": self.axes != usual.axes,
            f"--depth-unit {format_length_unit(depth_unit * self.depth_scale)}": self.depth_scale != 1,
            f"--pose-unit {format_length_unit(self.pose_unit)}": self.pose_unit != usual.pose_unit,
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


SCORED_PAIRS = 12
SCORING_SIDE_PX, SCORING_POINTS = 128, 400
# Consecutive video frames agree whatever the poses mean, so a pair is taken once the camera has turned by
# this many radians, or once a tenth of the pixels have changed their depth by this share.
MIN_PAIR_ROTATION_RAD, MIN_PAIR_DEPTH_CHANGE = 0.17, 0.15
MIN_COLOR_FRAME_SHARE = 0.1  # With fewer frames in colour than this, those without take part too.

# Scores, as `ConventionScorer` gives them. Three real scans have 0.46 to 0.65, and at most 0.14 with the wrong axes or
# direction. With their poses disturbed by 2 cm and 2 degrees they have 0.11 to 0.24.
GOOD_FIT_SCORE, FIT_SCORE, WEAK_FIT_SCORE, MIN_FIT_SCORE = 0.55, 0.3, 0.2, 0.08
FEATURELESS_SCORE = 0.9  # Frames that agree this well wherever they were taken cannot judge a reading.
# Ratios of two scores' odds.
CLEAR_ODDS_RATIO, LIKELY_ODDS_RATIO, SLIGHT_ODDS_RATIO = 2.0, 1.45, 1.2


class ConventionScorer:
    """The scan has its poses as stored. The pairs do not depend on how those are read."""

    def __init__(self, scan: Scan, stored: np.ndarray) -> None:
        colored = len(scan.color_frames) >= max(MIN_COLOR_FRAME_SHARE * len(scan), 3)
        usable = scan.color_frames if colored else list(range(len(scan)))
        outline = cache(
            lambda index: make_frame_thumbnail(scan.load_without_color(index), SCORING_SIDE_PX // 4)
        )
        starts = np.unique(np.linspace(0, len(usable) - 2, SCORED_PAIRS).astype(int))
        # Every other pair is twice as far apart, which shows a small error of scale.
        pairs = {
            (usable[start], _find_pair_partner(usable, start, stored, outline, 1 + turn % 2))
            for turn, start in enumerate(starts)
        }
        self._load(scan, stored, sorted({(min(pair), max(pair)) for pair in pairs}))

    def _load(self, scan: Scan, stored: np.ndarray, pairs: list[tuple[int, int]]) -> None:
        self._pairs = pairs
        self._frames = sorted({index for pair in self._pairs for index in pair})
        self._layers = {
            index: PyramidLevel(make_frame_thumbnail(scan[index], SCORING_SIDE_PX), SCORING_POINTS)
            for index in self._frames
        }
        self._stored, self._intrinsics = stored, scan.stored[0].depth_optics.intrinsics()

    def score_identity(self) -> float:
        """That of the pairs laid straight on each other."""
        each = [
            measure_mutual_agreement(self._layers[a], self._layers[b], np.eye(4)).score
            for a, b in self._pairs
        ]
        return float(np.mean(each))

    def score(self, readings: Sequence[ScanConvention], offset: int = 0) -> np.ndarray:
        """For each, from 0 to 1: the share of carried points that agree in depth and brightness.

        With an `offset`, each frame takes the pose that is stored that many frames later.
        """
        stored = self._stored.take(np.add(self._frames, offset), axis=0, mode="clip")
        # A reading of depth or intrinsics is a linear map of the points that the usual reading gives.
        poses = np.stack(
            [
                reading.world_from_cameras(stored) @ reading.points_from_stored(self._intrinsics)
                for reading in readings
            ]
        )
        by_frame = dict(zip(self._frames, poses.swapaxes(0, 1), strict=True))
        with np.errstate(all="ignore"):
            each = [
                self._score_pair(self._layers[a], self._layers[b], np.linalg.solve(by_frame[b], by_frame[a]))
                for a, b in self._pairs
            ]
        return self._combine(np.nan_to_num(each))

    def _score_pair(
        self, source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
    ) -> np.ndarray:
        return measure_mutual_agreement(source, target, target_from_source).score

    def _combine(self, scores: np.ndarray) -> np.ndarray:
        """Reduce (pairs, readings) scores to one for each reading."""
        return scores.mean(axis=0)


class RigConventionScorer(ConventionScorer):
    """For a few cameras that are far apart, in any order: each is judged by the one that it meets best."""

    def __init__(self, scan: Scan, stored: np.ndarray) -> None:
        self._load(scan, stored, list(combinations([frames[0] for frames in scan.viewpoints], 2)))

    def _score_pair(
        self, source: PyramidLevel, target: PyramidLevel, target_from_source: np.ndarray
    ) -> np.ndarray:
        return measure_visible_agreement(source, target, target_from_source)

    def _combine(self, scores: np.ndarray) -> np.ndarray:
        best = [scores[[frame in pair for pair in self._pairs]].max(axis=0) for frame in self._frames]
        return np.mean(best, axis=0)


def score_conventions(
    trials: ConventionScorer, readings: list[ScanConvention], usual: ScanConvention
) -> np.ndarray:
    """On a bare table, frames agree best if the camera is said to stand still. So a reading that shortens
    its path gets 0, unless it beats the one with no path at all."""
    stills = list(dict.fromkeys(_remove_translation(reading) for reading in readings))
    scores, floors = trials.score(readings), dict(zip(stills, trials.score(stills), strict=True))
    shorter = np.array(
        [r.pose_unit / r.depth_scale < 0.99 * usual.pose_unit / usual.depth_scale for r in readings]
    )
    leads = compute_odds_ratio(
        scores, np.array([floors[_remove_translation(reading)] for reading in readings])
    )
    return np.where(shorter & (leads < SLIGHT_ODDS_RATIO), 0, scores)


def _remove_translation(reading: ScanConvention) -> ScanConvention:
    return replace(reading, pose_unit=0.0, depth_scale=1.0, focal_scale=1.0)


def compute_odds_ratio(score: float | np.ndarray, others: np.ndarray) -> np.ndarray:
    """The ratio of the odds. The margin keeps two nearly perfect scores, or two hopeless ones, level."""
    return (score + 0.01) / (1.05 - score) * (1.05 - others) / (others + 0.01)


def _find_pair_partner(
    usable: list[int], start: int, stored: np.ndarray, outline: Callable[[int], Thumbnail], times: int
) -> int:
    first, farthest, step = usable[start], max(len(usable) // 4, 1), 1
    direction = 1 if start + farthest < len(usable) else -1
    while True:
        other = usable[start + direction * step]
        cosine = (np.trace(stored[first, :3, :3].T @ stored[other, :3, :3]) - 1) / 2
        if (
            step == farthest
            or cosine < np.cos(MIN_PAIR_ROTATION_RAD)
            or measure_depth_change(outline(first), outline(other)) > MIN_PAIR_DEPTH_CHANGE
        ):
            return usable[start + direction * min(times * step, farthest)]
        step = min(2 * step, farthest)


def measure_depth_change(first: Thumbnail, second: Thumbnail) -> float:
    """Return the relative change of depth that a tenth of the pixels exceed."""
    if first.depth.shape != second.depth.shape:  # They are from different cameras.
        return np.inf
    both = (first.depth > 0) & (second.depth > 0)
    return (
        float(np.quantile(np.abs(np.log(first.depth[both] / second.depth[both])), 0.9)) if both.any() else 0.0
    )
