import pytest
import torch

from cuda_kernels.loss import compute_color_loss, compute_depth_gradient
from cuda_kernels.views import Rendering
from tests.cuda_kernels import reference


@pytest.mark.parametrize("shape", [(3, 37, 45), (1, 130, 17), (2, 3, 4), (1, 32, 32)])
@pytest.mark.parametrize("ssim_share", [0.2, 1.0])
def test_color_loss_and_gradient_match_the_reference(device, shape, ssim_share):
    generator = torch.Generator().manual_seed(0)
    target = torch.rand(shape, generator=generator)
    image = 0.7 * target + 0.3 * torch.rand(shape, generator=generator)
    exact = image.double().requires_grad_()
    expected = reference.color_loss(exact, target.double(), ssim_share)
    expected.backward()
    loss, gradient = compute_color_loss(image.to(device), target.to(device), ssim_share)
    assert float(loss) == pytest.approx(expected.item(), rel=1e-4)
    assert (gradient.cpu() - exact.grad).abs().max() < 1e-4 * exact.grad.abs().max()


def test_images_of_different_shapes_are_an_error():
    with pytest.raises(ValueError, match="cannot be compared"):
        compute_color_loss(torch.zeros(3, 4, 5), torch.zeros(3, 5, 4))


def test_depth_gradient_matches_the_reference_and_ignores_unknown_depth(device):
    generator = torch.Generator().manual_seed(0)
    opacity, blended_depth, target = torch.rand(3, 1, 19, 23, generator=generator)
    target[target < 0.3] = 0
    exact = [tensor.double().requires_grad_() for tensor in (opacity, blended_depth)]
    reference.depth_loss(*exact, target.double(), 0.7, 0.2).backward()
    drawn = Rendering(None, opacity.to(device), blended_depth.to(device), None, None)
    for found, expected in zip(compute_depth_gradient(drawn, target, 0.7, 0.2), exact, strict=True):
        torch.testing.assert_close(found.cpu(), expected.grad.float(), rtol=1e-4, atol=1e-8)
