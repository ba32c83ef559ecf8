import numpy as np
import pytest
import trimesh

from reconstruct.core.transforms import look_at, make_pose, rotation_about_z
from reconstruct.scene.manifest import Light
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.scene.writer import write_manifest
from reconstruct.splats.illumination import estimate_illumination
from simbridge import load_scene
from simbridge.rendering.camera_placement import resize_camera
from simbridge.rendering.mesh_cache import load_baked_model
from tests.simbridge.scenes import INTRINSICS, Thing, block

LIGHT = Light(
    to_lamp=[0.8, 0, 0.6], lamp_radius=0.1, lamp_share=[0.5] * 3, sky_share=[0] * 3, source="identified"
)


def test_the_light_follows_the_rooms_brightness_and_tint_but_hardly_a_colored_table():
    rng = np.random.default_rng(0)
    albedos = rng.uniform(0.3, 0.9, (3000, 1)) * rng.uniform(0.9, 1, (3000, 3))

    def estimate_white(colors):
        splats = make_disc_splats(rng.random((3000, 3)), np.tile((0, 0, 1), (3000, 1)), colors, 0.01)
        return np.sqrt(estimate_illumination(splats, LIGHT).compute_irradiance(np.array([LIGHT.to_lamp]))[0])

    bright, dim, warm = (estimate_white(albedos * gain) for gain in (1, 0.4, (1, 0.9, 0.75)))
    assert bright == pytest.approx(0.95, abs=0.05) and dim == pytest.approx(0.42, abs=0.07)
    assert warm / warm[0] == pytest.approx((1, 0.9, 0.75), abs=0.08)
    albedos[:1800] = (0.6, 0.4, 0.25)
    assert estimate_white(albedos)[2] > 0.85 * bright[2]


def test_a_turned_object_is_shaded_again_and_one_that_only_moved_is_not(scene_of):
    plain = scene_of({"box": Thing(block(0.1, 0.1, 0.1), color=(0.5, 0.5, 0.5))})
    write_manifest(plain.folder, plain.manifest.model_copy(update={"light": LIGHT}))
    scene = load_scene(plain.folder, "cpu")
    poses = [np.eye(4), make_pose(None, (0.02, 0, 0)), make_pose(rotation_about_z(np.pi))]
    levels = []
    for side in (1, -1):  # From the lamp's side, and from the other.
        camera = look_at((0.4 * side, 0, 0.05), (0, 0, 0.05))
        views = scene.render_batch(INTRINSICS, camera, 160, 120, {"box": np.array(poses)})
        levels.append(views.rgb[:, 50:70, 70:90].mean(axis=(1, 2, 3)))
    assert np.array(levels)[:, :2] == pytest.approx(127.5, abs=1)
    assert levels[0][2] > 170 and levels[0][2] * levels[1][2] == pytest.approx(127.5**2, rel=0.05)


@pytest.mark.slow
def test_the_fingers_have_sharp_edges_and_the_arm_is_shaded_by_its_pose(table_scene, open_env):
    env = open_env(table_scene, "reach")
    env.reset(seed=0)
    start = env.snapshot()
    view = env.rig.render(resize_camera(env.rig.cameras["wrist"], 448), [start])[0]
    finger = view.ids == env.world.entities.find("robot_link", "robot/panda_leftfinger").index
    rows = [row for row in range(448) if finger[row].sum() > 20]
    gray = view.rgb.mean(axis=2)
    widths = []
    for row in rows:
        columns = np.flatnonzero(finger[row])
        edge = columns[0] if columns[0] > 224 else columns[-1]
        steps = np.abs(np.diff(gray[row, edge - 4 : edge + 5]))
        widths.append(steps.sum() / (steps.max() + 1e-6))
    assert len(rows) > 30 and np.median(widths) < 2
    # The camera turns with the whole scene, so only the light can change the hand's colors.
    upside_down = start.scene_from_body.copy()
    flip = np.diag([1.0, -1, -1, 1])
    upside_down[1:] = make_pose(None, (0, 0, 2)) @ flip @ upside_down[1:]
    tool = make_pose(None, (0, 0, 2)) @ flip @ start.scene_from_tool
    turned = type(start)(upside_down, tool, start.base_from_tool, start.goal)
    other = env.rig.render(resize_camera(env.rig.cameras["wrist"], 448), [start, turned])
    assert np.array_equal(other.rgb[0], view.rgb) and (other.ids[1] == view.ids)[finger].mean() > 0.99
    assert np.abs(other.rgb[1].mean(axis=2) - gray)[finger].mean() > 5


def test_a_model_is_baked_once_unless_the_cached_file_is_damaged_or_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source, calls, models = tmp_path / "link.obj", [], []
    source.write_text("first")

    def count_bakings():
        parts = {"a.b": [trimesh.creation.box()], "frame": []}
        models.append(load_baked_model([source], 0.5, lambda: calls.append(1) or parts))
        np.testing.assert_equal(vars(models[-1].meshes["a.b"]), vars(models[0].meshes["a.b"]))
        return len(calls)

    assert [count_bakings(), count_bakings()] == [1, 1]
    np.testing.assert_equal(models[1].casters, models[0].casters)
    (path,) = (tmp_path / "simbridge" / "meshes").glob("*.npz")
    path.write_bytes(path.read_bytes().replace(models[0].meshes["a.b"].balls.tobytes(), bytes(16)))
    assert [count_bakings(), count_bakings()] == [2, 2]
    source.write_text("second")
    assert count_bakings() == 3
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert count_bakings() == 4
