import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import SH_DC
from reconstruct.scene.discs import DISC_THICKNESS_RATIO, make_disc_splats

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
