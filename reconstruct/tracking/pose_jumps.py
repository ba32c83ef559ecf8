"""Mend given poses that jump, as a phone's or a robot's do when its tracker starts afresh."""

import numpy as np

from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.pyramid import make_frame_thumbnail, measure_mutual_agreement
from reconstruct.scans.scan import Scan
from reconstruct.tracking.icp_odometry import align_rgbd, build_pyramid, is_well_constrained
from reconstruct.tracking.keyframe_map import TRACKING_SIDE_PX
from reconstruct.tracking.twists import view_distances

# Steps are as `view_distances` measures them. The longest are tried, if they are this many times the median.
MAX_TESTED_STEPS, MIN_STEP_RATIO = 12, 2.0
MIN_JUMP_DISTANCE = 0.15
MAX_AGREEMENT_RATIO = (
    0.7  # The agreement under the given poses, as a share of that under the measured motion.
)


def repair_pose_jumps(scan: Scan, poses: np.ndarray, depth: float) -> Scan:
    """The stretches between jumps are joined as the frames show. The longest stays where it is."""
    steps = view_distances(poses[:-1], poses[1:], depth)
    least = max(MIN_JUMP_DISTANCE, MIN_STEP_RATIO * float(np.median(steps))) if len(steps) else 0
    tried = sorted(int(step) + 1 for step in np.argsort(-steps)[:MAX_TESTED_STEPS] if steps[step] > least)
    jumps = {index: jump for index in tried if (jump := _measure_jump(scan, poses, index, depth)) is not None}
    if not jumps:
        return scan
    stretches, shifts = np.split(np.arange(len(scan)), list(jumps)), [np.eye(4)]
    for jump in jumps.values():
        shifts.append(shifts[-1] @ jump)
    anchor, poses = np.linalg.inv(shifts[int(np.argmax([len(each) for each in stretches]))]), poses.copy()
    for stretch, shift in zip(stretches, shifts, strict=True):
        moved = anchor @ shift @ poses[stretch]
        # A stretch that would hardly move is one where a second jump undid the first.
        if view_distances(moved, poses[stretch], depth).max() > MIN_JUMP_DISTANCE / 2:
            poses[stretch] = moved
    frames = ", ".join(map(str, jumps))
    warning = BuildWarning(
        "poses_corrected",
        f"The poses jump at frame {frames}, though the view does not. They are joined as the frames show.",
    )
    return scan.with_frame_poses(dict(enumerate(poses))).with_warnings(warning)


def _measure_jump(scan: Scan, poses: np.ndarray, index: int, depth: float) -> np.ndarray | None:
    """What carries the world of a frame into that of the one before it, if they prove to differ."""
    source, target = (
        build_pyramid(make_frame_thumbnail(scan[each], TRACKING_SIDE_PX)) for each in (index, index - 1)
    )
    given = np.linalg.solve(poses[index - 1], poses[index])
    beside = [np.linalg.solve(poses[k - 1], poses[k]) for k in (index - 1, index + 1) if 0 < k < len(poses)]
    for guess in (*beside, np.eye(4)):
        fit = align_rgbd(source, target, guess, depth)
        if (
            fit.is_valid
            and view_distances(given, fit.target_from_source, depth) > MIN_JUMP_DISTANCE
            and measure_mutual_agreement(source[1], target[1], given).in_both
            < MAX_AGREEMENT_RATIO * fit.agreement.in_both
            and is_well_constrained(fit, source, target, depth)
        ):
            return poses[index - 1] @ fit.target_from_source @ np.linalg.inv(poses[index])
    return None
