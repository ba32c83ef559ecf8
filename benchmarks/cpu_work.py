"""The least that each CPU kernel has to move and compute for a given input.

Bytes are each array's, once for reading and once for writing. An operation is one instruction on one float,
so a multiply-add is one. They are counted from the source for blending, and estimated elsewhere.
They leave out shuffles and sorting. A kernel whose arrays fit in the cache can pass the memory limit.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.fusion_frames import voxel_bytes_moved
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import BLOCK_VOXELS, DepthView, TsdfVolume
from cuda_kernels.views import Views
from reconstruct.splats.photos import Photo
from reconstruct.splats.training import DEFAULT_RASTERIZER, compute_gradients

SPLAT_BYTES = 64  # Also of a splat's moments.
ENTRY_BYTES = 16  # With its mask.
CULLING_BYTES = 28  # A Gaussian's position, size and body.
PATCH_PIXELS = 16

# Operations on a pixel under a splat,
DRAW, BLEND, BLEND_BACKWARD = 25, 26, 47
# on an entry, to find its patches and to sum its moments over a patch's pixels,
MASK, REDUCE = 210, 14 * PATCH_PIXELS
# on a Gaussian, with more for each float of its harmonics,
CULL, PROJECT, PROJECT_BACKWARD, HARMONIC, HARMONIC_BACKWARD = 90, 290, 470, 2, 8
# on a value of an image (seven channels blurred twice by eleven taps, and SSIM), on a parameter,
LOSS, ADAM = 7 * 2 * 11 + 40, 10
# on a sample of a pixel's ray, and on a voxel.
SEARCH, INTEGRATE = 40, 85
SAMPLES = 3


class Work(NamedTuple):
    bytes: int
    operations: int


class _Drawing:
    """How much there is to draw in one view."""

    def __init__(self, gaussians: Gaussians, view: Views) -> None:
        lists = render(gaussians, view).saved.drawing
        self.pixels, self.entries = view.width * view.height, len(lists.entries)
        self.visible = len(np.unique(lists.entries.astype(np.uint32)))
        self.drawn = int(np.count_nonzero(lists.masks))
        self.covered = PATCH_PIXELS * int(np.unpackbits(lists.masks.view(np.uint8)).sum())
        self.list_bytes = ENTRY_BYTES * self.entries + SPLAT_BYTES * self.visible

    def blending(self, pixel_bytes: int, operations: int) -> Work:
        return Work(
            self.list_bytes + pixel_bytes * self.pixels, operations * self.covered + MASK * self.entries
        )


def drawing_work(gaussians: Gaussians, view: Views) -> dict[str, Work]:
    return {"draw": _Drawing(gaussians, view).blending(3 + 4 + 4, DRAW)}


def training_work(gaussians: Gaussians, photo: Photo) -> dict[str, Work]:
    drawing, count = _Drawing(gaussians, photo.camera), len(gaussians)
    floats, rest = sum(tensor[0].numel() for tensor in gaussians.tensors()), gaussians.sh_rest[0].numel()
    seen = int(compute_gradients(gaussians, photo, (0, 0, 0), DEFAULT_RASTERIZER).weights.count_nonzero())
    moment_bytes, gaussian_bytes = SPLAT_BYTES * drawing.drawn, 4 * floats + SPLAT_BYTES
    return {
        "project": Work(
            CULLING_BYTES * (count - drawing.visible) + gaussian_bytes * drawing.visible,
            CULL * count + (PROJECT + HARMONIC * rest) * drawing.visible,
        ),
        "blend": drawing.blending(7 * 4, BLEND),
        "color_loss": Work(3 * 3 * 4 * drawing.pixels, 3 * LOSS * drawing.pixels),
        "blend_backward": Work(
            drawing.list_bytes + 10 * 4 * drawing.pixels + moment_bytes,
            BLEND_BACKWARD * drawing.covered + REDUCE * drawing.drawn,
        ),
        "project_backward": Work(
            moment_bytes + gaussian_bytes * seen + 4 * (floats + 2) * count,
            (PROJECT_BACKWARD + HARMONIC_BACKWARD * rest) * seen,
        ),
        "adam": Work(7 * 4 * floats * seen, ADAM * floats * seen),
    }


def fusion_work(volume: TsdfVolume, view: DepthView) -> dict[str, Work]:
    """`volume` holds this view and no other."""
    pixels = view.depth.size
    return {
        "find_blocks": Work(4 * pixels, SEARCH * SAMPLES * pixels),
        "integrate": Work(
            voxel_bytes_moved(volume) + (4 + 4 + 3) * pixels, INTEGRATE * volume.block_count * BLOCK_VOXELS
        ),
    }
