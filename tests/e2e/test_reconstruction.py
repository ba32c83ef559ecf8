"""Whole runs of `reconstruct.build` on a generated scan of a block on a table."""

import os
import shutil

import numpy as np
import pytest
import trimesh
from PIL import Image

import reconstruct
import simbridge
from reconstruct.core.transforms import look_at, make_pose
from reconstruct.splats.presets import QUALITY_PRESETS, QualityPreset
from tests.reconstruct import stages
from tests.reconstruct.stages import INTRINSICS, SCAN_FROM_STAGE, block, orbit, table, write_scan

THINGS = [*table(), block((0.1, 0.07, 0.06))]
PRESETS = {
    "short": QualityPreset(steps=300, max_splats=20_000, longest_side=240, sh_degree=1),
    # The last fifth of its steps is one epoch, which includes the held-out frames.
    "shorter": QualityPreset(steps=70, max_splats=20_000, longest_side=240, sh_degree=0),
    "untrained": QualityPreset(steps=10, max_splats=20_000, longest_side=240, sh_degree=0),
}


@pytest.fixture(scope="module", autouse=True)
def short_presets():
    with pytest.MonkeyPatch.context() as patch:
        for name, preset in PRESETS.items():
            patch.setitem(QUALITY_PRESETS, name, preset)
        yield


def build(scan, out, quality, segmenter="geometry", **options):
    return simbridge.load_scene(reconstruct.build(scan, out, quality, segmenter=segmenter, **options))


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """The floor is beyond the sensor's reach."""
    return write_scan(tmp_path_factory.mktemp("pipeline") / "scan", THINGS, orbit(14), reach=0.9)


@pytest.fixture(scope="module")
def scene(scan):
    return build(scan, scan.parent / "scene", "short", hold_out=True)


@pytest.fixture(scope="module")
def untrained_scene(scan):
    return build(scan, scan.parent / "untrained", "untrained", hold_out=True)


@pytest.fixture(scope="module")
def scene_from_all_frames(scan):
    """The scene is built from a copy of the scan whose name is not valid UTF-8."""
    renamed = shutil.copytree(scan, scan.parent / os.fsdecode(b"caf\xe9"))
    return build(renamed, scan.parent / "all frames", "shorter")


@pytest.fixture(scope="module")
def spoiled_scan(scan):
    """One held-out frame has half its depth and half its brightness."""
    folder = shutil.copytree(scan, scan.parent / "spoiled")
    for path in folder.glob("frame-000004.*.png"):
        Image.fromarray(np.array(Image.open(path)) // 2).save(path)
    return folder


def read_background(scene):
    return (scene.folder / "background/splats.ply").read_bytes()


def render_view(scene, stage_from_camera, poses=None):
    camera = np.array(scene.manifest.scene_from_scan) @ SCAN_FROM_STAGE @ stage_from_camera
    return scene.render(INTRINSICS, camera, stages.WIDTH, stages.HEIGHT, poses)


def is_red(rgb):
    return rgb[..., 0] > 2.0 * rgb[..., 1] + 20


@pytest.mark.gpu
def test_a_build_through_gsplat_is_as_good(scan, scene):
    pytest.importorskip("gsplat")
    manifest = build(scan, scan.parent / "gsplat", "short", hold_out=True, rasterizer="gsplat").manifest
    assert (manifest.built_from.rasterizer, scene.manifest.built_from.rasterizer) == ("gsplat", "simbridge")
    assert manifest.quality.psnr_db == pytest.approx(scene.manifest.quality.psnr_db, abs=0.5)


def test_the_metrics_are_those_of_the_stored_scene(scan, scene):
    ratios = []
    for index in (4, 12):
        frame = reconstruct.read_scan(scan)[index]
        camera = np.array(scene.manifest.scene_from_scan) @ frame.world_from_camera
        intrinsics = np.array([[8 / 3, 0, 5 / 6], [0, 8 / 3, 5 / 6], [0, 0, 1]]) @ INTRINSICS
        photo = np.array(Image.fromarray(frame.color).resize((640, 480), Image.Resampling.BILINEAR))
        errors = scene.render(intrinsics, camera, 640, 480).rgb / 255 - photo / 255
        ratios.append(-10 * np.log10(np.mean(errors**2)))
    quality = scene.manifest.quality
    assert quality.held_out_frames == 2
    assert quality.psnr_db == pytest.approx(np.mean(ratios), abs=0.1)
    assert quality.median_depth_error_m < 0.002


def test_training_improves_on_the_initial_splats_and_leaves_the_objects_alone(scan, scene, untrained_scene):
    frame = reconstruct.read_scan(scan)[4]
    before, after = (
        np.mean(np.abs(render_view(each, orbit(14)[4]).rgb - frame.color.astype(float))[frame.depth > 0])
        for each in (untrained_scene, scene)
    )
    assert after < 0.8 * before
    shapes = [
        [entry.model_dump(exclude={"contact"}) for entry in each.manifest.objects]
        for each in (untrained_scene, scene)
    ]
    assert shapes[0] == shapes[1]


def test_what_has_no_depth_is_drawn_in_its_colour(scan, scene):
    frame, view = reconstruct.read_scan(scan)[2], render_view(scene, orbit(14)[2])
    floor = frame.depth == 0
    assert floor.mean() > 0.1
    assert np.mean(view.depth[floor] > 0) > 0.98
    assert np.abs(view.rgb[floor] - frame.color[floor].astype(float)).mean() < 12


def test_a_lifted_object_leaves_whole_support_and_has_an_underside(scene):
    (entry,), camera = scene.manifest.objects, orbit()[1]
    away = {entry.name: make_pose(None, (0, 0, 2)) @ np.array(entry.scene_from_object)}
    before, after = render_view(scene, camera), render_view(scene, camera, away)
    hidden = before.ids == 1
    assert np.mean(hidden == is_red(before.rgb)) > 0.99
    assert is_red(after.rgb).sum() < 0.01 * hidden.sum()
    assert after.rgb[hidden].mean(axis=0) == pytest.approx(0.85 * 255 * np.array(stages.TAN), abs=15)
    assert after.depth[hidden].min() > 0.4
    from_below = render_view(scene, look_at((0, 0, 1.7), (0, 0, 2)), away)
    assert is_red(from_below.rgb[75:105, 105:135]).all()


def test_held_out_frames_do_not_reach_the_scene_with_hold_out(untrained_scene, spoiled_scan, tmp_path):
    spoiled = build(spoiled_scan, tmp_path / "scene", "untrained", hold_out=True)
    assert read_background(spoiled) == read_background(untrained_scene)


def test_held_out_frames_reach_the_scene_by_default(scene_from_all_frames, spoiled_scan, tmp_path):
    spoiled = build(spoiled_scan, tmp_path / "scene", "shorter")
    assert read_background(spoiled) != read_background(scene_from_all_frames)


@pytest.mark.parametrize(
    ("things", "poses", "segmenter", "warning"),
    [
        (THINGS, orbit()[:1], "geometry", "single frame"),
        ([(trimesh.creation.icosphere(4, 0.15), stages.RED)], orbit(6), "sam2", "support"),
    ],
    ids=["one frame", "a ball in the void"],
)
def test_a_poor_scan_builds_with_a_warning(tmp_path, caplog, things, poses, segmenter, warning):
    scene = build(write_scan(tmp_path / "scan", things, poses), tmp_path / "scene", "untrained", segmenter)
    assert any(warning in text for text in scene.manifest.quality.warnings)
    assert warning in caplog.text


def test_poses_in_map_coordinates_give_the_same_object(scan, scene, tmp_path):
    for path in shutil.copytree(scan, tmp_path / "scan").glob("*.pose.txt"):
        np.savetxt(path, make_pose(None, (4e5, 5e6, 100)) @ np.loadtxt(path))
    far = build(tmp_path / "scan", tmp_path / "scene", "untrained")
    assert far.manifest.objects[0].size == pytest.approx(scene.manifest.objects[0].size, abs=0.001)


def test_a_scan_whose_name_is_not_unicode_builds(scene_from_all_frames):
    assert scene_from_all_frames.manifest.built_from.scan_name == "caf\ufffd"


def test_an_unknown_quality_is_refused_and_leaves_nothing(scan, tmp_path):
    with pytest.raises(reconstruct.InputError, match="Did you mean 'draft'"):
        reconstruct.build(scan, tmp_path / "scene", "drafty")
    assert list(tmp_path.iterdir()) == []
