from dataclasses import replace

import numpy as np
import pytest

from reconstruct.core.transforms import invert, look_at, pose_from_xyzw, transform_points
from simbridge.rendering.camera_placement import resize_camera
from tests.simbridge.episodes import STAY_CLOSED, expert_episode, repeat


def ray_cast(env, camera, stride=3):
    """The body and the depth that PyBullet's collision shapes have at every few pixels."""
    rows, columns = np.mgrid[: camera.height : stride, : camera.width : stride].reshape(2, -1)
    rays = np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(camera.intrinsics).T
    pose = env.snapshot().scene_from_camera(camera)
    hits = env.world.client.cast_rays(np.tile(pose[:3, 3], (len(rays), 1)), transform_points(pose, 3 * rays))
    return (rows, columns), np.array([hit.body for hit in hits]), np.array([3 * hit.fraction for hit in hits])


def pixel_of(env, camera, point):
    camera_from_scene = invert(env.snapshot().scene_from_camera(camera))
    x, y, z = camera.intrinsics @ transform_points(camera_from_scene, point)
    return round(y / z), round(x / z)


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1], ids=["fixed", "wrist"])
def test_cameras_draw_the_robot_and_a_lifted_object_where_physics_has_them(table_scene, open_env, index):
    env = open_env(table_scene, "lift", "box")
    expert_episode(env, seed=1000)
    camera = env.world.manifest.cameras[index]
    view = env.rig.render(camera, [env.snapshot()])[0]
    pixels, bodies, depths = ray_cast(env, camera)
    robot = view.ids[pixels] > len(env.world.objects)
    for drawn, body in [(robot, env.world.robot.body), (view.ids[pixels] == 1, env.world.objects[0])]:
        solid = bodies == body
        assert (drawn & solid).sum() > max(20, 0.6 * (drawn | solid).sum())
        assert np.median(np.abs(view.depth[pixels] - depths)[drawn & solid]) < 0.015


@pytest.mark.slow
def test_the_robot_hides_what_is_behind_it_and_is_hidden_by_what_is_before_it(table_scene, open_env):
    env = open_env(table_scene, "lift", "box")
    env.reset(seed=0)
    slab = env.world.scene_from_object(3)[:3, 3] + (0, 0, 0.025)
    hand = env.world.robot.scene_from_links()[list(env.world.robot.links).index("panda_hand"), :3, 3]
    base = env.world.robot.scene_from_base[:3, 3] + (0, 0, 0.02)

    def id_seen(near, far):
        pose = look_at(near + 0.25 * (near - far) / np.linalg.norm(near - far), far)
        camera = env.world.manifest.cameras[0].model_copy(update={"mount_from_camera": pose})
        return env.rig.render(camera, [env.snapshot()])[0].ids[112, 112]

    assert id_seen(hand, slab) > 4
    assert id_seen(base, slab) > 4
    assert id_seen(slab, base) == 4


@pytest.mark.slow
def test_the_fixed_cameras_static_layer_changes_no_pixel(table_scene, open_env):
    env = open_env(table_scene, "lift", "box")
    env.reset(seed=1000)
    snapshots = [env.snapshot()]
    expert_episode(env, seed=1000)
    snapshots.append(env.snapshot())
    fixed = env.world.manifest.cameras[0]
    # On a tool that rests at the origin, the same camera is drawn in full.
    carried = fixed.model_copy(update={"mount": "tool"})
    full = env.rig.render(carried, [replace(snapshot, scene_from_tool=np.eye(4)) for snapshot in snapshots])
    np.testing.assert_equal(vars(env.rig.render(fixed, snapshots)), vars(full))
    assert not np.array_equal(*full.rgb)


def test_the_wrist_camera_sees_the_fingers_close(bare_scene, open_env):
    env = open_env(bare_scene, "reach", observations=["depth_wrist"])
    first = env.reset(seed=0)[0]
    between = pixel_of(env, env.world.manifest.cameras[1], env.world.robot.scene_from_tool()[:3, 3])
    assert not 0 < first["depth_wrist"][between] < 0.2
    assert repeat(env, STAY_CLOSED, 8)[0]["depth_wrist"][between] == pytest.approx(0.09, abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["reach", "push"])
def test_the_goal_is_marked_in_green(boards_scene, open_env, task):
    env = open_env(boards_scene, task, observations=["rgb_fixed"])
    rgb = env.reset(seed=1000)[0]["rgb_fixed"].astype(int)
    green = np.argwhere(rgb[..., 1] > rgb[..., [0, 2]].max(axis=2) + 50)
    assert green.mean(axis=0) == pytest.approx(
        pixel_of(env, env.world.manifest.cameras[0], env.start.goal), abs=3
    )


@pytest.mark.slow
def test_state_and_points_are_in_the_frame_of_the_base(table_scene, open_env):
    env = open_env(table_scene, "push", "can", observations=["state", "points"])
    observation = env.reset(seed=0)[0]
    state, scene_from_base = observation["state"], env.world.robot.scene_from_base
    target, *objects = (
        scene_from_base @ pose_from_xyzw(row[:3], row[3:]) for row in state[3:].reshape(-1, 7)
    )
    assert transform_points(scene_from_base, state[:3]) == pytest.approx(env.start.goal, abs=1e-5)
    assert np.array_equal(target, objects[1])
    assert objects[3] == pytest.approx(np.array(table_scene.manifest.objects[3].scene_from_object), abs=2e-3)
    on_slab = transform_points(invert(objects[3]) @ scene_from_base, observation["points"])
    on_slab = on_slab[(np.abs(on_slab[:, :2]) < (0.06, 0.04)).all(axis=1)]
    assert np.median(on_slab[:, 2]) == pytest.approx(0.03, abs=0.005)


def test_a_resized_camera_keeps_the_edges_of_its_view(table_scene):
    camera = table_scene.manifest.scan_cameras[0]
    larger = resize_camera(camera, 400)
    corners = [np.linalg.solve(c.intrinsics, (c.width - 0.5, c.height - 0.5, 1)) for c in (camera, larger)]
    assert (larger.width, larger.height) == (400, 300)
    assert corners[0] == pytest.approx(corners[1])
