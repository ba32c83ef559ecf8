import csv
import json

import pytest
from PIL import Image

import simbridge
from simbridge.training import run as runs
from simbridge.training.config import TrainingConfig
from tests.simbridge.cli.commands import refusal, run
from tests.simbridge.training.runs import trained


def curves(folder):
    return list(csv.DictReader((folder / "curves.csv").read_text().splitlines()))


def test_one_command_collects_trains_and_evaluates_and_eval_takes_its_folder(bare_scene, tmp_path):
    command = ["train", bare_scene.folder, "--task", "reach", "--observation", "state", "--episodes", "20"]
    command += ["--action-space", "joint_position", "--steps", "900", "--evaluations", "2"]
    command += ["--evaluation-episodes", "3", "--workers", "1", "-o", "policy"]
    result = run(*command, cwd=tmp_path)
    assert result.returncode == 0 and "from step 900" in result.stdout, result.stderr
    rows = curves(tmp_path / "policy")
    assert [row["step"] for row in rows if row["success"]] == ["450", "900"]
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"]) / 2
    assert Image.open(tmp_path / "policy" / "curves.png").width > 600
    results = simbridge.evaluate(bare_scene, "reach", tmp_path / "policy", 4, workers=2, horizon=4)
    assert results.rows()[0]["mean_progress"] > 0.6
    assert "seed was 0 and is now 1" in refusal(tmp_path, *command, "--seed", "1")
    (tmp_path / "mine.txt").write_text("mine")
    assert "is not an earlier run" in refusal(tmp_path, *command, "-o", ".")


def interrupted(monkeypatch, *arguments, **plan):
    """A run that is stopped just after its first checkpoint."""
    write = runs.write_checkpoint

    def write_and_stop(*what):
        write(*what)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs, "write_checkpoint", write_and_stop)
        trained(*arguments, **plan)


@pytest.mark.parametrize("method", ["bc", "dagger"])
def test_an_interrupted_run_ends_with_the_same_weights(bare_scene, reaching, tmp_path, monkeypatch, method):
    plan = {
        "method": method,
        "observations": ("rgb_wrist",),
        "steps": 24,
        "evaluations": 2,
        "evaluation_episodes": 1,
    }
    plan |= {"data": (reaching,)} if method == "bc" else {"episodes": 8, "control_rate": 3}
    interrupted(monkeypatch, bare_scene, tmp_path / "broken", **plan)
    assert curves(tmp_path / "broken")[-1]["step"] == "12"
    folders = (
        trained(bare_scene, tmp_path / "broken", **plan),
        trained(bare_scene, tmp_path / "whole", **plan),
    )
    assert len({(folder / "weights.safetensors").read_bytes() for folder in folders}) == 1


def test_reinforcement_goes_on_with_its_experience_and_its_widened_ranges(
    bare_scene, reaching, tmp_path, monkeypatch
):
    plan = {
        "method": "sac",
        "data": (reaching,),
        "adr": True,
        "steps": 700,
        "evaluations": 2,
        "evaluation_episodes": 2,
    }
    plan["randomize"] = {"others": "exact", "motors.delay_s": [0, 0.05]}
    monkeypatch.setattr(
        "simbridge.randomization.adr.TRIALS_PER_UPDATE", 2
    )  # So short a run has too few episodes for eight.
    interrupted(monkeypatch, bare_scene, tmp_path, **plan)
    first = curves(tmp_path)
    rows = curves(trained(bare_scene, tmp_path, workers=2, **plan))
    assert rows[: len(first)] == first and int(rows[-1]["step"]) >= 700
    assert float(rows[0]["delay_s.high"]) == 0 < float(rows[-1]["delay_s.high"])
    state = runs.read_checkpoint(tmp_path / "checkpoint.safetensors")["learner"]
    assert state["buffer"]["rewards"].size == state["step"]
    assert json.loads((tmp_path / "policy.json").read_text())["training"]["ranges"] == {
        "motors.delay_s": [0, 0.05]
    }
    assert Image.open(tmp_path / "ranges.png").width > 600


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"method": "dqn"}, "Unknown method 'dqn'"),
        ({"adr": True}, "--adr does not go with bc"),
        ({"method": "ppo", "observations": ("rgb_fixed",)}, "--method dagger --teacher"),
        ({"steps": -1}, "--steps is -1"),
        ({"steps": 10**12}, "--steps is .* at most"),
        ({"episodes": 10**9}, "--episodes is .* at most"),
        ({"evaluations": 10**9}, "--evaluations is .* at most"),
        ({"evaluation_episodes": 10**9}, "--evaluation-episodes is .* at most"),
        ({"chunk": 10**6}, "--chunk is .* at most"),
        ({"horizon": -1}, "--horizon is -1"),
        ({"real_share": 1.0}, "between 0 and 1"),
        ({"renames": {"a": "b"}}, "Give it with --real"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(plan, message):
    with pytest.raises(simbridge.InputError, match=message):
        TrainingConfig(**plan)
