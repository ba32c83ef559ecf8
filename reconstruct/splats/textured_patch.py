"""Turn the inpainted pixels of an orthophoto into disc splats, with the gloss of the surface around them."""

from dataclasses import replace

import cv2
import numpy as np
import torch
from scipy import ndimage

from cuda_kernels.gaussians import Gaussians, concatenate
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.splats.orthophoto import Orthophoto
from reconstruct.splats.quilting import blur_known

SIGMA_PER_SPACING, DISC_OPACITY = 0.7, 0.95
SHARPENING = 0.8  # An unsharp mask of this strength offsets the blur of overlapping discs.
FEATHER_PX = 3  # The patch fades out over the splats around it.

# One disc stands for a block of pixels whose standard deviation is small. The limit grows until few remain.
BLOCK_SIDES_PX = (4, 2)
MIN_BLOCK_DEVIATION, DEVIATION_GROWTH = 0.003, 1.2
MAX_PATCH_DISCS = 19_000

BACKING_SPACING_PX, BACKING_DEPTH_PX = 6, 9


def make_textured_patch(
    photo: Orthophoto,
    image: np.ndarray,
    known: np.ndarray,
    hole: np.ndarray,
    spacing: float,
    sh_count: int,
    is_thick: bool,
) -> Gaussians:
    """Return splats that show `image` in the pixels of `hole`.

    Args:
        photo: The surface.
        image: Its (H, W, 3) colors, with the hole filled.
        known: A mask of the pixels that keep their splats.
        hole: A mask of the pixels that have none.
        spacing: The side of a pixel in meters.
        sh_count: The number of higher spherical harmonics.
        is_thick: Whether there is room for splats beneath the surface.
    """
    image = image + SHARPENING * (image - blur_known(image, known | hole, 1))
    distances = ndimage.distance_transform_edt(~hole)

    def make_discs(corners: np.ndarray, side: int, depth: float = 0.0) -> Gaussians:
        points, colors = (average_blocks(values, corners, side) for values in (photo.points, image))
        gloss = photo.fit_gloss(known, corners + side // 2, sh_count)
        normals = np.tile((0.0, 0.0, 1.0), (len(points), 1))
        sigma = SIGMA_PER_SPACING * side * spacing
        discs = make_disc_splats(points - depth * normals, normals, colors + gloss[:, 0], sigma)
        opacities = DISC_OPACITY * (1 - distances[*corners.T] / FEATHER_PX) ** 1.5
        logits = discs.means.new_tensor(opacities).logit()
        return replace(discs, opacity_logits=logits, sh_rest=torch.tensor(gloss[:, 1:], dtype=torch.float32))

    blocks = choose_blocks(image, hole, MAX_PATCH_DISCS)
    blocks[1] = np.vstack([blocks[1], np.argwhere((distances < FEATHER_PX) & known)])
    parts = [make_discs(corners, side) for side, corners in blocks.items() if len(corners)]
    corners = _list_whole_blocks(hole, BACKING_SPACING_PX)
    if is_thick and len(corners):  # One layer lets a little light through. These are too deep to blur it.
        parts.append(make_discs(corners, BACKING_SPACING_PX, BACKING_DEPTH_PX * spacing))
    return concatenate(parts)


def average_blocks(image: np.ndarray, corners: np.ndarray, side: int) -> np.ndarray:
    """Return an image's mean over each square block, given the blocks' (N, 2) first pixels."""
    return np.mean([image[*(corners + offset).T] for offset in np.ndindex(side, side)], axis=0)


def _list_whole_blocks(mask: np.ndarray, side: int) -> np.ndarray:
    """Return the (N, 2) first pixels of the blocks of a grid that lie wholly in a mask."""
    whole = cv2.erode(mask.astype(np.uint8), np.ones((side, side)), anchor=(0, 0), borderValue=(0,))
    return side * np.argwhere(whole[::side, ::side])


def choose_blocks(image: np.ndarray, hole: np.ndarray, max_count: int) -> dict[int, np.ndarray]:
    """Tile a hole with a quadtree that is fine where the image has detail.

    Return the blocks' first pixels, by their side. There are at most `max_count`, if possible.
    """
    deviations = {}
    for side in BLOCK_SIDES_PX:
        means, squares = (cv2.blur(values, (side, side), anchor=(0, 0)) for values in (image, image**2))
        deviations[side] = np.sqrt((squares - means**2).mean(axis=2).clip(0))
    limit = MIN_BLOCK_DEVIATION
    while True:
        blocks, rest = {}, hole.copy()
        for side in BLOCK_SIDES_PX:
            corners = _list_whole_blocks(rest, side)
            blocks[side] = corners[deviations[side][*corners.T] < 2 * limit / side]
            for offset in np.ndindex(side, side):
                rest[*(blocks[side] + offset).T] = False
        blocks[1] = np.argwhere(rest)
        if sum(map(len, blocks.values())) <= max_count or limit > 2:
            return blocks
        limit *= DEVIATION_GROWTH
