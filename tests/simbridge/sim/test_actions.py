import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import simbridge
from reconstruct.core.transforms import make_pose
from simbridge.core.poses import compute_pose_delta
from simbridge.robots.control_modes import ACTION_SPACES
from tests.simbridge.episodes import STAY_OPEN, expert_episode, repeat


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "rate"),
    [("tool_delta", 4), ("tool_pose", 10), ("joint_position", 30), ("joint_velocity", 47.5)],
)
def test_the_expert_lifts_in_every_space_and_at_any_rate_in_about_the_same_time(
    table_scene, open_env, space, rate
):
    steps = expert_episode(open_env(table_scene, "lift", "box", action_space=space, control_rate=rate), 1000)
    assert steps[-1][4]["is_success"]
    assert 1.5 < len(steps) / rate < 4


@pytest.mark.slow
@pytest.mark.parametrize("rate", [5, 15, 100])
def test_a_delta_asks_for_the_same_speed_and_the_horizon_lasts_as_long_at_any_rate(
    bare_scene, open_env, rate
):
    env = open_env(bare_scene, "reach", control_rate=rate, horizon=4)
    first = env.reset(seed=0)[0]["tool_pose"]
    assert repeat(env, STAY_OPEN + 0.2 * np.eye(7)[2], rate)[0]["tool_pose"][2] - first[2] == pytest.approx(
        0.09, abs=0.003
    )
    assert not repeat(env, STAY_OPEN, 3 * rate - 1)[3] and env.step(STAY_OPEN)[3]


@pytest.mark.slow
def test_poses_positions_and_velocities_are_in_metres_and_radians(bare_scene, open_env):
    def moved(space, key, action_from, steps):
        env = open_env(bare_scene, "reach", action_space=space)
        first = env.reset(seed=0)[0][key]
        return repeat(env, np.append(action_from(first), -1), steps)[0][key] - first

    shift, bend = np.array([0.1, -0.05, 0.02, 0, 0, 0, 0]), np.linspace(-0.3, 0.3, 7)
    assert moved("tool_pose", "tool_pose", lambda pose: pose + shift, 8) == pytest.approx(shift, abs=1e-3)
    assert moved("joint_position", "joint_positions", lambda now: now + bend, 8) == pytest.approx(
        bend, abs=1e-3
    )
    assert moved("joint_velocity", "joint_positions", lambda _: bend, 15) == pytest.approx(bend, abs=5e-3)


def test_a_chunk_does_what_its_actions_do_in_turn_and_stops_with_the_episode(bare_scene, open_env):
    env = open_env(bare_scene, "reach", horizon=4)
    chunk = np.random.default_rng(0).uniform(-0.5, 0.5, (5, 7))
    env.reset(seed=0)
    steps = [env.step(action) for action in chunk]
    env.reset(seed=0)
    observation, reward, *_ = env.step(chunk)
    assert np.array_equal(observation["tool_pose"], steps[-1][0]["tool_pose"])
    assert reward == pytest.approx(sum(step[1] for step in steps))
    assert env.step(np.tile(STAY_OPEN, (500, 1)))[3] and env.snapshot().step == 60


@pytest.mark.slow
def test_policies_with_different_spaces_and_rates_meet_in_one_evaluation(bare_scene):
    def still(space, rate):
        def policy(seen):
            held = {"tool_pose": seen["tool_pose"], "joint_position": seen["joint_positions"]}
            return np.append(held.get(space, np.zeros(6 + space.startswith("joint"))), -1)

        policy.action_space, policy.control_rate = space, rate
        return policy

    policies = {space: still(space, rate) for rate, space in enumerate(ACTION_SPACES, start=2)}
    rows = simbridge.evaluate(bare_scene, "reach", policies, episodes=1, horizon=4).episode_rows()
    assert [row["steps"] for row in rows] == [8, 12, 16, 20]
    assert max(row["progress"] for row in rows) < 0.02


@pytest.mark.parametrize("angle", [0, 1e-9, 0.3, 2.8, np.pi - 1e-6])
def test_the_difference_of_two_poses_is_scipys_rotation_vector(angle):
    turn = angle * np.array([0.6, 0.0, -0.8])
    assert compute_pose_delta(np.eye(4), make_pose(Rotation.from_rotvec(turn).as_matrix()))[
        3:
    ] == pytest.approx(turn, abs=1e-12)
