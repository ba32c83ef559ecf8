"""The splat rasteriser and its gradient."""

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

PIXEL_BYTES = 28  # Of a `Rendering`.


@dataclass(frozen=True)
class Gradients:
    """What the backward pass learns about each Gaussian, summed over the views."""

    parameters: Gaussians
    weights: Tensor  # (N,): how many pixels' worth it contributed. 0 means that it was not seen.
    densification_scores: (
        Tensor  # (N,): the sum over pixels of |dL / d log alpha|, which is high where detail is missing.
    )


@dataclass(frozen=True)
class _SavedForBackward:
    gaussians: Gaussians
    projection: Projection
    drawing: Any  # The back end's own.


def render(
    gaussians: Gaussians,
    views: Views,
    bodies: Tensor | None = None,
    background: Sequence[float] = (0.0, 0.0, 0.0),
) -> Rendering:
    """Draw `gaussians` from every view. `bodies`, (N,) int32, says whose pose moves each (default 0)."""
    device, size = gaussians.device, (len(views), views.height, views.width)
    bodies = check_body_indices(bodies, len(gaussians), views.body_count, device)
    projection, empty = make_projection(gaussians, bodies, views), gaussians.means.new_empty
    with guard_allocation(math.prod(size) * PIXEL_BYTES, device, f"{len(views)} images"):
        color = empty(len(views), 3, views.height, views.width)
        images = (color, empty(size), empty(size), empty(size), empty(size, dtype=torch.int32))
    red, green, blue = map(float, background)
    drawing = get_backend(device).render(projection, (red, green, blue), images)
    return Rendering(*images, saved=_SavedForBackward(gaussians, projection, drawing))


def render_backward(
    rendering: Rendering, d_color: Tensor, d_opacity: Tensor, d_blended_depth: Tensor
) -> Gradients:
    """Carry a loss's gradient from the images back to the Gaussians, which must not have changed since."""
    saved: _SavedForBackward = rendering.saved
    images = (rendering.color, rendering.opacity, rendering.blended_depth)
    d_images = (d_color, d_opacity, d_blended_depth)
    if any(image.shape != d_image.shape for image, d_image in zip(images, d_images, strict=True)):
        raise ValueError("Each gradient needs the shape of its image.")
    gaussians, empty = saved.gaussians, saved.gaussians.means.new_empty
    d_images_here = [d_image.to(rendering.color).contiguous() for d_image in d_images]
    found = Gradients(gaussians.map(lambda tensor: empty(tensor.shape)), *empty(2, len(gaussians)))
    outputs = (*found.parameters.tensors(), found.weights, found.densification_scores)
    backend = get_backend(gaussians.device)
    backend.render_backward(saved.projection, saved.drawing, (*images, *d_images_here), outputs)
    return found
