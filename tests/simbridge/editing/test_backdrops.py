import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.vector.utils import CloudpickleWrapper
from PIL import ExifTags, Image

import simbridge
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import make_pose
from reconstruct.scene.manifest import ColorMap, Robot
from reconstruct.scene.previous import PreviousScene
from reconstruct.scene.reader import read_manifest
from simbridge.building.carry_over import carry_over_edits
from simbridge.editing.backdrops import change_backdrops, update_backdrops
from simbridge.editing.cameras import change_cameras
from simbridge.editing.draft import Draft
from simbridge.editing.schema import Corrections
from simbridge.rendering.images import apply_color_map
from tests.simbridge.scenes import BLUE, Thing, block, write_scene

pytestmark = pytest.mark.slow

THINGS = {"cube": Thing(block(0.06, 0.06, 0.06)), "post": Thing(block(0.05, 0.05, 0.1), (0, 0.2), color=BLUE)}
CAMERA = {"position": [0.7, 0, 0.35], "look_at": [0, 0, 0.1], "fov_degrees": 70, "size": [240, 180]}
ROBOT = {"position": [-0.4, -0.1], "yaw_degrees": 0}
AWAY = make_pose(translation=(100, 0, 0))
LIGHT = {"to_lamp": [0, -0.6, 0.8], "lamp_radius": 0.1, "lamp_share": [0.6] * 3, "sky_share": [0.4] * 3}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = write_scene(tmp_path_factory.mktemp("backdrops") / "scene", THINGS)
    manifest = read_manifest(folder)
    (folder / "scene.json").write_text(
        manifest.model_validate(manifest.model_dump() | {"light": LIGHT}).model_dump_json()
    )
    corrections = {"robot": ROBOT, "cameras": {"fixed": CAMERA}, "objects": {"post": {"fixed": True}}}
    return simbridge.edit(folder, corrections)


@pytest.fixture(scope="module")
def room(plain):
    """Return a photo without the robot and the cube, of a brighter table before a striped wall."""
    view = plain.render(camera="fixed", poses={"cube": AWAY})
    stripes = np.where(np.arange(240) // 12 % 2, 60, 110)[:, None] * (1.0, 1.3, 0.6)
    return np.where(view.depth[..., None] > 0, 1.2 * view.rgb, stripes).clip(0, 255).astype(np.uint8)


def apply(scene, tmp_path, **changes):
    """Return a copy of the scene with these cameras' corrections, without the report that an edit writes."""
    folder = shutil.copytree(scene.folder, tmp_path / "copy", dirs_exist_ok=True)
    draft, cameras = Draft(folder, scene.manifest), Corrections.model_validate({"cameras": changes}).cameras
    change_cameras(draft, cameras)
    manifest = change_backdrops(folder, draft.manifest, cameras, tmp_path / "edit.toml")
    return replace(scene, folder=folder, manifest=update_backdrops(folder, manifest))


@pytest.fixture(scope="module")
def backed(plain, room, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backed")
    Image.fromarray(room).save(folder / "room.png")
    return simbridge.edit(plain, {"cameras": {"fixed": {"backdrop": folder / "room.png"}}}, folder / "scene")


def observe(env, conditions=None):
    images = env.reset(seed=0, options={"conditions": conditions or {}})[0]
    return images["rgb_fixed"].astype(int)


def test_bodies_and_shadows_are_drawn_over_the_photo_and_only_they_are_color_mapped(plain, backed, room):
    before = plain.render(camera="fixed")
    bare = plain.render(camera="fixed", poses={"cube": AWAY}).rgb
    color_map = ColorMap(matrix=np.diag([0.8, 1.0, 1.1]), offset=[0, 0, 0], power=1.0)
    cameras = [backed.manifest.cameras[0].model_copy(update={"color_map": color_map})]
    view = replace(backed, manifest=backed.manifest.model_copy(update={"cameras": cameras})).render(
        camera="fixed"
    )
    untouched = (before.rgb == bare).all(axis=2)
    assert untouched.mean() > 0.8 and np.abs(view.rgb.astype(int) - room)[untouched].max() <= 2
    is_cube = before.ids == 1
    assert np.median(np.abs(view.rgb.astype(int) - apply_color_map(before.rgb, color_map))[is_cube]) <= 1
    in_shadow = (before.ids == 0) & (before.rgb < 0.8 * bare).all(axis=2)
    assert in_shadow.sum() > 30
    green = np.s_[in_shadow, 1]  # The color map leaves this channel alone.
    assert view.rgb[green] / room[green] == pytest.approx(before.rgb[green] / bare[green], abs=0.08)
    assert np.array_equal(view.depth, before.depth) and np.array_equal(view.ids, before.ids)


def test_episodes_show_the_photo_and_a_randomized_camera_turns_it(backed, room, open_env):
    env = open_env(backed, "reach", observations=["rgb_fixed"])
    corner = np.s_[5:25, 190:225]
    assert np.abs(observe(env) - room)[corner].max() <= 2
    camera = backed.manifest.cameras[0]
    rays = make_pixel_rays(np.array(camera.intrinsics), room.shape)[15, [195, 207], 0]
    turned = observe(env, {"environment.fixed.camera_yaw_rad": float(np.diff(np.arctan(rays))[0])})
    assert np.abs(turned - room)[corner].mean() > 25  # The stripes have moved by about their width.
    assert turned[corner].std(axis=1).mean() > 15 and (turned[:20, [0, -1], 2] < 90).all()


def test_a_randomized_episode_shows_a_fixture_and_its_shadow_as_the_photo_does(backed, room, open_env):
    env = open_env(backed, "reach", observations=["rgb_fixed"])
    observe(env, {"environment.cube.hue_rad": 0.5})
    snapshot, static = env.snapshot(), env.world.entities.indices("background", "fixture")
    poses = np.array([pose if i in static else AWAY for i, pose in enumerate(snapshot.scene_from_body)])
    bare = replace(snapshot, scene_from_body=poses, goal=AWAY[:3, 3])
    rgb = env.rig.render(backed.manifest.cameras[0], [bare]).rgb[0]
    assert (np.abs(rgb.astype(int) - room).max(axis=2) > 15).sum() < 20


def test_a_scene_that_has_shown_its_backdrop_can_be_sent_to_a_vector_environment(backed):
    backed.render(camera="fixed")
    assert pickle.dumps(CloudpickleWrapper(backed))


def test_the_robot_and_objects_in_the_photo_leave_no_ghosts(plain, backed, room, open_env, tmp_path, caplog):
    env = open_env(backed, "reach", observations=["rgb_fixed"])
    env.reset(seed=0)
    for _ in range(8):  # The arm leaves its home, and the cube is not where the scene stores it.
        env.step(np.array([0, 1, 0, 0, 0, 0, 0], np.float32)[: env.action_space.shape[0]])
    photo = env.observe(["rgb_fixed"])["rgb_fixed"].copy()
    photo[150:170, 30:60] = (240, 220, 30)
    Image.fromarray(photo).save(tmp_path / "busy.png")
    apply(plain, tmp_path, fixed={"backdrop": "busy.png"})
    assert "backdrop_joints" in caplog.text
    joints = env.world.robot.joint_positions().tolist()
    scene = apply(plain, tmp_path, fixed={"backdrop": "busy.png", "backdrop_joints": joints})
    stored = np.array(Image.open(scene.folder / scene.manifest.cameras[0].backdrop.photo))
    is_kept, is_ghost = stored[..., 3] > 0, np.abs(photo.astype(int) - room).max(axis=2) > 40
    assert is_ghost.mean() > 0.05 and is_kept[is_ghost].mean() < 0.03 and is_kept.mean() > 0.6
    empty = scene.render(camera="fixed", poses={"cube": AWAY})
    assert np.quantile(np.abs(empty.rgb.astype(int) - room)[is_ghost & (empty.depth > 0)], 0.9) < 10


def test_a_fixture_that_becomes_movable_is_erased(backed, tmp_path):
    scene = simbridge.edit(backed, {"objects": {"post": {"fixed": False}}}, tmp_path / "freed")
    is_post = scene.render(camera="fixed").ids == 1 + scene.object_index("post")
    away = scene.render(camera="fixed", poses={"post": AWAY}).rgb
    assert is_post.sum() > 100 and away[is_post][:, 2].max() < 150
    assert len(list(scene.folder.glob("photos/*"))) == 1


def test_a_phone_photo_is_turned_upright_cropped_and_loses_its_metadata(plain, room, tmp_path):
    wide = np.pad(room, ((0, 0), (40, 40), (0, 0)), mode="edge").repeat(2, axis=0).repeat(2, axis=1)
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "A private name"})
    Image.fromarray(np.rot90(wide)).save(tmp_path / "phone.jpg", exif=exif, quality=98)
    scene = apply(plain, tmp_path, fixed={"backdrop": "phone.jpg"})
    assert np.abs(scene.render(camera="fixed").rgb.astype(int) - room)[:30].mean() < 3
    assert scene.render(camera="fixed", width=120).rgb[:15].std(axis=1).mean() > 15
    assert b"private" not in (scene.folder / scene.manifest.cameras[0].backdrop.photo).read_bytes()


def test_a_backdrop_survives_a_rebuild_and_a_resize_but_not_a_move(backed, tmp_path):
    new, panda = write_scene(tmp_path / "new", THINGS), Robot(model="panda", scene_from_base=np.eye(4))
    previous = PreviousScene(backed.folder, backed.manifest, {}, [])
    manifest, _, lost = carry_over_edits(new, read_manifest(new), panda, previous, True)
    assert not lost and (new / manifest.cameras[0].backdrop.photo).is_file()
    assert apply(backed, tmp_path, fixed={"size": [64, 64]}).manifest.cameras[0].backdrop is not None
    for change in ({"position": [0.7, 0.2, 0.4]}, {"backdrop": False}):
        scene = apply(backed, tmp_path, fixed=change)
        assert scene.manifest.cameras[0].backdrop is None and not list(scene.folder.glob("photos/*"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"wrist": {"backdrop": "text.png"}}, "on the hand moves"),
        ({"fixed": {"backdrop": "missing.png"}}, "does not exist"),
        ({"fixed": {"backdrop": "text.png"}}, "not an image"),
        ({"fixed": {"backdrop": "room.png", "backdrop_joints": [0.0]}}, "as 7 values"),
    ],
)
def test_unusable_backdrops_are_refused(plain, room, tmp_path, changes, message):
    (tmp_path / "text.png").write_text("no photo")
    Image.fromarray(room).save(tmp_path / "room.png")
    with pytest.raises(simbridge.InputError, match=message):
        apply(plain, tmp_path, **changes)
