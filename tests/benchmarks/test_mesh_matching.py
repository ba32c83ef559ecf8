import numpy as np
import pytest
import trimesh

from benchmarks.generated_clutter import tabulate_scores
from benchmarks.mesh_matching import match_meshes
from benchmarks.ycb.captures import CAPTURES


def box(low_mm, high_mm):
    return trimesh.creation.box(bounds=np.array([low_mm, high_mm]) / 1000)


def pairs(score):
    return [(match.true_index, match.found_index) for match in score.matches]


LEFT, RIGHT = box((0, 0, 0), (100, 60, 60)), box((100, 0, 0), (200, 60, 60))


def test_touching_objects_match_one_to_one_in_any_order():
    score = match_meshes([LEFT, RIGHT], [RIGHT, LEFT])
    assert pairs(score) == [(0, 1), (1, 0)]
    assert score.missed == score.malformed == score.false == []


def test_the_surface_error_of_a_swollen_ball_is_its_extra_radius():
    true, found = (trimesh.creation.icosphere(radius=radius) for radius in (0.035, 0.038))
    (match,) = match_meshes([true], [found]).matches
    assert match.surface_error_m == pytest.approx(0.003, rel=0.02)


def test_a_merged_pair_finds_neither_object():
    score = match_meshes([LEFT, RIGHT], [box((0, 0, 0), (200, 60, 60))])
    assert (score.matches, score.missed, score.malformed, score.false) == ([], [0, 1], [0], [])


def test_a_large_object_is_not_found_if_it_is_merged_with_a_small_one():
    small = box((30, 20, 60), (55, 45, 85))
    assert match_meshes([LEFT, small], [LEFT + small]).missed == [0, 1]


def test_a_thin_object_that_is_missed_does_not_cost_the_one_beneath_it():
    thin = box((10, 10, 60), (90, 50, 65))
    score = match_meshes([LEFT, thin], [LEFT])
    assert (pairs(score), score.missed) == ([(0, 0)], [1])


@pytest.mark.parametrize("spans_mm", [[(0, 40)], [(0, 50), (50, 100)], [(0, 67), (67, 100)]])
def test_fragments_do_not_find_their_object(spans_mm):
    score = match_meshes([LEFT], [box((low, 0, 0), (high, 60, 60)) for low, high in spans_mm])
    assert (score.missed, score.malformed) == ([0], list(range(len(spans_mm))))


def test_half_of_a_small_object_does_not_find_it():
    assert match_meshes([box((0, 0, 0), (40, 40, 40))], [box((0, 0, 0), (20, 40, 40))]).missed == [0]


def test_an_object_with_much_of_the_table_attached_is_not_found():
    assert match_meshes([LEFT], [LEFT + box((-60, -60, -3), (160, 120, 0))]).missed == [0]


def test_a_body_where_there_is_no_object_is_false():
    score = match_meshes([LEFT], [box((300, 0, 0), (330, 30, 30)), LEFT])
    assert (pairs(score), score.false, score.malformed) == ([(0, 1)], [0], [])
    assert match_meshes([], [LEFT]).false == [0]
    assert match_meshes([LEFT], []).missed == [0]


@pytest.mark.slow
def test_the_table_pools_objects_and_counts_those_of_a_refused_scan_as_missed():
    errors = {"a": 0.001, "b": 0.002, "c": 0.006}
    built = {"surface_errors_m": errors, "missed": ["d"], "malformed": 1, "false": 2, "refusal": None}
    refused = {"surface_errors_m": {}, "missed": ["a", "b"], "malformed": 0, "false": 0, "refusal": "No."}
    _, *rows = tabulate_scores([dict.fromkeys(CAPTURES, score) for score in (built, refused)])
    assert rows == [[capture, "2", "3 of 6 (50%)", "1", "2", "3.00 mm", "1"] for capture in CAPTURES]
