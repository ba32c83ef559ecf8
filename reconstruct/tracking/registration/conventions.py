"""Decide which of the two cameras a scan's intrinsics, poses and timestamps describe.

The images show only how the cameras differ from each other. The right choice is the one under which the
depths of different frames agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from reconstruct.scans.pyramid import measure_depth_disagreement
from reconstruct.scans.scan import Recalibration, Scan
from reconstruct.scans.thumbnails import make_frame_thumbnail
from reconstruct.tracking import feature_matching as features
from reconstruct.tracking.registration.model import CameraMotion, ColorCamera
from reconstruct.tracking.registration.pairs import make_depth_pyramid
from reconstruct.tracking.registration.samples import FrameSample
from reconstruct.tracking.rgbd_odometry import align_rgbd

MIN_IMPROVEMENT_RATIO = 1.1  # Each choice of the color camera must divide the disagreement in depth by this.
MAX_MATCHED_FRAMES = 12


class Convention(NamedTuple):
    """Each field is True where what the scan states is the color camera's, and not the depth camera's."""

    color_intrinsics: bool = False
    color_poses: bool = False
    color_clock: bool = False

    def split(self, camera: ColorCamera) -> tuple[np.ndarray, ColorCamera]:
        """Return the zoom of the stated depth intrinsics, and the color camera relative to the result."""
        return camera.split_zoom() if self.color_intrinsics else (np.eye(3), camera)

    def stated_from_depth(self, camera: ColorCamera, motion: CameraMotion) -> np.ndarray:
        """Return the depth camera's pose in the frame that a stated pose describes."""
        offset = camera.color_from_depth if self.color_poses else np.eye(4)
        lag = camera.lag_frames if self.color_clock else 0.0
        return replace(camera, color_from_depth=offset, lag_frames=lag).extrinsics(motion)


def choose_convention(
    samples: Mapping[int, FrameSample],
    cameras: Mapping[int, ColorCamera],
    pairs: Sequence[tuple[int, int]],
    poses: np.ndarray,
) -> Convention:
    """Try every convention on pairs of frames at their stated poses. Both mappings are by frame."""
    conventions = [Convention(*choices) for choices in product((False, True), repeat=3)]
    surfaces, costs = {}, []
    for convention in conventions:
        depth_poses = {}
        for index in {index for pair in pairs for index in pair}:
            zoom, camera = convention.split(cameras[index])
            depth_poses[index] = poses[index] @ convention.stated_from_depth(camera, samples[index].motion)
            if (index, convention.color_intrinsics) not in surfaces:
                pyramid = make_depth_pyramid(samples[index].with_depth_zoom(zoom))
                surfaces[index, convention.color_intrinsics] = pyramid[0]
        costs.append(
            [
                measure_depth_disagreement(
                    surfaces[source, convention.color_intrinsics],
                    surfaces[target, convention.color_intrinsics],
                    np.linalg.solve(depth_poses[target], depth_poses[source]),
                )
                for source, target in pairs
            ]
        )
    return _choose_cheapest(conventions, np.array(costs))


def choose_convention_without_poses(
    scan: Scan, samples: Mapping[int, FrameSample], cameras: Mapping[int, ColorCamera], typical_depth: float
) -> Convention:
    """Decide whose the intrinsics are. Under wrong ones, no rigid motion lays two frames on each other."""
    conventions = [Convention(), Convention(color_intrinsics=True)]
    indices = sorted(samples)[:MAX_MATCHED_FRAMES]
    costs = []
    for convention in conventions:
        views = []
        for index in indices:
            zoom, camera = convention.split(cameras[index])
            found = Recalibration(camera.zoom, zoom, camera.color_from_depth)
            frame = replace(scan.stored[index], recalibration=found).load()
            keypoints = features.detect_features(make_frame_thumbnail(frame, features.FEATURE_SIDE_PX))
            views.append((keypoints, make_depth_pyramid(samples[index].with_depth_zoom(zoom)), camera))
        row = []
        for (ours, source, first), (theirs, target, second) in pairwise(views):
            if (match := features.match_features(ours, theirs)) is None:
                row.append(np.nan)
                continue
            guess = np.linalg.solve(
                second.color_from_depth, match.target_from_source @ first.color_from_depth
            )
            pose = align_rgbd(source, target, guess, typical_depth).target_from_source
            row.append(measure_depth_disagreement(source[0], target[0], pose))
        costs.append(row)
    return _choose_cheapest(conventions, np.array(costs))


def _choose_cheapest(conventions: Sequence[Convention], costs: np.ndarray) -> Convention:
    """`costs` has a row for each convention and a column for each pair. NaN is a pair that did not meet."""
    judged = np.isfinite(costs).any(axis=0)
    if not judged.any():
        return conventions[0]
    means = np.nan_to_num(costs[:, judged], nan=1.0).mean(axis=1)
    return conventions[int((means * MIN_IMPROVEMENT_RATIO ** np.sum(conventions, axis=1)).argmin())]
