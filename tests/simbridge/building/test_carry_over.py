import shutil
from dataclasses import replace

import numpy as np
import pytest
import trimesh

import simbridge
from reconstruct.core.transforms import make_pose
from reconstruct.runtime.atomic_output import open_atomic_output, open_draft_folder
from reconstruct.scene.manifest import ColorMap, Robot
from reconstruct.scene.previous import PreviousScene, read_previous_scene
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.writer import write_manifest
from simbridge import load_scene
from simbridge.building.carry_over import carry_over_edits
from simbridge.placement import place_robot_and_cameras
from tests.simbridge.models import write_arm
from tests.simbridge.scenes import Thing, block, write_scene

THINGS = [
    Thing(block(0.06, 0.04, 0.08), (-0.15, 0)),
    Thing(block(0.04, 0.04, 0.04), (-0.03, 0)),
    Thing(block(0.04, 0.04, 0.05), (0.011, 0)),
    Thing(block(0.05, 0.03, 0.03), (0.15, 0)),
    Thing(block(0.07, 0.05, 0.1), (0, 0.15)),
]
FIRST = """
merge = [{objects = ["object_2", "object_3"], name = "pair"}]
add = [{name = "cube", mesh = "cube.obj", position = [0, -0.15]}]
objects.object_1 = {name = "mug", mass = 0.31, friction = 0.5}
objects.object_4.drop = true
objects.object_5 = {name = "jar"}
supports.table.friction = 0.7
robot = {description = "arm.toml", position = [-0.4, 0.1], yaw_degrees = 10}
"""
SECOND = """
split = [{object = "jar", names = ["glass", "lid"], at = 0.08}]
objects.pair = {name = "pot", fixed = true}
objects.glass.mass = 0.2
"""
PANDA = Robot(model="panda", scene_from_base=np.eye(4))


def write_build(folder, things=THINGS, shift=0.0, wall=0.3):
    """With a `shift`, the same place comes out with another origin."""
    moved = {
        f"object_{n}": replace(t, position=np.add(t.position, (shift, 0))) for n, t in enumerate(things, 1)
    }
    write_scene(folder, moved, fixtures=block(0.02, 0.6, 0.4, (wall + shift, 0, 0)))
    return read_manifest(folder).model_copy(
        update={"scene_from_scan": make_pose(None, (shift, 0, 0)).tolist()}
    )


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    home = tmp_path_factory.mktemp("earlier")
    write_build(scene := home / "scene")
    shutil.copy(write_arm(home), home / "spare.toml")
    trimesh.creation.box((0.03,) * 3).export(home / "cube.obj")
    for text in (FIRST, SECOND):
        (home / "edits.toml").write_text(text)
        manifest = simbridge.edit(scene, home / "edits.toml").manifest
    colors = ColorMap(matrix=0.9 * np.eye(3), offset=[0, 0, 0], power=1.1)
    cameras = [each.model_copy(update={"calibrated": True, "color_map": colors}) for each in manifest.cameras]
    write_manifest(scene, manifest.model_copy(update={"cameras": cameras}))
    return PreviousScene(scene, read_manifest(scene), {}, [])


def rebuild(folder, manifest, earlier, keeps_robot=True):
    manifest, unplaced_robot, lost = carry_over_edits(folder, manifest, PANDA, earlier, keeps_robot)
    write_manifest(folder, place_robot_and_cameras(folder, manifest, unplaced_robot))
    return load_scene(folder).manifest, "; ".join(lost)


@pytest.mark.slow
def test_at_another_quality_everything_is_kept(earlier, tmp_path):
    new, lost = rebuild(tmp_path, write_build(tmp_path), earlier)
    old = earlier.manifest
    assert lost == ""
    assert {each.name: each for each in new.objects} == {each.name: each for each in old.objects}
    for field in ("fixtures", "supports", "robot", "cameras", "edits"):
        assert getattr(new, field) == getattr(old, field)


@pytest.mark.slow
def test_in_a_longer_scan_of_the_place_what_is_found_again_is_kept_and_the_rest_is_named(earlier, tmp_path):
    new, lost = rebuild(tmp_path, write_build(tmp_path, THINGS[::-1], shift=0.05), earlier)
    objects = {each.name: each for each in new.objects}
    assert (objects["mug"].mass.value, objects["mug"].friction.source) == (0.31, "measured")
    assert objects["mug"].scene_from_object[0][3] == pytest.approx(-0.1, abs=0.002)
    assert objects["cube"].scene_from_object[0][3] == pytest.approx(0.05, abs=0.002)
    assert (new.robot.source, new.robot.scene_from_base[0][3]) == ("measured", pytest.approx(-0.35))
    old_x, new_x = (manifest.cameras[0].mount_from_camera[0][3] for manifest in (earlier.manifest, new))
    assert new_x - old_x == pytest.approx(0.05) and new.supports[0].friction.value == 0.7
    assert "merges and splits" in lost and "pot" in lost and "mug" not in lost and "camera" not in lost


@pytest.mark.slow
def test_in_a_scan_of_another_place_only_what_belongs_to_the_robot_is_kept(earlier, tmp_path):
    new, lost = rebuild(tmp_path, write_build(tmp_path, THINGS[:1], shift=0.05, wall=-0.4), earlier)
    assert [each.name for each in new.objects] == ["object_1"] and new.objects[0].mass.source == "assumed"
    assert (new.robot.model, new.robot.source) == (earlier.manifest.robot.model, "assumed")
    assert [camera.calibrated for camera in new.cameras] == [False, True]
    assert all(words in lost for words in ("mug", "cube", "robot's place", "camera fixed", "table"))


@pytest.mark.slow
def test_another_robot_takes_neither_the_old_ones_place_nor_its_camera(earlier, tmp_path):
    new, lost = rebuild(tmp_path, write_build(tmp_path), earlier, keeps_robot=False)
    assert (new.robot.model, new.robot.source) == ("panda", "assumed")
    assert [camera.calibrated for camera in new.cameras] == [True, False]
    assert "robot is now panda" in lost and "camera wrist" in lost and "mug" not in lost


def test_a_given_place_and_a_change_by_hand_before_an_edit_are_not_lost_in_silence(tmp_path):
    with open_draft_folder(scene := tmp_path / "scene", "scene") as draft:
        write_build(draft, THINGS[:1])
    with (scene / "objects/object_1/collision.obj").open("a") as file:
        file.write("# mine\n")
    (tmp_path / "edits.toml").write_text("objects.object_1 = {name = 'mug', yaw_degrees = 40}")
    simbridge.edit(scene, tmp_path / "edits.toml")
    with open_atomic_output(scene, "scene") as claim:
        _, lost = rebuild(
            claim.draft, write_build(claim.draft, THINGS[:1], shift=0.05), read_previous_scene(claim)
        )
    assert "by hand to objects/object_1/collision.obj" in lost and "the place that mug was given" in lost
