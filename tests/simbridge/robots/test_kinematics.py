from contextlib import closing

import numpy as np
import pytest

from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.physics.bullet import Client
from reconstruct.scene.manifest import Robot
from simbridge.core.poses import compute_pose_delta, make_downward_pose
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import PANDA
from simbridge.sim.robot import SimulatedRobot

KINEMATICS = Kinematics(PANDA)
POSTURES = np.random.default_rng(0).uniform(KINEMATICS.low, KINEMATICS.high, (5, 7))


def test_forward_kinematics_agree_with_pybullet():
    with closing(Client.connect()) as client:
        arm = SimulatedRobot(client, "panda", Robot(model="panda", scene_from_base=np.eye(4)), PANDA)
        arm.mount(make_pose(rotation_about_z(1.0), (0.3, -0.2, 0.1)))
        for angles in POSTURES:
            arm.teleport(angles, 0.04)
            simulated = arm.scene_from_links()[list(arm.links).index(PANDA.tool_link)]
            assert arm.scene_from_tool() == pytest.approx(simulated, abs=1e-5)


def test_the_jacobian_matches_finite_differences():
    for angles in POSTURES:
        tool, jacobian = KINEMATICS.forward(angles)
        columns = [
            compute_pose_delta(tool, KINEMATICS.forward(angles + step)[0]) for step in 1e-6 * np.eye(7)
        ]
        assert jacobian == pytest.approx(np.transpose(columns) / 1e-6, abs=1e-4)


@pytest.mark.parametrize("distance", PANDA.reach)
def test_the_tool_points_down_at_both_ends_of_the_stated_reach(distance):
    wanted = make_downward_pose((distance, 0, 0.05), 0.5)
    angles, arrived = KINEMATICS.inverse(wanted, KINEMATICS.rest)
    assert arrived
    assert KINEMATICS.forward(angles)[0] == pytest.approx(wanted, abs=1e-3)


def test_a_pose_out_of_reach_is_reported_and_keeps_the_joint_limits():
    angles, arrived = KINEMATICS.inverse(make_downward_pose((1.5, 0, 0), 0), KINEMATICS.rest)
    assert not arrived
    assert (angles >= KINEMATICS.low).all() and (angles <= KINEMATICS.high).all()
