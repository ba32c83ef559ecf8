"""Camera intrinsics and lens distortion: validation, scaling to an image's size, and undistortion."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_intrinsics
from reconstruct.scans.files import get_numbers
from reconstruct.scans.images import Size

UNDISTORTION_ZOOMS = np.arange(1, 1.5, 0.005)

# This range is wider than any depth camera's, so only a wrong unit or a wrong file falls outside it.
FIELD_OF_VIEW_RANGE_DEG = (5.0, 150.0)
# How far the principal point may lie from the middle, as a share of the image's side.
MAX_CENTER_OFFSET = 0.45
# Images that share a calibration must show the same view. This allows for sizes rounded to whole pixels.
ASPECT_TOLERANCE = 0.02
MAX_DISTORTION_COEFFICIENT = 1e3


@dataclass(frozen=True)
class Lens:
    """A lens distortion model: Brown-Conrady (radial-tangential) or equidistant fisheye."""

    coefficients: tuple[float, ...] = ()  # In OpenCV's order: k1 k2 p1 p2 k3 ..., or a fisheye's k1 to k4.
    fisheye: bool = False
    border: int = 0  # The width in pixels of a black border that is cropped from each edge.

    @property
    def is_distorted(self) -> bool:
        return self.fisheye or any(self.coefficients)


@dataclass(frozen=True, slots=True)
class CameraOptics:
    """A camera's pinhole parameters (fx, fy, cx, cy) and lens, at the size of its stored images."""

    focal_and_center: tuple[float, ...]
    size: Size
    lens: Lens

    def intrinsics(self) -> np.ndarray:
        """Return the 3x3 intrinsics of the images that `undistort` produces."""
        fx, fy, cx, cy = self.focal_and_center
        zoom = _find_undistortion_zoom(self) if self.lens.is_distorted else 1.0
        return make_intrinsics(zoom * fx, zoom * fy, cx - self.lens.border, cy - self.lens.border)

    def undistort(self, image: np.ndarray, *, smoothly: bool) -> np.ndarray:
        """Undistort and crop an image. Depth needs `smoothly=False`, as interpolation adds flying pixels."""
        if self.lens.is_distorted:
            method = cv2.INTER_LINEAR if smoothly else cv2.INTER_NEAREST
            edge = cv2.BORDER_REPLICATE if smoothly else cv2.BORDER_CONSTANT
            image = cv2.remap(image, *_get_undistortion_maps(self), method, borderMode=edge)
        border = self.lens.border
        return np.ascontiguousarray(image[border:-border, border:-border]) if border else image


@dataclass(frozen=True, eq=False, slots=True)
class Calibration:
    """Intrinsics as read from a file. `size` is the image size that they describe, if the file states it."""

    matrix: np.ndarray
    source: Path
    size: Size | None = None
    lens: Lens = Lens()
    depth_unit: float | None = None  # In meters, if the file states it.
    files: tuple[Path, ...] = ()  # All contributing files, if there are others besides `source`.
    unused_keys: tuple[str, ...] = ()  # Keys in those files that look like calibration but are unknown.

    def scale_to_image(self, size: Size, sizes: Sequence[Size]) -> CameraOptics:
        """Return the optics scaled to `size`. `sizes` lists all image sizes that use this calibration."""
        native = self.size or min(sizes, key=lambda candidate: measure_center_offset(self.matrix, candidate))
        (fx, _, cx), (_, fy, cy), _ = self.matrix.tolist()
        degrees = np.degrees(2 * np.arctan(native[0] / (2 * fx)))
        narrowest, widest = FIELD_OF_VIEW_RANGE_DEG
        if measure_center_offset(self.matrix, native) > MAX_CENTER_OFFSET or not narrowest < degrees < widest:
            raise InputError(
                f"The intrinsics in {self.source} (fx {fx:g}, fy {fy:g}, cx {cx:g}, cy {cy:g}) do not fit "
                f"images of {native[0]}x{native[1]}. Give them in pixels, for that size, with --intrinsics."
            )
        across, down = size[0] / native[0], size[1] / native[1]
        if abs(across / down - 1) > ASPECT_TOLERANCE:
            raise InputError(
                f"The intrinsics in {self.source} are for {native[0]}x{native[1]}, and images of "
                f"{size[0]}x{size[1]} have another shape. Export depth aligned to color, with no crop."
            )
        # Resizing keeps the image's corner fixed, which is half a pixel outside the first pixel's center.
        numbers = (fx * across, fy * down, (cx + 0.5) * across - 0.5, (cy + 0.5) * down - 0.5)
        return CameraOptics(numbers, size, self.lens)


def _compute_undistortion_maps(
    optics: CameraOptics, zoom: float, stride: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y in the stored image of each undistorted pixel, for `cv2.remap`."""
    fx, fy, cx, cy = optics.focal_and_center
    (width, height), lens = optics.size, optics.lens
    size = (max(width // stride, 2), max(height // stride, 2))
    across, down = (size[0] - 1) / max(width - 1, 1), (size[1] - 1) / max(height - 1, 1)
    undistorted = make_intrinsics(zoom * fx * across, zoom * fy * down, cx * across, cy * down)
    count = 4 if lens.fisheye else 14
    coefficients = np.array([*lens.coefficients, *[0.0] * count][:count])
    make_maps = cv2.fisheye.initUndistortRectifyMap if lens.fisheye else cv2.initUndistortRectifyMap
    stored = make_intrinsics(fx, fy, cx, cy)
    return make_maps(stored, coefficients, np.eye(3), undistorted, size, cv2.CV_32FC1)


@lru_cache(maxsize=4)
def _get_undistortion_maps(optics: CameraOptics) -> tuple[np.ndarray, np.ndarray]:
    return _compute_undistortion_maps(optics, _find_undistortion_zoom(optics))


@lru_cache(maxsize=256)
def _find_undistortion_zoom(optics: CameraOptics) -> float:
    """Return the smallest zoom at which the undistorted image has no empty corners."""
    for zoom in UNDISTORTION_ZOOMS:
        maps = zip(_compute_undistortion_maps(optics, zoom, stride=16), optics.size, strict=True)
        if all(pixels.min() >= -0.5 and pixels.max() <= side - 0.5 for pixels, side in maps):
            break
    return float(zoom)


def is_pinhole(matrix: np.ndarray) -> bool:
    (fx, _, cx), (_, fy, cy), _ = matrix
    if not (np.abs(matrix) < 1e9).all() or min(fx, fy) <= 1e-9:
        return False
    return bool(np.abs(matrix - make_intrinsics(fx, fy, cx, cy)).max() < 1e-3 and 0.5 < fx / fy < 2)


def measure_center_offset(matrix: np.ndarray, size: Size) -> float:
    """Return the principal point's distance from the image center, as a share of the image's side."""
    return float(np.abs((matrix[:2, 2] + 0.5) / size - 0.5).max())


def make_calibration(
    matrix: np.ndarray | None, source: Path, size: Any = None, lens: Lens | None = None
) -> Calibration | None:
    """Return a `Calibration`, or None if the matrix or the lens is invalid. An invalid `size` is ignored."""
    lens = lens or Lens()
    is_lens_valid = (np.abs(lens.coefficients) < MAX_DISTORTION_COEFFICIENT).all()
    if matrix is None or not is_pinhole(matrix) or not is_lens_valid:
        return None
    sized = size is not None and 1 <= min(size) <= max(size) < 1e6
    return Calibration(matrix, source, (round(size[0]), round(size[1])) if sized else None, lens)


def parse_pinhole(record: Any, *keys: str) -> np.ndarray | None:
    """Return 3x3 intrinsics from the JSON keys of fx, fy, cx and cy, or None if one is missing."""
    numbers = get_numbers(record, *keys)
    return None if numbers is None else make_intrinsics(*numbers)


def make_lens(model: str, coefficients: Sequence[float] | np.ndarray | None) -> Lens:
    """Make a lens from the coefficients and the distortion model's name in ROS, RealSense or nerfstudio."""
    fisheye = re.search("equidistant|fisheye|kannala", model.lower()) is not None
    return Lens(tuple(map(float, () if coefficients is None else coefficients)), fisheye)
