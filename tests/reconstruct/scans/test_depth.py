import numpy as np
import pytest

from benchmarks.sensor_scans import look_from, render_true_depth
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import invert
from reconstruct.scans.depth import reproject_depth
from reconstruct.tracking.twists import twist_to_pose

SHAPE, INTRINSICS, POSE = (240, 320), make_centered_intrinsics(280, 320, 240), look_from(30, 30)
NEW_FROM_OLD = twist_to_pose(np.array([0.03, -0.005, 0.004, 0.01, -0.02, 0.01]))


@pytest.mark.slow
@pytest.mark.parametrize("zoom", [0.8, 1.0, 1.7])
def test_reprojected_depth_is_what_the_other_camera_measures(zoom):
    intrinsics = make_centered_intrinsics(280 * zoom, 320, 240)
    old = render_true_depth(INTRINSICS, SHAPE, POSE)
    new = reproject_depth(old, INTRINSICS, NEW_FROM_OLD, intrinsics, SHAPE).depth
    errors = np.abs(new - render_true_depth(intrinsics, SHAPE, POSE @ invert(NEW_FROM_OLD)))[new > 0]
    assert (new[40:-40, 50:-50] > 0).mean() > 0.93
    assert np.quantile(errors, 0.9) < 3e-4  # The nearest pixel alone would be off by a millimeter.
    assert (errors > 0.01).mean() < 0.01


def test_what_the_first_camera_did_not_see_is_unknown_and_images_follow_the_depth():
    old = np.full(SHAPE, 2.0, np.float32)
    old[:, 100:200] = 0.5
    moved = reproject_depth(
        old, INTRINSICS, twist_to_pose(np.array([0.05, 0, 0, 0, 0, 0])), INTRINSICS, SHAPE
    )
    expected = np.repeat([0, 2, 0, 0.5, 2], [7, 100, 21, 100, 92])  # The shifts are 7 and 28 pixels.
    np.testing.assert_allclose(moved.depth[120], expected, atol=1e-5)
    np.testing.assert_allclose(moved.resample(old)[moved.depth > 0], moved.depth[moved.depth > 0], atol=1e-5)
