"""Check the losses and the optimizer against their definitions in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from cuda_kernels.adam import ADAM_BETAS, ADAM_EPSILON, VisibleAdam
from cuda_kernels.known_answers.splats import generate_scene
from cuda_kernels.known_answers.workload import Workload, measure_max_error, measure_relative_error
from cuda_kernels.loss import compute_color_loss, compute_depth_gradient
from cuda_kernels.rasterize import Gradients
from cuda_kernels.views import Rendering

SSIM_SHARE = 0.8  # More than in training, so that an error in SSIM is not hidden by the L1 term.
SSIM_RADIUS_PX = 5
SSIM_SIGMA_PX = 1.5
HUBER_KNEE = 0.1
LEARNING_RATES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)


def check_color_loss(device: torch.device, workload: Workload) -> float:
    target, noise = _generate_noise(2, 3, workload.height, workload.width)
    image = 0.6 * target + 0.4 * noise
    loss, gradient = compute_color_loss(image.to(device), target, SSIM_SHARE)

    image = image.clone().requires_grad_()
    expected = (1 - SSIM_SHARE) * (image - target).abs().mean() + SSIM_SHARE * (
        1 - _compute_ssim(image, target)
    )
    (expected_gradient,) = torch.autograd.grad(expected, image)
    return max(
        measure_relative_error(loss, expected.detach()),
        measure_max_error(gradient * image.numel(), expected_gradient * image.numel()),
    )


def check_depth_loss(device: torch.device, workload: Workload) -> float:
    opacity, blended_depth, noise = _generate_noise(3, 1, workload.height, workload.width)
    target = torch.where(noise < 0.1, 0, 1 + noise)
    unused = torch.empty(0)
    rendering = Rendering(unused, opacity.to(device), blended_depth.to(device), unused, unused)
    d_opacity, d_depth = compute_depth_gradient(rendering, target, target.numel(), HUBER_KNEE)
    slope = ((blended_depth / target - opacity) / HUBER_KNEE).clamp(-1, 1)
    return max(
        measure_max_error(d_opacity, torch.where(target > 0, -slope, 0)),
        measure_max_error(d_depth, torch.where(target > 0, slope / target, 0)),
    )


def check_adam(device: torch.device, workload: Workload) -> float:
    """Return the error of two Adam steps against PyTorch. Invisible Gaussians must not change."""
    start = generate_scene(workload, view_count=1).gaussians
    is_seen = torch.arange(len(start)) % 3 > 0
    weights = is_seen.float().to(device)
    optimizer = VisibleAdam(start.to(device))
    expected = start.map(torch.clone)
    moments = [(torch.zeros_like(tensor), torch.zeros_like(tensor)) for tensor in start.tensors()]
    for step in (1, 2):
        gradients = start.map(torch.cos if step == 1 else torch.sin)
        optimizer.step(Gradients(gradients.to(device), weights, weights), LEARNING_RATES)
        for values, gradient, (first, second), rate in zip(
            expected.tensors(), gradients.tensors(), moments, LEARNING_RATES, strict=True
        ):
            first.lerp_(gradient, 1 - ADAM_BETAS[0])
            second.lerp_(gradient.square(), 1 - ADAM_BETAS[1])
            update = (
                first
                / (1 - ADAM_BETAS[0] ** step)
                / ((second / (1 - ADAM_BETAS[1] ** step)).sqrt() + ADAM_EPSILON)
            )
            values[is_seen] -= rate * update[is_seen]
    return max(map(measure_max_error, optimizer.gaussians.tensors(), expected.tensors()))


def _generate_noise(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def _compute_ssim(image: Tensor, target: Tensor) -> Tensor:
    """Return the mean SSIM of (3, H, W) images that are padded with zeros."""
    line = torch.exp(-(torch.arange(-SSIM_RADIUS_PX, SSIM_RADIUS_PX + 1) ** 2) / (2 * SSIM_SIGMA_PX**2))
    window = (line / line.sum()).repeat(3, 1, 1, 1)

    def blur(planes: Tensor) -> Tensor:
        rows = functional.conv2d(planes, window, padding=(0, SSIM_RADIUS_PX), groups=3)
        return functional.conv2d(rows, window.mT, padding=(SSIM_RADIUS_PX, 0), groups=3)

    x, y = blur(image), blur(target)
    variances = blur(image * image + target * target) - x * x - y * y
    covariance = blur(image * target) - x * y
    numerator = (2 * x * y + 1e-4) * (2 * covariance + 9e-4)
    return (numerator / ((x * x + y * y + 1e-4) * (variances + 9e-4))).mean()
