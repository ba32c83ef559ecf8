"""What a run takes from its data and its teacher, and what it does when they change."""

import json
import pickle
import shutil

import pytest

import simbridge
from simbridge.datasets.collecting import CollectionConfig, collect
from simbridge.rollout.pool import RolloutPool
from tests.simbridge.training.runs import train_policy

FROM_STATE = {"observations": ("state",), "steps": 2}
DISTILLING = FROM_STATE | {"method": "dagger", "episodes": 8, "horizon": 0.2, "steps": 16}


def collect_up_to(scene, folder, count, seconds=0.4, observations=("state",), seed=0):
    env = simbridge.make_env(scene, "reach", observations=observations, control_rate=5, horizon=seconds)
    collect(env, folder, count, CollectionConfig("random", seed, keep_failures=True), workers=1)
    return folder


@pytest.mark.slow
def test_weights_are_not_kept_for_data_that_has_grown_or_been_replaced(bare_scene, tmp_path):
    data, options = (
        collect_up_to(bare_scene, tmp_path / "data", 2),
        FROM_STATE | {"data": (tmp_path / "data",)},
    )
    weights = (train_policy(bare_scene, tmp_path / "policy", **options) / "weights.safetensors").read_bytes()
    copy = shutil.copytree(data, tmp_path / "moved" / "data")
    train_policy(bare_scene, tmp_path / "policy", **options | {"data": (copy,)})
    collect_up_to(bare_scene, data, 3)
    with pytest.raises(simbridge.InputError, match=r"the data has changed.*new folder"):
        train_policy(bare_scene, tmp_path / "policy", **options)
    shutil.rmtree(data)
    collect_up_to(bare_scene, data, 2, seed=1)
    with pytest.raises(simbridge.InputError, match="the data has changed"):
        train_policy(bare_scene, tmp_path / "policy", **options)
    assert (tmp_path / "policy" / "weights.safetensors").read_bytes() == weights


@pytest.mark.slow
def test_a_student_is_not_kept_for_a_teacher_that_was_trained_further(bare_scene, tmp_path):
    options = FROM_STATE | {"data": (collect_up_to(bare_scene, tmp_path / "data", 2),)}
    teacher = str(train_policy(bare_scene, tmp_path / "teacher", **options))
    train_policy(bare_scene, tmp_path / "student", teacher=teacher, **DISTILLING)
    train_policy(bare_scene, tmp_path / "teacher", **options | {"steps": 8})
    with pytest.raises(simbridge.InputError, match="the teacher has changed"):
        train_policy(bare_scene, tmp_path / "student", teacher=teacher, **DISTILLING)


def test_data_without_privileged_state_says_how_to_get_it(bare_scene, tmp_path):
    data = collect_up_to(bare_scene, tmp_path / "data", 1, observations=())
    with pytest.raises(simbridge.InputError, match="collect it again with --observation state"):
        train_policy(bare_scene, tmp_path / "policy", method="sac", data=(data,))


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "given", "horizon"), [(0.4, None, 4), (6, None, 9), (0.4, 20, 20)])
def test_the_horizon_is_short_but_leaves_time_for_slow_data(bare_scene, tmp_path, seconds, given, horizon):
    data = collect_up_to(bare_scene, tmp_path / "data", 1, seconds)
    train_policy(bare_scene, tmp_path / "policy", data=(data,), horizon=given, **FROM_STATE)
    assert json.loads((tmp_path / "policy" / "policy.json").read_text())["training"]["horizon"] == horizon


@pytest.mark.slow
def test_dagger_sends_its_workers_no_tensor(bare_scene, tmp_path, monkeypatch):
    """A tensor would carry its device along."""
    sent, run_in_order = [], RolloutPool.run_in_order

    def note_and_run(pool, env, rollouts):
        sent.extend(map(pickle.dumps, rollouts))
        return run_in_order(pool, env, rollouts)

    monkeypatch.setattr(RolloutPool, "run_in_order", note_and_run)
    train_policy(bare_scene, tmp_path, **DISTILLING)
    assert len(sent) == 8 and not any(b"torch." in job for job in sent)
