"""Segmentation with the real SAM 2.1, whose weights are downloaded once."""

import shutil

import numpy as np
import pytest
import torch

import reconstruct
from reconstruct.config import BuildConfig
from reconstruct.fusion.footprints import convex_hull_2d, distance_outside_hull, enclosing_rectangle
from reconstruct.segmentation.instances import segment_objects
from reconstruct.stages.fusion import fuse_scan
from reconstruct.stages.segmentation import make_segmenter
from tests.reconstruct.found_objects import arc, can, find_objects, find_on_table
from tests.reconstruct.stages import BLUE, GREEN, GREY, RED, block, orbit, table, write_scan

pytestmark = pytest.mark.slow

SKIN = (0.85, 0.6, 0.5)


def test_flush_boxes_are_two_objects_and_a_label_is_none(tmp_path):
    boxes = [block((0.07, 0.09, 0.03), (-0.035, 0, 0)), block((0.07, 0.09, 0.03), (0.035, 0, 0), GREEN)]
    labeled = block((0.1, 0.08, 0.07), (0, -0.15, 0), BLUE)
    label = block((0.06, 0.045, 0.0002), (0, -0.15, 0.07), (0.95, 0.95, 0.9))
    found = find_on_table(tmp_path, [*boxes, labeled, label], orbit(6, elevations=(40, 60)), "sam2")
    found.assert_are([*boxes, labeled], within=0.007)


def test_an_object_without_depth_gets_its_shape_from_silhouettes_and_a_stain_is_none(tmp_path):
    black, stain = can(0.03, 0.11, (0.06, 0, 0), (0.05, 0.05, 0.05)), can(0.035, 0.0001, (-0.1, 0, 0), BLUE)

    def on_either(points):
        return np.linalg.norm(np.abs(points[..., :2] + (0.02, 0)) - (0.08, 0), axis=-1) < 0.036

    found = find_on_table(tmp_path, [black, stain], orbit(6, elevations=(35, 50)), "sam2", blind=on_either)
    found.assert_are([black], within=0.006)
    assert found.result.depthless == [0]


def test_an_empty_table_with_a_print_on_it_has_no_object(tmp_path):
    found = find_on_table(tmp_path, [block((0.09, 0.06, 0.0001), color=RED)], orbit(4), "sam2")
    assert found.result.bodies == []
    assert any("No movable object" in warning.text for warning in found.warnings)


def test_a_hand_that_moves_through_the_scan_is_left_out_with_a_warning(tmp_path):
    things, poses = [block((0.08, 0.06, 0.06), (-0.06, 0, 0))], orbit(12)
    scan = write_scan(tmp_path / "scan", [*table(), *things], poses, 1.3)
    hand = block((0.1, 0.09, 0.05), (0.1, 0.02, 0), SKIN)
    disturbed = write_scan(tmp_path / "disturbed", [*table(), *things, hand], poses[:4], 1.3)
    shutil.copytree(disturbed, scan, dirs_exist_ok=True)
    found = find_objects(scan, "sam2")
    found.assert_are(things)
    assert any("Something moved in 4 of" in warning.text for warning in found.warnings)


def test_an_arm_that_reaches_into_a_single_frame_is_no_object(tmp_path):
    things = [block((0.08, 0.06, 0.06), (0, -0.1, 0))]
    arm = [block((0.09, 0.1, 0.03), (0, 0.06, 0.09), SKIN), block((0.06, 0.7, 0.06), (0, 0.46, 0.08), GREY)]
    find_on_table(tmp_path, things + arm, arc(0, count=1), "sam2").assert_are(things, within=0.006)


def test_an_object_behind_clutter_is_movable_though_the_table_around_it_is_hidden(tmp_path):
    wall = block((0.05, 0.5, 0.1), (0.05, 0, 0), GREEN)
    behind = block((0.06, 0.08, 0.16), (-0.12, 0, 0), BLUE)
    found = find_on_table(tmp_path, [wall, behind], orbit(1, 0.75, elevations=(22,)), "sam2")
    assert sorted(found.sizes()[:, 2]) == pytest.approx([0.1, 0.16], abs=0.01)


def test_the_real_carton_is_one_object_apart_from_its_contents(real_data, tmp_path):
    config, cpu = BuildConfig(real_data / "scans" / "box", tmp_path), torch.device("cpu")
    scan = reconstruct.read_scan(config.scan)
    fusion = fuse_scan(scan, config, cpu)
    found = segment_objects(
        fusion.analyze_surface(), fusion.frames.training, make_segmenter(scan, config, cpu)
    )
    carton, *contents = (instance.points[:, :2] for instance in found.instances)
    assert enclosing_rectangle(carton)[1] == pytest.approx([0.48, 0.29], abs=0.04)
    assert len(contents) >= 4
    for points in contents:  # None is a wall of the carton, or takes in the papers beside it.
        assert enclosing_rectangle(points)[1][0] < 0.26
        assert distance_outside_hull(convex_hull_2d(carton), points).max() < 0.03
