import pytest
from PIL import Image

import simbridge
from simbridge.training.config import TrainingConfig
from tests.simbridge.cli.commands import refusal, run
from tests.simbridge.training.runs import read_curves, train_policy, train_until_first_checkpoint


@pytest.mark.slow
def test_one_command_collects_trains_and_evaluates_and_eval_takes_its_folder(bare_scene, tmp_path):
    command = ["train", bare_scene.folder, "--task", "reach", "--observation", "state", "--episodes", "12"]
    command += ["--action-space", "joint_position", "--steps", "400", "--evaluations", "2"]
    command += ["--evaluation-episodes", "1", "--control-rate", "5", "--workers", "1", "-o", "policy"]
    result = run(*command, cwd=tmp_path)
    assert result.returncode == 0 and "from step 400" in result.stdout, result.stderr
    rows = read_curves(tmp_path / "policy")
    assert [row["step"] for row in rows if row["success"]] == ["200", "400"]
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"]) / 2
    assert Image.open(tmp_path / "policy" / "curves.png").width > 600
    results = simbridge.evaluate(bare_scene, "reach", tmp_path / "policy", 4, workers=2, horizon=4)
    assert results.rows()[0]["mean_progress"] > 0.6
    assert "seed was 0 and is now 1" in refusal(tmp_path, *command, "--seed", "1")
    (tmp_path / "mine.txt").write_text("mine")
    assert "is not an earlier run" in refusal(tmp_path, *command, "-o", ".")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bc", "dagger"])
def test_an_interrupted_run_ends_with_the_same_weights(bare_scene, reach_data, tmp_path, monkeypatch, method):
    options = {
        "method": method,
        "observations": ("rgb_wrist",),
        "steps": 24,
        "evaluations": 2,
        "evaluation_episodes": 1,
        "horizon": 1,
    }
    options |= {"data": (reach_data,)} if method == "bc" else {"episodes": 8, "control_rate": 3}
    train_until_first_checkpoint(monkeypatch, bare_scene, tmp_path / "resumed", **options)
    assert read_curves(tmp_path / "resumed")[-1]["step"] == "12"
    folders = (
        train_policy(bare_scene, tmp_path / "resumed", **options),
        train_policy(bare_scene, tmp_path / "whole", **options),
    )
    assert len({(folder / "weights.safetensors").read_bytes() for folder in folders}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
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
def test_invalid_options_are_refused(options, message):
    with pytest.raises(simbridge.InputError, match=message):
        TrainingConfig(**options)
