"""A camera's intrinsics as a file gave them: check them, and carry them to an image of another size."""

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
from reconstruct.scans.files import get_finite_numbers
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


# Wider than any depth camera's, so that only a wrong unit or a wrong file falls outside.
FIELD_OF_VIEW_RANGE_DEG = (5.0, 150.0)
# How far the principal point may lie from the middle, as a share of the image's side.
MAX_PRINCIPAL_POINT_OFFSET = 0.45
# Images that share a calibration must show the same view. This allows for sizes rounded to whole pixels.
ASPECT_TOLERANCE = 0.02
MAX_DISTORTION_COEFFICIENT = 1e3


def is_pinhole(matrix: np.ndarray) -> bool:
    (fx, _, cx), (_, fy, cy), _ = matrix
    if not (np.abs(matrix) < 1e9).all() or min(fx, fy) <= 1e-9:
        return False
    return bool(np.abs(matrix - make_intrinsics(fx, fy, cx, cy)).max() < 1e-3 and 0.5 < fx / fy < 2)


@dataclass(frozen=True, eq=False, slots=True)
class Calibration:
    """Intrinsics as a file gave them. `size` is that of the image they describe, where the format says."""

    matrix: np.ndarray
    source: Path
    size: Size | None = None
    lens: Lens = Lens()  # noqa: RUF009  # It is frozen.
    depth_unit: float | None = None  # Where the file gives that too.
    files: tuple[Path, ...] = ()  # All that it was put together from, if there are more than `source`.
    unused_keys: tuple[str, ...] = ()  # Keys in those that look like calibration and were not understood.

    def scale_to_image(self, size: Size, sizes: Sequence[Size]) -> CameraOptics:
        """The camera at `size`, one of the `sizes` of the images that share this calibration."""
        own = self.size or min(
            sizes, key=lambda candidate: measure_principal_point_offset(self.matrix, candidate)
        )
        (fx, _, cx), (_, fy, cy), _ = self.matrix.tolist()
        degrees = np.degrees(2 * np.arctan(own[0] / (2 * fx)))
        narrowest, widest = FIELD_OF_VIEW_RANGE_DEG
        if (
            measure_principal_point_offset(self.matrix, own) > MAX_PRINCIPAL_POINT_OFFSET
            or not narrowest < degrees < widest
        ):
            raise InputError(
                f"The intrinsics in {self.source} (fx {fx:g}, fy {fy:g}, cx {cx:g}, cy {cy:g}) do not fit "
                f"images of {own[0]}x{own[1]}. Give them in pixels, for that size, with --intrinsics."
            )
        across, down = size[0] / own[0], size[1] / own[1]
        if abs(across / down - 1) > ASPECT_TOLERANCE:
            raise InputError(
                f"The intrinsics in {self.source} are for {own[0]}x{own[1]}, and images of "
                f"{size[0]}x{size[1]} have another shape. Export depth aligned to colour, with no crop."
            )
        # It is the image's corner, half a pixel outside the first centre, that stays put in a resize.
        numbers = (fx * across, fy * down, (cx + 0.5) * across - 0.5, (cy + 0.5) * down - 0.5)
        return CameraOptics(numbers, size, self.lens)


def measure_principal_point_offset(matrix: np.ndarray, size: Size) -> float:
    """How far the principal point is from the middle of an image, as a share of its side."""
    return float(np.abs((matrix[:2, 2] + 0.5) / size - 0.5).max())


def make_calibration(
    matrix: np.ndarray | None, source: Path, size: Any = None, lens: Lens | None = None
) -> Calibration | None:
    """None unless `matrix` is a camera's. A `size` that is no image's is left out."""
    lens = lens or Lens()
    if (
        matrix is None
        or not is_pinhole(matrix)
        or not (np.abs(lens.coefficients) < MAX_DISTORTION_COEFFICIENT).all()
    ):
        return None
    sized = size is not None and 1 <= min(size) <= max(size) < 1e6
    return Calibration(matrix, source, (round(size[0]), round(size[1])) if sized else None, lens)


def parse_pinhole(record: Any, *keys: str) -> np.ndarray | None:
    """From the keys of fx, fy, cx and cy in parsed JSON."""
    numbers = get_finite_numbers(record, *keys)
    return None if numbers is None else make_intrinsics(*numbers)


def make_lens(model: str, coefficients: Sequence[float] | np.ndarray | None) -> Lens:
    """From the name that ROS, RealSense or nerfstudio gives to a model of distortion."""
    fisheye = re.search("equidistant|fisheye|kannala", model.lower()) is not None
    return Lens(tuple(map(float, () if coefficients is None else coefficients)), fisheye)
