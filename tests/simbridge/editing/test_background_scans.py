import numpy as np
import pytest

import simbridge
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.scene.manifest import Camera, Robot
from reconstruct.scene.previous import PreviousScene
from reconstruct.scene.reader import read_manifest
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.scene.splat_ply import read_ply, write_ply
from reconstruct.scene.writer import write_manifest
from simbridge.building.carry_over import carry_over_edits
from tests.reconstruct.splats.textured_room import (
    CAMERAS,
    LENS,
    draw,
    guess_under,
    look_down_on,
    make_room,
    paint_mottle,
)
from tests.simbridge import scenes

pytestmark = pytest.mark.slow

PLACE = (0.05, 0.02)


def write_scene(folder, splats, scene_from_room=None, marks_inferred=True):
    pose = np.eye(4) if scene_from_room is None else scene_from_room
    manifest = read_manifest(scenes.write_scene(folder, {}, table=(0.4, 0.4)))
    write_ply(folder / manifest.background.splats, transform_splats(splats, pose))
    lens = {"name": "scan", "mount": "scene", "intrinsics": LENS, "width": 160, "height": 120}
    cameras = [Camera(mount_from_camera=pose @ camera.world_from_camera, **lens) for camera in CAMERAS]
    origin = manifest.built_from.model_copy(update={"marks_inferred": marks_inferred})
    write_manifest(folder, manifest.model_copy(update={"scan_cameras": cameras, "built_from": origin}))
    return folder


def check_table_is_measured(folder, room):
    splats = read_ply(folder / read_manifest(folder).background.splats)
    assert not splats.is_inferred().any()
    assert np.abs(draw(splats, look_down_on(*PLACE))[0] - draw(room, look_down_on(*PLACE))[0]).mean() < 0.01


def test_a_scan_of_the_empty_table_in_another_frame_replaces_the_guess_and_survives_a_rebuild(tmp_path):
    room = make_room(paint_mottle)
    scene, rebuilt = (write_scene(tmp_path / name, guess_under(room, PLACE)) for name in ("scene", "rebuilt"))
    write_scene(tmp_path / "empty", room, make_pose(rotation_about_z(2.0), (0.05, -0.03, 0)))
    (file := tmp_path / "corrections.toml").write_text('[background]\nscan = "empty"', encoding="utf-8")
    digest = simbridge.edit(scene, file).manifest.edits.background_scan
    check_table_is_measured(scene, room)

    robot = Robot(model="panda", scene_from_base=np.eye(4))
    manifest, _, lost = carry_over_edits(
        rebuilt, read_manifest(rebuilt), robot, PreviousScene(scene, read_manifest(scene), {}, []), True
    )
    assert not lost and manifest.edits.background_scan == digest
    check_table_is_measured(rebuilt, room)


def test_a_scene_that_does_not_mark_its_guesses_is_refused(tmp_path):
    scene = write_scene(tmp_path / "scene", make_room(), marks_inferred=False)
    with pytest.raises(InputError, match=r"empty table: the scene does not record.*Build it again"):
        simbridge.edit(scene, {"background": {"scan": scene}})
