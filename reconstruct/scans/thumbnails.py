"""Small copies of frames, with colour on the depth's pixels, for comparing one frame with another."""

from dataclasses import dataclass

import cv2
import numpy as np

from reconstruct.core.pinhole import scale_camera
from reconstruct.scans.depth import MAX_DEPTH_SLOPE
from reconstruct.scans.scan import Frame

MIN_KNOWN_PIXEL_SHARE = 0.45  # Of the pixels that are merged into one.


@dataclass(frozen=True, eq=False)
class Thumbnail:
    depth: np.ndarray  # (H, W) float32; 0 where unknown
    rgba: np.ndarray  # (H, W, 4) uint8; alpha is 255 where there is colour
    intrinsics: np.ndarray

    def downsample(self, longest_side: float) -> "Thumbnail":
        if longest_side >= max(self.depth.shape):
            return self
        depth, intrinsics = _downsample_depth(self.depth, self.intrinsics, longest_side)
        return Thumbnail(
            depth, cv2.resize(self.rgba, depth.shape[::-1], interpolation=cv2.INTER_AREA), intrinsics
        )


def make_frame_thumbnail(frame: Frame, longest_side: int) -> Thumbnail:
    images = (frame.depth, frame.depth_intrinsics, frame.color, frame.color_intrinsics)
    return make_thumbnail(*images, longest_side)


def make_thumbnail(
    depth: np.ndarray,
    intrinsics: np.ndarray,
    color: np.ndarray | None,
    color_intrinsics: np.ndarray | None,
    longest_side: int,
) -> Thumbnail:
    """It is never larger than the depth image."""
    if color_intrinsics is None:
        color_intrinsics = intrinsics
    depth, intrinsics = _downsample_depth(depth.astype(np.float32, copy=False), intrinsics, longest_side)
    if color is None:
        return Thumbnail(depth, np.zeros((*depth.shape, 4), np.uint8), intrinsics)
    shape, own = scale_camera(
        color.shape, color_intrinsics, min(intrinsics[0, 0] / color_intrinsics[0, 0], 1)
    )
    rgba = cv2.cvtColor(cv2.resize(color, shape[::-1], interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2RGBA)
    return Thumbnail(
        depth, cv2.warpAffine(rgba, (intrinsics @ np.linalg.inv(own))[:2], depth.shape[::-1]), intrinsics
    )


def _downsample_depth(
    depth: np.ndarray, intrinsics: np.ndarray, side: float
) -> tuple[np.ndarray, np.ndarray]:
    """Inverse depth is averaged, which keeps planes flat. A pixel that would span an edge is unknown."""
    if side >= max(depth.shape):
        return depth, intrinsics
    shape, intrinsics = scale_camera(depth.shape, intrinsics, side / max(depth.shape))
    known = (depth > 0).astype(np.float32)
    inverse = known / np.maximum(depth, np.float32(1e-9))
    share, total, squares = (
        cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA) for image in (known, inverse, inverse**2)
    )
    most_spread = np.float32(MAX_DEPTH_SLOPE / 4 / intrinsics[0, 0])
    kept = (share > MIN_KNOWN_PIXEL_SHARE) & (squares * share < total**2 * (1 + most_spread**2))
    return kept * share / np.maximum(total, np.float32(1e-20)), intrinsics
