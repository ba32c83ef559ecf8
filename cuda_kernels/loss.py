"""The splat training losses. Each kernel computes a loss and its gradient in one pass."""

import torch
from torch import Tensor

from cuda_kernels.backends.interface import get_backend
from cuda_kernels.views import Rendering


def compute_color_loss(image: Tensor, target: Tensor, ssim_share: float = 0.2) -> tuple[Tensor, Tensor]:
    """Return the loss (1 - s) L1 + s (1 - SSIM) of (..., H, W) images, and its gradient for `image`."""
    if image.shape != target.shape or image.ndim < 2 or not image.numel():
        raise ValueError(
            f"Images of shapes {tuple(image.shape)} and {tuple(target.shape)} cannot be compared."
        )
    planes, target_planes = (
        tensor.to(image.device, torch.float32).reshape(-1, *image.shape[-2:]).contiguous()
        for tensor in (image, target)
    )
    gradient = torch.empty_like(planes)
    gains = ((1.0 - ssim_share) / image.numel(), ssim_share / image.numel())
    losses = get_backend(image.device).color_loss(planes, target_planes, *gains, gradient)
    return losses.sum(), gradient.reshape(image.shape)


def compute_depth_gradient(
    rendering: Rendering, target: Tensor, weight: float, knee: float
) -> tuple[Tensor, Tensor]:
    """Return the depth loss's gradients with respect to opacity and to blended depth.

    The loss is weight * mean(huber(blended depth / target - opacity)). The Huber loss has slope 1 beyond a
    relative error of `knee`. Pixels where `target` is 0 add nothing.
    """
    opacity = rendering.opacity
    if target.shape != opacity.shape:
        raise ValueError(f"The target depth needs shape {tuple(opacity.shape)}, not {tuple(target.shape)}.")
    d_opacity, d_depth = torch.empty_like(opacity), torch.empty_like(opacity)
    inputs = (rendering.blended_depth, opacity, target.to(opacity).contiguous())
    arguments = (*inputs, weight / opacity.numel(), float(knee), d_depth, d_opacity)
    get_backend(opacity.device).each("depth_gradient", opacity.numel(), *arguments)
    return d_opacity, d_depth
