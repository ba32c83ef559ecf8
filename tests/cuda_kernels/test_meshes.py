import numpy as np
import pytest

from cuda_kernels.illumination import EVEN_ILLUMINATION
from cuda_kernels.meshes import Corners, Mesh, MeshRenderer, make_empty_images
from cuda_kernels.views import Views

INTRINSICS = np.array([[50.0, 0, 34.5], [0, 50.0, 20.5], [0, 0, 1]])
WIDTH, HEIGHT = 70, 71  # No whole number of lanes or bands.


def make_sheet(grid, gray):
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    positions = np.concatenate([np.stack([a, b, c], axis=2), np.stack([a, c, d], axis=2)]).reshape(-1, 3, 3)
    ones = np.ones(positions.shape[:2])
    return Corners(
        positions, np.ones_like(positions), np.full_like(positions, gray), ones, 0 * ones, 0 * ones
    )


def make_square(half_side, gray):
    return make_sheet(np.dstack([*np.meshgrid(*[[-half_side, half_side]] * 2), np.zeros((2, 2))]), gray)


def draw(device, levels, shifts, depth=0.0):
    poses = np.tile(np.eye(4), (len(shifts), 2, 1, 1))
    poses[:, 1, :3, 3] = shifts
    views = Views.from_poses(INTRINSICS, np.eye(4), WIDTH, HEIGHT, poses)
    images = make_empty_images(views, device)
    images.depth[:] = depth
    MeshRenderer([(1, Mesh.from_levels(levels))], device).draw_on(images, views, EVEN_ILLUMINATION)
    return [image.cpu().numpy() for image in (images.rgb[..., 0], images.depth, images.ids)]


def test_a_floor_that_passes_behind_the_camera_has_its_depth_and_no_cracks(device):
    x, z = np.meshgrid(np.linspace(-2, 2, 24), np.linspace(2, -1, 24))
    x, z = (each + np.random.default_rng(0).uniform(-0.03, 0.03, x.shape) for each in (x, z))
    (gray,), (depth,), (ids,) = draw(device, {0.0: make_sheet(np.dstack([x, 0 * x, z]), 0.8)}, [(0, 0.05, 0)])
    rows = np.arange(23, HEIGHT)
    assert (gray[rows] == 204).all() and (ids[rows] == 1).all() and not gray[:21].any()
    assert depth[rows[20:]] == pytest.approx(np.tile(2.5 / (rows[20:, None] - 20.5), WIDTH), rel=0.006)


def test_an_edge_covers_its_share_of_one_pixel_and_nearer_splats_hide_it(device):
    shifts = [(0.005 * step, 0, 1) for step in range(4)]  # A quarter of a pixel each.
    gray, _, ids = draw(device, {0.0: make_square(0.2, 0.8)}, shifts)
    assert gray[:, 20, 44:47].tolist() == [[204, level, 0] for level in (0, 51, 102, 153)]
    assert ids[:, 20, 45].tolist() == [0, 0, 1, 1]
    assert not draw(device, {0.0: make_square(0.2, 0.8)}, shifts, depth=0.95)[0].any()


def test_each_view_draws_the_level_of_detail_for_its_own_distance(device):
    levels = {0.0: make_square(0.2, 0.8), 0.08: make_square(0.2, 0.4)}
    assert draw(device, levels, [(0, 0, 1), (0, 0, 4)])[0][:, 20, 34].tolist() == [204, 102]
