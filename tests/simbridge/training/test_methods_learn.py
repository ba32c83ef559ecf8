"""Each method against the same run with no steps, on seeds that training cannot meet."""

import numpy as np
import pytest

import simbridge
from simbridge.datasets.collecting import CollectionConfig, collect
from simbridge.tasks.catalog import TASKS
from tests.simbridge.training.runs import trained

EPISODES = 10


def gain(scene, folder, task="reach", target=None, **plan):
    """In progress, for each episode."""
    policies = {"before": trained(scene, folder / "before", task, target, **plan | {"steps": 0})}
    policies["after"] = trained(scene, folder / "after", task, target, **plan)
    horizon = TASKS[task].training_seconds
    rows = simbridge.evaluate(scene, task, policies, EPISODES, target=target, horizon=horizon).episode_rows()
    before, after = (
        np.array([row["progress"] for row in rows if row["policy"] == name]) for name in policies
    )
    return after - before


def assert_clear(gains):
    assert gains.mean() > 0.25 and (gains > 0).sum() >= EPISODES - 2, gains


@pytest.mark.parametrize("observation", ["state", "rgb_wrist"])
def test_cloning_learns_to_reach(bare_scene, reaching, tmp_path, observation):
    assert_clear(gain(bare_scene, tmp_path, data=(reaching,), observations=(observation,), steps=600))


@pytest.fixture(scope="module")
def lifting(scenes, tmp_path_factory):
    """A small ball hardly shows in depth, so those policies learn on a can."""
    folder = tmp_path_factory.mktemp("lifting")
    scene = scenes.write_scene(folder / "scene", {"can": scenes.Thing(scenes.can(0.022, 0.06))})
    env = simbridge.make_env(
        scene, "lift", "can", observations=["depth_wrist", "points"], image_size=32, control_rate=5, horizon=8
    )
    collect(env, folder / "data", 40, CollectionConfig(noise=0.4), workers=1)
    return scene, folder / "data"


@pytest.mark.parametrize(("observation", "steps"), [("depth_wrist", 1000), ("points", 700)])
def test_cloning_learns_to_lift(lifting, tmp_path, observation, steps):
    scene, data = lifting
    assert_clear(gain(scene, tmp_path, "lift", "can", data=(data,), observations=(observation,), steps=steps))


@pytest.mark.parametrize(("method", "steps"), [("ppo", 3000), ("sac", 1500)])
def test_reinforcement_learns_to_reach(bare_scene, tmp_path, method, steps):
    assert_clear(gain(bare_scene, tmp_path, method=method, steps=steps))


@pytest.mark.parametrize("method", ["ppo", "sac"])
def test_reinforcement_from_demonstrations_reaches_in_far_fewer_steps(bare_scene, reaching, tmp_path, method):
    assert_clear(
        gain(bare_scene, tmp_path, method=method, data=(reaching,), steps=520 if method == "ppo" else 300)
    )
    results = simbridge.evaluate(bare_scene, "reach", tmp_path / "after", EPISODES, horizon=4)
    assert results.rows()[0]["successes"] >= 7


def test_a_camera_policy_learns_from_a_trained_state_policy(bare_scene, reaching, tmp_path):
    teacher = trained(bare_scene, tmp_path / "teacher", data=(reaching,), observations=("state",), steps=600)
    plan = {"method": "dagger", "teacher": str(teacher), "observations": ("rgb_wrist",), "episodes": 48}
    assert_clear(gain(bare_scene, tmp_path, steps=600, **plan))
    assert "state" not in simbridge.load_policy(tmp_path / "after").observations
