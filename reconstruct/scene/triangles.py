"""A bare triangle mesh."""

from typing import NamedTuple

import numpy as np


class Triangles(NamedTuple):
    vertices: np.ndarray  # (V, 3)
    faces: np.ndarray  # (F, 3), counter-clockwise seen from outside
