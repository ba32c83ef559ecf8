import numpy as np
import pytest
import torch
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import (
    DictInfoToList,
    FlattenObservation,
    NormalizeObservation,
    RecordEpisodeStatistics,
)

from simbridge import InputError, make_env, make_vector_env
from simbridge.rendering.scene_splats import SplatBodies
from tests.simbridge.episodes import STAY_OPEN

EVERYTHING = ["state", "points", "rgb_fixed", "rgb_wrist", "depth_fixed", "depth_wrist"]


def same(one, other):
    return data_equivalence(one, other, exact=True)


def towards_the_goal(observations):
    actions = np.tile(STAY_OPEN, (len(observations["state"]), 1))
    actions[:, :3] = (observations["state"][:, :3] - observations["tool_pose"][:, :3]) / 0.03
    return actions


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "observations"), [(0, ["state"]), (2, EVERYTHING)])
def test_it_equals_single_environments_bit_for_bit_through_their_resets(table_scene, workers, observations):
    options = {"observations": observations, "render_mode": "rgb_array", "image_size": 64}
    singles = SyncVectorEnv([lambda: make_env(table_scene, "reach", "box", **options)] * 3)
    with make_vector_env(table_scene, "reach", "box", num_envs=3, workers=workers, **options) as envs:
        assert (envs.observation_space, envs.action_space) == (
            singles.observation_space,
            singles.action_space,
        )
        assert envs.metadata == singles.metadata
        assert envs.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
        outcome, ends = envs.reset(seed=1000), np.zeros(3)
        assert same(outcome, singles.reset(seed=1000))
        for _ in range(18):
            actions = towards_the_goal(outcome[0]) * [[1], [0], [1]]
            outcome = envs.step(actions)
            assert same(outcome, singles.step(actions))
            ends += outcome[2]
        assert ends.tolist() == [1, 0, 1] and not outcome[2].any()
        assert outcome[0] in envs.observation_space
        assert same(envs.render(), singles.render())
        seeds, mask = [None, 5, 7], np.array([True, True, False])
        assert same(*(each.reset(seed=seeds, options={"reset_mask": mask}) for each in (envs, singles)))
    singles.close()


@pytest.mark.slow
def test_gymnasiums_wrappers_work_on_it(bare_scene):
    with make_vector_env(bare_scene, "reach", num_envs=2, workers=0, horizon=4) as plain:
        envs = DictInfoToList(RecordEpisodeStatistics(NormalizeObservation(FlattenObservation(plain))))
        assert envs.reset(seed=0)[0].shape == (2, 15)
        for _ in range(60):
            *_, truncated, infos = envs.step([STAY_OPEN] * 2)
        assert truncated.all() and [info["episode"]["l"] for info in infos] == [60, 60]
        assert not envs.step([STAY_OPEN] * 2)[3].any()
        assert plain.render() is None


@pytest.mark.slow
def test_images_that_stay_tensors_give_the_same_observations(table_scene, monkeypatch):
    def observed(tensors):
        options = {"num_envs": 2, "workers": 0, "observations": EVERYTHING, "tensors": tensors}
        with make_vector_env(table_scene, "push", "box", image_size=96, **options) as envs:
            envs.reset(seed=0)
            actions = np.full((2, 7), 0.5)
            return envs.step(torch.tensor(actions) if tensors else actions)[0]

    expected, render = observed(tensors=False), SplatBodies.render
    # As on a GPU, where the marker and the points are made by PyTorch.
    monkeypatch.setattr(SplatBodies, "render", lambda *arguments: render(*arguments).to_tensors())
    torch.testing.assert_close(observed(tensors=True), {k: torch.tensor(v) for k, v in expected.items()})


def test_bad_input_is_refused_before_any_environment_moves(bare_scene, open_env):
    with make_vector_env(bare_scene, "reach", num_envs=2, workers=0) as envs:
        for too_early in (
            lambda: envs.step([STAY_OPEN] * 2),
            lambda: envs.reset(options={"reset_mask": [1, 0]}),
        ):
            with pytest.raises(ResetNeeded):
                too_early()
        envs.reset(seed=3)
        for actions, message in [([np.ones(7), STAY_OPEN * np.nan], "NaN"), (np.ones(7), r"shape \(7,\)")]:
            with pytest.raises(InputError, match=message):
                envs.step(actions)
        for options, message in [
            ({"seed": [1]}, "a list of 2"),
            ({"seed": [1, -1]}, "seed is -1"),
            ({"seed": 1.5}, "seed is 1.5"),
            ({"options": {"reset_mask": [True]}}, "2 booleans"),
        ]:
            with pytest.raises(InputError, match=message):
                envs.reset(**options)
        single = open_env(bare_scene, "reach")
        single.reset(seed=3)
        assert same(envs.step([STAY_OPEN] * 2)[0]["tool_pose"][0], single.step(STAY_OPEN)[0]["tool_pose"])
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


@pytest.mark.parametrize("options", [{"num_envs": 0}, {"num_envs": 2, "workers": -1}])
def test_counts_must_be_in_range(bare_scene, options):
    with pytest.raises(InputError, match=f"{list(options)[-1]} is .*whole number"):
        make_vector_env(bare_scene, "reach", **options)


@pytest.mark.parametrize("options", [{"num_envs": 10**9}, {"num_envs": 2, "workers": 10**6}])
def test_counts_past_the_limits_are_refused(bare_scene, options):
    with pytest.raises(InputError, match=f"{list(options)[-1]} is .*at most"):
        make_vector_env(bare_scene, "reach", **options)
