"""Count the minimum bytes and operations that each CPU kernel needs for a given input.

Each array counts once for reading and once for writing. An operation is one instruction on one float, so a
multiply-add counts as one. Operations are counted from the source for blending and estimated elsewhere,
without shuffles and sorting. A kernel whose arrays fit in the cache can exceed the memory limit.
"""

from typing import NamedTuple

import numpy as np

from benchmarks.fusion_frames import count_voxel_bytes
from benchmarks.training_step import compute_step_gradients
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.tsdf import BLOCK_VOXELS, DepthView, TsdfVolume
from cuda_kernels.views import Views
from reconstruct.splats.photos import Photo

SPLAT_BYTES = 64  # A projected splat and its gradient moments each have this size.
ENTRY_BYTES = 16  # One entry of a tile's list, with its coverage mask.
CULLING_BYTES = 28  # A Gaussian's position, size and body.
PATCH_PIXELS = 16

# Operations per pixel that a splat covers.
DRAW_OPS, BLEND_OPS, BLEND_BACKWARD_OPS = 25, 26, 47
# Operations per tile entry, to find its patches and to sum its moments over a patch's pixels.
MASK_OPS, REDUCE_OPS = 210, 14 * PATCH_PIXELS
# Operations per Gaussian, and per coefficient of its spherical harmonics.
CULL_OPS, PROJECT_OPS, PROJECT_BACKWARD_OPS, HARMONIC_OPS, HARMONIC_BACKWARD_OPS = 90, 290, 470, 2, 8
# Operations per image value (SSIM blurs seven channels twice with eleven taps), and per parameter.
LOSS_OPS, ADAM_OPS = 7 * 2 * 11 + 40, 10
# Operations per sample on a pixel's ray, and per voxel.
SEARCH_OPS, INTEGRATE_OPS = 40, 85
SAMPLES_PER_RAY = 3


class KernelCost(NamedTuple):
    bytes: int
    operations: int


class _ViewCounts:
    """The numbers of pixels, visible splats and tile entries in one view."""

    def __init__(self, gaussians: Gaussians, view: Views) -> None:
        lists = render(gaussians, view).saved.tile_lists
        self.pixels, self.entries = view.width * view.height, len(lists.entries)
        self.visible = len(np.unique(lists.entries.astype(np.uint32)))
        self.drawn = int(np.count_nonzero(lists.masks))
        self.covered = PATCH_PIXELS * int(np.unpackbits(lists.masks.view(np.uint8)).sum())
        self.list_bytes = ENTRY_BYTES * self.entries + SPLAT_BYTES * self.visible

    def count_blending_cost(self, pixel_bytes: int, operations: int) -> KernelCost:
        return KernelCost(
            self.list_bytes + pixel_bytes * self.pixels, operations * self.covered + MASK_OPS * self.entries
        )


def count_rendering_cost(gaussians: Gaussians, view: Views) -> dict[str, KernelCost]:
    return {"draw": _ViewCounts(gaussians, view).count_blending_cost(3 + 4 + 4, DRAW_OPS)}


def count_training_cost(gaussians: Gaussians, photo: Photo) -> dict[str, KernelCost]:
    drawing, count = _ViewCounts(gaussians, photo.camera), len(gaussians)
    floats, rest = sum(tensor[0].numel() for tensor in gaussians.tensors()), gaussians.sh_rest[0].numel()
    seen = int(compute_step_gradients(gaussians, photo).weights.count_nonzero())
    moment_bytes, gaussian_bytes = SPLAT_BYTES * drawing.drawn, 4 * floats + SPLAT_BYTES
    return {
        "project": KernelCost(
            CULLING_BYTES * (count - drawing.visible) + gaussian_bytes * drawing.visible,
            CULL_OPS * count + (PROJECT_OPS + HARMONIC_OPS * rest) * drawing.visible,
        ),
        "blend": drawing.count_blending_cost(7 * 4, BLEND_OPS),
        "color_loss": KernelCost(3 * 3 * 4 * drawing.pixels, 3 * LOSS_OPS * drawing.pixels),
        "blend_backward": KernelCost(
            drawing.list_bytes + 10 * 4 * drawing.pixels + moment_bytes,
            BLEND_BACKWARD_OPS * drawing.covered + REDUCE_OPS * drawing.drawn,
        ),
        "project_backward": KernelCost(
            moment_bytes + gaussian_bytes * seen + 4 * (floats + 2) * count,
            (PROJECT_BACKWARD_OPS + HARMONIC_BACKWARD_OPS * rest) * seen,
        ),
        "adam": KernelCost(7 * 4 * floats * seen, ADAM_OPS * floats * seen),
    }


def count_fusion_cost(volume: TsdfVolume, view: DepthView) -> dict[str, KernelCost]:
    """Count the cost of fusing `view`. The `volume` must hold this view and no other."""
    pixels = view.depth.size
    return {
        "find_blocks": KernelCost(4 * pixels, SEARCH_OPS * SAMPLES_PER_RAY * pixels),
        "integrate": KernelCost(
            count_voxel_bytes(volume) + (4 + 4 + 3) * pixels,
            INTEGRATE_OPS * volume.block_count * BLOCK_VOXELS,
        ),
    }
