import cv2
import numpy as np
import pytest
import trimesh
from scipy.spatial import Delaunay

from tests.reconstruct.found_objects import arc, can, find_objects, find_on_table
from tests.reconstruct.stages import BLUE, GREY, TAN, block, cup, orbit, table, write_scan

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("poses", [arc(30), arc(0, count=1)], ids=["a narrow arc", "one frame"])
def test_a_box_has_a_back_and_a_can_is_round(tmp_path, poses):
    things = [block((0.085, 0.085, 0.085), (0.03, -0.08, 0)), can(0.035, 0.1, (-0.03, 0.08, 0))]
    found = find_on_table(tmp_path, things, poses)
    for number, (truth, _) in zip(found.assert_are(things, within=0.005), things, strict=True):
        body = found.result.bodies[number]
        assert trimesh.Trimesh(*body.mesh).volume == pytest.approx(truth.volume, rel=0.12)
        assert body.unseen.share > 0.25


@pytest.mark.parametrize("poses", [orbit(12, elevations=(30,)), arc(30, 35)], ids=["an orbit", "an arc"])
def test_a_cup_is_hollow_down_to_a_floor_that_was_not_seen(tmp_path, poses):
    things = [cup((0, 0, 0), radius=0.04, height=0.11, wall=0.007)]
    found = find_on_table(tmp_path, things, poses)
    found.assert_are(things, within=0.005)
    (body,) = found.result.bodies
    hulls = [Delaunay(found.in_stage(body, piece.vertices)) for piece in body.convex_pieces]
    axis = np.outer(np.arange(0.001, 0.11, 0.002), (0, 0, 1))
    solid = np.any([hull.find_simplex(axis) >= 0 for hull in hulls], axis=0)
    assert solid[0] and axis[solid, 2].max() < 0.02


@pytest.mark.parametrize(
    ("color", "floor", "has_floor", "is_assumed"),
    [(BLUE, 0, False, False), (BLUE, 0.0005, True, False), (TAN, 0.003, True, False), (TAN, 0, True, True)],
    ids=["a ring", "a thin floor", "a floor of the table's colour", "a ring of the table's colour"],
)
def test_a_ring_is_open_where_the_table_shows_through_it(tmp_path, color, floor, has_floor, is_assumed):
    things = [(trimesh.creation.annulus(0.045, 0.05, 0.03).apply_translation((0, 0, 0.015)), color)]
    if floor:
        things.append(can(0.046, floor, color=color))
    found = find_on_table(tmp_path, things, orbit(10, elevations=(40, 65)))
    found.assert_are(things[:1], within=0.005)
    (body,) = found.result.bodies
    hulls = [Delaunay(found.in_stage(body, piece.vertices)) for piece in body.convex_pieces]
    inside = np.mgrid[-0.024:0.025:0.008, -0.024:0.025:0.008, 0.0005:0.02:0.001].transpose(1, 2, 3, 0)
    covered = np.any([hull.find_simplex(inside) >= 0 for hull in hulls], axis=(0, 3))
    assert (covered == has_floor).all()
    assert bool(found.result.assumed_floors) == is_assumed


def test_a_thing_whose_sides_give_no_depth_still_reaches_the_support(tmp_path):
    def sides(points):
        return (points[..., 2] > 1e-4) & (points[..., 2] < 0.0499)

    found = find_on_table(tmp_path, [block((0.1, 0.08, 0.05))], orbit(10), blind=sides)
    assert found.sizes() == pytest.approx(np.array([(0.1, 0.08, 0.05)]), abs=0.007)


def test_a_ball_whose_foot_is_hidden_is_round(tmp_path):
    ball = trimesh.creation.icosphere(3, 0.03).apply_translation((0.1, 0.1, 0.03)), GREY
    found = find_on_table(tmp_path, [ball], orbit(10))
    found.assert_are([ball], within=0.003)
    assert trimesh.Trimesh(*found.result.bodies[0].mesh).volume == pytest.approx(ball[0].volume, rel=0.12)


def test_depth_that_bleeds_over_the_edges_does_not_swell_an_object(tmp_path):
    things = [block((0.085, 0.085, 0.085), (0, y, 0)) for y in (-0.13, 0.13)]
    scan = write_scan(tmp_path / "scan", [*table(), *things], arc(30, count=4), 1.3)
    for path in scan.glob("*.depth.png"):
        depth = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        nearest = cv2.erode(np.where(depth > 0, depth, 65535).astype(np.uint16), np.ones((5, 5)))
        cv2.imwrite(str(path), np.where(depth > nearest.astype(int) + 30, nearest, depth))
    swollen, bounded = (find_objects(scan, segmenter).sizes() for segmenter in ("geometry", "sam2"))
    assert swollen.max() > 0.091
    assert bounded == pytest.approx(np.full((2, 3), 0.085), abs=0.005)
