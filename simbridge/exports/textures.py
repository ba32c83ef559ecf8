"""Paint a mesh with the colours of the splats around it, for formats that have no splats."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from cuda_kernels.gaussians import Gaussians
from reconstruct.assets.mesh_files import subdivided
from reconstruct.scene.splat_colors import colors_at
from reconstruct.scene.triangles import Triangles

CELL = 6  # Each face has a square of so many texels to itself, and lies one texel inside it.
FACES_ALONG = 40  # At least, along the mesh's diagonal.
NEIGHBOURS = 3


class Painted(NamedTuple):
    corners: np.ndarray  # (3 F, 3): each three are a face
    uv: np.ndarray  # (3 F, 2), with v up
    image: Image.Image


def painted(mesh: Triangles, splats: Gaussians) -> Painted:
    """Both are in one frame."""
    vertices, faces = subdivided(*mesh, float(np.linalg.norm(np.ptp(mesh.vertices, axis=0))) / FACES_ALONG)
    corners, across = vertices[faces], int(np.ceil(np.sqrt(len(faces))))
    down, right = (np.indices((CELL, CELL)) - 1).clip(0) / (CELL - 3)
    weights = np.dstack([(1 - right - down).clip(0), right, down])
    points = np.einsum("yxc,fcd->fyxd", weights / weights.sum(axis=2, keepdims=True), corners)
    cells = np.zeros((across**2, CELL, CELL, 3), np.uint8)
    cells[: len(faces)] = np.rint(255 * colors_at(splats, points.reshape(-1, 3), NEIGHBOURS)).reshape(
        points.shape
    )
    image = (
        cells.reshape(across, across, CELL, CELL, 3).swapaxes(1, 2).reshape(across * CELL, across * CELL, 3)
    )
    origins = CELL * np.column_stack(np.divmod(np.arange(len(faces)), across)[::-1])
    texels = origins[:, None] + 1.5 + (CELL - 3) * np.array([(0, 0), (1, 0), (0, 1)])
    uv = texels.reshape(-1, 2) / len(image) * (1, -1) + (0, 1)
    return Painted(corners.reshape(-1, 3), uv, Image.fromarray(image))
