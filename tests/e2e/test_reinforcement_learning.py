"""PPO and SAC each learn `reach` far better than an untrained policy, with and without demonstrations."""

import json

import pytest
from PIL import Image

from simbridge.training.checkpoints import read_checkpoint
from tests.simbridge.training.runs import (
    assert_improves,
    collect_demonstrations,
    count_successes,
    evaluate_policy,
    read_curves,
    train_policy,
    train_until_first_checkpoint,
)

SHORT_EPISODES = {"control_rate": 10, "horizon": 2}


@pytest.fixture(autouse=True)
def short_pretraining(monkeypatch):
    """Cloning `reach` from state needs only a fifth of the default number of steps."""
    monkeypatch.setattr("simbridge.training.sb3.CLONING_STEPS", 600)


@pytest.fixture(scope="module")
def reach_data(bare_scene, tmp_path_factory):
    return collect_demonstrations(bare_scene, tmp_path_factory.mktemp("data"), 30, ["state"])


@pytest.fixture(scope="module")
def untrained_rows(bare_scene, tmp_path_factory):
    policy = train_policy(
        bare_scene, tmp_path_factory.mktemp("initial"), method="sac", steps=0, **SHORT_EPISODES
    )
    return evaluate_policy(bare_scene, policy)


@pytest.mark.parametrize(("method", "steps"), [("ppo", 1536), ("sac", 760)])
def test_a_method_learns_to_reach(bare_scene, untrained_rows, tmp_path, method, steps):
    policy = train_policy(bare_scene, tmp_path, method=method, steps=steps, **SHORT_EPISODES)
    assert_improves(untrained_rows, evaluate_policy(bare_scene, policy))


@pytest.mark.parametrize(("method", "steps"), [("ppo", 512), ("sac", 120)])
def test_demonstrations_lead_to_success_in_far_fewer_steps(
    bare_scene, reach_data, untrained_rows, tmp_path, method, steps
):
    policy = train_policy(bare_scene, tmp_path, method=method, data=(reach_data,), steps=steps)
    rows = evaluate_policy(bare_scene, policy)
    assert_improves(untrained_rows, rows)
    assert count_successes(rows) >= 7


def test_a_resumed_run_keeps_its_replay_buffer_and_its_adr_ranges(
    bare_scene, reach_data, tmp_path, monkeypatch
):
    options = {
        "method": "sac",
        "data": (reach_data,),
        "steps": 240,
        "evaluations": 2,
        "evaluation_episodes": 1,
    }
    options |= {"adr": True, "randomize": {"others": "exact", "motors.delay_s": [0, 0.05]}}
    monkeypatch.setattr("simbridge.randomization.adr.TRIALS_PER_UPDATE", 1)  # This run has few episodes.
    train_until_first_checkpoint(monkeypatch, bare_scene, tmp_path, **options)
    first_rows = read_curves(tmp_path)
    rows = read_curves(train_policy(bare_scene, tmp_path, workers=2, **options))
    assert rows[: len(first_rows)] == first_rows and int(rows[-1]["step"]) >= 240
    assert float(rows[0]["delay_s.high"]) == 0 < float(rows[-1]["delay_s.high"])
    state = read_checkpoint(tmp_path / "checkpoint.safetensors")["learner"]
    assert state["buffer"]["rewards"].size == state["step"]
    training = json.loads((tmp_path / "policy.json").read_text())["training"]
    assert training["ranges"] == {"motors.delay_s": [0, 0.05]}
    assert Image.open(tmp_path / "ranges.png").width > 600
