"""Move the splat budget from where it does nothing to where detail is missing."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.rasterize import Gradients
from reconstruct.scene.splat_operations import compute_splat_axes

MIN_WEIGHT_PIXELS = 0.5  # Pixels. A splat that never adds this much to an image is dropped.
MIN_SPLIT_WEIGHT_PIXELS = 4.0  # Below this its halves would be smaller than the photos can show.
MAX_SPLIT_SHARE = 0.3  # The share of all splats, in one round.

# Two Gaussians at plus and minus OFFSET, SHRINK times as long, have the spread of the one they replace.
SPLIT_OFFSET_SIGMAS = 0.7
SPLIT_SCALE_RATIO = float(np.sqrt(1 - SPLIT_OFFSET_SIGMAS**2))


class DensificationStats:
    """What each splat did for the images over some steps."""

    def __init__(self, splats: Gaussians) -> None:
        self.steps = 0
        self.peak_weights, self.pulls = splats.means.new_zeros(2, len(splats))

    def add(self, gradients: Gradients) -> None:
        self.steps += 1
        if self.pulls.is_cpu:  # NumPy leaves PyTorch's threads asleep, and the cores to the kernels.
            peaks, pulls = self.peak_weights.numpy(), self.pulls.numpy()
            np.maximum(peaks, gradients.weights.numpy(), out=peaks)
            pulls += gradients.densification_scores.numpy()
        else:
            torch.maximum(self.peak_weights, gradients.weights, out=self.peak_weights)
            self.pulls += gradients.densification_scores


def densify_and_prune(
    splats: Gaussians, usage: DensificationStats, count: int
) -> tuple[Tensor, Gaussians, Tensor]:
    """Drop the unused splats and split the most strained, towards `count` in all.

    Returns the rows to keep, the new splats and their parents' rows.
    """
    useful = usage.peak_weights > MIN_WEIGHT_PIXELS
    strain = usage.pulls * (usage.peak_weights > MIN_SPLIT_WEIGHT_PIXELS)
    room = min(count - int(useful.sum()), int(MAX_SPLIT_SHARE * len(splats)), int(strain.count_nonzero()))
    parents = strain.topk(max(room, 0)).indices.sort().values
    useful[parents] = False
    return useful.nonzero()[:, 0], _split_in_two(splats[parents]), parents.repeat(2)


def _split_in_two(splats: Gaussians) -> Gaussians:
    """Each splat cut across its longest axis."""
    rows, longest = torch.arange(len(splats), device=splats.device), splats.log_scales.argmax(dim=1)
    offsets = (
        SPLIT_OFFSET_SIGMAS
        * compute_splat_axes(splats)[rows, :, longest]
        * splats.log_scales[rows, longest, None].exp()
    )
    log_scales = splats.log_scales.clone()
    log_scales[rows, longest] += np.log(SPLIT_SCALE_RATIO)
    return concatenate(
        [replace(splats, means=splats.means + side * offsets, log_scales=log_scales) for side in (-1, 1)]
    )
