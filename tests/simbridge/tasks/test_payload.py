import pickle
from contextlib import closing

import pytest

from simbridge.envs.simulation import Simulation
from tests.simbridge.episodes import expert_succeeds
from tests.simbridge.scenes import Thing, block

pytestmark = pytest.mark.slow

KEY = "contact.brick.mass_kg"


def brick(mass, mass_range, **options):
    return Thing(block(0.06, 0.05, 0.05), density=mass / 1.5e-4, mass_range=mass_range, **options)


@pytest.mark.parametrize(("task", "mass", "limit"), [("lift", 4.5, 3), ("push", 9, 6)])
def test_an_assumed_mass_beyond_the_robot_is_lowered_within_its_range(
    scene_of, open_env, caplog, task, mass, limit
):
    scene = scene_of({"brick": brick(mass, (0.3, 12))})
    env = open_env(scene, task, randomize=True)
    nominal, low, high = env.ranges.by_key[KEY]
    assert low == 0.3 <= nominal <= high <= limit
    assert "Weigh it" in caplog.text
    assert expert_succeeds(open_env(scene, task), seed=1000)
    assert scene.manifest.objects[0].mass.value == pytest.approx(mass)
    with closing(Simulation(pickle.loads(pickle.dumps(env.config)))) as in_a_worker:
        assert in_a_worker.context.target.entry.mass.value == nominal


def test_a_feasible_mass_stays_and_only_its_range_is_cut(scene_of, open_env, caplog):
    env = open_env(scene_of({"brick": brick(0.5, (0.2, 5))}), "lift", randomize=True)
    assert env.ranges.by_key[KEY] == pytest.approx((0.5, 0.2, 3))
    assert "Weigh it" not in caplog.text


def test_a_range_wholly_beyond_the_robot_warns_and_does_not_refuse(scene_of, open_env, caplog):
    env = open_env(scene_of({"brick": brick(20, (8, 50))}), "lift")
    assert env.context.target.entry.mass.value == 8
    assert "still too heavy" in caplog.text


def test_such_an_object_is_the_last_choice_of_target(scene_of, open_env):
    things = {"brick": brick(20, (8, 50)), "box": Thing(block(0.07, 0.065, 0.05), (0, -0.15))}
    assert open_env(scene_of(things), "lift").target == "box"
