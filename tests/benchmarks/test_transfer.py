import numpy as np
import pytest

from benchmarks.success_rates import subtract_rates
from benchmarks.transfer import LEVELS, climb_shifts, write_shift
from simbridge.placement import place_robot_and_cameras
from simbridge.randomization.ranges import Ranges, resolve_ranges


@pytest.mark.parametrize(
    ("successes", "last"), [([10, 9, 6, 5, 2, 0], 3), ([3, 2, 0, 0, 0, 0], 1), ([10, 10, 9, 9, 8, 7], 5)]
)
def test_the_first_shift_below_sixty_percent_is_chosen(successes, last):
    scores = climb_shifts(lambda level: {seed: seed < successes[level] for seed in range(10)})
    assert list(scores) == list(range(last + 1))


@pytest.mark.slow
def test_only_the_first_shift_lies_inside_the_training_ranges(scenes, scene_of, tmp_path):
    scene = scene_of({"object_3": scenes.tabletop()["box"]})
    defaults = Ranges.from_manifest(place_robot_and_cameras(scene.folder, scene.manifest))

    def list_outside(level):
        values = resolve_ranges(defaults, write_shift(level, tmp_path)).get_varied()
        ranges = defaults.by_key
        return {key for key, (value, _) in values.items() if not ranges[key].low <= value <= ranges[key].high}

    assert not resolve_ranges(defaults, write_shift(0, tmp_path)).get_varied()
    assert not list_outside(1)
    for level in LEVELS[1:]:
        assert {key.rpartition(".")[2] for key in list_outside(level)} == {
            *("exposure_ev", "white_balance_mired", "hue_rad", "camera_x_m", "camera_yaw_rad", "distractors")
        }


def test_the_interval_of_a_paired_difference_covers_the_true_one():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        difficulty = rng.random(100)
        one = difficulty < 0.6
        other = np.where(rng.random(100) < 0.5, difficulty, rng.random(100)) < 0.45
        gain = subtract_rates(dict(enumerate(one)), dict(enumerate(other)))
        covered += gain.low < 15 < gain.high
    assert 0.92 < covered / 400 < 0.98
