"""The differentiable Gaussian splat rasterizer: its forward and backward passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cuda_kernels.backends.interface import Projection, get_backend
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.memory import guard_allocation
from cuda_kernels.views import Rendering, Views, check_body_indices, make_projection

PIXEL_BYTES = 28  # The bytes of one pixel in a `Rendering`.


@dataclass(frozen=True)
class Gradients:
    """The backward pass's results for each Gaussian, summed over the views."""

    parameters: Gaussians
    weights: Tensor  # (N,): the sum of each Gaussian's blending weights, or 0 if it was not visible.
    densification_scores: Tensor  # (N,): the sum of |dL / d log alpha|, high where detail is missing.


@dataclass(frozen=True)
class _SavedForBackward:
    gaussians: Gaussians
    projection: Projection
    tile_lists: Any  # Its form depends on the backend.


def render(
    gaussians: Gaussians,
    views: Views,
    bodies: Tensor | None = None,
    background: Sequence[float] = (0.0, 0.0, 0.0),
) -> Rendering:
    """Render every view. `bodies`, (N,) int32, holds each Gaussian's body index, which defaults to 0."""
    device, size = gaussians.device, (len(views), views.height, views.width)
    bodies = check_body_indices(bodies, len(gaussians), views.body_count, device)
    projection = make_projection(gaussians, bodies, views)
    empty = gaussians.means.new_empty
    with guard_allocation(math.prod(size) * PIXEL_BYTES, device, f"{len(views)} images"):
        color = empty(len(views), 3, views.height, views.width)
        images = (color, empty(size), empty(size), empty(size), empty(size, dtype=torch.int32))
    red, green, blue = map(float, background)
    tile_lists = get_backend(device).render(projection, (red, green, blue), images)
    return Rendering(*images, saved=_SavedForBackward(gaussians, projection, tile_lists))


def render_backward(
    rendering: Rendering, d_color: Tensor, d_opacity: Tensor, d_blended_depth: Tensor
) -> Gradients:
    """Backpropagate image gradients to the Gaussians, which must not have changed since `render`."""
    saved: _SavedForBackward = rendering.saved
    images = (rendering.color, rendering.opacity, rendering.blended_depth)
    d_images = (d_color, d_opacity, d_blended_depth)
    if any(image.shape != d_image.shape for image, d_image in zip(images, d_images, strict=True)):
        raise ValueError("Each gradient needs the shape of its image.")
    gaussians, empty = saved.gaussians, saved.gaussians.means.new_empty
    d_inputs = [d_image.to(rendering.color).contiguous() for d_image in d_images]
    gradients = Gradients(gaussians.map(lambda tensor: empty(tensor.shape)), *empty(2, len(gaussians)))
    outputs = (*gradients.parameters.tensors(), gradients.weights, gradients.densification_scores)
    backend = get_backend(gaussians.device)
    backend.render_backward(saved.projection, saved.tile_lists, (*images, *d_inputs), outputs)
    return gradients
