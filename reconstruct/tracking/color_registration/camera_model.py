"""The color camera's model relative to the depth camera: intrinsics, rigid offset and time lag."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reconstruct.core.pinhole import make_intrinsics
from reconstruct.core.transforms import transform_points
from reconstruct.tracking.twists import pose_to_twist, twist_to_pose, view_distances

# The parameters, in the order of a Gauss-Newton step.
TWIST, LOG_FOCAL, PRINCIPAL_SHIFT, LAG = slice(0, 6), 6, slice(7, 9), 9
PARAMETER_COUNT = 10
MAX_SPEED_RATIO = 3.0  # A step this many times as fast as its neighbor is a cut in the recording.


class CameraMotion(NamedTuple):
    """The camera's velocity and acceleration at one frame, as twists in its own axes. Time is in frames."""

    velocity: np.ndarray = np.zeros(6)
    acceleration: np.ndarray = np.zeros(6)

    def pose_after(self, frames: float) -> np.ndarray:
        """Return the camera's pose `frames` later, relative to its current pose."""
        return twist_to_pose(frames * self.velocity + frames**2 / 2 * self.acceleration)


def estimate_motions(poses: np.ndarray, timestamps: np.ndarray, typical_depth: float) -> list[CameraMotion]:
    """Estimate the camera's velocity and acceleration at each pose, with time in median frame intervals."""
    intervals = np.diff(timestamps)
    if not len(intervals) or intervals.min() <= 0:
        return [CameraMotion()] * len(poses)
    intervals = intervals / np.median(intervals)
    velocities = pose_to_twist(np.linalg.solve(poses[:-1], poses[1:])) / intervals[:, None]
    speeds = view_distances(poses[:-1], poses[1:], typical_depth) / intervals
    motions = []
    for index in range(len(poses)):
        steps = [max(index - 1, 0), min(index, len(intervals) - 1)]
        if speeds[steps].max() > MAX_SPEED_RATIO * speeds[steps].min():
            motions.append(CameraMotion(velocities[steps[speeds[steps].argmin()]]))
            continue
        before, after = velocities[steps]
        acceleration = 2 * (after - before) / intervals[steps].sum()
        motions.append(CameraMotion(before + acceleration * intervals[steps[0]] / 2, acceleration))
    return motions


@dataclass(frozen=True, eq=False)
class ColorCamera:
    """The color camera's deviation from the scan's stated calibration. The default is no deviation."""

    focal_scale: float = 1.0
    principal_shift: np.ndarray = field(default_factory=lambda: np.zeros(2))  # In stated focal lengths.
    color_from_depth: np.ndarray = field(default_factory=lambda: np.eye(4))
    lag_frames: float = 0.0

    @property
    def zoom(self) -> np.ndarray:
        """The 3x3 matrix for which `stated_intrinsics @ zoom` gives the estimated intrinsics."""
        return make_intrinsics(self.focal_scale, self.focal_scale, *self.principal_shift)

    def extrinsics(self, motion: CameraMotion) -> np.ndarray:
        """Return `color_from_depth` for one frame, including the camera's motion during the lag."""
        return self.color_from_depth @ np.linalg.inv(motion.pose_after(self.lag_frames))

    def project(self, points: np.ndarray, intrinsics: np.ndarray, motion: CameraMotion) -> "Projection":
        """Project (N, 3) depth-camera points into the photo, given the scan's stated `intrinsics`."""
        matrix = self.extrinsics(motion)
        local = transform_points(matrix, points)
        local[:, 2] = np.maximum(local[:, 2], 1e-3)
        estimated = intrinsics @ self.zoom
        pixels = local[:, :2] / local[:, 2:] * estimated.diagonal()[:2] + estimated[:2, 2]
        return Projection(pixels, local, estimated.diagonal()[:2], self.focal_scale, motion.velocity)

    def split_zoom(self) -> tuple[np.ndarray, "ColorCamera"]:
        """Move the intrinsics correction to the depth camera. Return the 3x3 zoom and new color camera."""
        sideways = np.array([self.focal_scale, self.focal_scale, 1] * 2)
        offset = twist_to_pose(pose_to_twist(self.color_from_depth) * sideways)
        return np.linalg.inv(self.zoom), ColorCamera(color_from_depth=offset, lag_frames=self.lag_frames)

    def apply_step(self, step: np.ndarray) -> "ColorCamera":
        return ColorCamera(
            self.focal_scale * float(np.exp(step[LOG_FOCAL])),
            self.principal_shift + step[PRINCIPAL_SHIFT],
            twist_to_pose(step[TWIST]) @ self.color_from_depth,
            self.lag_frames + float(step[LAG]),
        )

    def parameters(self) -> np.ndarray:
        """Return the 10 parameters: twist, log focal scale, principal point shift and time lag."""
        twist = pose_to_twist(self.color_from_depth)
        return np.array([*twist, np.log(self.focal_scale), *self.principal_shift, self.lag_frames])


class Projection(NamedTuple):
    pixels: np.ndarray  # (N, 2)
    points: np.ndarray  # (N, 3), in the color camera's frame
    focal_lengths: np.ndarray  # (2,), in pixels
    focal_scale: float
    velocity: np.ndarray

    def jacobian(self, gradients: np.ndarray) -> np.ndarray:
        """Return the (N, 10) Jacobian by the color camera's parameters, given (N, 2) image gradients."""
        by_ray = gradients * self.focal_lengths
        depths = self.points[:, 2:]
        by_focal = (by_ray * self.points[:, :2]).sum(axis=1, keepdims=True) / depths
        by_point = np.hstack([by_ray, -by_focal]) / depths
        by_twist = np.hstack([by_point, np.cross(self.points, by_point)])
        by_lag = -by_twist @ self.velocity
        return np.column_stack([by_twist, by_focal, by_ray / self.focal_scale, by_lag])
