from dataclasses import replace

import numpy as np
import pytest

from reconstruct.core.transforms import invert, look_at, make_pose, rotation_about_z, transform_points
from reconstruct.scene.manifest import Manifest, Robot
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.splat_ply import read_ply, write_ply
from simbridge import InputError
from simbridge.placement import place_robot_and_cameras
from tests.simbridge.episodes import expert_succeeds
from tests.simbridge.scenes import Thing, block, write_scene


def place(scene):
    return place_robot_and_cameras(scene.folder, scene.manifest)


def with_manifest(scene, **fields):
    return replace(scene, manifest=scene.manifest.model_copy(update=fields))


def test_the_robot_faces_every_object_from_within_reach(table_scene):
    manifest = place_robot_and_cameras(table_scene.folder, table_scene.manifest)
    base_from_scene = invert(np.array(manifest.robot.scene_from_base))
    for entry in manifest.objects:
        x, y, z = transform_points(base_from_scene, np.array(entry.scene_from_object)[:3, 3])
        assert 0.3 < np.hypot(x, y) < 0.75
        assert x > abs(y)
        assert z == pytest.approx(0)


def test_the_fixed_camera_shows_every_object(table_scene):
    cameras = place_robot_and_cameras(table_scene.folder, table_scene.manifest).cameras
    assert [(camera.name, camera.mount) for camera in cameras] == [("fixed", "scene"), ("wrist", "tool")]
    fixed = cameras[0]
    ids = table_scene.render(fixed.intrinsics, fixed.mount_from_camera, fixed.width, fixed.height).ids
    assert (np.bincount(ids.ravel(), minlength=5) > 100).all()
    assert not ids[[0, -1]].any() and not ids[:, [0, -1]].any()


def test_the_fixed_camera_backs_off_and_comes_down_from_a_close_overhead_scan(table_scene):
    overhead = look_at((0.0, 0.1, 0.4), (0, 0, 0))
    cameras = [table_scene.manifest.scan_cameras[0].model_copy(update={"mount_from_camera": overhead})]
    x, y, z = np.array(place(with_manifest(table_scene, scan_cameras=cameras)).cameras[0].mount_from_camera)[
        :3, 3
    ]
    assert np.hypot(y, z) > 0.7
    assert abs(x) < 0.05 and 50 < np.degrees(np.arctan2(z, y)) < 60


@pytest.mark.parametrize("side", [1, -1])
def test_the_fixed_camera_looks_toward_what_the_scan_saw(tmp_path, side):
    folder = write_scene(tmp_path / "scene", {"cube": Thing(block(0.04, 0.04, 0.04))}, table=(1.4, 1.0))
    splats, manifest = read_ply(folder / "background/splats.ply"), read_manifest(folder)
    write_ply(folder / "background/splats.ply", splats[side * splats.means[:, 0] < 0.2])
    poses = [look_at((x, 0, 0.5), (0, 0, 0)) for x in (0.56, -0.56)]
    cameras = [manifest.scan_cameras[0].model_copy(update={"mount_from_camera": pose}) for pose in poses]
    robot = Robot(model="panda", scene_from_base=make_pose(rotation_about_z(np.pi / 2), (0, -0.5, 0)))
    placed = place_robot_and_cameras(
        folder, manifest.model_copy(update={"scan_cameras": cameras, "robot": robot})
    )
    assert side * placed.cameras[0].mount_from_camera[0][3] > 0.4


def test_a_placed_manifest_is_stored_and_kept_as_it_is(table_scene):
    manifest = place_robot_and_cameras(table_scene.folder, table_scene.manifest)
    stored = Manifest.model_validate_json(manifest.model_dump_json())
    assert stored == manifest == place_robot_and_cameras(table_scene.folder, table_scene.manifest)
    assert place(replace(table_scene, manifest=stored)) is stored


def test_the_users_own_robot_or_cameras_are_kept(table_scene):
    robot = Robot(model="panda", scene_from_base=make_pose(rotation_about_z(np.pi / 2), (0, -0.5, 0)))
    manifest = place(with_manifest(table_scene, robot=robot))
    assert (manifest.robot, len(manifest.cameras)) == (robot, 2)
    cameras = table_scene.manifest.scan_cameras[:1]
    manifest = place(with_manifest(table_scene, cameras=cameras))
    assert (manifest.robot.model, manifest.cameras) == ("panda", cameras)


@pytest.mark.slow
def test_the_robot_comes_from_the_only_open_side(scene_of, open_env):
    sides = [wall for x in (-0.4, 0.4) for wall in block(0.3, 2, 1, at=(x, 0, 0))]
    scene = scene_of(
        {"box": Thing(block(0.05, 0.04, 0.05))}, fixtures=sides + block(1, 1, 1, at=(0, -0.7, 0))
    )
    env = open_env(scene, "lift")
    x, y, _ = env.world.robot.scene_from_base[:3, 3]
    assert abs(x) < 0.1 and y > 0.3
    assert expert_succeeds(env, seed=1000)


@pytest.mark.slow
def test_of_objects_spread_over_a_room_the_largest_group_is_served(scene_of, open_env):
    places = {"alone": (0, 0), "left": (1.5, 0.1), "right": (1.5, -0.1)}
    scene = scene_of({name: Thing(block(0.05, 0.04, 0.05), at) for name, at in places.items()}, table=(5, 5))
    assert open_env(scene, "push").target in ("left", "right")
    with pytest.raises(InputError, match=r"alone .* m from the robot's base, beyond the outstretched arm"):
        open_env(scene, "push", "alone")


def test_a_scene_with_no_room_warns_and_its_tasks_are_refused(scene_of, open_env, caplog):
    scene = scene_of({}, fixtures=block(5, 5, 0.05, at=(0, 0, 0.45)))
    with pytest.raises(InputError, match="no room to move"):
        open_env(scene, "reach")
    assert "No place has room for the robot" in caplog.text


def test_an_unknown_robot_is_refused(table_scene):
    with pytest.raises(InputError, match=r"Unknown robot 'ur5'.*panda"):
        place(with_manifest(table_scene, robot=Robot(model="ur5", scene_from_base=np.eye(4))))
