"""Remove the guessed splats that the photos contradict, as where an object's completed shape is too large."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from cuda_kernels.gaussians import SH_DC, Gaussians
from cuda_kernels.rasterize import render, render_backward
from cuda_kernels.tsdf import DepthView
from cuda_kernels.views import Rendering
from reconstruct.scans.validation import sample_indices
from reconstruct.scans.views import get_view_color
from reconstruct.scene.splat_operations import select_splats
from reconstruct.splats.photos import Photo, make_photo
from reconstruct.splats.separation import SeparatedSplats

MAX_CHECKED_PHOTOS, CHECK_SIDE_PX = 16, 320
ROUNDS = 3  # Removing a guess can uncover another behind it.
MIN_OPACITY = 0.9  # A guess is judged only where the other splats would leave no hole without it.
MIN_WEIGHT_PIXELS = 0.5
MAX_ADDED_ERROR = 0.12  # The mean color error, from 0 to 1, that a guess may add to its pixels.


def prune_guesses(separated: SeparatedSplats, views: Sequence[DepthView]) -> SeparatedSplats:
    """Return the splats without the inferred ones that make the renders of `views` clearly worse."""
    photos = [view for view in views if view.color is not None]
    return separated.select(~_find_contradicted(separated.splats, photos))


def _find_contradicted(splats: Gaussians, views: Sequence[DepthView]) -> np.ndarray:
    is_guess, contradicted = splats.is_inferred().cpu().numpy(), np.zeros(len(splats), bool)
    if is_guess.all() or not is_guess.any():
        return contradicted
    photos = []
    for view in (views[index] for index in sample_indices(len(views), MAX_CHECKED_PHOTOS)):
        scale = min(CHECK_SIDE_PX / max(get_view_color(view)[0].shape), 1.0)
        photos.append(make_photo(view, splats.device, scale))
    seen = select_splats(splats, ~is_guess)
    baselines = [render(seen, photo.camera) for photo in photos]
    for _ in range(ROUNDS):
        rows, remaining = np.flatnonzero(~contradicted), select_splats(splats, ~contradicted)
        sums = sum(_sum_added_errors(remaining, *pair) for pair in zip(photos, baselines, strict=True))
        added, weights = np.asarray(sums)
        found = is_guess[rows] & (weights > MIN_WEIGHT_PIXELS) & (added > MAX_ADDED_ERROR * weights)
        contradicted[rows[found]] = True
        if not found.any():
            break
    return contradicted


def _sum_added_errors(splats: Gaussians, photo: Photo, baseline: Rendering) -> np.ndarray:
    """Return (2, N): each splat's weighted error in excess of `baseline`'s, and its total weight."""
    rendering = render(splats, photo.camera)
    error, baseline_error = ((each.color - photo.color).abs().mean(dim=1) for each in (rendering, baseline))
    added = (error - baseline_error) * (baseline.opacity > MIN_OPACITY)
    zeros = torch.zeros_like(added)
    # The gradient of a splat's color is the sum of the pixels' gradients times its blending weights.
    gray = replace(splats.with_degree(0), sh_dc=torch.zeros_like(splats.sh_dc))  # Black has no gradient.
    gradients = render_backward(
        render(gray, photo.camera), added[:, None].expand(-1, 3, -1, -1), zeros, zeros
    )
    return torch.stack([gradients.parameters.sh_dc[:, 0] / SH_DC, gradients.weights]).cpu().numpy()
