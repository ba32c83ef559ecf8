"""3x3 pinhole matrices, with pixel centres at whole numbers."""

import numpy as np
from numpy.typing import ArrayLike


def centred(focal: float, width: int, height: int) -> np.ndarray:
    """A camera whose axis passes through the middle of its image."""
    return np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])


def rescaled(intrinsics: ArrayLike, x: float, y: float) -> np.ndarray:
    """The same view in an image that is `x` times as wide and `y` times as high."""
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]]) @ np.asarray(intrinsics)
