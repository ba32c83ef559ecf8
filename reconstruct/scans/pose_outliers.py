"""Leave out frames whose poses a tracker made up after it had lost its way."""

from functools import partial
from itertools import compress

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.prefetch import prefetch_map
from reconstruct.scans.convention_scores import SCORING_POINTS, SCORING_SIDE_PX
from reconstruct.scans.limits import MAX_PATH_EXTENT_M
from reconstruct.scans.pyramid import PyramidLevel, measure_agreement
from reconstruct.scans.scan import Scan
from reconstruct.scans.thumbnails import make_frame_thumbnail
from reconstruct.scans.validation import measure_path_extent

MAX_POSE_DISTANCE_RATIO, MAX_POSE_OUTLIER_SHARE = (
    10.0,
    0.1,
)  # Times the scan's usual extent; and a share of the frames.
MIN_STATIONARY_AGREEMENT = 0.7  # Two views from one place agree at least this well.


def drop_frozen_poses(scan: Scan, poses: np.ndarray) -> Scan:
    """Drops the frames that repeat a pose while the view changes. If all do, the scan has no poses."""
    runs = np.split(np.arange(len(scan)), np.flatnonzero(np.diff(poses, axis=0).any(axis=(1, 2))) + 1)
    tried = [run for run in runs if len(run) > 1]
    stuck = [
        int(k) for run in compress(tried, prefetch_map(partial(_view_changes, scan), tried)) for k in run[1:]
    ]
    if not stuck:
        return scan
    if len(runs) == 1:
        warning = BuildWarning(
            "pose_source", "Every frame has the same pose though the view changes, so the camera is tracked."
        )
        return scan.with_frame_poses(dict.fromkeys(range(len(scan)))).with_warnings(warning)
    warning = BuildWarning(
        "frames_skipped",
        f"Skipped {len(stuck)} of {len(scan)} frames, whose pose stays the same though the view changes.",
    )
    return scan.drop_frames(stuck).with_warnings(warning)


def _view_changes(scan: Scan, run: np.ndarray) -> bool:
    indices = np.unique(run[[0, len(run) // 2, -1]]).tolist()
    first, *others = (
        PyramidLevel(make_frame_thumbnail(scan[index], SCORING_SIDE_PX), SCORING_POINTS) for index in indices
    )
    return any(
        measure_agreement(first, other, np.eye(4)).in_both < MIN_STATIONARY_AGREEMENT for other in others
    )


def drop_outlier_poses(scan: Scan, depth: float) -> Scan:
    if (poses := scan.poses) is None:
        return scan
    distances = np.linalg.norm(poses[:, :3, 3] - np.median(poses[:, :3, 3], axis=0), axis=1)
    strays = distances > MAX_POSE_DISTANCE_RATIO * (
        depth + np.quantile(distances, 1 - MAX_POSE_OUTLIER_SHARE, method="lower")
    )
    extent = measure_path_extent(poses[~strays])
    if extent > MAX_PATH_EXTENT_M:
        raise InputError(
            f"The camera's path in {scan.path} spans {extent:,.0f} m, "
            f"and the limit is {MAX_PATH_EXTENT_M:.0f} m. Give a part of the scan, or the right --pose-unit."
        )
    if not strays.any():
        return scan
    warning = BuildWarning(
        "frames_skipped",
        f"Skipped {strays.sum()} of {len(scan)} frames, whose poses lie far from all the others.",
    )
    return scan.drop_frames(np.flatnonzero(strays).tolist()).with_warnings(warning)
