"""A minimal triangle mesh and its OBJ writer, which need no geometry library."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reconstruct.core.transforms import transform_points


class Triangles(NamedTuple):
    vertices: np.ndarray  # (V, 3)
    faces: np.ndarray  # (F, 3), counter-clockwise seen from outside

    def transform(self, pose: np.ndarray) -> "Triangles":
        """Return the mesh with its vertices moved by a 4x4 rigid transform."""
        return Triangles(transform_points(pose, self.vertices), self.faces)


class TexturedTriangles(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    uv: np.ndarray  # (V, 2), with v up
    image: np.ndarray  # (H, W, 3) uint8


def write_obj(path: Path, pieces: Sequence[Triangles], colors: Sequence[np.ndarray] | None = None) -> None:
    """Write each piece as an `o` group, which PyBullet loads as one convex hull. `colors` are (V, 3) each."""
    with path.open("w") as file:
        first_vertex = 1
        for index, piece in enumerate(pieces):
            file.write(f"o piece_{index}\n")
            if colors is None:
                np.savetxt(file, piece.vertices, fmt="v %.7f %.7f %.7f")
            else:
                rows = np.hstack([piece.vertices, colors[index]])
                np.savetxt(file, rows, fmt="v %.6f %.6f %.6f %.3f %.3f %.3f")
            np.savetxt(file, piece.faces + first_vertex, fmt="f %d %d %d")
            first_vertex += len(piece.vertices)
