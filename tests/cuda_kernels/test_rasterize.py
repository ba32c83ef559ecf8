from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import SH_REST_COUNTS, Gaussians, concatenate
from cuda_kernels.rasterize import render, render_backward
from cuda_kernels.views import Views
from reconstruct.core.transforms import look_at, make_pose
from reconstruct.scene.splat_operations import make_disc_splats
from tests.cuda_kernels import reference

WIDTH, HEIGHT = 45, 37
INTRINSICS = np.array([[50.0, 0, 15.3], [0, 46.0, 22.1], [0, 0, 1]])
BACKGROUND = (0.2, 0.5, 0.9)


def random_gaussians(count, degree, seed=0, size=-3.2):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(3,), (3,), (4,), (), (3,), (SH_REST_COUNTS[degree], 3)]
    means, scales, wxyz, logits, dc, rest = (torch.randn(count, *s, generator=generator) for s in shapes)
    return Gaussians(0.3 * means, size + 0.7 * scales, wxyz, 3 * logits, 1.5 * dc, 0.5 * rest)


def two_views_of_three_bodies(count):
    rng = np.random.default_rng(1)
    cameras = np.stack([look_at((0.9, 0.2, 0.4), (0, 0, 0)), look_at((-0.3, 0.4, -0.1), (0, 0, 0))])
    poses = [make_pose(Rotation.random(rng=rng).as_matrix(), rng.normal(0, 0.05, 3)) for _ in range(6)]
    bodies = torch.tensor(rng.integers(0, 3, count) * (np.arange(count) > 40), dtype=torch.int32)
    return Views.from_poses(INTRINSICS, cameras, WIDTH, HEIGHT, np.reshape(poses, (2, 3, 4, 4))), bodies


@cache
def compute_reference(count, degree):
    """Return the reference's images, random gradients of the first three, and the parameters' gradients."""
    views, bodies = two_views_of_three_bodies(count)
    parameters = [tensor.double().requires_grad_() for tensor in random_gaussians(count, degree).tensors()]
    cameras = zip(views.pinholes, views.camera_from_body, strict=True)
    each = [reference.render(parameters, bodies, *camera, WIDTH, HEIGHT, BACKGROUND) for camera in cameras]
    images = [torch.stack(column) for column in zip(*each, strict=True)]
    generator = torch.Generator().manual_seed(2)
    d_images = [torch.randn(image.shape, generator=generator) for image in images[:3]]
    sum((image * d_image).sum() for image, d_image in zip(images[:3], d_images, strict=True)).backward()
    return [image.detach() for image in images], d_images, parameters


def relative_error(found, expected):
    return float((found.cpu() - expected.detach()).norm() / expected.detach().norm())


# The last case puts several batches of splats in each tile, and finishes most pixels early.
@pytest.mark.parametrize(("count", "degree"), [(61, 0), (150, 1), (150, 2), (203, 3), (1500, 1)])
def test_images_and_gradients_match_the_reference(device, count, degree):
    gaussians = random_gaussians(count, degree)
    views, bodies = two_views_of_three_bodies(count)
    images, d_images, parameters = compute_reference(count, degree)
    color, opacity, blended_depth, depth, ids, weights = images

    drawn = render(gaussians.to(device), views, bodies, BACKGROUND)
    assert relative_error(drawn.color, color) < 1e-4
    assert relative_error(drawn.opacity, opacity) < 1e-4
    assert relative_error(drawn.blended_depth, blended_depth) < 1e-4
    # Rounding may move a pixel that is almost exactly half opaque to the next splat.
    assert ((drawn.depth.cpu() - depth).abs() > 1e-4).sum() <= 2
    assert (drawn.ids.cpu() != ids).sum() <= 2
    assert len(ids.unique()) == 3

    gradients = render_backward(drawn, *d_images)
    for found, parameter in zip(gradients.parameters.tensors(), parameters, strict=True):
        if parameter.numel():
            assert relative_error(found, parameter.grad) < 2e-3
    assert relative_error(gradients.weights, weights.sum(0)) < 1e-4
    through_opacity = gradients.parameters.opacity_logits.abs().cpu()
    assert (gradients.densification_scores.cpu() >= through_opacity * 0.999).all()


def test_a_slanted_surface_two_centimetres_away_has_its_true_depth(device):
    grid = np.mgrid[-0.03:0.03:0.001, -0.03:0.03:0.001].reshape(2, -1).T
    points = np.column_stack([grid, 0.02 + 0.4 * grid[:, 0]])
    normals = np.tile(np.array([-0.4, 0, 1]) / np.hypot(0.4, 1), (len(points), 1))
    surface = make_disc_splats(points, normals, np.ones_like(points), 0.0007)
    drawn = render(surface.to(device), Views.from_poses(INTRINSICS, np.eye(4), WIDTH, HEIGHT))
    true_depth = 0.02 / (1 - 0.4 * (np.arange(WIDTH) - 15.3) / 50)
    assert np.abs(drawn.depth[0].cpu().numpy() - true_depth).max() < 2e-4


def test_no_gaussians_give_the_background(device):
    drawn = render(
        random_gaussians(0, 1).to(device), Views.from_poses(INTRINSICS, np.eye(4), 5, 3), None, BACKGROUND
    )
    assert drawn.color[0, :, 2, 4].tolist() == pytest.approx(BACKGROUND)
    assert not drawn.depth.any()
    assert len(render_backward(drawn, drawn.color, drawn.opacity, drawn.depth).weights) == 0


def test_gaussians_that_hold_nan_or_infinity_are_left_out(device):
    good, bad = random_gaussians(50, 1), random_gaussians(20, 1, seed=3)
    bad.means[:4], bad.means[4:8], bad.wxyz[8:11] = torch.nan, torch.inf, 0.0
    bad.log_scales[11:14], bad.log_scales[14:17], bad.opacity_logits[17:] = torch.nan, 200.0, torch.nan
    views = Views.from_poses(INTRINSICS, look_at((0.9, 0.2, 0.4), (0, 0, 0)), WIDTH, HEIGHT)
    drawn = render(concatenate([good[:9], bad, good[9:]]).to(device), views)
    torch.testing.assert_close(drawn.color, render(good.to(device), views).color, atol=1e-4, rtol=0)
    gradients = render_backward(drawn, drawn.color, drawn.opacity, drawn.depth)
    assert all(tensor.isfinite().all() for tensor in gradients.parameters.tensors())


def test_strided_tensors_draw_the_same(device):
    gaussians = random_gaussians(80, 2).to(device)
    views, _ = two_views_of_three_bodies(80)
    strided = replace(gaussians, means=gaussians.means.T.contiguous().T)
    assert torch.equal(render(strided, views).color, render(gaussians, views).color)


@pytest.fixture(scope="module")
def crowded_tiles():
    """Faint splats, so that the last ones still show, with a view of them and its reference image."""
    gaussians = random_gaussians(10_000, 0, size=-6)
    gaussians.means.mul_(torch.tensor([0.25, 0.25, 0.0])).add_(torch.tensor([-0.1, -0.28, 1.0]))
    gaussians.means[::2, 2] += torch.linspace(0.1, -0.1, 5000)
    gaussians.opacity_logits.clamp_(max=-2)
    views = Views.from_poses(INTRINSICS, np.eye(4), 19, 17)
    parameters = [tensor.double() for tensor in gaussians.tensors()]
    camera = (views.pinholes[0], views.camera_from_body[0], 19, 17)
    return gaussians, views, reference.render(parameters, torch.zeros(10_000), *camera, BACKGROUND)[0]


def test_lists_of_many_thousands_at_equal_depths_are_drawn_in_order(device, crowded_tiles):
    """On a GPU these lists are sorted in chunks."""
    gaussians, views, expected = crowded_tiles
    assert relative_error(render(gaussians.to(device), views, None, BACKGROUND).color[0], expected) < 2e-4


@pytest.mark.parametrize(("width", "height"), [(1, 1), (1, 67), (67, 1), (17, 33), (131, 97)])
def test_one_gaussian_that_fills_an_image_of_any_size_matches_the_reference(device, width, height):
    one = replace(
        random_gaussians(1, 2, size=2), means=torch.tensor([[0.1, 0, 1]]), opacity_logits=torch.ones(1)
    )
    views = Views.from_poses(INTRINSICS, np.eye(4), width, height)
    parameters = [tensor.double().requires_grad_() for tensor in one.tensors()]
    camera = (views.pinholes[0], views.camera_from_body[0], width, height)
    color, opacity, *_ = reference.render(parameters, torch.zeros(1), *camera, BACKGROUND)
    drawn = render(one.to(device), views, None, BACKGROUND)
    assert drawn.opacity.min() > 0.5
    assert relative_error(drawn.color[0], color) < 1e-5
    opacity.sum().backward()
    gradients = render_backward(drawn, 0 * drawn.color, torch.ones_like(drawn.opacity), 0 * drawn.depth)
    assert relative_error(gradients.parameters.log_scales, parameters[1].grad) < 1e-3


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_broken_colour_pose_or_lens_spoils_nothing_else(device, value):
    gaussians = random_gaussians(80, 1)
    views, bodies = two_views_of_three_bodies(80)
    sound = render(gaussians.to(device), views, bodies)
    for broken in (views.pinholes[1, :1], views.pinholes[1, 2:], views.camera_from_body[1, 1, :, 3]):
        kept = broken.clone()
        broken[:] = value
        drawn = render(gaussians.to(device), views, bodies)
        broken[:] = kept
        assert torch.equal(drawn.color[0], sound.color[0])
        assert drawn.color.isfinite().all()
    gaussians.sh_dc[5], gaussians.sh_rest[6] = value, value
    drawn = render(gaussians.to(device), views, bodies)
    assert torch.equal(drawn.opacity, sound.opacity)
    assert drawn.color.isfinite().all()


def test_a_batch_too_large_for_memory_is_an_error_and_the_next_one_works(device):
    gaussians, one = random_gaussians(1, 0).to(device), Views.from_poses(INTRINSICS, np.eye(4), WIDTH, HEIGHT)
    with pytest.raises(ValueError, match="too many for one call"):
        render(gaussians, Views.from_poses(INTRINSICS, np.tile(np.eye(4), (9, 1, 1)), 16_000, 16_000))
    if device.type == "cuda":  # Each fills 262,144 tiles, which only a GPU counts in a moment.
        huge = replace(
            gaussians, means=gaussians.means.new_tensor([[0, 0, 1]]), log_scales=gaussians.log_scales + 12
        )
        huge = replace(huge, opacity_logits=torch.ones_like(huge.opacity_logits))
        with pytest.raises(MemoryError, match="GB"):
            render(
                huge[torch.zeros(100_000, dtype=torch.int64)],
                Views.from_poses(INTRINSICS, np.eye(4), 8192, 8192),
            )
    assert render(gaussians, one).color.isfinite().all()


def test_a_body_without_a_pose_is_an_error():
    views, bodies = two_views_of_three_bodies(80)
    with pytest.raises(ValueError, match="from 0 to 2"):
        render(random_gaussians(80, 0), views, bodies + 1)


def test_cpu_results_do_not_depend_on_threads_or_on_hidden_gaussians():
    gaussians = random_gaussians(40_000, 1, size=-5.5)
    views = Views.from_poses(INTRINSICS * [[4], [4], [1]], look_at((0.9, 0.2, 0.4), (0, 0, 0)), 200, 150)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            drawn = render(gaussians, views)
            results.append(render_backward(drawn, drawn.color, drawn.opacity, drawn.depth))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(results[0].parameters.means, results[1].parameters.means)
    only_seen = render(gaussians[results[0].weights > 0], views)
    torch.testing.assert_close(only_seen.color, drawn.color, atol=5e-3, rtol=0)
