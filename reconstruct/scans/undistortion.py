"""Turn what real cameras record into pinhole images."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from reconstruct.core.pinhole import make_intrinsics
from reconstruct.scans.images import Size

UNDISTORTION_ZOOMS = np.arange(1, 1.5, 0.005)


@dataclass(frozen=True)
class Lens:
    """How an image differs from a pinhole's."""

    coefficients: tuple[float, ...] = ()  # In OpenCV's order: k1 k2 p1 p2 k3 ..., or a fisheye's k1 to k4.
    fisheye: bool = False
    border: int = 0  # Pixels along each edge that hold no picture.

    @property
    def is_distorted(self) -> bool:
        return self.fisheye or any(self.coefficients)


@dataclass(frozen=True, slots=True)
class CameraOptics:
    """One camera at the size of its stored images."""

    focal_and_center: tuple[float, ...]
    size: Size
    lens: Lens

    def intrinsics(self) -> np.ndarray:
        """Those of the images that `straightened` gives."""
        fx, fy, cx, cy = self.focal_and_center
        zoom = _find_undistortion_zoom(self) if self.lens.is_distorted else 1.0
        return make_intrinsics(zoom * fx, zoom * fy, cx - self.lens.border, cy - self.lens.border)

    def undistort(self, image: np.ndarray, *, smoothly: bool) -> np.ndarray:
        """Depth must not be smoothed, which would put points in the air between surfaces."""
        if self.lens.is_distorted:
            method = cv2.INTER_LINEAR if smoothly else cv2.INTER_NEAREST
            edge = cv2.BORDER_REPLICATE if smoothly else cv2.BORDER_CONSTANT
            image = cv2.remap(image, *_get_undistortion_maps(self), method, borderMode=edge)
        border = self.lens.border
        return np.ascontiguousarray(image[border:-border, border:-border]) if border else image


def _compute_undistortion_maps(
    optics: CameraOptics, zoom: float, shrinking: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel of the straight image, where it is in the stored one."""
    fx, fy, cx, cy = optics.focal_and_center
    (width, height), lens = optics.size, optics.lens
    size = (max(width // shrinking, 2), max(height // shrinking, 2))
    across, down = (size[0] - 1) / max(width - 1, 1), (size[1] - 1) / max(height - 1, 1)
    straight = make_intrinsics(zoom * fx * across, zoom * fy * down, cx * across, cy * down)
    count = 4 if lens.fisheye else 14
    coefficients = np.array([*lens.coefficients, *[0.0] * count][:count])
    make = cv2.fisheye.initUndistortRectifyMap if lens.fisheye else cv2.initUndistortRectifyMap
    return make(make_intrinsics(fx, fy, cx, cy), coefficients, np.eye(3), straight, size, cv2.CV_32FC1)


@lru_cache(maxsize=4)
def _get_undistortion_maps(optics: CameraOptics) -> tuple[np.ndarray, np.ndarray]:
    return _compute_undistortion_maps(optics, _find_undistortion_zoom(optics))


@lru_cache(maxsize=256)
def _find_undistortion_zoom(optics: CameraOptics) -> float:
    """The least at which the straight image has no empty corners."""
    for zoom in UNDISTORTION_ZOOMS:
        places = zip(_compute_undistortion_maps(optics, zoom, shrinking=16), optics.size, strict=True)
        if all(place.min() >= -0.5 and place.max() <= side - 0.5 for place, side in places):
            break
    return float(zoom)
