import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import SH_DC, SH_REST_COUNTS, Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.transforms import look_at, make_pose
from reconstruct.scene.splat_operations import DISC_THICKNESS_RATIO, make_disc_splats, transform_splats

NORMALS = np.concatenate([np.eye(3), -np.eye(3), Rotation.random(20, rng=0).apply((0, 0, 1))])
POINTS, COLORS = np.random.default_rng(0).random((2, len(NORMALS), 3))


@pytest.mark.parametrize("sigma", [0.01, np.linspace(0.001, 0.1, len(NORMALS))])
def test_a_disc_is_round_and_thin_along_its_normal(sigma):
    splats = make_disc_splats(POINTS, NORMALS, COLORS, sigma)
    thin_axes = Rotation.from_quat(splats.wxyz.numpy(), scalar_first=True).apply((0, 0, 1))
    assert_allclose(np.abs((thin_axes * NORMALS).sum(axis=1)), 1, atol=1e-6)
    assert_allclose(
        splats.log_scales.exp().numpy().T / sigma - [[1], [1], [DISC_THICKNESS_RATIO]], 0, atol=1e-5
    )


def test_activation_gives_back_the_place_colour_and_opacity():
    splats = make_disc_splats(POINTS, NORMALS, COLORS, 0.01, opacity=0.7)
    assert_allclose(splats.means, POINTS, atol=1e-6)
    assert_allclose(0.5 + SH_DC * splats.sh_dc, COLORS, atol=1e-6)
    assert_allclose(splats.opacity_logits.sigmoid(), 0.7, atol=1e-6)


def test_no_points_give_no_discs():
    assert len(make_disc_splats(POINTS[:0], NORMALS[:0], COLORS[:0], 0.01)) == 0


@pytest.mark.parametrize("degree", range(4))
def test_moved_splats_look_the_same_to_a_camera_that_moved_with_them(degree):
    torch.manual_seed(0)
    shapes = [(3,), (3,), (4,), (), (3,), (SH_REST_COUNTS[degree], 3)]
    means, scales, *others = (0.4 * torch.randn(200, *shape) for shape in shapes)
    splats = Gaussians(means, scales - 3, *others)
    motion = make_pose(Rotation.from_rotvec((0.5, -1.2, 2.0)).as_matrix(), (1, 2, 3))
    intrinsics, camera = np.array([[50, 0, 31.5], [0, 50, 31.5], [0, 0, 1]]), look_at((2, 1, 1), (0, 0, 0))
    before = render(splats, Views.from_poses(intrinsics, camera, 64, 64)).color
    after = render(
        transform_splats(splats, motion), Views.from_poses(intrinsics, motion @ camera, 64, 64)
    ).color
    assert before.max() > 0.5
    assert (after - before).abs().max() < 0.005
