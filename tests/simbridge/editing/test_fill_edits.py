import shutil
from contextlib import closing

import numpy as np
import pytest

import simbridge
from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import look_at, transform_points
from simbridge.exports.formats import export_scene
from simbridge.rendering.scene_splats import load_scene_splats
from simbridge.scene import Scene
from simbridge.viewer.session import SetupSession
from tests.simbridge.scenes import INTRINSICS, Thing, block, write_scene

pytestmark = pytest.mark.slow

HORIZON = (INTRINSICS, look_at((0.6, 0, 0.3), (0, 0, 0.3)), 160, 120)
FAR_CAMERA = {"position": [5, 0, 3], "look_at": [0, 0, 0], "fov_degrees": 6}


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = write_scene(tmp_path_factory.mktemp("fill") / "scene", {"cube": Thing(block(0.04, 0.04, 0.04))})
    return simbridge.edit(folder, {"background": {"fill": True}, "cameras": {"fixed": {"fov_degrees": 90}}})


def test_a_stored_scene_gets_a_fill_that_only_cameras_see(filled, tmp_path):
    assert (filled.render(*HORIZON).depth > 0).all()
    assert (filled.without_fill().render(*HORIZON).depth == 0).mean() > 0.5
    assert filled.manifest.background.collision is None
    export_scene(filled.folder, "splats", tmp_path / "out")
    assert (tmp_path / "out/fill.compressed.ply").is_file()


def test_the_room_makes_way_for_a_camera_and_can_be_removed(filled, tmp_path):
    folder = shutil.copytree(filled.folder, tmp_path / "scene")
    scene = simbridge.edit(folder, {"cameras": {"fixed": FAR_CAMERA}})
    assert np.count_nonzero(scene.render(camera="fixed").ids) > 50
    scene = simbridge.edit(folder, {"background": {"fill": False}})
    assert scene.manifest.background.fill is None and not (folder / "background/fill.ply").exists()


def test_the_room_makes_way_for_a_camera_in_the_viewer(filled):
    with closing(SetupSession(filled.folder)) as session:
        session.change({"cameras": {"fixed": FAR_CAMERA}})
        folder, manifest = session.preview.final.folder, session.preview.final.manifest
        scene = Scene(folder, manifest, filled.device, load_scene_splats(folder, manifest, filled.device))
        assert np.count_nonzero(scene.render(camera="fixed").ids) > 50


def test_the_continued_table_is_recolored_with_the_table(filled, open_env):
    env = open_env(filled, "reach", observations=["rgb_fixed"])
    conditions = ({}, {"environment.table.brightness_ev": -2})
    images = [env.reset(seed=0, options={"conditions": each})[0]["rgb_fixed"] for each in conditions]
    camera, depth = filled.cameras["fixed"], filled.render(camera="fixed").depth
    points = make_pixel_rays(camera.intrinsics, depth.shape) * depth[..., None]
    is_level = np.abs(transform_points(camera.mount_from_camera, points)[..., 2]) < 0.03
    is_fill = filled.without_fill().render(camera="fixed").depth == 0
    is_darker = images[1].sum(axis=2) < 0.7 * images[0].sum(axis=2)
    assert (is_fill & is_level).mean() > 0.1 and is_darker[is_fill & is_level].mean() > 0.85
    assert is_darker[is_fill & ~is_level].mean() < 0.1
