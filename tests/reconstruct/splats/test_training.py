import numpy as np
import pytest
import torch

from cuda_kernels.tsdf import DepthView
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.splats.training import choose_sh_decay, regularize_splats
from tests.reconstruct.stages import INTRINSICS, orbit


def test_needles_and_balls_become_discs_and_a_disc_stays_as_it_is():
    splats = make_disc_splats(np.zeros((3, 3)), np.eye(3), np.full((3, 3), 0.5), 1.0).with_degree(1)
    splats.log_scales[:] = torch.tensor([[1, 0.1, 64], [1, 1, 1], [2, 0.1, 1]]).log()
    splats.sh_rest[:] = 1
    regularize_splats(splats, 0.5)
    assert splats.log_scales.exp()[[0, 2]].numpy() == pytest.approx(np.array([[4, 0.1, 16], [2, 0.1, 1]]))
    assert sorted(splats.log_scales[1].exp().tolist()) == pytest.approx([0.2, 1, 1])
    assert splats.sh_rest.numpy() == pytest.approx(np.exp(-0.5))


def test_harmonics_fade_faster_where_the_photos_are_from_one_side():
    blank = np.zeros((2, 2))
    views = [DepthView(blank, INTRINSICS, pose, blank) for pose in orbit(40, elevations=(40,))]
    assert choose_sh_decay(views[:4]) > 5 * choose_sh_decay(views)
