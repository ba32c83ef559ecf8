"""Checks on the arguments of public functions."""

from numbers import Integral
from typing import Any

import numpy as np

from reconstruct.errors import InputError
from reconstruct.transforms import is_rigid


def whole_number(name: str, value: Any, at_least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise InputError(f"{name} is {value!r}. Give a whole number, {at_least} or more.")
    return int(value)


def finite_array(name: str, value: Any) -> np.ndarray:
    """`value` as float64. It may be a list, an array, or a tensor on any device."""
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


def rigid_transform(name: str, value: Any) -> np.ndarray:
    matrix = finite_array(name, value)
    if not is_rigid(matrix):
        problem = "has scale, shear or a mirror" if matrix.shape == (4, 4) else f"has shape {matrix.shape}"
        raise InputError(f"{name} {problem}. Give a 4x4 rotation and translation, ending in 0, 0, 0, 1.")
    return matrix


def pinhole_matrix(name: str, value: Any) -> np.ndarray:
    matrix = finite_array(name, value)
    if (
        matrix.shape != (3, 3)
        or min(matrix[0, 0], matrix[1, 1]) <= 0
        or not np.allclose([matrix[0, 1], matrix[1, 0], *matrix[2]], [0, 0, 0, 0, 1], atol=1e-6)
    ):
        raise InputError(
            f"{name} is {matrix.tolist()!r:.90}. Give [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx, fy > 0."
        )
    return matrix
