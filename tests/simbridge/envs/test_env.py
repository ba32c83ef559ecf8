import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.spatial.transform import Rotation
from stable_baselines3.common.env_checker import check_env as check_baselines_env

from simbridge import InputError, make_vector_env
from simbridge.tasks.catalog import TASKS
from tests.simbridge.episodes import STAY_CLOSED, STAY_OPEN, expert_episode, repeat

EVERYTHING = ["state", "points", "rgb_fixed", "rgb_wrist", "depth_fixed", "depth_wrist"]


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:.*(unconventional shape|observation .* is an image)",
    "error::UserWarning:gymnasium.utils.passive_env_checker",
)
@pytest.mark.parametrize("task", TASKS)
def test_each_task_is_registered_and_passes_both_checkers(table_scene, task):
    options = {"observations": EVERYTHING, "randomize": True, "image_size": 48} if task == "push" else {}
    name = f"simbridge/{task.title().replace('_', '')}-v{TASKS[task].version}"
    with gymnasium.make(name, scene=table_scene, target="box", render_mode="rgb_array", **options) as env:
        check_env(env.unwrapped, skip_render_check=task != "reach", skip_close_check=True)
        check_baselines_env(env.unwrapped)
        assert env.unwrapped.task.name == task


def test_the_registered_vector_environment_takes_chunks(bare_scene):
    envs = gymnasium.make_vec("simbridge/Reach-v1", num_envs=2, scene=bare_scene, workers=0)
    first = envs.reset(seed=0)[0]["tool_pose"]
    last = envs.step(np.tile(STAY_OPEN + np.eye(7)[2], (2, 3, 1)))[0]["tool_pose"]
    envs.close()
    assert last[:, 2] - first[:, 2] == pytest.approx([0.09] * 2, abs=0.003)


def test_an_observation_holds_the_robots_state_and_what_was_asked_for(table_scene, open_env):
    env = open_env(str(table_scene.folder), "lift", "can", observations=["depth_wrist"])
    observation, info = env.reset(seed=0)
    shapes = {name: value.shape for name, value in observation.items()}
    assert shapes == {"joint_positions": (7,), "gripper": (1,), "tool_pose": (7,), "depth_wrist": (224, 224)}
    assert info == {"is_success": False, "progress": 0.0, "instruction": "pick up can"}
    assert env.render() is None


@pytest.mark.slow
def test_a_seed_repeats_bit_for_bit_whatever_came_before(table_scene, open_env):
    def record(env, seed):
        states = [observation["state"] for observation, *_ in expert_episode(env, seed)]
        return np.array(states).tobytes(), env.observe(["rgb_wrist"])["rgb_wrist"].tobytes()

    used, fresh = (open_env(table_scene, "lift", "cup", observations=["state"]) for _ in range(2))
    other = record(used, seed=1001)
    assert record(used, seed=1000) == record(fresh, seed=1000) != other


@pytest.mark.slow
@pytest.mark.parametrize("axis", range(6))
def test_each_action_value_moves_the_tool_along_its_axis_of_the_base(bare_scene, open_env, axis):
    env = open_env(bare_scene, "reach")
    before = env.reset(seed=0)[0]["tool_pose"]
    after = repeat(env, STAY_OPEN + 0.5 * np.eye(7)[axis], 4)[0]["tool_pose"]
    turn = (Rotation.from_quat(after[3:]) * Rotation.from_quat(before[3:]).inv()).as_rotvec()
    moved = np.concatenate([(after[:3] - before[:3]) / 0.03, turn / 0.15])
    assert moved == pytest.approx(2 * np.eye(6)[axis], abs=0.05)


def test_the_gripper_closes_at_plus_one_and_the_arm_holds_still(bare_scene, open_env):
    env = open_env(bare_scene, "reach")
    first = env.reset(seed=0)[0]
    last = repeat(env, STAY_CLOSED, 45)[0]
    assert (first["gripper"][0], last["gripper"][0]) == pytest.approx((0, 1), abs=0.01)
    assert last["tool_pose"] == pytest.approx(first["tool_pose"], abs=1e-3)


def test_actions_beyond_one_are_clipped(bare_scene, open_env):
    env, poses = open_env(bare_scene, "reach"), []
    for size in (1, 50):
        env.reset(seed=0)
        poses.append(env.step([size, 0, 0, 0, 0, -size, size])[0]["tool_pose"])
    assert np.array_equal(*poses)


@pytest.mark.slow
def test_the_table_stops_the_tool(table_scene, open_env):
    env = open_env(table_scene, "reach")
    env.reset(seed=0)
    assert repeat(env, [0, 0, -1, 0, 0, 0, 1], 30)[0]["tool_pose"][2] > -0.002


def test_rewards_add_up_to_progress_and_one_for_success(table_scene, open_env):
    steps = expert_episode(open_env(table_scene, "push", "box"), seed=1000)
    assert sum(reward for _, reward, *_ in steps) == pytest.approx(2)
    assert steps[-1][2:4] == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(("horizon", "steps"), [(None, 450), (4, 60)])
def test_an_idle_episode_is_truncated_at_the_horizon(bare_scene, open_env, horizon, steps):
    env = open_env(bare_scene, "reach", horizon=horizon)
    env.reset(seed=0)
    assert repeat(env, STAY_OPEN, steps - 1)[2:4] == (False, False)
    assert env.step(STAY_OPEN)[2:4] == (False, True)
    assert not env.timed_out_in_progress


@pytest.mark.slow
@pytest.mark.parametrize(("horizon", "succeeds"), [(None, True), (4, False)])
def test_a_slow_policy_has_time_by_default_and_is_told_from_a_stuck_one(
    bare_scene, open_env, horizon, succeeds
):
    env = open_env(bare_scene, "reach", horizon=horizon, observations=["state"])
    observation, expert, ended = env.reset(seed=0)[0], env.expert(), [False]
    while not any(ended):
        observation, _, *ended, info = env.step(expert(observation) * np.append(np.full(6, 0.05), 1))
    assert (info["is_success"], env.timed_out_in_progress) == (succeeds, not succeeds)


@pytest.mark.slow
def test_the_workers_of_a_vector_environment_have_its_horizon(bare_scene):
    with make_vector_env(bare_scene, "reach", num_envs=2, workers=1, horizon=0.2) as envs:
        envs.reset(seed=0)
        assert [envs.step(np.tile(STAY_OPEN, (2, 1)))[3].all() for _ in range(3)] == [False, False, True]


def test_an_id_of_version_1_keeps_its_short_horizon(bare_scene):
    with gymnasium.make("simbridge/Reach-v1", scene=bare_scene) as env:
        assert env.unwrapped.horizon == 4


def test_actions_in_degrees_are_named_once(bare_scene, open_env, caplog):
    env = open_env(bare_scene, "reach", action_space="joint_position")
    joints = env.reset(seed=0)[0]["joint_positions"]
    env.step(np.append(joints, -1))
    assert not caplog.records
    repeat(env, np.append(np.degrees(joints), -1), 3)
    assert len(caplog.records) == 1 and "degrees" in caplog.text


def test_environments_do_not_disturb_each_other(bare_scene, open_env):
    closed = open_env(bare_scene, "reach")
    closed.close()
    env = open_env(bare_scene, "reach")  # PyBullet gives it the id of the closed one.
    first = env.reset(seed=0)[0]["tool_pose"]
    closed.close()
    assert env.step(STAY_OPEN)[0]["tool_pose"] == pytest.approx(first, abs=1e-3)


def test_step_refuses_a_missing_reset_and_a_malformed_action(bare_scene, open_env):
    env = open_env(bare_scene, "reach")
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(STAY_OPEN)
    env.reset(seed=0)
    for action, message in [(np.zeros(6), r"shape \(6,\)"), (STAY_OPEN * np.nan, "NaN"), (None, "numbers")]:
        with pytest.raises(InputError, match=message):
            env.step(action)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "pour"}, "Unknown task 'pour'.*reach, push, lift, pick_place, stack"),
        ({"task": "reach", "action_space": "torque"}, "Unknown action space 'torque'.*joint_velocity"),
        ({"task": "reach", "control_rate": 0}, "control rate is 0"),
        ({"task": "reach", "horizon": 0}, "horizon is 0"),
        ({"task": "reach", "horizon": float("nan")}, "horizon is nan"),
        ({"task": "reach", "horizon": 1e9}, "up to 3,600"),
        ({"task": "reach", "image_size": 2.5}, "image_size is 2.5"),
        ({"task": "lift", "destination": "cup"}, "takes no destination"),
        ({"task": "lift", "target": "mug"}, "Unknown object 'mug'.*box, can, cup, slab"),
        ({"task": "reach", "observations": ["rgb"]}, "Unknown observation 'rgb'.*rgb_fixed"),
        ({"task": "reach", "render_mode": "human"}, "Unknown render mode 'human'.*rgb_array"),
    ],
)
def test_a_wrong_name_is_refused_with_the_right_ones(table_scene, open_env, options, message):
    with pytest.raises(InputError, match=message):
        open_env(table_scene, **options)


@pytest.mark.slow
def test_a_sleeping_object_is_pushed_as_far_as_one_that_is_awake(table_scene, open_env):
    env, ends = open_env(table_scene, "push", "box", observations=["state"]), []
    for asleep in (False, True):
        observation, _ = env.reset(seed=0)
        expert = env.expert()
        if asleep:
            env.world.put_objects_to_sleep(excluded=None)
        for _ in range(90):
            observation, *_, info = env.step(expert(observation))
        ends.append(env.world.scene_from_object(0)[:3, 3])
        assert info["is_success"]
    assert ends[1] == pytest.approx(ends[0], abs=0.01)
