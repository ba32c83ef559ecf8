"""Apply an estimated color camera to a scan's frames, and say what was found."""

from dataclasses import dataclass, replace

import numpy as np

from reconstruct.scans.scan import Recalibration, StoredFrame
from reconstruct.tracking.registration.conventions import Convention
from reconstruct.tracking.registration.model import CameraMotion, ColorCamera
from reconstruct.tracking.twists import pose_to_twist


@dataclass(frozen=True)
class Registration:
    """The color camera relative to the depth camera, in the fields of the manifest's `ColorRegistration`."""

    focal_scale: float
    principal_shift_px: list[float]
    color_from_depth: list[list[float]]
    lag_frames: float


@dataclass(frozen=True, eq=False)
class Correction:
    """What was found for the frames of one sensor."""

    camera: ColorCamera
    depth_zoom: np.ndarray  # (3, 3): the stated depth intrinsics times this are the true ones.
    convention: Convention
    stated_intrinsics: np.ndarray  # Of the stored photos.
    displacement_px: float  # How far the stored photos were from their depth.

    def apply(self, frame: StoredFrame, motion: CameraMotion) -> StoredFrame:
        """Return the frame as its color camera saw it, at the moment of the photo."""
        color_from_depth = self.camera.extrinsics(motion)
        pose = frame.world_from_camera
        if pose is not None:
            pose = (
                pose
                @ self.convention.stated_from_depth(self.camera, motion)
                @ np.linalg.inv(color_from_depth)
            )
        found = Recalibration(self.camera.zoom, self.depth_zoom, color_from_depth)
        return replace(frame, world_from_camera=pose, recalibration=found)

    def summarize(self) -> Registration:
        zoom = self.camera.zoom @ np.linalg.inv(self.depth_zoom)
        shift = zoom[:2, 2] * self.stated_intrinsics.diagonal()[:2]
        offset = self.camera.color_from_depth
        return Registration(float(zoom[0, 0]), shift.tolist(), offset.tolist(), self.camera.lag_frames)

    def describe(self, subject: str) -> str:
        """Return a warning about the photos that `subject` names."""
        found = self.summarize()
        twist = pose_to_twist(self.camera.color_from_depth)
        x, y = (round(pixels) for pixels in found.principal_shift_px)
        if self.convention.color_intrinsics:
            lens = f"the depth camera's focal length is {1 / found.focal_scale:.3f} times the stated one"
        else:
            lens = f"the colour camera's focal length is {found.focal_scale:.3f} times the stated one"
        findings = [
            lens,
            f"the principal points differ by ({x}, {y}) pixels",
            f"the cameras are {1000 * np.linalg.norm(twist[:3]):.0f} mm "
            f"and {np.degrees(np.linalg.norm(twist[3:])):.1f} degrees apart",
        ]
        if found.lag_frames:
            order = "after" if found.lag_frames > 0 else "before"
            findings.append(f"photos are taken {abs(found.lag_frames):.2f} frames {order} their depth")
        return (
            f"{subject} was about {self.displacement_px:.0f} pixels off its depth, and has been registered "
            f"to it: {', '.join(findings[:-1])}, and {findings[-1]}."
        )
