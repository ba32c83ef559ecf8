import shutil
import signal
import time

import numpy as np
import pytest

import simbridge
from reconstruct.scene.reader import read_manifest
from simbridge.datasets.collecting import CollectionConfig, collect
from simbridge.datasets.reader import read_dataset
from tests.simbridge.cli.commands import refusal, run, start
from tests.simbridge.datasets.lerobot_process import load_with_lerobot

COLUMNS = {
    "rgb_wrist": "observation.images.wrist",
    "depth_fixed": "observation.depth.fixed",
    "points": "observation.points",
}


def read_all_frames(folder):
    dataset = read_dataset(folder)
    episodes = list(dataset.episodes(list(dataset.features)))
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in dataset.features}


@pytest.mark.slow
def test_lerobots_loader_gives_the_frames_that_the_stored_actions_lead_to(table_scene, open_env, tmp_path):
    options = ["--task", "lift", "--target", "box", "--episodes", "2", "--image-size", "48", "--randomize"]
    options += ["--action-space", "joint_position", "--control-rate", "10", "--lossless", "--workers", "1"]
    result = run(
        "collect",
        table_scene.folder,
        *options,
        *(f"--observation={n}" for n in COLUMNS),
        "-o",
        tmp_path / "d",
    )
    assert result.returncode == 0 and "episodes an hour" in result.stdout, result.stderr
    theirs, ours = load_with_lerobot(tmp_path / "d"), read_dataset(tmp_path / "d")
    assert set(theirs["task"]) == {"pick up box"}
    assert "observation.environment_state" not in ours.features
    control = {"action_space": "joint_position", "control_rate": 10}
    env = open_env(table_scene, "lift", "box", observations=COLUMNS, image_size=48, randomize=True, **control)
    observation, _ = env.reset(seed=ours.records[1]["seed"])
    assert env.conditions == ours.records[1]["conditions"]
    for row in np.flatnonzero(theirs["episode_index"] == 1):
        assert all(np.array_equal(observation[name], theirs[key][row]) for name, key in COLUMNS.items())
        assert np.array_equal(observation["joint_positions"], theirs["observation.state"][row, :7])
        observation, reward, *_, info = env.step(theirs["action"][row])
        assert (reward, info["is_success"]) == pytest.approx(
            (theirs["next.reward"][row], theirs["next.success"][row])
        )
    assert info["is_success"]


@pytest.mark.slow
def test_a_killed_collection_resumes_to_the_same_data_set_with_any_workers(bare_scene, tmp_path):
    command = ["collect", bare_scene.folder, "--task=reach", "--episodes=8", "--noise=1"]
    command += ["--image-size=16", "--control-rate=5", "--observation=rgb_wrist"]
    log = tmp_path / "killed" / "meta" / "simbridge_episodes.jsonl"
    with start(*command, "-o", tmp_path / "killed", "--workers", "2") as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 2):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = run(*command, "-o", tmp_path / "killed", "--workers", "1")
    assert resumed.returncode == 0 and "8 were added" not in resumed.stdout, resumed.stderr
    assert run(*command, "-o", tmp_path / "whole", "--workers", "2").returncode == 0
    killed, whole = read_all_frames(tmp_path / "killed"), read_all_frames(tmp_path / "whole")
    assert all(np.array_equal(killed[key], whole[key]) for key in whole)
    assert "noise" in refusal(tmp_path, *command, "--noise", "0", "-o", "whole", "--workers", "1")


@pytest.mark.slow
def test_failures_are_left_out_unless_they_are_asked_for(bare_scene, tmp_path):
    def outcomes(name, **options):
        config = CollectionConfig(simbridge.policies.ScriptedExpert(aim_error=0.02), **options)
        result = collect(
            simbridge.make_env(bare_scene, "reach", horizon=4), tmp_path / name, 5, config, workers=1
        )
        return result.tried, {record["success"] for record in read_dataset(tmp_path / name).records}

    tried, kept = outcomes("successes")
    assert tried > 5 and kept == {True}
    assert outcomes("all", keep_failures=True) == (5, {True, False})


def test_a_policy_that_never_succeeds_ends_the_collection(bare_scene, tmp_path):
    env = simbridge.make_env(bare_scene, "reach", control_rate=5, horizon=0.2)
    with pytest.raises(simbridge.InputError, match=r"failed 50 episodes in a row.*--keep-failures"):
        collect(
            env, tmp_path / "d", 5, CollectionConfig(lambda _: np.array([0, 0, 0, 0, 0, 0, 1.0])), workers=1
        )


SHORT_RUN = [
    "--task=reach",
    "--horizon=0.2",
    "--keep-failures",
    "--image-size=16",
    "--workers=1",
    "-o",
    "data",
]
LOADS_WEIGHTS = """
import numpy as np

def act(observation):
    return np.load("weights.npy")
"""


@pytest.mark.slow
def test_privileged_state_is_stored_on_request(bare_scene, tmp_path):
    assert run(
        "collect", bare_scene.folder, *SHORT_RUN, "--episodes=1", "--observation=state", cwd=tmp_path
    ).stdout
    assert read_all_frames(tmp_path / "data")["observation.environment_state"].shape == (3, 10)


@pytest.mark.slow
def test_a_policy_that_was_edited_is_not_mixed_with_its_earlier_version(bare_scene, tmp_path):
    command = ["collect", bare_scene.folder, *SHORT_RUN, "--policy=mine.py:act"]
    (tmp_path / "mine.py").write_text("def act(observation):\n    return [0.5] * 7\n")
    assert run(*command, "--episodes=1", cwd=tmp_path).returncode == 0
    assert "1 were added" in run(*command, "--episodes=2", cwd=tmp_path).stdout
    (tmp_path / "mine.py").write_text("def act(observation):\n    return [-0.25] * 7\n")
    refused = run(*command, "--episodes=3", "--assume-unchanged", cwd=tmp_path)
    assert refused.returncode == 2 and "the policy has changed" in refused.stderr
    assert np.unique(read_all_frames(tmp_path / "data")["action"]).tolist() == [0.5]


@pytest.mark.slow
def test_a_policy_that_loads_weights_resumes_only_with_assume_unchanged(bare_scene, tmp_path):
    command = ["collect", bare_scene.folder, *SHORT_RUN, "--policy=mine.py:act"]
    (tmp_path / "mine.py").write_text(LOADS_WEIGHTS)
    np.save(tmp_path / "weights.npy", np.zeros(7))
    assert run(*command, "--episodes=1", cwd=tmp_path).returncode == 0
    refused = run(*command, "--episodes=2", cwd=tmp_path)
    assert refused.returncode == 2 and "the policy may have changed" in refused.stderr
    assert "1 were added" in run(*command, "--episodes=2", "--assume-unchanged", cwd=tmp_path).stdout


def test_a_scene_whose_splats_were_replaced_is_not_mixed_with_its_earlier_version(table_scene, tmp_path):
    scene = shutil.copytree(table_scene.folder, tmp_path / "scene")

    def collect_up_to(count):
        env = simbridge.make_env(scene, "reach", horizon=0.2)
        collect(env, tmp_path / "data", count, CollectionConfig(keep_failures=True), workers=1)

    collect_up_to(1)
    box, can, *_ = read_manifest(scene).objects
    shutil.copyfile(scene / can.splats, scene / box.splats)
    with pytest.raises(simbridge.InputError, match="the scene has changed"):
        collect_up_to(2)


def test_a_short_horizon_and_clipped_actions_are_named(bare_scene, tmp_path, caplog):
    for name, policy in (("slow", "expert"), ("wild", lambda _: np.array([90.0, 0, 0, 0, 0, 0, 1]))):
        env = simbridge.make_env(bare_scene, "reach", horizon=0.2)
        collect(env, tmp_path / name, 3, CollectionConfig(policy, keep_failures=True), workers=1)
    assert "3 of 3 episodes timed out at 0.2 s while still making progress" in caplog.text
    assert caplog.text.count("far outside their bounds: dx is 90") == 1


@pytest.mark.slow
def test_too_many_episodes_are_refused_before_the_scene_is_read(tmp_path):
    assert "at most 1,000,000" in refusal(tmp_path, "collect", "absent", *SHORT_RUN, "--episodes=10000000000")
