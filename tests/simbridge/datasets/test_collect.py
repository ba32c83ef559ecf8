import signal
import time

import numpy as np
import pytest

import simbridge
from simbridge.datasets.collecting import Collection, collect
from simbridge.datasets.reader import read_dataset
from tests.simbridge.cli.commands import refusal, run, start
from tests.simbridge.datasets.lerobot_itself import load_with_lerobot

SEEN = {
    "rgb_wrist": "observation.images.wrist",
    "depth_fixed": "observation.depth.fixed",
    "points": "observation.points",
}


def everything(folder):
    dataset = read_dataset(folder)
    episodes = list(dataset.episodes(list(dataset.features)))
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in dataset.features}


def test_lerobots_loader_gives_the_frames_that_the_stored_actions_lead_to(table_scene, open_env, tmp_path):
    options = ["--task", "lift", "--target", "box", "--episodes", "2", "--image-size", "48", "--randomize"]
    options += ["--action-space", "joint_position", "--control-rate", "10", "--lossless", "--workers", "1"]
    result = run(
        "collect", table_scene.folder, *options, *(f"--observation={n}" for n in SEEN), "-o", tmp_path / "d"
    )
    assert result.returncode == 0 and "episodes an hour" in result.stdout, result.stderr
    theirs, ours = load_with_lerobot(tmp_path / "d"), read_dataset(tmp_path / "d")
    assert set(theirs["task"]) == {"pick up box"}
    control = {"action_space": "joint_position", "control_rate": 10}
    env = open_env(table_scene, "lift", "box", observations=SEEN, image_size=48, randomize=True, **control)
    observation, _ = env.reset(seed=ours.records[1]["seed"])
    assert env.conditions == ours.records[1]["conditions"]
    for row in np.flatnonzero(theirs["episode_index"] == 1):
        assert all(np.array_equal(observation[name], theirs[key][row]) for name, key in SEEN.items())
        assert np.array_equal(observation["joint_positions"], theirs["observation.state"][row, :7])
        observation, reward, *_, info = env.step(theirs["action"][row])
        assert (reward, info["is_success"]) == pytest.approx(
            (theirs["next.reward"][row], theirs["next.success"][row])
        )
    assert info["is_success"]


def test_a_killed_collection_goes_on_to_the_same_data_set_with_any_workers(bare_scene, tmp_path):
    command = [
        "collect",
        bare_scene.folder,
        "--task",
        "reach",
        "--episodes",
        "14",
        "--image-size",
        "32",
        "--noise",
        "1",
    ]
    log = tmp_path / "killed" / "meta" / "simbridge_episodes.jsonl"
    with start(*command, "-o", tmp_path / "killed", "--workers", "2") as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 2):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = run(*command, "-o", tmp_path / "killed", "--workers", "1")
    assert resumed.returncode == 0 and "14 were added" not in resumed.stdout, resumed.stderr
    assert run(*command, "-o", tmp_path / "whole", "--workers", "2").returncode == 0
    killed, whole = everything(tmp_path / "killed"), everything(tmp_path / "whole")
    assert all(np.array_equal(killed[key], whole[key]) for key in whole)
    assert "noise" in refusal(tmp_path, *command, "--noise", "0", "-o", "whole", "--workers", "1")


def test_failures_are_left_out_unless_they_are_asked_for(bare_scene, tmp_path):
    def outcomes(name, **options):
        how = Collection(simbridge.policies.ScriptedExpert(aim_error=0.02), **options)
        harvest = collect(simbridge.make_env(bare_scene, "reach"), tmp_path / name, 5, how, workers=1)
        return harvest.tried, {record["success"] for record in read_dataset(tmp_path / name).records}

    tried, kept = outcomes("successes")
    assert tried > 5 and kept == {True}
    assert outcomes("all", keep_failures=True) == (5, {True, False})


def test_a_policy_that_never_succeeds_is_given_up_on(bare_scene, tmp_path):
    env = simbridge.make_env(bare_scene, "reach", control_rate=0.5)
    with pytest.raises(simbridge.InputError, match=r"failed 50 episodes in a row.*--keep-failures"):
        collect(env, tmp_path / "d", 5, Collection(lambda _: np.array([0, 0, 0, 0, 0, 0, 1.0])), workers=1)
