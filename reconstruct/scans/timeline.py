"""Associate streams by timestamp, and interpolate poses between samples."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import make_pose, pose_from_xyzw
from reconstruct.core.warnings import BuildWarning

MAX_SYNCED_LAG_S = 0.035  # One frame at 30 Hz.
MAX_COLOR_LAG_S = 0.11
MAX_POSE_HOLD_S = 0.02  # A sample this close in time is used even at the edge of a gap.
MAX_POSE_GAP_S = 0.5  # Across a longer loss of tracking, a hand-held camera's path is a guess.
MAX_STILL_SHIFT_M, MAX_STILL_ROTATION_RAD = 0.005, 0.01
QUATERNION_NORM_TOLERANCE = 0.05


def associate_timestamps(
    depth_times: Sequence[float],
    color_times: Sequence[float],
    warnings: list[BuildWarning],
    kind: str = "color",
) -> dict[float, float]:
    """Map each depth timestamp to a color timestamp. Unsynchronized streams are paired with a warning."""
    close = pair_nearest(depth_times, color_times, MAX_SYNCED_LAG_S)
    loose = pair_nearest(depth_times, color_times, MAX_COLOR_LAG_S)
    if 2 * len(close) >= len(loose):
        return close
    lag = 1000 * np.median([abs(depth - color) for depth, color in loose.items()])
    problem = f"{kind.capitalize()} and depth were taken {lag:.0f} ms apart"
    warnings.append(BuildWarning("frame_pairing", f"{problem}, so they differ where the camera moved fast."))
    return loose


def pair_nearest(
    depth_times: Sequence[float], color_times: Sequence[float], within: float
) -> dict[float, float]:
    """Pair timestamps greedily, nearest first, up to `within` apart. No timestamp is used twice."""
    color_times = sorted(color_times)
    after = np.searchsorted(color_times, depth_times)
    pairs = [
        (abs(depth - color), depth, color)
        for depth, index in zip(depth_times, after, strict=True)
        for color in color_times[max(index - 1, 0) : index + 1]
    ]
    chosen: dict[float, float] = {}
    taken = set()
    for apart, depth, color in sorted(pairs):
        if apart <= within and depth not in chosen and color not in taken:
            chosen[depth] = color
            taken.add(color)
    return chosen


def make_valid_pose(position: ArrayLike, xyzw: ArrayLike) -> np.ndarray | None:
    """Return a 4x4 pose, or None if tracking was lost: a non-finite position or a non-unit quaternion."""
    if not (np.isfinite(position).all() and abs(np.hypot.reduce(xyzw) - 1) < QUATERNION_NORM_TOLERANCE):
        return None
    return pose_from_xyzw(position, xyzw)


class Trajectory:
    """Timestamped poses interpolated by SLERP. Rows are `t x y z qx qy qz qw`; invalid ones are dropped."""

    def __init__(self, rows: ArrayLike) -> None:
        table = np.reshape(np.asarray(rows, float), (-1, 8))
        table = table[np.isfinite(table).all(axis=1)]
        table = table[np.abs(np.hypot.reduce(table[:, 4:], axis=1) - 1) < QUATERNION_NORM_TOLERANCE]
        self.times, first = np.unique(table[:, 0], return_index=True)
        self._rows = table[first]
        self.interval = float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0

    def is_still_around(self, time: float) -> bool:
        """Tell whether the samples before and after `time` are nearly the same pose."""
        index = int(np.searchsorted(self.times, time))
        if not 0 < index < len(self.times):
            return False
        before, after = self._rows[index - 1], self._rows[index]
        shift = np.linalg.norm(after[1:4] - before[1:4])
        rotation = Rotation.from_quat(before[4:]).inv() * Rotation.from_quat(after[4:])
        return bool(shift < MAX_STILL_SHIFT_M and rotation.magnitude() < MAX_STILL_ROTATION_RAD)

    def interpolate(
        self, time: float, max_gap: float = MAX_POSE_GAP_S, max_hold: float = MAX_POSE_HOLD_S
    ) -> np.ndarray | None:
        """Interpolate the pose at `time`. Return None if there is no usable sample around that time.

        `time` must lie between samples at most `max_gap` seconds apart, or within `max_hold` of a sample.
        """
        if not len(self.times):
            return None
        index = int(np.searchsorted(self.times, time))
        before, after = self._rows[max(index - 1, 0)], self._rows[min(index, len(self.times) - 1)]
        gap = after[0] - before[0]
        nearest = min(abs(time - before[0]), abs(time - after[0]))
        if nearest > max_hold and not 0 < gap <= max_gap:
            return None
        share = (time - before[0]) / gap if gap else 0.0
        start, end = Rotation.from_quat(before[4:]), Rotation.from_quat(after[4:])
        rotation = start * (start.inv() * end) ** share
        return make_pose(rotation.as_matrix(), (1 - share) * before[1:4] + share * after[1:4])
