"""A real camera's frame, straightened and at a working size, and how like it a render is."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.scans.images import BrokenFrameError, ImageFile, read_color
from reconstruct.scans.intrinsics import parse_calibration
from reconstruct.scans.views import resize_color

WORKING_SIDE_PX = 640
BAND_PASS_SIGMAS_PX = (
    1.5,
    8.0,
)  # Pixels. Finer detail is noise or lost in the render, and coarser is lighting.
MIN_SIMILARITY = 0.5


@dataclass(frozen=True)
class CameraImage:
    path: Path
    color: np.ndarray  # (H, W, 3) uint8
    intrinsics: np.ndarray

    def downscale(self) -> "CameraImage":
        return CameraImage(
            self.path,
            *resize_color(self.color, self.intrinsics, min(WORKING_SIDE_PX / max(self.color.shape), 1.0)),
        )


def read_photo(path: Path) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a colour image from the camera.")
    try:
        return read_color(ImageFile(path))
    except BrokenFrameError as error:
        raise InputError(f"{error}. Give a colour image from the camera.") from error


def read_camera_image(path: Path, intrinsics: str) -> CameraImage:
    color = read_photo(path)
    size = (color.shape[1], color.shape[0])
    optics = parse_calibration(intrinsics).scale_to_image(size, [size])
    return CameraImage(path, optics.undistort(color, smoothly=True), optics.intrinsics())


def measure_similarity(photo: np.ndarray, render: np.ndarray) -> float:
    """The correlation of their detail, with strong edges held down so that no one thing decides."""
    details = []
    for image in (photo, render):
        grey = image.mean(axis=2, dtype=np.float32)
        band = np.subtract(*(cv2.GaussianBlur(grey, (0, 0), sigma) for sigma in BAND_PASS_SIGMAS_PX))
        details.append(np.tanh(band / (2 * np.abs(band).mean() + 1e-3)).ravel())
    return float(details[0] @ details[1] / (np.prod(np.linalg.norm(details, axis=1)) + 1e-9))
