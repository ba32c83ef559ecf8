import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import SH_REST_COUNTS, Gaussians
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.transforms import look_at, make_pose
from reconstruct.scene.splat_transforms import transform_splats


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
