import csv
import tomllib

import numpy as np
import pytest

from reconstruct.scene.manifest import PhysicalValue
from simbridge import InputError, evaluate
from simbridge.evaluation.outputs import write_outputs
from simbridge.placement import place_robot_and_cameras
from simbridge.randomization.adr import ADR
from simbridge.randomization.parameters import DOMAIN_PARAMETERS, parse_parameter_key
from simbridge.randomization.ranges import Ranges, format_ranges_toml, resolve_ranges
from simbridge.rollout.replays import read_replay, replay_snapshots


@pytest.fixture(scope="module")
def manifest(table_scene):
    return place_robot_and_cameras(table_scene.folder, table_scene.manifest)


def test_ranges_are_centred_on_the_scene_and_narrow_where_a_value_is_known(manifest):
    box, can, *_ = manifest.objects
    weighed = box.model_copy(update={"mass": PhysicalValue(value=0.2, source="measured")})
    ranges = Ranges.from_manifest(manifest.model_copy(update={"objects": [weighed, can]})).by_key
    assert ranges["contact.box.mass_kg"] == pytest.approx((0.2, 0.194, 0.206))
    assert ranges["contact.can.mass_kg"] == pytest.approx(can.mass.value * np.array([1, 0.5, 1.5]))
    for key, (nominal, low, high) in ranges.items():
        assert (
            parse_parameter_key(key)[0].bounds[0]
            <= low
            <= nominal
            <= high
            <= parse_parameter_key(key)[0].bounds[1]
        )


def test_a_mass_from_the_prior_is_drawn_by_factors_over_its_own_range(manifest):
    guessed = manifest.objects[0].model_copy(update={"mass": PhysicalValue(value=0.2, range=[0.05, 0.8])})
    ranges, key = (
        Ranges.from_manifest(manifest.model_copy(update={"objects": [guessed]})),
        "contact.box.mass_kg",
    )
    assert ranges.by_key[key] == (0.2, 0.05, 0.8)
    rng = np.random.default_rng(0)
    stored = ranges.to_nominal().override(ranges.get_varied())
    masses = [stored.sample(rng).values[key] for _ in range(400)]
    assert np.quantile(masses, [0, 0.5, 1]) == pytest.approx([0.05, 0.2, 0.8], rel=0.15)


def test_a_file_overrides_for_all_or_for_one_and_is_written_back_the_same(manifest, tmp_path):
    default, file = Ranges.from_manifest(manifest), tmp_path / "ranges.toml"
    file.write_text("[contact.cup]\nfriction = 0.1\n[contact]\nfriction = [0.2, 0.3]\n", encoding="utf-8-sig")
    ranges = resolve_ranges(default, file)
    assert [ranges.get_varied()[f"contact.{name}.friction"] for name in ("cup", "table")] == [
        (0.1, 0.1),
        (0.2, 0.3),
    ]
    assert ranges.by_key["motors.delay_s"] == default.by_key["motors.delay_s"]
    assert resolve_ranges(default, tomllib.loads(format_ranges_toml(ranges))) == ranges
    assert resolve_ranges(default, {"others": "exact", "motors.lag_s": 0.1}).get_varied() == {
        "motors.lag_s": (0.1, 0.1)
    }


def test_draws_fill_their_ranges_and_fixing_one_leaves_the_others(manifest):
    default = Ranges.from_manifest(manifest)
    draws = [default.sample(np.random.default_rng(seed)) for seed in range(200)]
    assert {draw.get("distractors") for draw in draws} == {0, 1, 2}
    assert np.quantile([draw.get("delay_s") for draw in draws], [0, 1]) == pytest.approx([0, 0.07], abs=0.003)
    fixed = resolve_ranges(default, {"motors.delay_s": 0.2}).sample(np.random.default_rng(0))
    assert fixed.values == draws[0].values | {"motors.delay_s": 0.2}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"motors": {"delay": 1}}, "Did you mean 'delay_s'"),
        ({"motor": {"x": 1}}, "Did you mean 'motors'"),
        ({"camera": {"delay_s": 1}}, r"belongs under \[motors\]"),
        ({"delay_s": 1}, r"belongs under \[motors\]"),
        ({"contact": {"mug": {"mass_kg": 1}}}, "'mug' has no setting mass_kg.*box, can"),
        ({"motors.delay_s": 50}, "is 50.*from 0 to 2"),
        ({"motors.delay_s": [0.2, 0.1]}, r"\[low, high\]"),
        ({"motors.delay_s": "0.1"}, "Give a number"),
        ({"environment.distractors": 1.5}, "whole numbers"),
        ({"others": "none"}, "'randomized' or 'exact'"),
        ("absent.toml", "Cannot read absent.toml"),
        (3, "Give True, False"),
    ],
)
def test_wrong_ranges_are_refused_with_the_fix(manifest, given, message):
    with pytest.raises(InputError, match=message):
        resolve_ranges(Ranges.from_manifest(manifest), given)


def test_every_setting_is_in_the_manual(request):
    manual = (request.config.rootpath / "docs" / "randomization.md").read_text()
    assert [name for name in DOMAIN_PARAMETERS if f"`{name}`" not in manual] == []


@pytest.mark.slow
def test_an_evaluation_stores_its_ranges_and_conditions_and_they_replay(table_scene, open_env, tmp_path):
    results = evaluate(table_scene, "lift", "expert", 2, target="box", randomize=True)
    write_outputs(results, tmp_path, videos=0)
    rows = list(csv.DictReader((tmp_path / "conditions.csv").read_text().splitlines()))
    again = open_env(table_scene, "lift", "box", randomize=tmp_path / "ranges.toml")
    again.reset(seed=int(rows[1]["seed"]))
    assert (
        again.conditions["motors.delay_s"]
        == float(rows[1]["motors.delay_s"])
        != float(rows[0]["motors.delay_s"])
    )
    replay = read_replay(max((tmp_path / "replays").iterdir()))
    again.step(replay.actions)
    last = replay_snapshots(replay, open_env(table_scene, "lift", "box"))[-1]
    assert np.array_equal(last.scene_from_body, again.snapshot().scene_from_body)


def test_each_range_widens_until_the_policy_stops_coping(manifest):
    limits = {"others": "exact", "motors.delay_s": [0, 0.4], "contact.box.friction": [0.1, 2]}
    limits = resolve_ranges(Ranges.from_manifest(manifest), limits | {"camera.exposure_ev": [-1, 1]})
    adr = ADR(limits, ["state"])
    assert list(adr.keys) == ["delay_s", "friction"]
    for seed in range(3000):
        ranges, edges = adr.sample_ranges(seed)
        conditions = limits.override(ranges).sample(np.random.default_rng(seed))
        adr.record_outcome(edges, conditions.get("delay_s") < 0.11)
    shares = ADR(limits, ["state"], adr.get_state()).get_fractions()
    assert 0.05 <= adr.compute_bound("motors.delay_s", "high", shares["delay_s.high"]) <= 0.151
    assert min(shares["friction.low"], shares["friction.high"]) > 0.7
