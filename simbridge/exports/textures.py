"""Paint a mesh with the colours of the splats around it, for formats that have no splats."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from cuda_kernels.gaussians import Gaussians
from reconstruct.assets.mesh_files import subdivide_long_edges
from reconstruct.scene.splat_colors import interpolate_colors
from reconstruct.scene.triangles import Triangles

CELL_SIDE_TEXELS = 6  # Each face has a square of so many texels to itself, and lies one texel inside it.
MIN_FACES_ON_DIAGONAL = 40  # At least, along the mesh's diagonal.
COLOR_NEIGHBORS = 3


class TexturedMesh(NamedTuple):
    corners: np.ndarray  # (3 F, 3): each three are a face
    uv: np.ndarray  # (3 F, 2), with v up
    image: Image.Image


def bake_texture(mesh: Triangles, splats: Gaussians) -> TexturedMesh:
    """Both are in one frame."""
    vertices, faces = subdivide_long_edges(
        *mesh, float(np.linalg.norm(np.ptp(mesh.vertices, axis=0))) / MIN_FACES_ON_DIAGONAL
    )
    corners, across = vertices[faces], int(np.ceil(np.sqrt(len(faces))))
    down, right = (np.indices((CELL_SIDE_TEXELS, CELL_SIDE_TEXELS)) - 1).clip(0) / (CELL_SIDE_TEXELS - 3)
    weights = np.dstack([(1 - right - down).clip(0), right, down])
    points = np.einsum("yxc,fcd->fyxd", weights / weights.sum(axis=2, keepdims=True), corners)
    cells = np.zeros((across**2, CELL_SIDE_TEXELS, CELL_SIDE_TEXELS, 3), np.uint8)
    cells[: len(faces)] = np.rint(
        255 * interpolate_colors(splats, points.reshape(-1, 3), COLOR_NEIGHBORS)
    ).reshape(points.shape)
    image = (
        cells.reshape(across, across, CELL_SIDE_TEXELS, CELL_SIDE_TEXELS, 3)
        .swapaxes(1, 2)
        .reshape(across * CELL_SIDE_TEXELS, across * CELL_SIDE_TEXELS, 3)
    )
    origins = CELL_SIDE_TEXELS * np.column_stack(np.divmod(np.arange(len(faces)), across)[::-1])
    texels = origins[:, None] + 1.5 + (CELL_SIDE_TEXELS - 3) * np.array([(0, 0), (1, 0), (0, 1)])
    uv = texels.reshape(-1, 2) / len(image) * (1, -1) + (0, 1)
    return TexturedMesh(corners.reshape(-1, 3), uv, Image.fromarray(image))
