"""The 3x3 intrinsic matrices of pinhole cameras. Pixel centers are at integer coordinates."""

import numpy as np
from numpy.typing import ArrayLike


def make_intrinsics(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0.0, cx], [0.0, fy, cy], [0.0, 0.0, 1.0]])


def make_centered_intrinsics(focal: float, width: int, height: int) -> np.ndarray:
    """Return intrinsics whose principal point is the center of the image. `focal` is in pixels."""
    return make_intrinsics(focal, focal, (width - 1) / 2, (height - 1) / 2)


def scale_intrinsics(intrinsics: ArrayLike, x: float, y: float) -> np.ndarray:
    """Return the intrinsics of an image that is resized by the factor `x` in width and `y` in height."""
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]]) @ np.asarray(intrinsics)


def scale_and_crop(intrinsics: ArrayLike, size: tuple[int, int], new_size: tuple[int, int]) -> np.ndarray:
    """Return the intrinsics of an image scaled to cover `new_size` (width, height), then center-cropped."""
    scale = max(new_size[0] / size[0], new_size[1] / size[1])
    result = scale_intrinsics(intrinsics, scale, scale)
    result[:2, 2] -= (scale * np.array(size) - new_size) / 2
    return result


def scale_camera(
    shape: tuple[int, ...], intrinsics: np.ndarray, scale: float
) -> tuple[tuple[int, int], np.ndarray]:
    """Return the (height, width) and the intrinsics of an image that is resized by about `scale`."""
    height, width = (max(round(side * scale), 1) for side in shape[:2])
    return (height, width), scale_intrinsics(intrinsics, width / shape[1], height / shape[0])


def make_pixel_rays(intrinsics: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the (H, W, 3) direction of each pixel's ray in the camera frame, scaled so that z = 1."""
    directions = np.ones((*shape[:2], 3), np.float32)
    directions[..., 0] = (np.arange(shape[1]) - intrinsics[0, 2]) / intrinsics[0, 0]
    directions[..., 1] = ((np.arange(shape[0]) - intrinsics[1, 2]) / intrinsics[1, 1])[:, None]
    return directions
