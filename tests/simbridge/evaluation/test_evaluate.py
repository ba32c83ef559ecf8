import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

from cuda_kernels.stage import Stage
from simbridge import InputError, evaluate
from simbridge.evaluation.episodes import Trial, play
from simbridge.evaluation.failures import FAILURES
from simbridge.policies.driver import Driver
from tests.simbridge.evaluation import watchers


class Onlooker:
    """Keeps what it sees first in each episode."""

    observations = ("state",)

    def __init__(self):
        self.starts = []

    def __call__(self, observation):
        self.starts.append(observation["state"].tobytes() + observation["joint_positions"].tobytes())
        return np.zeros((60, 7))


def test_every_policy_meets_the_same_starts_and_another_seed_gives_others(bare_scene):
    first, second, reseeded = Onlooker(), Onlooker(), Onlooker()
    evaluate(bare_scene, "reach", {"first": first, "second": second}, episodes=2, seed=1000)
    evaluate(bare_scene, "reach", reseeded, episodes=2, seed=1001)
    assert first.starts == second.starts
    assert len({*first.starts, *reseeded.starts}) == 4


def test_workers_give_the_same_episodes_as_one_process(table_scene):
    alone, shared = (
        evaluate(table_scene, "lift", ["expert", "random"], 2, target="cup", seed=1000, workers=workers)
        for workers in (1, 2)
    )
    assert [row["success"] for row in alone.episode_rows()] == [1, 0, 1, 0]
    assert shared.episode_rows() == alone.episode_rows()
    for one, other in zip(alone.episodes, shared.episodes, strict=True):
        assert np.array_equal(one.actions, other.actions)


def test_camera_policies_with_memory_act_alike_with_any_number_of_workers(table_scene, bare_scene):
    policies = [watchers.remembering, watchers.Glancing]
    alone, shared = (
        evaluate([table_scene, bare_scene], "reach", policies, 2, seed=1000, workers=workers)
        for workers in (1, 3)
    )
    assert shared.episode_rows() == alone.episode_rows()
    actions = [episode.actions.tobytes() for episode in alone.episodes]
    assert [episode.actions.tobytes() for episode in shared.episodes] == actions
    assert len(set(actions)) == 8
    assert not multiprocessing.active_children()


def test_an_episode_is_the_one_that_the_environment_gives_for_its_seed(table_scene, open_env):
    results = evaluate(table_scene, "lift", watchers.remembering, 1, target="cup", seed=1000)
    (episode,) = pickle.loads(pickle.dumps(results)).episodes
    env = open_env(table_scene, "lift", "cup")
    env.reset(seed=episode.trial.seed)
    watchers.remembering.reset(episode.trial.seed, "")
    for chunk in episode.actions.reshape(-1, 20, 7):
        assert np.array_equal(watchers.remembering(env.observe(watchers.remembering.observations)), chunk)
        info = [env.step(action) for action in chunk][-1][4]
    assert info["progress"] == episode.progress


def test_cameras_are_drawn_only_when_a_policy_looks(bare_scene, monkeypatch):
    backdrops, draw = [], Stage.draw
    monkeypatch.setattr(Stage, "draw", lambda *given: backdrops.append(given[2]) or draw(*given))
    evaluate(bare_scene, "reach", ["expert", watchers.remembering], episodes=1)
    fixed, wrist = backdrops[::2], backdrops[1::2]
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


def test_each_task_has_its_own_leaderboard_and_all_share_one(table_scene):
    results = evaluate(table_scene, ["reach", "lift"], ["random", "expert"], 1, target="can", seed=1000)
    assert [(row["task"], row["policy"], row["successes"]) for row in results.rows()] == [
        ("reach", "expert", 1),
        ("reach", "random", 0),
        ("lift", "expert", 1),
        ("lift", "random", 0),
    ]
    assert [(row["task"], row["leader_only"]) for row in results.comparison_rows()][-1] == ("all tasks", 2)
    with pytest.raises(InputError, match="'lift' is given twice"):
        evaluate(table_scene, ["lift", "lift"], "expert")


def spoiled(env, how):
    """The expert's actions, until it goes wrong."""
    expert, height, risen = env.expert(), env.task.target.pose()[2, 3], False
    while True:
        action = np.array(expert(env.observe([*env.observations, "state"])))
        risen |= env.task.target.pose()[2, 3] > height + 0.02
        if how == "never_reached":
            action[:] = 0
        elif how == "missed_grasp":
            action[-1] = -1
        elif how == "collided":
            action[:] = (-0.3, 0, -1, 0, 0, 0, 1)
        elif risen:
            action[:] = (0, 0, 0, 0, 0, 0, -1 if how == "dropped" else 1)
        yield action


@pytest.mark.parametrize("how", FAILURES)
def test_an_episode_says_how_it_failed(scene_of, scenes, open_env, how):
    env = open_env(scene_of({"can": scenes.tabletop()["can"]}), "lift", "can")
    actions = []

    def policy(observation):
        if not actions:
            actions.append(spoiled(env, how))
        return next(actions[0])

    episode = play(Trial("", "lift", how, 0, 1000), Driver(how, policy), env)
    assert (episode.success, episode.failure) == (False, how)
