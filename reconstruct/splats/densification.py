"""Densification and pruning: move the splat budget from unused splats to where detail is missing."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.gaussians import Gaussians, concatenate
from cuda_kernels.rasterize import Gradients
from reconstruct.scene.splat_operations import compute_splat_axes

MIN_WEIGHT_PIXELS = 0.5  # A splat that never contributes this much to an image is pruned.
MIN_SPLIT_WEIGHT_PIXELS = 4.0  # The halves of a smaller splat would be finer than the photos can show.
MAX_SPLIT_SHARE = 0.3  # At most this share of all splats is split in one round.

# Two Gaussians with this offset and this scale together have the variance of the one that they replace.
SPLIT_OFFSET_SIGMAS = 0.7
SPLIT_SCALE_RATIO = float(np.sqrt(1 - SPLIT_OFFSET_SIGMAS**2))


class DensificationStats:
    """Each splat's peak blending weight and summed densification score since the last densification."""

    def __init__(self, splats: Gaussians) -> None:
        self.peak_weights, self.scores = splats.means.new_zeros(2, len(splats))

    def add(self, gradients: Gradients) -> None:
        if self.scores.is_cpu:  # PyTorch's threads would compete with the kernels for the cores.
            peaks, scores = self.peak_weights.numpy(), self.scores.numpy()
            np.maximum(peaks, gradients.weights.numpy(), out=peaks)
            scores += gradients.densification_scores.numpy()
        else:
            torch.maximum(self.peak_weights, gradients.weights, out=self.peak_weights)
            self.scores += gradients.densification_scores

    def scale_scores(self, factors: np.ndarray) -> None:
        self.scores *= self.scores.new_tensor(factors)

    def reject(self, mask: np.ndarray) -> None:
        """Count the splats in `mask` as unused, so that they are pruned."""
        self.peak_weights[torch.from_numpy(mask)] = 0


def densify_and_prune(
    splats: Gaussians, stats: DensificationStats, count: int
) -> tuple[Tensor, Gaussians, Tensor]:
    """Prune the unused splats and split those with the highest scores, aiming at `count` splats in all.

    Return the indices of the splats to keep, the new splats, and the index of each new splat's parent.
    """
    kept = stats.peak_weights > MIN_WEIGHT_PIXELS
    scores = stats.scores * (stats.peak_weights > MIN_SPLIT_WEIGHT_PIXELS)
    max_splits = min(int(MAX_SPLIT_SHARE * len(splats)), int(scores.count_nonzero()))
    split_count = min(count - int(kept.sum()), max_splits)
    parents = scores.topk(max(split_count, 0)).indices.sort().values
    kept[parents] = False
    return kept.nonzero()[:, 0], _split_in_two(splats[parents]), parents.repeat(2)


def _split_in_two(splats: Gaussians) -> Gaussians:
    """Split each splat into two along its longest axis."""
    rows, longest = torch.arange(len(splats), device=splats.device), splats.log_scales.argmax(dim=1)
    axes = compute_splat_axes(splats)[rows, :, longest]
    offsets = SPLIT_OFFSET_SIGMAS * axes * splats.log_scales[rows, longest, None].exp()
    log_scales = splats.log_scales.clone()
    log_scales[rows, longest] += np.log(SPLIT_SCALE_RATIO)
    halves = [replace(splats, means=splats.means + side * offsets, log_scales=log_scales) for side in (-1, 1)]
    return concatenate(halves)
