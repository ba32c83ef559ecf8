import numpy as np
import pytest

from reconstruct.tracking.pose_jumps import repair_pose_jumps
from tests.reconstruct.scans.writers import matrix

SHIFT, TURN = matrix((0, 0, 0), (0.2, 0, 0.1)), matrix((0, 1, 0.5), (1.5, 0, 0))


@pytest.mark.parametrize(
    ("frames", "jump"), [(range(20, 30), SHIFT), (range(5), TURN), ([13], SHIFT), ([13], TURN)]
)
def test_poses_that_jump_are_carried_back_into_the_world_of_the_others(true_scan, frames, jump):
    poses = np.array([jump @ pose if index in frames else pose for index, pose in enumerate(true_scan.poses)])
    scan = repair_pose_jumps(true_scan.with_frame_poses(dict(enumerate(poses))), poses, 0.5)
    np.testing.assert_allclose(scan.poses, true_scan.poses, atol=0.005)
    assert "The poses jump at frame" in scan.warnings[0].text


def test_a_pause_in_the_recording_is_no_jump(true_scan):
    scan = true_scan.drop_frames([*range(5, 8), *range(14, 24)])
    assert repair_pose_jumps(scan, scan.poses, 0.5) is scan
