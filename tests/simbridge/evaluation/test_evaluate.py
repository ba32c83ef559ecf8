import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

from cuda_kernels.batch_renderer import BatchRenderer
from simbridge import InputError, evaluate
from simbridge.policies.runner import PolicyRunner
from simbridge.rendering.fixed_camera import PREVIEW_SIDE_PX
from simbridge.rollout.episode import Trial
from simbridge.rollout.failures import PHYSICAL_FAILURES
from simbridge.rollout.rollout import run_rollout
from tests.simbridge.evaluation import sample_policies


class StartRecorder:
    """Keeps what it sees first in each episode."""

    observations = ("state",)

    def __init__(self):
        self.starts = []

    def __call__(self, observation):
        self.starts.append(observation["state"].tobytes() + observation["joint_positions"].tobytes())
        return np.zeros((60, 7))


def test_every_policy_gets_the_same_initial_states_and_another_seed_gives_others(bare_scene):
    first, second, reseeded = StartRecorder(), StartRecorder(), StartRecorder()
    evaluate(bare_scene, "reach", {"first": first, "second": second}, episodes=2, seed=1000, horizon=4)
    evaluate(bare_scene, "reach", reseeded, episodes=2, seed=1001, horizon=4)
    assert first.starts == second.starts
    assert len({*first.starts, *reseeded.starts}) == 4


@pytest.mark.slow
def test_workers_give_the_same_episodes_as_one_process(table_scene):
    alone, shared = (
        evaluate(
            table_scene, "lift", ["expert", "random"], 2, target="cup", seed=1000, workers=workers, horizon=8
        )
        for workers in (1, 2)
    )
    assert [row["success"] for row in alone.episode_rows()] == [1, 0, 1, 0]
    assert shared.episode_rows() == alone.episode_rows()
    for one, other in zip(alone.episodes, shared.episodes, strict=True):
        assert np.array_equal(one.actions, other.actions)


@pytest.mark.slow
def test_camera_policies_with_memory_act_alike_with_any_number_of_workers(table_scene, bare_scene):
    policies = [sample_policies.pixel_hash_policy, sample_policies.PointCloudPolicy]
    alone, shared = (
        evaluate([table_scene, bare_scene], "reach", policies, 2, seed=1000, workers=workers, horizon=2)
        for workers in (1, 3)
    )
    assert shared.episode_rows() == alone.episode_rows()
    actions = [episode.actions.tobytes() for episode in alone.episodes]
    assert [episode.actions.tobytes() for episode in shared.episodes] == actions
    assert len(set(actions)) == 8
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_an_episode_is_the_one_that_the_environment_gives_for_its_seed(table_scene, open_env):
    results = evaluate(
        table_scene, "lift", sample_policies.pixel_hash_policy, 1, target="cup", seed=1000, horizon=8
    )
    (episode,) = pickle.loads(pickle.dumps(results)).episodes
    env = open_env(table_scene, "lift", "cup")
    env.reset(seed=episode.trial.seed)
    sample_policies.pixel_hash_policy.reset(episode.trial.seed, "")
    for chunk in episode.actions.reshape(-1, 20, 7):
        assert np.array_equal(
            sample_policies.pixel_hash_policy(env.observe(sample_policies.pixel_hash_policy.observations)),
            chunk,
        )
        info = [env.step(action) for action in chunk][-1][4]
    assert info["progress"] == episode.progress


def test_cameras_are_rendered_only_when_a_policy_looks(bare_scene, monkeypatch):
    static_layers, draw = [], BatchRenderer.render

    def record(renderer, views, layer, *others):
        if views.width > 5 * PREVIEW_SIDE_PX:  # Placing the fixed camera renders small previews.
            static_layers.append(layer)
        return draw(renderer, views, layer, *others)

    monkeypatch.setattr(BatchRenderer, "render", record)
    evaluate(bare_scene, "reach", ["expert", sample_policies.pixel_hash_policy], episodes=1, horizon=4)
    fixed, wrist = static_layers[::2], static_layers[1::2]
    assert fixed[0] is not None and (fixed, wrist) == ([fixed[0]] * 3, [None] * 3)


def test_a_policy_that_cannot_be_sent_to_a_worker_is_refused(bare_scene):
    with pytest.raises(InputError, match=r"cannot be sent to a worker.*module:function"):
        evaluate(bare_scene, "reach", lambda observation: np.zeros(7), episodes=2, workers=2)


def test_several_scenes_are_pooled_and_told_apart(bare_scene, tmp_path):
    folders = [shutil.copytree(bare_scene.folder, tmp_path / day / "desk") for day in ("monday", "friday")]
    results = evaluate(folders, "reach", "expert", episodes=1)
    assert [row["scene"] for row in results.episode_rows()] == ["monday/desk", "friday/desk"]
    assert [(row["successes"], row["trials"]) for row in results.rows()] == [(2, 2)]
    with pytest.raises(InputError, match="given twice"):
        evaluate([bare_scene, bare_scene.folder], "reach", "expert")


@pytest.mark.parametrize("option", [{"episodes": 0}, {"episodes": 2.5}, {"seed": -1}, {"workers": 0}])
def test_counts_must_be_whole_and_in_range(bare_scene, option):
    with pytest.raises(InputError, match=f"{next(iter(option))} is .*whole number"):
        evaluate(bare_scene, "reach", "expert", **option)


@pytest.mark.slow
def test_each_task_has_its_own_leaderboard_and_all_share_one(table_scene):
    results = evaluate(
        table_scene, ["reach", "lift"], ["random", "expert"], 1, target="can", seed=1000, horizon=8
    )
    assert [(row["task"], row["policy"], row["successes"]) for row in results.rows()] == [
        ("reach", "expert", 1),
        ("reach", "random", 0),
        ("lift", "expert", 1),
        ("lift", "random", 0),
    ]
    assert [(row["task"], row["leader_only"]) for row in results.comparison_rows()][-1] == ("all tasks", 2)
    with pytest.raises(InputError, match="'lift' is given twice"):
        evaluate(table_scene, ["lift", "lift"], "expert")


@pytest.mark.slow
def test_a_slow_policy_has_time_by_default_and_a_short_horizon_is_named(bare_scene):
    def slow(observation):
        return sample_policies.approach(observation, speed=0.04)

    slow.observations = ("state",)
    (episode,) = evaluate(bare_scene, "reach", slow, 1).episodes
    assert episode.success and len(episode.actions) > episode.control.count_steps(4)
    hurried = evaluate(bare_scene, "reach", {"slow": slow, "idle": lambda _: np.zeros((30, 7))}, 2, horizon=2)
    assert [(row["steps"], row["still_progressing"]) for row in hurried.episode_rows()] == [
        (30, 1),
        (30, 0),
    ] * 2
    assert "slow on reach was still making progress when 2 of 2 episodes timed out at 2 s" in str(hurried)
    assert str(hurried).count("--horizon") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "act", "cause"),
    [
        ("joint_position", lambda seen: [*np.degrees(seen["joint_positions"]), 0], "look like degrees"),
        ("tool_pose", lambda seen: [*1000 * seen["tool_pose"][:3], *seen["tool_pose"][3:], 0], "millimeters"),
        ("tool_delta", lambda seen: [0] * 6 + [100], "gripper is 100"),
        ("tool_delta", lambda seen: [0, 0, 1.2, 0, 0, 0, 1.1], ""),
    ],
)
def test_actions_far_outside_their_bounds_are_named_as_the_cause(bare_scene, space, act, cause):
    act.action_space = space
    results = evaluate(bare_scene, "reach", act, 1, horizon=1)
    (row,) = results.episode_rows()
    assert (row["failure"] == "out_of_bounds") == ("outside their bounds" in str(results)) == bool(cause)
    assert cause in row["reason"] and cause in str(results)


@pytest.mark.slow
def test_a_scene_that_is_replaced_meanwhile_changes_no_episode(scenes, tmp_path):
    things = scenes.tabletop()
    folder = scenes.write_scene(tmp_path / "desk", {"can": things["can"]})
    other = scenes.write_scene(tmp_path / "other", {"box": things["box"]})
    options = {"episodes": 2, "horizon": 1}
    expected = evaluate(folder, ["reach", "lift"], "expert", **options).episode_rows()

    def editing(observation):
        if other.exists():
            shutil.rmtree(folder)
            other.rename(folder)
        return np.zeros((15, 7))

    editing.observations = ("depth_fixed",)
    results = evaluate(folder, ["reach", "lift"], [editing, "expert"], **options)
    assert not results.errors()
    assert [row for row in results.episode_rows() if row["policy"] == "expert"] == expected
    with pytest.raises(InputError, match=f"No object in {folder} suits"):
        evaluate(folder, "stack", "expert")


def iterate_failing_actions(env, how):
    """The expert's actions, until it goes wrong."""
    expert, height, risen = env.expert(), env.context.target.pose()[2, 3], False
    while True:
        action = np.array(expert(env.observe([*env.observations, "state"])))
        risen |= env.context.target.pose()[2, 3] > height + 0.02
        if how == "never_reached":
            action[:] = 0
        elif how == "missed_grasp":
            action[-1] = -1
        elif how == "collided":
            action[:] = (-0.3, 0, -1, 0, 0, 0, 1)
        elif risen:
            action[:] = (0, 0, 0, 0, 0, 0, -1 if how == "dropped" else 1)
        yield action


@pytest.mark.slow
@pytest.mark.parametrize("how", PHYSICAL_FAILURES)
def test_an_episode_says_how_it_failed(scene_of, scenes, open_env, how):
    env = open_env(scene_of({"can": scenes.tabletop()["can"]}), "lift", "can", horizon=8)
    actions = []

    def policy(observation):
        if not actions:
            actions.append(iterate_failing_actions(env, how))
        return next(actions[0])

    episode = run_rollout(Trial("", "lift", how, 0, 1000), PolicyRunner(how, policy), env)
    assert (episode.success, episode.failure) == (False, how)
