import numpy as np
import pytest

from reconstruct import read_scan
from reconstruct.tracking.pose_jumps import repair_pose_jumps
from tests.reconstruct.scans.writers import matrix


@pytest.mark.parametrize("frames", [range(20, 30), range(5), [13]])
@pytest.mark.parametrize("jump", [matrix((0, 0, 0), (0.2, 0, 0.1)), matrix((0, 1, 0.5), (1.5, 0, 0))])
def test_poses_that_jump_are_carried_back_into_the_world_of_the_others(circled, frames, jump):
    true = read_scan(circled)
    poses = np.array([jump @ pose if index in frames else pose for index, pose in enumerate(true.poses)])
    scan = repair_pose_jumps(true.with_frame_poses(dict(enumerate(poses))), poses, 0.5)
    np.testing.assert_allclose(scan.poses, true.poses, atol=0.005)
    assert "The poses jump at frame" in scan.warnings[0].text


def test_a_pause_in_the_recording_is_no_jump(circled):
    scan = read_scan(circled).drop_frames([*range(5, 8), *range(14, 24)])
    assert repair_pose_jumps(scan, scan.poses, 0.5) is scan
