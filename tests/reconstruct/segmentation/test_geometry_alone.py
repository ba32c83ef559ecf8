import numpy as np
import pytest
import trimesh

from tests.reconstruct.found_objects import arc, can, find_objects, find_on_table
from tests.reconstruct.stages import BLUE, GREEN, GREY, RED, block, orbit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "things",
    [
        [can(0.035, 0.08, (-0.036, 0, 0)), can(0.035, 0.11, (0.036, 0, 0))],
        [block((0.07, 0.1, 0.05), (-0.036, 0, 0)), block((0.07, 0.06, 0.1), (0.036, 0, 0), GREEN)],
    ],
    ids=["a narrow contact", "unlike colours"],
)
def test_things_two_millimetres_apart_are_separate(tmp_path, things):
    find_on_table(tmp_path, things).assert_are(things, within=0.006)


@pytest.mark.parametrize(
    "parts",
    [
        [block((0.14, 0.1, 0.04)), block((0.05, 0.05, 0.05), (0.02, 0, 0.04))],
        [can(0.04, 0.08), can(0.017, 0.025, (0, 0, 0.08), RED)],
        [block((0.04, 0.1, 0.03), (0.08, 0, 0), GREY), block((0.16, 0.028, 0.025), (-0.02, 0, 0))],
    ],
    ids=["a step of one colour", "a bottle and its cap", "a hammer"],
)
def test_parts_of_one_thing_stay_together(tmp_path, parts):
    whole = trimesh.util.concatenate([mesh for mesh, _ in parts]), None
    find_on_table(tmp_path, parts).assert_are([whole])


def test_a_sheet_is_an_object_but_a_print_on_the_table_is_not(tmp_path):
    sheet, printed = (
        block((0.09, 0.06, 0.004), (0.07, 0, 0)),
        block((0.09, 0.06, 0.0001), (-0.07, 0, 0), BLUE),
    )
    find_on_table(tmp_path, [sheet, printed]).assert_are([sheet], within=0.003)


@pytest.mark.parametrize("y", [0.0, 0.1], ids=["in the middle", "at the side"])
def test_a_resting_hand_whose_arm_leaves_every_image_is_no_object(tmp_path, y):
    things, skin = [block((0.05, 0.05, 0.05), (0, -0.13, 0))], (0.85, 0.6, 0.5)
    arm = [block((0.14, 0.14, 0.03), (0, y, 0), skin), block((0.08, 0.7, 0.03), (0, y + 0.4, 0), skin)]
    find_on_table(tmp_path, things + arm, arc(10, 60, count=4)).assert_are(things, within=0.006)


def test_low_things_that_a_saddle_joins_are_separate(tmp_path):
    boards = [block((0.1, 0.08, 0.02), (x, 0, 0)) for x in (-0.056, 0.056)]
    found = find_on_table(tmp_path, [*boards, block((0.02, 0.08, 0.008))], orbit(10))
    assert found.sizes() == pytest.approx(np.array([(0.1, 0.08, 0.02)] * 2), abs=0.004)


@pytest.mark.parametrize("frames", [slice(None), slice(2, None, 4)], ids=["all", "a quarter"])
def test_the_real_boards_are_eight_objects(real_data, frames):
    heights = find_objects(real_data / "scans" / "boards", frames=frames).sizes()[:, 2]
    assert heights == pytest.approx([0.018] * 8, abs=0.004)


def test_the_real_cabinet_is_one_object_on_a_level_floor(real_data):
    found = find_objects(real_data / "scans" / "rgbd_dataset_freiburg3_cabinet")
    # Single frames put its top 0.56 m above the floor beside it, and motion capture has z up.
    assert found.sizes() == pytest.approx(np.array([(0.83, 0.47, 0.56)]), abs=0.02)
    assert found.scene_from_scan[2, 2] > np.cos(np.radians(1))
