"""Decide which camera a scan's intrinsics, poses and timestamps describe, and correct its frames.

The images show only how the color and depth cameras differ from each other. The right convention is the one
under which the depths of different frames agree.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from reconstruct.scans.pyramid import make_frame_thumbnail, measure_depth_disagreement
from reconstruct.scans.scan import Recalibration, Scan, StoredFrame
from reconstruct.tracking.color_registration.camera_model import CameraMotion, ColorCamera
from reconstruct.tracking.color_registration.samples import FrameSample, make_depth_pyramid
from reconstruct.tracking.feature_matching import FEATURE_SIDE_PX, detect_features, match_features
from reconstruct.tracking.icp_odometry import align_rgbd
from reconstruct.tracking.twists import pose_to_twist

MIN_IMPROVEMENT_RATIO = 1.1  # Each True in a convention must lower the disagreement by this factor.
MAX_MATCHED_FRAMES = 12


class Convention(NamedTuple):
    """Whether a scan's intrinsics, poses and clock are the color camera's (True) or the depth camera's."""

    color_intrinsics: bool = False
    color_poses: bool = False
    color_clock: bool = False

    def split(self, camera: ColorCamera) -> tuple[np.ndarray, ColorCamera]:
        """Return the depth intrinsics' correction, and the color camera that remains after applying it."""
        return camera.split_zoom() if self.color_intrinsics else (np.eye(3), camera)

    def stated_from_depth(self, camera: ColorCamera, motion: CameraMotion) -> np.ndarray:
        """Return the transform that turns a stored pose into the depth camera's: `pose @ result`."""
        offset = camera.color_from_depth if self.color_poses else np.eye(4)
        lag = camera.lag_frames if self.color_clock else 0.0
        return replace(camera, color_from_depth=offset, lag_frames=lag).extrinsics(motion)


def choose_convention(
    samples: Mapping[int, FrameSample],
    cameras: Mapping[int, ColorCamera],
    pairs: Sequence[tuple[int, int]],
    poses: np.ndarray,
) -> Convention:
    """Return the convention under which the frame `pairs` agree best in depth. Keys are frame indices."""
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
        row = []
        for source, target in pairs:
            first, second = (surfaces[index, convention.color_intrinsics] for index in (source, target))
            pose = np.linalg.solve(depth_poses[target], depth_poses[source])
            row.append(measure_depth_disagreement(first, second, pose))
        costs.append(row)
    return _choose_cheapest(conventions, np.array(costs))


def choose_convention_without_poses(
    scan: Scan, samples: Mapping[int, FrameSample], cameras: Mapping[int, ColorCamera], typical_depth: float
) -> Convention:
    """Choose which camera the intrinsics describe, by which choice lets ICP align frames better."""
    conventions = [Convention(), Convention(color_intrinsics=True)]
    indices = sorted(samples)[:MAX_MATCHED_FRAMES]
    costs = []
    for convention in conventions:
        views = []
        for index in indices:
            zoom, camera = convention.split(cameras[index])
            recalibration = Recalibration(camera.zoom, zoom, camera.color_from_depth)
            frame = replace(scan.stored[index], recalibration=recalibration).load()
            keypoints = detect_features(make_frame_thumbnail(frame, FEATURE_SIDE_PX))
            views.append((keypoints, make_depth_pyramid(samples[index].with_depth_zoom(zoom)), camera))
        row = []
        for (source_features, source, first), (target_features, target, second) in pairwise(views):
            if (match := match_features(source_features, target_features)) is None:
                row.append(np.nan)
                continue
            color_from_source = match.target_from_source @ first.color_from_depth
            guess = np.linalg.solve(second.color_from_depth, color_from_source)
            pose = align_rgbd(source, target, guess, typical_depth).target_from_source
            row.append(measure_depth_disagreement(source[0], target[0], pose))
        costs.append(row)
    return _choose_cheapest(conventions, np.array(costs))


def _choose_cheapest(conventions: Sequence[Convention], costs: np.ndarray) -> Convention:
    """Return the convention of least mean cost. `costs` is (conventions, pairs), NaN without overlap."""
    judged = np.isfinite(costs).any(axis=0)
    if not judged.any():
        return conventions[0]
    means = np.nan_to_num(costs[:, judged], nan=1.0).mean(axis=1)
    return conventions[int((means * MIN_IMPROVEMENT_RATIO ** np.sum(conventions, axis=1)).argmin())]


@dataclass(frozen=True)
class Registration:
    """How the color camera differs from the depth camera in intrinsics, pose and timing."""

    focal_scale: float
    principal_shift_px: list[float]
    color_from_depth: list[list[float]]
    lag_frames: float


@dataclass(frozen=True, eq=False)
class Correction:
    """The estimated color camera of one sensor, with what is needed to apply it to that sensor's frames."""

    camera: ColorCamera
    depth_zoom: np.ndarray  # (3, 3): the stated depth intrinsics times this are the true ones.
    convention: Convention
    stated_intrinsics: np.ndarray  # The intrinsics that the scan states for its photos.
    displacement_px: float  # How far the stored photos were from their depth.

    def apply(self, frame: StoredFrame, motion: CameraMotion) -> StoredFrame:
        """Return the frame with its pose and depth moved to the color camera at the photo's time."""
        color_from_depth = self.camera.extrinsics(motion)
        pose = frame.world_from_camera
        if pose is not None:
            depth_pose = pose @ self.convention.stated_from_depth(self.camera, motion)
            pose = depth_pose @ np.linalg.inv(color_from_depth)
        recalibration = Recalibration(self.camera.zoom, self.depth_zoom, color_from_depth)
        return replace(frame, world_from_camera=pose, recalibration=recalibration)

    def summarize(self) -> Registration:
        zoom = self.camera.zoom @ np.linalg.inv(self.depth_zoom)
        shift = zoom[:2, 2] * self.stated_intrinsics.diagonal()[:2]
        offset = self.camera.color_from_depth
        return Registration(float(zoom[0, 0]), shift.tolist(), offset.tolist(), self.camera.lag_frames)

    def describe(self, subject: str) -> str:
        """Return a warning text that describes this correction. `subject` names the affected photos."""
        summary = self.summarize()
        twist = pose_to_twist(self.camera.color_from_depth)
        x, y = (round(pixels) for pixels in summary.principal_shift_px)
        if self.convention.color_intrinsics:
            lens = f"the depth camera's focal length is {1 / summary.focal_scale:.3f} times the stated one"
        else:
            lens = f"the color camera's focal length is {summary.focal_scale:.3f} times the stated one"
        findings = [
            lens,
            f"the principal points differ by ({x}, {y}) pixels",
            f"the cameras are {1000 * np.linalg.norm(twist[:3]):.0f} mm "
            f"and {np.degrees(np.linalg.norm(twist[3:])):.1f} degrees apart",
        ]
        if summary.lag_frames:
            order = "after" if summary.lag_frames > 0 else "before"
            findings.append(f"photos are taken {abs(summary.lag_frames):.2f} frames {order} their depth")
        return (
            f"{subject} was about {self.displacement_px:.0f} pixels off its depth, and has been registered "
            f"to it: {', '.join(findings[:-1])}, and {findings[-1]}."
        )
