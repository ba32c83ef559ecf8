"""gsplat as a second oracle. It rasterises only on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cuda_kernels import rasterize
from cuda_kernels.views import Views
from reconstruct.core.transforms import look_at
from tests.cuda_kernels.test_rasterize import BACKGROUND, INTRINSICS, random_gaussians, relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("count", "degree", "size"), [(300, 0, -3.2), (3000, 2, -4.5), (30_000, 3, -5.5)])
def test_pixels_and_gradients_match_gsplats(count, degree, size):
    pytest.importorskip("gsplat")
    from cuda_kernels import gsplat_rasterizer

    gaussians = random_gaussians(count, degree, size=size).to("cuda")
    # gsplat lets alpha reach 0.999, and we stop at 0.99.
    gaussians = replace(gaussians, opacity_logits=gaussians.opacity_logits.clamp(max=4))
    cameras = np.stack([look_at((1.4, 0.2, 0.4), (0, 0, 0)), look_at((-0.3, 1.4, -0.1), (0, 0, 0))])
    views = Views.from_poses(INTRINSICS * [[5], [5], [1]], cameras, 227, 181)
    ours, theirs = (
        side.render(gaussians, views, background=BACKGROUND) for side in (rasterize, gsplat_rasterizer)
    )
    names = ("color", "opacity", "blended_depth")
    for name in names:  # They also finish a pixel at different points.
        assert relative_error(getattr(ours, name), getattr(theirs, name).cpu()) < 2e-3

    generator = torch.Generator().manual_seed(2)
    d_images = [torch.randn(getattr(ours, name).shape, generator=generator) for name in names]
    found, expected = (
        rasterize.render_backward(ours, *d_images),
        gsplat_rasterizer.render_backward(theirs, *d_images),
    )
    for a, b in zip(found.parameters.tensors(), expected.parameters.tensors(), strict=True):
        if a.numel():
            assert relative_error(a, b.cpu()) < 1e-2
    assert relative_error(found.weights, expected.weights.cpu()) < 2e-3
    assert (
        torch.corrcoef(torch.stack([found.densification_scores, expected.densification_scores]))[0, 1] > 0.7
    )
