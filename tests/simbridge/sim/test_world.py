from contextlib import closing

import numpy as np
import pytest

from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.scene.manifest import Robot
from simbridge import InputError
from simbridge.robots.control_modes import ACTION_SPACES, ControlMode, join_groups, split_groups
from simbridge.sim.world import World

PAIR = {
    "left": Robot(model="panda", scene_from_base=make_pose(None, (-0.8, 0, 0))),
    "right": Robot(model="panda", scene_from_base=make_pose(rotation_about_z(np.pi), (0.8, 0, 0))),
}


@pytest.fixture(scope="module")
def pair(bare_scene):
    with closing(World(bare_scene.folder, bare_scene.manifest, PAIR)) as world:
        yield world


def test_objects_fall_in_a_world_without_a_robot(table_scene):
    with closing(World(table_scene.folder, table_scene.manifest)) as world:
        assert world.robots == {}
        stored = world.scene_from_object(0)
        world.place_object(0, make_pose(None, (0, 0, 0.02)) @ stored)
        world.start_motors()
        for _ in range(8):
            world.act(np.zeros(0))
        assert world.scene_from_object(0) == pytest.approx(stored, abs=5e-3)
        with pytest.raises(InputError, match=r"needs one robot.* has 0"):
            world.move_base(np.eye(4))


def test_two_robots_each_follow_their_own_part_of_an_action(pair):
    pair.control = ControlMode()
    pair.rebuild()
    pair.start_motors()
    left, right = pair.robots["left"], pair.robots["right"]
    before = [robot.base_from_tool()[:3, 3] for robot in (left, right)]
    for _ in range(8):
        pair.act(np.array([0, 0, 0.3, 0, 0, 0, 1, 0, 0.3, 0, 0, 0, 0, -1]))
    assert left.base_from_tool()[:3, 3] - before[0] == pytest.approx((0, 0, 0.07), abs=0.01)
    assert right.base_from_tool()[:3, 3] - before[1] == pytest.approx((0, 0.07, 0), abs=0.01)
    assert (left.opening(), right.opening()) == pytest.approx((0, 0.08), abs=1e-3)
    assert np.abs(left.groups["arm"].get_velocities()).max() > 0.05
    with pytest.raises(InputError, match=r"has 7 values.* take 14"):
        pair.act(np.zeros(7))


@pytest.mark.parametrize("space", ACTION_SPACES)
def test_an_action_has_one_term_for_each_joint_group(pair, space):
    robot = pair.robots["left"]
    actions = robot.get_actions(ControlMode(space))
    assert [term.group for term in actions.terms] == list(robot.groups) == ["arm", "gripper"]
    for term in actions.terms:
        assert actions.names[term.slice] == term.names
        assert np.array_equal(split_groups(actions.low)[term.group], term.low)
    assert np.array_equal(join_groups({term.group: term.high for term in actions.terms}), actions.high)
