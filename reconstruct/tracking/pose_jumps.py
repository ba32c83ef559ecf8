"""Repair jumps in a scan's given poses, which occur when a phone's or a robot's own tracker resets."""

import numpy as np

from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.pyramid import make_frame_thumbnail, measure_mutual_agreement
from reconstruct.scans.scan import Scan
from reconstruct.tracking.icp_odometry import align_rgbd, build_pyramid, is_well_constrained
from reconstruct.tracking.keyframe_map import TRACKING_SIDE_PX
from reconstruct.tracking.twists import view_distances

MAX_TESTED_STEPS = 12  # Only the longest steps between frames are tested.
MIN_STEP_RATIO = 2.0  # A tested step is at least this many times the median step.
MIN_JUMP_DISTANCE = 0.15  # The unit is defined by `view_distances`.
MAX_AGREEMENT_RATIO = 0.7  # At a jump, the given poses reach less than this fraction of ICP's agreement.


def repair_pose_jumps(scan: Scan, poses: np.ndarray, depth: float) -> Scan:
    """Return the scan with jumps in its poses removed by ICP. The longest segment keeps its poses."""
    steps = view_distances(poses[:-1], poses[1:], depth)
    threshold = max(MIN_JUMP_DISTANCE, MIN_STEP_RATIO * float(np.median(steps))) if len(steps) else 0
    longest = [int(step) + 1 for step in np.argsort(-steps)[:MAX_TESTED_STEPS] if steps[step] > threshold]
    measured = {index: _measure_jump(scan, poses, index, depth) for index in sorted(longest)}
    jumps = {index: jump for index, jump in measured.items() if jump is not None}
    if not jumps:
        return scan
    segments, shifts = np.split(np.arange(len(scan)), list(jumps)), [np.eye(4)]
    for jump in jumps.values():
        shifts.append(shifts[-1] @ jump)
    anchor = np.linalg.inv(shifts[int(np.argmax([len(segment) for segment in segments]))])
    poses = poses.copy()
    for segment, shift in zip(segments, shifts, strict=True):
        moved = anchor @ shift @ poses[segment]
        # A segment that would hardly move follows a second jump that undid the first.
        if view_distances(moved, poses[segment], depth).max() > MIN_JUMP_DISTANCE / 2:
            poses[segment] = moved
    frames = ", ".join(map(str, jumps))
    text = f"The poses jump at frame {frames}, though the view does not. They were realigned by ICP."
    return scan.with_frame_poses(dict(enumerate(poses))).with_warnings(BuildWarning("poses_corrected", text))


def _measure_jump(scan: Scan, poses: np.ndarray, index: int, depth: float) -> np.ndarray | None:
    """Return the transform that undoes a pose jump just before frame `index`, or None if there is none."""
    thumbnails = (make_frame_thumbnail(scan[frame], TRACKING_SIDE_PX) for frame in (index, index - 1))
    source, target = map(build_pyramid, thumbnails)
    given = np.linalg.solve(poses[index - 1], poses[index])
    adjacent = [np.linalg.solve(poses[k - 1], poses[k]) for k in (index - 1, index + 1) if 0 < k < len(poses)]
    for guess in (*adjacent, np.eye(4)):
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
