import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

from cuda_kernels.stage import Stage
from simbridge import InputError, correlate, evaluate
from simbridge.evaluation.episodes import Episode, Trial
from simbridge.evaluation.results import Results
from simbridge.evaluation.settings import Setting
from tests.simbridge.evaluation import watchers


class Onlooker:
    """Keeps what it sees first in each episode."""

    observations = ("state",)

    def __init__(self):
        self.starts = []

    def __call__(self, observation):
        self.starts.append(observation["state"].tobytes() + observation["joint_positions"].tobytes())
        return np.zeros((60, 7))


def results_of(outcomes):
    """From each policy's successes, trials and progress."""
    episodes = [
        Episode(Trial("room", policy, number, number), number < successes, progress, np.zeros((1, 7)))
        for policy, (successes, trials, progress) in outcomes.items()
        for number in range(trials)
    ]
    return Results({"room": Setting(None, "cpu", "lift", 1, "mug")}, episodes)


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


@pytest.mark.parametrize(
    ("policy", "kind", "message"),
    [
        (watchers.faulty, ZeroDivisionError, r"Policy 'faulty', episode \d"),
        (watchers.awkward, RuntimeError, r"AwkwardError: this and that\sPolicy 'awkward'"),
        (watchers.crashing, RuntimeError, "exited with status 3"),
    ],
)
def test_a_policy_that_fails_in_a_worker_ends_the_evaluation(bare_scene, policy, kind, message):
    with pytest.raises(kind, match=message):
        evaluate(bare_scene, "reach", policy, episodes=2, workers=2)
    assert not multiprocessing.active_children()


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


def test_a_policys_own_error_is_raised_with_its_episode(bare_scene):
    with pytest.raises(ZeroDivisionError, match=r"Policy 'faulty', episode 0 \(seed \d+\) in bare"):
        evaluate(bare_scene, "reach", {"faulty": lambda observation: 1 / 0})


@pytest.mark.parametrize("option", [{"episodes": 0}, {"episodes": 2.5}, {"seed": -1}, {"workers": 0}])
def test_counts_must_be_whole_and_in_range(bare_scene, option):
    with pytest.raises(InputError, match=f"{next(iter(option))} is .*whole number"):
        evaluate(bare_scene, "reach", "expert", **option)


def test_intervals_are_wilsons():
    rows = results_of({"all": (50, 50, 1), "most": (40, 50, 1), "none": (0, 50, 0)}).rows()
    z, n = 1.959964, 50
    for row, p in zip(rows, (1, 0.8, 0), strict=True):
        middle, half = p + z**2 / (2 * n), z * np.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
        expected = np.array([middle - half, middle + half]) / (1 + z**2 / n)
        assert (row["ci_low"], row["ci_high"]) == pytest.approx(expected, abs=1e-4)


def test_equal_success_shares_a_rank_and_progress_orders_it():
    results = results_of({"idle": (0, 4, 0.0), "slow": (2, 4, 0.5), "near": (2, 4, 0.9), "best": (4, 4, 1.0)})
    ranks = [(row["policy"], row["rank"]) for row in results.rows()]
    assert ranks == [("best", 1), ("near", 2), ("slow", 2), ("idle", 4)]
    title, _, _, near, *_ = str(results).splitlines()
    assert title == "lift: mug in room"
    assert near.split() == ["2", "near", "2/4", "50%", "15%", "to", "85%", "0.90"]


def test_results_can_be_correlated_as_they_are():
    sim = results_of({"a": (1, 4, 0), "b": (2, 4, 0), "c": (4, 4, 0)})
    real = [
        {"policy": name, "task": "lift", "success_rate": p}
        for name, p in zip("abc", (0.1, 0.2, 0.4), strict=True)
    ]
    assert correlate(sim=sim, real=real).to_dict()["tasks"]["lift"]["pearson"] == pytest.approx(1)
