"""Each shortcut really brings about the task's end state, and only the way there tells it from a success."""

import numpy as np
import pytest

import simbridge
from reconstruct.core.transforms import make_pose
from simbridge.policies import ScriptedExpert
from simbridge.sim.actions import compute_delta_scale
from simbridge.tasks.handling import read_bottom_center
from simbridge.tasks.picking import is_gripped, measure_lift_height
from tests.simbridge.episodes import STAY_CLOSED, STAY_OPEN, repeat
from tests.simbridge.scenes import Thing, block, vessel, write_scene

pytestmark = pytest.mark.slow

OPEN, CLOSED = -1.0, 1.0
SIDE = 0.04
UP = np.array([0, 0, 1.0])


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    things = {
        "cube": Thing(block(SIDE, SIDE, SIDE), (0.05, -0.08)),
        "bowl": Thing(vessel(0.05, 0.075, 0.05), (-0.1, 0.2)),
    }
    return simbridge.load_scene(write_scene(tmp_path_factory.mktemp("scenes") / "cube", things), "cpu")


class Hand:
    """Moves the tool along straight lines in the scene frame, and notes whether the task ever succeeded."""

    def __init__(self, env, seed=1000):
        env.reset(seed=seed)
        self.env, self.succeeded, self.progress = env, False, 0.0
        self.goal, self.first = env.start.goal, read_bottom_center(env.context.target)
        self.way = (self.goal - self.first) * (1, 1, 0)
        self.ahead = self.way / np.linalg.norm(self.way)
        # The cube is squared up with the fingers, which then close across the way to the goal.
        rotation = np.column_stack([self.ahead, np.cross(UP, self.ahead), UP])
        env.world.place_object(0, make_pose(rotation, self.first))
        tool = env.world.robot.scene_from_tool()[:3, :3]
        turn = np.arctan(np.cross(tool[:, 0], self.ahead)[2] / (tool[:, 0] @ self.ahead))
        steps = int(abs(turn) / compute_delta_scale(env.world.control.rate)[5]) + 1
        for _ in range(steps):
            self.step([0, 0, 0, 0, 0, turn / steps / compute_delta_scale(env.world.control.rate)[5], OPEN])

    @property
    def position(self):
        return self.env.world.robot.scene_from_tool()[:3, 3]

    def step(self, action):
        info = self.env.step(action)[4]
        self.succeeded, self.progress = self.succeeded or info["is_success"], info["progress"]

    def move(self, position, grip, speed=0.25):
        world = self.env.world
        steps = world.control.count_steps(np.linalg.norm(position - self.position) / speed)
        for left in range(steps, 0, -1):
            delta = world.robot.base_from_scene[:3, :3] @ (position - self.position) / left
            self.step([*delta / compute_delta_scale(world.control.rate)[:3], 0, 0, 0, grip])

    def shift(self, offset, grip, speed=0.25):
        self.move(self.position + offset, grip, speed)

    def wait(self, grip, seconds=1.0):
        for _ in range(self.env.world.control.count_steps(seconds)):
            self.step([0, 0, 0, 0, 0, 0, grip])

    def grasp(self):
        foot = read_bottom_center(self.env.context.target)
        self.move(foot + 0.1 * UP, OPEN)
        self.move(foot + 0.02 * UP, OPEN)
        self.wait(CLOSED, 0.6)

    def carry(self, offset, height=0.03, drop=0.0):
        self.grasp()
        self.shift(height * UP, CLOSED)
        self.shift(offset, CLOSED)
        self.shift((drop - height) * UP, CLOSED)
        self.wait(OPEN, 0.6)
        self.shift(0.08 * UP, OPEN)

    def get_behind(self, gap=0.01):
        """Come down behind the cube, with the fingers a little apart. Return the tool's offset at contact."""
        foot, offset = (
            read_bottom_center(self.env.context.target),
            0.015 * UP - (SIDE / 2 + 0.01) * self.ahead,
        )
        self.move(foot + offset - gap * self.ahead + 0.08 * UP, 0.6)
        self.move(foot + offset - gap * self.ahead, 0.6)
        return offset

    def shove(self, speed=0.1, beyond=0.0):
        self.move(self.goal + self.get_behind() + beyond * self.ahead, 0.6, speed)
        self.shift(0.05 * UP - 0.02 * self.ahead, 0.6)

    def verdict(self):
        """Return "success", or why the end state does not count. Empty if that state was not reached."""
        self.wait(OPEN)
        return "success" if self.succeeded else self.env.episode.find_shortcut()


def shove(hand):
    hand.shove()


def drag(hand):
    hand.carry(hand.way, height=0.0)


def lift_and_then_shove(hand):
    hand.carry(0 * hand.way)
    hand.shove()


def shove_and_then_lift(hand):
    hand.shove(beyond=-0.02)
    hand.carry(0.02 * hand.ahead)


def drop_from_a_height(hand):
    hand.carry(hand.way, height=0.12, drop=0.12)


def throw(hand):
    hand.grasp()
    hand.shift(0.04 * UP, CLOSED)
    hand.shift(hand.way - 0.07 * hand.ahead, CLOSED, speed=0.45)
    hand.shift(0.03 * hand.ahead, OPEN, speed=0.45)


def carry(hand):
    hand.carry(hand.way)


def carry_low_and_let_fall(hand):
    hand.carry(hand.way + 0.015 * hand.ahead, height=0.025, drop=0.025)


def carry_in_two_stages(hand):
    hand.carry(0.45 * hand.way)
    hand.carry(0.55 * hand.way)


def fall_short_and_nudge(hand):
    hand.carry(hand.way - 0.06 * hand.ahead)
    hand.shove(beyond=-0.02)


def bat(hand):
    hand.env.world.client.set_dynamics(hand.env.context.target.body, friction=0.09)
    hand.get_behind(gap=0.03)
    hand.shift(0.045 * hand.ahead, 0.6, speed=0.45)
    hand.wait(0.6)


def push_briskly(hand):
    hand.shove(speed=0.3)


def push_through_the_spot(hand):
    hand.shove(speed=0.06, beyond=0.05)


@pytest.mark.parametrize(
    ("task", "behavior", "verdict"),
    [
        ("pick_place", shove, "the target was never picked up"),
        ("pick_place", drag, "the target was never picked up"),
        ("pick_place", lift_and_then_shove, "the target was pushed or dragged for much of the way"),
        ("pick_place", shove_and_then_lift, "the target was pushed or dragged for much of the way"),
        ("pick_place", drop_from_a_height, "the target was dropped from a height"),
        ("pick_place", throw, "the target was thrown"),
        ("pick_place", carry_low_and_let_fall, "success"),
        ("pick_place", carry_in_two_stages, "success"),
        ("pick_place", fall_short_and_nudge, "success"),
        ("push", carry, "the target was picked up"),
        ("push", drag, "the target was dragged in the gripper"),
        ("push", bat, "the target was batted"),
        ("push", push_through_the_spot, ""),
        ("push", push_briskly, "success"),
    ],
)
def test_the_way_to_the_end_state_decides(scene, open_env, task, behavior, verdict):
    hand = Hand(open_env(scene, task, "cube"))
    behavior(hand)
    assert hand.verdict() == verdict
    assert verdict in ("success", "") or hand.progress <= 0.5


def test_a_drop_between_two_control_steps_is_seen(scene, open_env):
    hand = Hand(open_env(scene, "pick_place", "cube", control_rate=2))
    hand.carry(hand.way, height=0.1, drop=0.1)
    assert hand.verdict() == "the target was dropped from a height"
    hand = Hand(hand.env)
    carry(hand)
    assert hand.verdict() == "success"


@pytest.mark.parametrize(
    ("drop", "verdict"), [(0.08, "success"), (0.16, "the target was dropped from a height")]
)
def test_a_container_takes_what_is_let_go_just_above_its_rim(scene, open_env, drop, verdict):
    hand = Hand(open_env(scene, "pick_place", "cube", destination="bowl"))
    hand.carry(hand.way, height=drop, drop=drop)
    assert hand.verdict() == verdict


def test_a_gripped_object_that_stands_on_something_is_not_lifted(scene, open_env):
    env = open_env(scene, "lift", "cube")
    env.reset(seed=1000)
    tool = env.world.robot.scene_from_tool()
    client, half = env.world.client, 0.01
    env.world.place_object(0, make_pose(tool[:3, :3] @ np.diag([1, -1, -1]), tool[:3, 3] - 0.03 * UP))
    client.add_body(
        0, client.create_box(np.full(3, half)), pose=make_pose(None, tool[:3, 3] - (0.03 + half) * UP)
    )
    info = repeat(env, STAY_CLOSED, 20)[4]
    assert (
        is_gripped(env.world, env.context.target)
        and measure_lift_height(env.context.target, env.start) > 0.05
    )
    assert not info["is_success"] and env.episode.find_shortcut() == "the target rests on something else"
    assert repeat(env, STAY_CLOSED + 0.1 * np.eye(7)[2], 12)[4]["is_success"]


def test_a_tool_that_only_passes_the_ball_has_not_reached_it_at_a_low_rate(bare_scene, open_env):
    env = open_env(bare_scene, "reach", control_rate=2, observations=["state"])
    observation, expert = env.reset(seed=1000)[0], env.expert()
    while not env.episode.success():
        observation, *_, info = env.step(expert(observation))
    assert not info["is_success"] and env.step(STAY_OPEN)[4]["is_success"]


@pytest.mark.parametrize("task", ["push", "lift", "pick_place"])
def test_a_sloppy_but_honest_policy_succeeds(scene, task):
    sloppy = ScriptedExpert(aim_error=0.003, action_noise=0.05)
    assert simbridge.evaluate(scene, task, sloppy, 2, target="cube").rows()[0]["successes"] == 2
