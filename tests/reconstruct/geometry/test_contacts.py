import numpy as np
import pytest
import trimesh

from reconstruct.transforms import transform_points
from tests.reconstruct.geometry.test_layout import laid_out
from tests.reconstruct.stages import BLUE, GREEN, GREY, RED, SCAN_FROM_STAGE, block, orbit, table, write_scan


def can(radius, height, at=(0, 0, 0), color=BLUE):
    return trimesh.creation.cylinder(radius, height).apply_translation(np.add(at, (0, 0, height / 2))), color


def layout_of(tmp_path, things, poses=None):
    layout, frame = laid_out(
        write_scan(tmp_path / "scan", [*table(), *things], poses or orbit(18, elevations=(20, 45, 70)), 1.3)
    )
    return layout, np.linalg.inv(frame @ SCAN_FROM_STAGE)


def assert_found(layout, stage_from_scene, things, within=0.004):
    """Returns the number of each thing's body."""
    corners = [
        transform_points(stage_from_scene @ b.scene_from_object, b.mesh.vertices) for b in layout.bodies
    ]
    boxes = np.array([(points.min(axis=0), points.max(axis=0)) for points in corners])
    assert len(boxes) == len(things)
    order = [int(np.abs(boxes - mesh.bounds).sum(axis=(1, 2)).argmin()) for mesh, _ in things]
    assert boxes[order] == pytest.approx(np.array([mesh.bounds for mesh, _ in things]), abs=within)
    return order


def test_things_on_one_another_are_separate_and_know_their_carrier(tmp_path):
    things = [
        block((0.16, 0.12, 0.04)),
        block((0.08, 0.07, 0.04), (0.02, 0, 0.04), GREEN),
        can(0.018, 0.04, (0.025, 0.005, 0.08)),
    ]
    layout, frame = layout_of(tmp_path, things)
    low, middle, top = assert_found(layout, frame, things)
    assert [layout.skins[k].carrier for k in (low, middle, top)] == [0, low + 1, middle + 1]
    assert layout.bodies[low].mass == pytest.approx(500 * things[0][0].volume, rel=0.08)


def test_a_thing_that_overhangs_its_carrier_is_separate(tmp_path):
    things = [block((0.06, 0.06, 0.07)), block((0.1, 0.09, 0.03), (0.005, 0, 0.07), GREEN)]
    assert_found(*layout_of(tmp_path, things), things, within=0.006)


@pytest.mark.parametrize(
    "things",
    [
        [can(0.035, 0.08, (-0.036, 0, 0)), can(0.035, 0.11, (0.036, 0, 0))],
        [block((0.07, 0.1, 0.05), (-0.036, 0, 0)), block((0.07, 0.06, 0.1), (0.036, 0, 0), GREEN)],
    ],
    ids=["a narrow contact", "unlike colours"],
)
def test_things_two_millimetres_apart_are_separate(tmp_path, things):
    assert_found(*layout_of(tmp_path, things), things, within=0.006)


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
    assert_found(*layout_of(tmp_path, parts), [whole])


def test_a_shelf_is_a_support_and_what_stands_on_it_is_an_object(tmp_path):
    fixed = [block((0.8, 0.04, 0.9), (0, 0.2, 0), GREY), block((0.5, 0.16, 0.02), (0, 0.1, 0.1), GREY)]
    things = [
        block((0.05, 0.05, 0.05), (0.03, 0.09, 0.12)),
        block((0.06, 0.05, 0.05), (-0.03, -0.1, 0), BLUE),
    ]
    layout, frame = layout_of(
        tmp_path, fixed + things, orbit(36, 0.55, (25, 50), target=(0, 0.03, 0.07))[19:]
    )
    assert_found(layout, frame, things, within=0.005)
    shelf = next(each for each in layout.supports if each.scene_from_support[2][3] > 0.05)
    assert shelf.scene_from_support[2][3] == pytest.approx(0.12, abs=0.002)
    assert shelf.size[:2] == pytest.approx((0.5, 0.16), abs=0.025)


def test_a_sheet_is_an_object_but_a_print_on_the_table_is_not(tmp_path):
    sheet, printed = (
        block((0.09, 0.06, 0.004), (0.07, 0, 0)),
        block((0.09, 0.06, 0.0001), (-0.07, 0, 0), BLUE),
    )
    assert_found(*layout_of(tmp_path, [sheet, printed]), [sheet], within=0.003)


def test_the_side_that_no_camera_saw_is_named(tmp_path):
    poses = [
        pose for pose in orbit(32, elevations=(30, 60)) if pose[0, 3] > -0.02
    ]  # The first looks along -x.
    layout, _ = layout_of(tmp_path, [block((0.08, 0.08, 0.08))], poses)
    (body,) = layout.bodies
    assert body.unseen.side == "back" and 0.1 < body.unseen.share < 0.2  # One face of five, less its edges.
