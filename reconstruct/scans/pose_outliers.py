"""Leave out frames whose poses a tracker made up after it had lost its way."""

from functools import partial
from itertools import compress

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.runtime.prefetch import ahead
from reconstruct.scans.convention_scores import SAMPLES, SIDE
from reconstruct.scans.limits import LONGEST_PATH_M
from reconstruct.scans.pyramid import Layer, agreement
from reconstruct.scans.scan import Scan
from reconstruct.scans.thumbnails import glance_at
from reconstruct.scans.validation import travel

STRAY_DISTANCE, MOST_STRAYS = 10.0, 0.1  # Times the scan's usual extent; and a share of the frames.
UNMOVED = 0.7  # Two views from one place agree at least this well.


def without_repeats(scan: Scan, poses: np.ndarray) -> Scan:
    """Drops the frames that repeat a pose while the view changes. If all do, the scan has no poses."""
    runs = np.split(np.arange(len(scan)), np.flatnonzero(np.diff(poses, axis=0).any(axis=(1, 2))) + 1)
    tried = [run for run in runs if len(run) > 1]
    stuck = [int(k) for run in compress(tried, ahead(partial(_view_changes, scan), tried)) for k in run[1:]]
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
    first, *others = (Layer(glance_at(scan[index], SIDE), SAMPLES) for index in indices)
    return any(agreement(first, other, np.eye(4)).in_both < UNMOVED for other in others)


def without_strays(scan: Scan, depth: float) -> Scan:
    if (poses := scan.poses) is None:
        return scan
    distances = np.linalg.norm(poses[:, :3, 3] - np.median(poses[:, :3, 3], axis=0), axis=1)
    strays = distances > STRAY_DISTANCE * (depth + np.quantile(distances, 1 - MOST_STRAYS, method="lower"))
    extent = travel(poses[~strays])
    if extent > LONGEST_PATH_M:
        raise InputError(
            f"The camera's path in {scan.path} spans {extent:,.0f} m, "
            f"and the limit is {LONGEST_PATH_M:.0f} m. Give a part of the scan, or the right --pose-unit."
        )
    if not strays.any():
        return scan
    warning = BuildWarning(
        "frames_skipped",
        f"Skipped {strays.sum()} of {len(scan)} frames, whose poses lie far from all the others.",
    )
    return scan.drop_frames(np.flatnonzero(strays).tolist()).with_warnings(warning)
