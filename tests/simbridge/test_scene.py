import shutil
import subprocess
import sys

import numpy as np
import pybullet
import pytest
from pybullet_utils.bullet_client import BulletClient

import simbridge
from reconstruct.core.transforms import look_at, make_pose, rotation_about_z
from simbridge import InputError, load_scene
from tests.simbridge.models import write_chest
from tests.simbridge.scenes import INTRINSICS, RED, Thing, block

ABOVE = look_at((0, 0, 0.8), (0, 0, 0), up=(0, 1, 0))
VIEW = {"intrinsics": INTRINSICS, "scene_from_camera": ABOVE, "width": 160, "height": 120}


def pixel(point):
    x, y, z = INTRINSICS @ (np.linalg.inv(ABOVE) @ (*point, 1))[:3]
    return round(y / z), round(x / z)


@pytest.fixture
def client():
    client = BulletClient(pybullet.DIRECT)
    yield client
    client.disconnect()


def test_a_view_has_the_colour_depth_and_id_of_what_is_there(table_scene):
    view = table_scene.render(**VIEW)
    box, table = pixel((0.09, -0.1, 0.05)), pixel((0, 0, 0))
    assert (view.rgb.shape, view.rgb.dtype) == ((120, 160, 3), np.uint8)
    assert view.rgb[box] / 255 == pytest.approx(RED, abs=0.03)
    assert (view.depth[box], view.depth[table]) == pytest.approx((0.75, 0.8), abs=0.002)
    assert (view.ids[box], view.ids[table]) == (1, 0)
    assert set(np.unique(view.ids)) == {0, 1, 2, 3, 4}


def test_the_sky_has_the_background_colour_and_no_depth(table_scene):
    view = table_scene.render(INTRINSICS, look_at((0, 0, 0.8), (0, 0, 2)), 8, 6)
    assert np.allclose(view.rgb / 255, (0.7, 0.7, 0.8), atol=0.01)
    assert not view.depth.any()


def test_splats_follow_the_pose_of_their_object_alone(table_scene):
    before = table_scene.render(**VIEW)
    after = table_scene.render(**VIEW, poses={"box": make_pose(rotation_about_z(np.pi / 2), (0, 0, 0.1))})
    rows, columns = np.nonzero(after.ids == 1)
    assert (rows.mean(), columns.mean()) == pytest.approx((59.5, 79.5), abs=1)
    assert np.ptp(rows) > 1.3 * np.ptp(columns)
    assert after.depth[60, 80] == pytest.approx(0.65, abs=0.002)
    assert np.mean((after.ids > 1) != (before.ids > 1)) < 0.001
    assert np.array_equal(table_scene.render(**VIEW).rgb, before.rgb)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intrinsics": np.eye(4)}, "intrinsics is"),
        ({"intrinsics": INTRINSICS.T}, "fx, 0, cx"),
        ({"scene_from_camera": np.diag([2.0, 2, 2, 1])}, "scale, shear or a mirror"),
        ({"scene_from_camera": np.full((4, 4), np.nan)}, "NaN"),
        ({"width": 0}, "width is 0"),
        ({"height": 1.5}, "height is 1.5"),
        ({"poses": {"cupp": np.eye(4)}}, "Did you mean 'cup'"),
        ({"poses": {"cup": [0, 0, 0]}}, r"shape \(3,\)"),
        ({"poses": {"cup": "left"}}, "array of numbers"),
        ({"poses": [np.eye(4)]}, "Give a dict"),
    ],
)
def test_render_refuses_what_is_not_a_camera_or_a_pose(table_scene, change, message):
    with pytest.raises(InputError, match=message):
        table_scene.render(**VIEW | change)


@pytest.mark.slow
def test_a_moved_scene_renders_without_any_physics_or_geometry_library(table_scene, tmp_path):
    moved = shutil.copytree(table_scene.folder, tmp_path / "moved scène")
    code = (
        "import sys, numpy, simbridge; "
        "scene = simbridge.load_scene(sys.argv[1]); scene.render(numpy.eye(3), numpy.eye(4), 8, 8); "
        "scene.render_batch(numpy.eye(3), numpy.eye(4), 8, 8, {'box': [numpy.eye(4)] * 2}); "
        "print(sorted({'pybullet', 'trimesh', 'open3d', 'torch'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code, moved], capture_output=True, text=True)
    assert done.stdout.strip() == "['torch']", done.stderr


def test_added_objects_have_their_physical_values_and_stay_at_rest(table_scene, client):
    bodies = table_scene.add_to(client)
    assert list(bodies) == ["box", "can", "cup", "slab"]
    assert client.getNumBodies() == 5  # With the table, and no robot.
    client.setGravity(0, 0, -9.81)
    for _ in range(480):
        client.stepSimulation()
    for entry in table_scene.manifest.objects:
        mass, friction, moments, *_ = client.getDynamicsInfo(bodies[entry.name], -1)
        assert (mass, friction) == pytest.approx((entry.mass.value, entry.friction.value))
        assert sorted(moments) == pytest.approx(np.linalg.eigvalsh(entry.inertia.value))
        center = (np.array(entry.scene_from_object) @ (*entry.center_of_mass.value, 1))[:3]
        assert client.getBasePositionAndOrientation(bodies[entry.name])[0] == pytest.approx(center, abs=1e-3)


def test_add_to_takes_a_client_id_and_leaves_gravity_and_the_time_step_alone(table_scene, client):
    client.setGravity(0, 0, -1.6)
    client.setTimeStep(0.01)
    before = client.getPhysicsEngineParameters()
    table_scene.add_to(client._client)
    assert client.getNumBodies() == 5
    assert client.getPhysicsEngineParameters() == before


def test_a_cup_is_hollow_and_a_fixture_is_solid(scene_of, table_scene, client):
    cup = table_scene.add_to(client)["cup"]
    body, _, _, hit, _ = client.rayTest((0.1, 0.09, 1), (0.1, 0.09, -1))[0]
    assert (body, hit[2]) == (cup, pytest.approx(0.007, abs=0.002))
    client.resetSimulation()
    scene_of({}, fixtures=block(0.1, 0.1, 0.2)).add_to(client)
    assert client.rayTest((0.01, 0.02, 1), (0.01, 0.02, -1))[0][3][2] == pytest.approx(0.2, abs=0.002)


def test_a_scene_rebuilt_in_the_same_folder_has_its_new_shapes(scene_of, client):
    for height in (0.05, 0.1):
        scene = scene_of({"box": Thing(block(0.05, 0.05, height))})
        client.resetSimulation()
        scene.add_to(client)
        assert client.rayTest((0, 0, 1), (0, 0, -1))[0][3][2] == pytest.approx(height, abs=0.002)
        shutil.rmtree(scene.folder)


@pytest.mark.parametrize("not_a_client", [None, "direct", 57])
def test_add_to_refuses_what_is_not_connected(table_scene, not_a_client):
    with pytest.raises(InputError, match="not a connected PyBullet client"):
        table_scene.add_to(not_a_client)


@pytest.fixture(scope="module")
def edited_scene(table_scene, tmp_path_factory):
    """The table with a chest whose lid slides. The edit also gives it a robot and cameras."""
    folder = shutil.copytree(table_scene.folder, tmp_path_factory.mktemp("edited") / "scene")
    write_chest(folder.parent)
    corrections = folder.parent / "corrections.toml"
    corrections.write_text('[[add]]\nname = "chest"\nurdf = "chest.urdf"\nposition = [0, 0]\nscale = 0.6')
    simbridge.edit(folder, corrections)
    return load_scene(folder, "cpu")


def test_objects_are_listed_and_looked_up_by_name(table_scene):
    objects = table_scene.objects
    assert [each.name for each in objects] == objects.names == ["box", "can", "cup", "slab"]
    assert (len(objects), objects[-1].name, "cup" in objects, "mug" in objects) == (4, "slab", True, False)
    box = objects["box"]
    assert box.pose == pytest.approx(make_pose(rotation_about_z(0.4), (0.09, -0.1, 0)))
    assert (*box.size, box.mass, box.friction) == pytest.approx((0.07, 0.045, 0.05, 0.07875, 0.6))
    assert "'can', position=(-0.080, -0.100, 0.000), size=(0.056, 0.056, 0.100)" in repr(objects)
    box.pose[2, 3] = 1
    assert table_scene.objects["box"].pose[2, 3] == 0
    with pytest.raises(InputError, match="Did you mean 'cup'"):
        objects["cupp"]


@pytest.mark.slow
def test_a_named_camera_renders_as_its_matrices_do(edited_scene):
    assert edited_scene.cameras.names == ["fixed", "wrist"]
    fixed, poses = edited_scene.cameras["fixed"], {"box": make_pose(None, (0, 0, 0.1))}
    explicit = edited_scene.render(
        fixed.intrinsics, fixed.mount_from_camera, fixed.width, fixed.height, poses
    )
    assert np.array_equal(edited_scene.render(camera="fixed", poses=poses).rgb, explicit.rgb)
    assert edited_scene.render(camera=fixed, height=50).rgb.shape == (50, 50, 3)
    square, wide = (edited_scene.render(camera="fixed", width=160, height=side) for side in (None, 90))
    assert np.mean(wide.ids == square.ids[35:125]) > 0.999 and wide.ids.any()


@pytest.mark.slow
def test_a_wrist_camera_renders_from_the_rest_posture_without_the_robot(edited_scene, open_env):
    env = open_env(edited_scene, None, observations=["depth_wrist"])
    at_rest = {"joint_positions": env.world.robot.kinematics.rest}
    seen = env.reset(seed=0, options=at_rest)[0]["depth_wrist"].squeeze()
    depth = edited_scene.render(camera="wrist").depth
    assert 0.5 < np.mean(np.abs(depth - seen) < 0.005) < 1


@pytest.mark.slow
def test_render_refuses_a_camera_that_is_missing_or_given_twice(table_scene, edited_scene):
    for scene, arguments, message in [
        (table_scene, {"camera": "fixed"}, "has no cameras"),
        (edited_scene, {"camera": "fix"}, "Did you mean 'fixed'"),
        (edited_scene, {"camera": "fixed", "width": 0}, "width is 0"),
        (edited_scene, {"camera": "fixed", **VIEW}, "not both"),
        (edited_scene, {}, "Give camera=NAME"),
    ]:
        with pytest.raises(InputError, match=message):
            scene.render(**arguments)


@pytest.mark.slow
def test_a_client_is_rendered_as_it_is_now(edited_scene, client):
    client.createMultiBody(0, client.createCollisionShape(pybullet.GEOM_SPHERE, 0.01))  # The user's own.
    bodies = edited_scene.add_to(client)
    stored = edited_scene.render(**VIEW)
    assert np.mean(edited_scene.render(**VIEW, client=client).ids == stored.ids) > 0.999

    position, xyzw = client.getBasePositionAndOrientation(bodies["box"])
    client.resetBasePositionAndOrientation(bodies["box"], np.add(position, (0, 0, 0.1)), xyzw)
    client.resetJointState(bodies["chest"], 0, 0.04)
    client.removeBody(bodies["can"])
    view = edited_scene.render(**VIEW, client=client._client)
    assert view.depth[pixel((0.09, -0.1, 0.15))] == pytest.approx(0.65, abs=0.002)
    beside_chest = pixel((0.055, 0, 0.05))
    assert (stored.ids[beside_chest], view.ids[beside_chest]) == (0, 5)
    assert 2 not in view.ids


@pytest.mark.slow
def test_a_client_without_the_scene_is_refused(table_scene, edited_scene, client):
    table_scene.add_to(client)
    client.resetSimulation()
    edited_scene.add_to(client)
    with pytest.raises(InputError, match=r"Call scene\.add_to"):
        table_scene.render(**VIEW, client=client)


def test_load_scene_refuses_what_is_not_a_scene(tmp_path):
    with pytest.raises(InputError, match=r"has no scene\.json"):
        load_scene(tmp_path)
    with pytest.raises(InputError, match="Give the path"):
        load_scene(None)
