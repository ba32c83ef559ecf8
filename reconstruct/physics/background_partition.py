"""Cut the background's mesh into what lies beyond each side of the workspace, and the rest.

PyBullet tests a body against every mesh whose box it is in, and a room's costs a fifth of each step.
"""

from functools import lru_cache
from pathlib import Path

import numpy as np

from reconstruct.scene.manifest import Workspace
from reconstruct.scene.reader import read_triangles

MARGINS_M = np.array([(0.2, 0.2, 0.01), (0.2, 0.2, 0.4)])  # Below and above the workspace.
MOST_FACES = 40_000  # PyBullet takes no more than about 131,000 vertices as arrays.

Arrays = tuple[list[list[float]], list[int]]


def mesh_sides(path: Path, workspace: Workspace) -> list[Arrays]:
    status = path.stat()
    return _sides(path, tuple(workspace.low), tuple(workspace.high), (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=2)
def _sides(path: Path, low: tuple[float, ...], high: tuple[float, ...], version: object) -> list[Arrays]:
    vertices, faces = read_triangles(path)
    corners = vertices[faces]
    below, above = (corners < low - MARGINS_M[0]).all(axis=1), (corners > high + MARGINS_M[1]).all(axis=1)
    sides = np.column_stack([below[:, ::-1], above, np.ones(len(faces), bool)]).argmax(axis=1)
    parts = []
    for own in (faces[sides == side] for side in np.unique(sides)):
        for first in range(0, len(own), MOST_FACES):
            used, indices = np.unique(own[first : first + MOST_FACES].ravel(), return_inverse=True)
            parts.append((vertices[used].tolist(), indices.tolist()))
    return parts
