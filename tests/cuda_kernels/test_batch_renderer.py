from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from scipy.spatial.transform import Rotation

from cuda_kernels.backends import interface
from cuda_kernels.backends.cpu import CpuBackend, instruction_sets
from cuda_kernels.batch_renderer import BatchRenderer
from cuda_kernels.gaussians import concatenate
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.transforms import look_at, make_pose
from tests.cuda_kernels import reference
from tests.cuda_kernels.test_rasterize import BACKGROUND, random_gaussians

CAMERA = look_at((0.9, 0.2, 0.4), (0, 0, 0))


def views_of(shifts, width=45, height=37, camera=CAMERA, turn=True):
    """A view for each shift, with body 0 still, and bodies 1 and 2 moved to either side of it."""
    rng, intrinsics = np.random.default_rng(0), [[50, 0, width / 2], [0, 46, height / 2], [0, 0, 1]]
    turns = [Rotation.random(rng=rng).as_matrix() if turn else None for _ in range(2)]
    poses = [
        [np.eye(4), make_pose(turns[0], shift), make_pose(turns[1], -np.array(shift))] for shift in shifts
    ]
    return Views.from_poses(np.array(intrinsics), camera, width, height, np.array(poses))


def make_renderer(still, moving, device):
    """The moving Gaussians alternate between bodies 1 and 2."""
    bodies = torch.cat([torch.zeros(len(still)), 1 + torch.arange(len(moving)) % 2]).int()
    return BatchRenderer(concatenate([still, moving]).to(device), bodies.to(device), 3, BACKGROUND)


def small_things(count, degree=1):
    gaussians = random_gaussians(count, degree, seed=1, size=-4.5)
    return replace(gaussians, means=0.15 * gaussians.means)


def assert_same(a, b):
    assert torch.equal(a.rgb, b.rgb)
    assert torch.equal(a.depth, b.depth)
    assert torch.equal(a.ids, b.ids)


def drawn_both_ways(renderer, views):
    whole = renderer.render(views)
    assert_same(renderer.render(views, renderer.cache_static_layer(views[:1])), whole)
    return whole


# In front of the still Gaussians, among them, and out of view.
SHIFTS = [(0.45, 0.1, 0.2), (0, 0.15, 0), (0, 0, 9)]


@pytest.mark.parametrize(("width", "height", "degree"), [(45, 37, 0), (64, 32, 2), (1, 1, 1), (3, 70, 3)])
def test_pictures_are_the_rendering_in_eight_bits(device, width, height, degree):
    renderer = make_renderer(random_gaussians(203, degree), small_things(61), device)
    views = views_of(SHIFTS, width, height)
    pictures, expected = (
        renderer.render(views),
        render(renderer.gaussians, views, renderer.bodies, BACKGROUND),
    )
    levels = 255 * expected.color.clamp(0, 1).permute(0, 2, 3, 1)
    assert (pictures.rgb - levels).abs().max() < 0.51
    # Rounding may move a pixel that is almost exactly half opaque to the next splat.
    assert ((pictures.depth - expected.depth).abs() > 1e-5).sum() <= 1
    assert (pictures.ids != expected.ids).sum() <= 1


def test_needles_that_reach_in_from_outside_the_view_are_drawn(device):
    """Each is there sixteen times, so that whole groups of neighbours have their centres out of view."""
    angles = torch.linspace(0, 6, 12)
    outward = torch.stack([angles.cos(), angles.sin(), 0 * angles], dim=1)
    needles = replace(
        random_gaussians(12, 0),
        means=1.3 * outward + torch.tensor([0, 0, 1]) * (1 + angles[:, None] / 100),
        log_scales=torch.tensor([0.4, 0.004, 0.004]).log().expand(12, 3),
        wxyz=torch.stack([(angles / 2).cos(), 0 * angles, 0 * angles, (angles / 2).sin()], dim=1),
        opacity_logits=torch.full((12,), 3.0),
    )
    renderer = make_renderer(needles[torch.arange(12).repeat(16)], small_things(0, 0), device)
    views = views_of([(0, 0, 0)], 67, 41, np.eye(4))
    parameters = [tensor.cpu().double() for tensor in renderer.gaussians.tensors()]
    camera = (views.pinholes[0], views.camera_from_body[0], 67, 41)
    color, opacity, *_ = reference.render(parameters, renderer.bodies.cpu(), *camera, BACKGROUND)
    assert (opacity > 0.5).sum() > 50
    assert (renderer.render(views).rgb[0].cpu() - 255 * color.clamp(0, 1).permute(1, 2, 0)).abs().max() < 0.6


@pytest.mark.parametrize(
    ("still", "moving", "width", "height"),
    [
        *((1501, 77, *size) for size in [(45, 37), (97, 66), (1, 1), (33, 2)]),
        *((*counts, 45, 37) for counts in [(203, 1), (0, 77), (203, 0), (0, 0)]),
    ],
)
def test_a_cached_static_layer_changes_no_bit(device, still, moving, width, height):
    renderer = make_renderer(random_gaussians(still, 2), small_things(moving), device)
    drawn_both_ways(renderer, views_of(SHIFTS, width, height))


def test_bodies_hide_a_cached_static_layer_and_are_hidden_by_it(device):
    wall = replace(
        random_gaussians(3, 0, size=2),
        means=torch.tensor([[0, 0, 1.0]] * 3),
        opacity_logits=torch.full((3,), 9.0),
    )
    renderer = make_renderer(wall, small_things(90), device)
    pictures = drawn_both_ways(renderer, views_of([(0, 0, 9), (0, 0, 0.6), (0, 0, 1.5)], camera=np.eye(4)))
    assert [view.unique().tolist() for view in pictures.ids] == [[0], [0, 1], [0]]
    assert torch.equal(pictures.rgb[2], pictures.rgb[0])


def test_at_equal_depths_a_cached_static_layer_lies_in_front(device):
    still = replace(random_gaussians(150, 0), opacity_logits=torch.full((150,), 2.0))
    still.means[:, 2] = 1
    renderer = make_renderer(still, replace(still, sh_dc=-still.sh_dc), device)
    ids = drawn_both_ways(renderer, views_of([(0, 0, 0)], camera=np.eye(4), turn=False)).ids
    alone = renderer.render(views_of([(99, 0, 0)], camera=np.eye(4), turn=False))
    assert alone.depth.count_nonzero() > 300
    assert not ids[alone.depth > 0].any()
    assert ids.any()


def test_a_batch_drawn_in_parts_is_the_same(device, monkeypatch):
    renderer, views = (
        make_renderer(random_gaussians(100, 1), small_things(30), device),
        views_of(SHIFTS + SHIFTS[:2]),
    )
    at_once = renderer.render(views)
    monkeypatch.setattr(interface.get_backend(device), "batch_splats", 2 * len(renderer.gaussians))
    assert_same(drawn_both_ways(renderer, views), at_once)
    assert not torch.equal(at_once.rgb[0], at_once.rgb[1])


def test_the_cpu_draws_the_same_on_any_number_of_threads():
    renderer = make_renderer(random_gaussians(5000, 1, size=-4.5), small_things(2500), "cpu")
    threads, pictures = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        pictures.append(drawn_both_ways(renderer, views_of(SHIFTS, 97, 66)))
    torch.set_num_threads(threads)
    assert_same(*pictures)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_broken_gaussians_and_poses_spoil_nothing_else(device, value):
    still, moving, views = random_gaussians(100, 1), small_things(40), views_of(SHIFTS)
    sound = make_renderer(still, moving, device).render(views)
    views.camera_from_body[1, 1:] = value
    pictures = drawn_both_ways(make_renderer(still, moving, device), views)
    assert torch.equal(pictures.rgb[[0, 1]], sound.rgb[[0, 2]])
    for gaussians in (still, moving):
        for row, tensor in enumerate(gaussians.tensors()):
            tensor[row] = value
    assert drawn_both_ways(make_renderer(still, moving, device), views).depth.isfinite().all()


def test_what_does_not_belong_to_the_renderer_is_refused():
    renderer, other = (make_renderer(random_gaussians(20, 0), small_things(4), "cpu") for _ in range(2))
    views = views_of(SHIFTS)
    with pytest.raises(ValueError, match="one view, not 3"):
        renderer.cache_static_layer(views)
    with pytest.raises(ValueError, match="has 3 bodies"):
        renderer.render(replace(views, camera_from_body=views.camera_from_body[:, :2]))
    elsewhere = (views_of(SHIFTS, camera=np.eye(4)), replace(views, width=44))
    for static_layer in (
        other.cache_static_layer(views[:1]),
        *(renderer.cache_static_layer(view[:1]) for view in elsewhere),
    ):
        with pytest.raises(ValueError, match="another renderer or another camera"):
            renderer.render(views, static_layer)


@pytest.fixture
def little_memory(monkeypatch):
    scarce = psutil.virtual_memory()._replace(total=1 << 29, available=1 << 29)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    backend = CpuBackend(instruction_sets()[0])
    monkeypatch.setattr(interface, "_load_backend", lambda _: backend)


def test_lists_too_large_for_memory_are_refused_before_they_are_made(little_memory):
    """Each Gaussian fills 4,096 tiles."""
    one = replace(random_gaussians(1, 0, size=9), means=torch.zeros(1, 3), opacity_logits=torch.ones(1))
    renderer = make_renderer(one[torch.zeros(100_000, dtype=torch.int64)], small_things(0, 0), "cpu")
    with pytest.raises(MemoryError, match=r"lists .* 6\.6 GB"):
        renderer.render(views_of(SHIFTS[:1], 2048, 2048))
    assert (renderer.render(views_of(SHIFTS[:1], 5, 5)).depth > 0).all()


def test_pictures_too_large_for_memory_are_refused(little_memory):
    renderer = make_renderer(random_gaussians(20, 0), small_things(4), "cpu")
    with pytest.raises(MemoryError, match="3 images"):
        renderer.render(views_of(SHIFTS, 8192, 8192))
