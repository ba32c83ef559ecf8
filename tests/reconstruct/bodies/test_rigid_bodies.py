from itertools import pairwise

import numpy as np
import pytest
import trimesh

from reconstruct.bodies.background_collision import remove_faces_in_hulls
from reconstruct.core.transforms import transform_points
from reconstruct.scene.supports import is_over_support
from reconstruct.scene.triangles import Triangles
from tests.reconstruct.found_objects import can, find_objects, find_on_table
from tests.reconstruct.stages import BLUE, GREEN, GREY, TAN, block, cup, orbit, write_scan


@pytest.mark.slow
def test_objects_are_closed_true_to_size_and_hollow_where_they_were(tmp_path):
    things = [block((0.12, 0.07, 0.1), (-0.08, 0, 0)), cup((0.08, 0.03, 0))]
    found = find_on_table(tmp_path, things, orbit())
    assert found.result.supports[0].size[:2] == pytest.approx((0.8, 0.6), abs=0.015)
    bodies = [found.result.bodies[number] for number in found.assert_are(things, within=0.003)]
    for body, (truth, _) in zip(bodies, things, strict=True):
        mesh = trimesh.Trimesh(*body.mesh)
        assert mesh.is_volume
        assert mesh.volume == pytest.approx(truth.volume, rel=0.12)
        true_trace = np.trace(truth.moment_inertia) / truth.mass
        assert np.trace(body.inertia) / body.mass == pytest.approx(true_trace, rel=0.15)
        assert found.in_stage(body, body.center_of_mass) == pytest.approx(truth.center_mass, abs=0.003)
    assert len(bodies[0].convex_pieces) == 1
    pieces = [trimesh.Trimesh(*piece) for piece in bodies[1].convex_pieces]
    assert all(piece.is_convex for piece in pieces)
    assert sum(piece.volume for piece in pieces) < 1.35 * things[1][0].volume  # Its hull is 2.1 times that.


@pytest.mark.slow
def test_stacked_objects_know_their_carrier_and_do_not_overlap(tmp_path):
    things = [
        block((0.16, 0.12, 0.04)),
        block((0.08, 0.07, 0.04), (0.02, 0, 0.04), GREEN),
        can(0.018, 0.04, (0.025, 0.005, 0.08)),
    ]
    found = find_on_table(tmp_path, things)
    order = found.assert_are(things)
    assert [found.result.surface_points[number].supporting_body for number in order] == [
        0,
        order[0] + 1,
        order[1] + 1,
    ]
    bodies = [found.result.bodies[number] for number in order]
    heights = [
        np.concatenate([found.in_stage(body, piece.vertices)[:, 2] for piece in body.convex_pieces])
        for body in bodies
    ]
    gaps = [upper.min() - lower.max() for lower, upper in pairwise(heights)]
    assert gaps == pytest.approx([0.0005] * 2, abs=0.001)
    assert len(found.result.supports) == 1


@pytest.mark.slow
def test_a_shelf_is_a_support_and_what_stands_on_it_is_an_object(tmp_path):
    fixed = [block((0.8, 0.04, 0.9), (0, 0.2, 0), GREY), block((0.5, 0.16, 0.02), (0, 0.1, 0.1), GREY)]
    things = [
        block((0.05, 0.05, 0.05), (0.03, 0.09, 0.12)),
        block((0.06, 0.05, 0.05), (-0.03, -0.1, 0), BLUE),
    ]
    found = find_on_table(tmp_path, fixed + things, orbit(36, 0.55, (25, 50), target=(0, 0.03, 0.07))[19:])
    found.assert_are(things, within=0.005)
    shelf = next(each for each in found.result.supports if each.scene_from_support[2][3] > 0.05)
    assert shelf.scene_from_support[2][3] == pytest.approx(0.12, abs=0.002)
    assert shelf.size[:2] == pytest.approx((0.5, 0.16), abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0.06, 0.16])
def test_two_tables_carry_their_own_objects_and_nothing_collides_between_them(tmp_path, gap):
    tables = [
        block((0.5, 0.5, 0.02), (-0.22, 0, -0.02), TAN),
        block((0.2, 0.3, 0.02), (0.13 + gap, 0, -0.02), TAN),
    ]
    things = [block((0.06, 0.05, 0.05), (-0.06, 0, 0)), block((0.05, 0.05, 0.06), (0.09 + gap, 0, 0), BLUE)]
    floor = block((6, 6, 0.1), (0, 0, -0.5), GREY)
    found = find_objects(write_scan(tmp_path / "scan", [*tables, floor, *things], orbit(10, 0.6, (55, 75))))
    found.assert_are(things)
    places = np.array([(-0.06, 0, 0), (0.09 + gap, 0, 0), (0.03 + gap / 2, 0, 0)])
    places = transform_points(np.linalg.inv(found.stage_from_scene), places)
    level = [each for each in found.result.supports if abs(each.scene_from_support[2][3]) < 0.1]
    assert [is_over_support(each, places).tolist() for each in level] == [
        [True, False, False],
        [False, True, False],
    ]
    assert [each.name for each in level] == ["support", "support_2"]
    fixed = transform_points(found.stage_from_scene, found.result.collision.vertices)
    assert not (np.abs(fixed - (0.03 + gap / 2, 0, 0)) < (gap / 2 - 0.015, 0.15, 0.1)).all(axis=1).any()


@pytest.mark.slow
def test_a_wall_stays_fixed_and_can_be_collided_with(tmp_path):
    things = [block((0.8, 0.05, 0.9), (0, 0.25, 0), GREY), block((0.06, 0.05, 0.05))]
    found = find_on_table(tmp_path, things, orbit(24)[13:])
    assert len(found.result.bodies) == 1
    fixed = transform_points(found.stage_from_scene, found.result.collision.vertices)
    over_table = fixed[(np.abs(fixed[:, 0]) < 0.35) & (np.abs(fixed[:, 1]) < 0.25) & (fixed[:, 2] > -0.1)]
    assert len(over_table) > 20
    assert over_table[:, 1] == pytest.approx(0.225, abs=0.01)


@pytest.mark.slow
def test_the_side_that_no_camera_saw_is_named(tmp_path):
    poses = [
        pose for pose in orbit(32, elevations=(30, 60)) if pose[0, 3] > -0.02
    ]  # The first looks along -x.
    (body,) = find_on_table(tmp_path, [block((0.08, 0.08, 0.08))], poses).result.bodies
    assert body.unseen.side == "back" and 0.1 < body.unseen.share < 0.22  # One face of five.


def test_a_face_that_cuts_a_body_is_dropped_though_its_corners_are_outside():
    cube = trimesh.creation.box((0.02, 0.02, 0.02)).vertices
    through = np.array([(-0.2, -0.1, 0), (0.2, -0.1, 0), (0, 0.2, 0)])
    beside = np.array([(0, 0.1, 0), (0.1, 0, 0), (0.1, 0.1, 0)])
    kept = remove_faces_in_hulls(
        [cube], Triangles(np.concatenate([through, beside]), np.arange(6).reshape(2, 3)), 0.003
    )
    np.testing.assert_array_equal(kept.vertices[kept.faces], [beside])
