import numpy as np
import pytest

from reconstruct.physics.settling import measure_drifts, settle_objects, stabilize_objects
from reconstruct.scene.reader import read_manifest
from tests.simbridge.scenes import Thing, block, write_scene

CUBE = block(0.05, 0.05, 0.05)


def stored(folder, things, **heights):
    manifest = read_manifest(write_scene(folder, things))
    for entry in manifest.objects:
        entry.scene_from_object[2][3] = heights.get(entry.name, 0.0)
    return manifest


def test_things_that_overlap_or_hover_come_to_rest_nearby(tmp_path):
    things = {
        "left": Thing(CUBE),
        "right": Thing(CUBE, (0.047, 0)),
        "top": Thing(block(0.03, 0.03, 0.03), (-0.005, 0)),
    }
    manifest = stored(tmp_path, things, top=0.054)
    rested = settle_objects(tmp_path, manifest)
    assert (
        max(measure_drifts(tmp_path, manifest, 1)) > 0.003
        and max(measure_drifts(tmp_path, rested, 10)) < 0.001
    )
    left, right, top = (np.array(entry.scene_from_object)[:3, 3] for entry in rested.objects)
    assert (right - left)[0] == pytest.approx(0.05, abs=0.001) and top[2] == pytest.approx(0.05, abs=0.0005)


def test_what_falls_is_fixed_with_a_warning_and_the_rest_is_untouched(tmp_path):
    manifest = stored(tmp_path, {"sound": Thing(CUBE), "beyond": Thing(CUBE, (0.52, 0))})
    rested = settle_objects(tmp_path, manifest)
    assert (rested.objects, rested.fixtures) == (manifest.objects[:1], manifest.objects[1:])
    assert "beyond does not stay" in rested.quality.warnings[0]


def test_only_objects_that_touch_another_get_friction_anchors(tmp_path):
    things = {"low": Thing(CUBE), "high": Thing(CUBE), "alone": Thing(CUBE, (0.2, 0))}
    rested = settle_objects(tmp_path, stored(tmp_path, things, high=0.05))
    assert [entry.friction_anchor for entry in rested.objects] == [True, True, False]
    assert ["friction_anchor" in (tmp_path / entry.urdf).read_text() for entry in rested.objects] == [
        True,
        True,
        False,
    ]


def test_an_overhanging_object_is_balanced_where_it_was_scanned(tmp_path):
    things = {"low": Thing(CUBE), "plank": Thing(block(0.12, 0.04, 0.01), (0.032, 0))}
    manifest = stored(tmp_path, things, plank=0.05)
    steadied = stabilize_objects(tmp_path, manifest, [np.zeros(3), np.array([0, 0, 0.05])])
    assert (
        measure_drifts(tmp_path, manifest, 1)[1] > 0.02 and max(measure_drifts(tmp_path, steadied, 5)) < 0.001
    )
    assert steadied.objects[0].center_of_mass == manifest.objects[0].center_of_mass
    assert steadied.objects[1].scene_from_object == manifest.objects[1].scene_from_object
