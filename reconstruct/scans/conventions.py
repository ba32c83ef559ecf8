"""What a scan's stored numbers mean."""

from dataclasses import dataclass, field, replace

import numpy as np

from reconstruct.core.pinhole import make_intrinsics, scale_intrinsics
from reconstruct.core.transforms import make_pose
from reconstruct.scans.options import AXES, CAMERA_FROM_WORLD, WORLD_FROM_CAMERA, format_length_unit
from reconstruct.scans.scan import Scan
from reconstruct.scans.undistortion import CameraOptics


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
