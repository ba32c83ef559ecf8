"""Validate the arguments of public functions. Each check raises `InputError`, and quotes `name` in it."""

import re
from numbers import Integral
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import are_rigid

BATCH_ADVICE = ", or one for each view."
MAX_EPISODES = 1_000_000  # A command holds all its episodes in memory.
MAX_WORKERS = 1024
MIN_IMAGE_SIDE_PX, MAX_IMAGE_SIDE_PX = 8, 4096

ImageSize = int | tuple[int, int]  # The longer side, or the width and the height, in pixels.


def check_integer(name: str, value: Any, at_least: int, at_most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise InputError(f"{name} is {value!r}. Give a whole number, {at_least} or more.")
    if at_most is not None and int(value) > at_most:
        raise InputError(f"{name} is {int(value):,}. Give at most {at_most:,}.")
    return int(value)


def check_episode_count(name: str, value: Any, at_least: int = 1) -> int:
    """Validate a number of episodes against `MAX_EPISODES`."""
    return check_integer(name, value, at_least, MAX_EPISODES)


def check_finite_array(name: str, value: Any) -> np.ndarray:
    """Convert a list, an array or a tensor on any device to a float64 array, and refuse NaN or infinity."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().double()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be an array of numbers, not {value!r:.60}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity. Give finite numbers.")
    return array.astype(float)


def check_rigid_transform(name: str, value: Any, batched: bool = False) -> np.ndarray:
    """Validate a 4x4 rigid transform or, if `batched`, also a (V, 4, 4) stack of them."""
    matrices = check_finite_array(name, value)
    advice = "Give a 4x4 rotation and translation, ending in 0, 0, 0, 1" + (BATCH_ADVICE if batched else ".")
    if not _has_shape(matrices, (4, 4), batched):
        raise InputError(f"{name} has shape {matrices.shape}. {advice}")
    if not (is_valid := are_rigid(matrices)).all():
        raise InputError(f"{_name_first_invalid(name, is_valid)} has scale, shear or a mirror. {advice}")
    return matrices


def check_intrinsics_matrix(name: str, value: Any, batched: bool = False) -> np.ndarray:
    """Validate a 3x3 pinhole camera matrix or, if `batched`, also a (V, 3, 3) stack of them."""
    matrices = check_finite_array(name, value)
    if _has_shape(matrices, (3, 3), batched):
        rows = matrices.reshape(*matrices.shape[:-2], 9)
        is_valid = (rows[..., [0, 4]] > 0).all(axis=-1)
        is_valid &= np.isclose(rows[..., [1, 3, 6, 7, 8]], [0, 0, 0, 0, 1], atol=1e-6).all(axis=-1)
        if is_valid.all():
            return matrices
        name, matrices = _name_first_invalid(name, is_valid), matrices[~is_valid][0]
    raise InputError(
        f"{name} is {matrices.tolist()!r:.90}. Give [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx, fy > 0"
        + (BATCH_ADVICE if batched else ".")
    )


def _has_shape(matrices: np.ndarray, shape: tuple[int, int], batched: bool) -> bool:
    return matrices.shape == shape or (batched and matrices.shape[1:] == shape and len(matrices) > 0)


def _name_first_invalid(name: str, is_valid: np.ndarray | np.bool_) -> str:
    return f"{name}[{is_valid.argmin()}]" if is_valid.ndim else name


def check_image_size(size: object, name: str = "image_size", min_side: int = MIN_IMAGE_SIDE_PX) -> ImageSize:
    """Validate an image size, given as a number, a pair, or text such as "224" or "320x180"."""
    if isinstance(size, str) and re.fullmatch(r"\d{1,9}(x\d{1,9})?", size):
        sides = [int(side) for side in size.split("x")]
        size = sides if len(sides) == 2 else sides[0]
    if isinstance(size, tuple | list) and len(size) == 2:
        width = check_integer(f"The width in {name}", size[0], min_side, MAX_IMAGE_SIDE_PX)
        height = check_integer(f"The height in {name}", size[1], min_side, MAX_IMAGE_SIDE_PX)
        return width, height
    if isinstance(size, tuple | list | str):
        raise InputError(
            f"{name} is {size!r:.60}. Give the longer side, or a width and a height such as 320x180."
        )
    return check_integer(name, size, min_side, MAX_IMAGE_SIDE_PX)


def image_size_as_json(size: ImageSize | None) -> int | list[int] | None:
    """Return an image size as it reads back from JSON, so that it can be compared with a stored one."""
    return list(size) if isinstance(size, tuple) else size
