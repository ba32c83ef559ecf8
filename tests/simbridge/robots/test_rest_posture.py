"""What is measured of an arm depends on its kinematics, and not on how its URDF was written."""

import numpy as np
import pytest

from simbridge import InputError
from simbridge.robots.kinematics import Kinematics
from tests.simbridge.robots.arms import (
    inline_arm,
    measure,
    offset_wrist_arm,
    parallel_hand,
    three_finger_hand,
)

pytestmark = pytest.mark.slow


def test_neither_the_order_of_the_fingers_nor_the_side_of_the_mount_changes_the_arm(tmp_path):
    arm = inline_arm(wrist=2.09, forearm_roll=1.0)
    for hands in ([(0, 1), (0, -1), (180, 1)], [(90, 1), (-90, 1)]):
        first, *others = (measure(tmp_path / str(hand), arm, parallel_hand(*hand)) for hand in hands)
        assert first.reach[1] > 0.6 and abs(first.rest_joints[-1]) < 0.1
        for other in others:
            assert (*other.reach, other.payload) == pytest.approx((*first.reach, first.payload), abs=0.011)
            assert other.rest_joints == pytest.approx(first.rest_joints, abs=0.01)
            tools = [Kinematics(model).forward(first.rest_joints)[0] for model in (first, other)]
            assert tools[1] == pytest.approx(tools[0], abs=0.002)


def test_an_offset_wrist_rests_unflipped_with_the_elbow_up(tmp_path):
    model = measure(tmp_path, offset_wrist_arm(), parallel_hand())
    poses = model.tree.base_from_links(dict(zip(Kinematics(model).names, model.rest_joints, strict=True)))
    radius = {name: np.hypot(*pose[:2, 3]) for name, pose in poses.items()}
    assert radius["wrist_1"] < radius["flange"] - 0.08 and poses["lower"][2, 3] > 0.5
    assert model.reach[1] > 0.8


def test_a_rest_posture_of_the_users_is_kept_unless_it_is_in_degrees(tmp_path):
    rest = [0.0, 0.2, 1.6, 0.0, 1.3, 0.3]
    model = measure(tmp_path, inline_arm(2.09), parallel_hand(), f"rest = {rest}")
    assert list(model.rest_joints) == rest and model.reach[1] > 0.6
    with pytest.raises(InputError, match=r"`rest` puts shoulder at 11\.4.*radians"):
        measure(tmp_path, inline_arm(), parallel_hand(), f"rest = {np.degrees(rest).tolist()}")


def test_three_fingers_are_measured_where_they_meet_or_refused_if_they_move_apart(tmp_path):
    gripper = measure(tmp_path, inline_arm(), three_finger_hand('<mimic joint="one"/>')).gripper
    assert sorted(map(len, gripper.fingers)) == [1, 2]
    assert (gripper.positions[0], gripper.max_opening) == pytest.approx((0.41, 0.07), abs=0.02)
    with pytest.raises(InputError, match=r'does not follow one.*<mimic joint="one"/>'):
        measure(tmp_path, inline_arm(), three_finger_hand(""))
