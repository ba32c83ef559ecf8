"""The splat rasteriser and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cuda_kernels.backends.choice import backend_for
from cuda_kernels.backends.interface import MAX_ITEMS, SPLAT_FLOATS, Argument
from cuda_kernels.gaussians import Gaussians
from cuda_kernels.views import Rendering, Views


@dataclass(frozen=True)
class Gradients:
    """What the backward pass learns about each Gaussian, summed over the views."""

    parameters: Gaussians
    weights: Tensor  # (N,): how many pixels' worth it contributed. 0 means that it was not seen.
    pulls: Tensor  # (N,): the sum over pixels of |dL / d log alpha|, which is high where detail is missing.


@dataclass(frozen=True)
class _Saved:
    gaussians: Gaussians
    projection: tuple[Argument, ...]
    splats: Tensor
    tiles: tuple[Tensor, ...]


def render(
    gaussians: Gaussians,
    views: Views,
    bodies: Tensor | None = None,
    background: Sequence[float] = (0.0, 0.0, 0.0),
) -> Rendering:
    """Draw `gaussians` from every view. `bodies`, (N,) int32, says whose pose moves each (default 0)."""
    device, count = gaussians.device, len(gaussians)
    view_count, body_count = views.camera_from_body.shape[:2]
    if max(count, views.width * views.height) * view_count > MAX_ITEMS:
        raise ValueError(f"{view_count} views of this size are too many for one call. Draw them in parts.")
    gaussians = gaussians.map(Tensor.contiguous)
    projection: tuple[Argument, ...] = (
        *gaussians.tensors(),
        _checked_bodies(bodies, count, body_count, device),
        views.pinholes.to(device, torch.float32).contiguous(),
        views.camera_from_body.to(device, torch.float32).contiguous(),
        *(gaussians.sh_rest.shape[1], view_count, body_count, views.width, views.height),
    )
    backend, empty = backend_for(device), gaussians.means.new_empty
    splats = empty(view_count, count, SPLAT_FLOATS)
    backend.each("project", count, *projection, splats)

    size = (view_count, views.height, views.width)
    color = empty(view_count, 3, views.height, views.width)
    images = (color, empty(size), empty(size), empty(size), empty(size, dtype=torch.int32))
    red, green, blue = map(float, background)
    tiles = backend.blend(splats, (red, green, blue), images)
    return Rendering(*images, saved=_Saved(gaussians, projection, splats, tiles))


def render_backward(
    rendering: Rendering, d_color: Tensor, d_opacity: Tensor, d_blended_depth: Tensor
) -> Gradients:
    """Carry a loss's gradient from the images back to the Gaussians, which must not have changed since."""
    saved: _Saved = rendering.saved
    images = (rendering.color, rendering.opacity, rendering.blended_depth)
    d_images = (d_color, d_opacity, d_blended_depth)
    if any(image.shape != d_image.shape for image, d_image in zip(images, d_images, strict=True)):
        raise ValueError("Each gradient needs the shape of its image.")
    backend, count = backend_for(saved.splats.device), len(saved.gaussians)
    d_images_here = [d_image.to(saved.splats).contiguous() for d_image in d_images]
    moments = backend.blend_backward(saved.splats, saved.tiles, (*images, *d_images_here))
    found = Gradients(saved.gaussians.map(torch.empty_like), *moments.new_empty(2, count))
    outputs = (*found.parameters.tensors(), found.weights, found.pulls)
    backend.each("project_backward", count, *saved.projection, saved.splats, moments, *outputs)
    return found


def _checked_bodies(bodies: Tensor | None, count: int, body_count: int, device: torch.device) -> Tensor:
    # On the CPU these use NumPy, which leaves PyTorch's threads asleep.
    if bodies is None:
        if device.type == "cpu":
            return torch.from_numpy(np.zeros(count, np.int32))
        return torch.zeros(count, dtype=torch.int32, device=device)
    if bodies.shape != (count,):
        raise ValueError(f"{count} Gaussians need as many body indices, not {tuple(bodies.shape)}.")
    indices = bodies.numpy() if bodies.is_cpu else bodies
    if count and not 0 <= indices.min() <= indices.max() < body_count:
        raise ValueError(f"Body indices must be from 0 to {body_count - 1}, since there are that many poses.")
    return bodies.to(device, torch.int32).contiguous()
