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


@pytest.fixture(scope="module", autouse=True)
def short_recipes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            QUALITY_PRESETS,
            "short",
            QualityPreset(steps=300, max_splats=20_000, longest_side=240, sh_degree=1),
        )
        patch.setitem(
            QUALITY_PRESETS,
            "token",
            QualityPreset(steps=10, max_splats=20_000, longest_side=240, sh_degree=0),
        )
        yield


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """The floor is beyond the sensor's reach."""
    return write_scan(tmp_path_factory.mktemp("pipeline") / "scan", THINGS, orbit(14), reach=0.9)


@pytest.fixture(scope="module")
def scene(scan):
    return simbridge.load_scene(reconstruct.build(scan, scan.parent / "scene", "short", hold_out=True))


def drawn(scene, stage_from_camera, poses=None):
    camera = np.array(scene.manifest.scene_from_scan) @ SCAN_FROM_STAGE @ stage_from_camera
    return scene.render(INTRINSICS, camera, stages.WIDTH, stages.HEIGHT, poses)


def is_red(rgb):
    return rgb[..., 0] > 2.0 * rgb[..., 1] + 20


@pytest.mark.gpu
def test_a_build_through_gsplat_is_as_good(scan, scene):
    pytest.importorskip("gsplat")
    folder = reconstruct.build(scan, scan.parent / "gsplat", "short", hold_out=True, rasterizer="gsplat")
    manifest = simbridge.load_scene(folder).manifest
    assert (manifest.built_from.rasterizer, scene.manifest.built_from.rasterizer) == ("gsplat", "simbridge")
    assert manifest.quality.psnr_db == pytest.approx(scene.manifest.quality.psnr_db, abs=0.5)


def test_the_figures_are_those_of_the_stored_scene(scan, scene):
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


def test_training_improves_on_the_seeds_and_leaves_the_objects_alone(scan, scene, tmp_path):
    seeded = simbridge.load_scene(reconstruct.build(scan, tmp_path / "scene", "token", hold_out=True))
    frame = reconstruct.read_scan(scan)[4]
    before, after = (
        np.mean(np.abs(drawn(each, orbit(14)[4]).rgb - frame.color.astype(float))[frame.depth > 0])
        for each in (seeded, scene)
    )
    assert after < 0.8 * before
    assert seeded.manifest.objects == scene.manifest.objects


def test_what_has_no_depth_is_drawn_in_its_colour(scan, scene):
    frame, view = reconstruct.read_scan(scan)[2], drawn(scene, orbit(14)[2])
    floor = frame.depth == 0
    assert floor.mean() > 0.1
    assert np.mean(view.depth[floor] > 0) > 0.98
    assert np.abs(view.rgb[floor] - frame.color[floor].astype(float)).mean() < 12


def test_a_lifted_object_leaves_whole_support_and_has_an_underside(scene):
    (entry,), camera = scene.manifest.objects, orbit()[1]
    away = {entry.name: make_pose(None, (0, 0, 2)) @ np.array(entry.scene_from_object)}
    before, after = drawn(scene, camera), drawn(scene, camera, away)
    hidden = before.ids == 1
    assert np.mean(hidden == is_red(before.rgb)) > 0.99
    assert is_red(after.rgb).sum() < 0.01 * hidden.sum()
    assert after.rgb[hidden].mean(axis=0) == pytest.approx(0.85 * 255 * np.array(stages.TAN), abs=15)
    assert after.depth[hidden].min() > 0.4
    from_below = drawn(scene, look_at((0, 0, 1.7), (0, 0, 2)), away)
    assert is_red(from_below.rgb[75:105, 105:135]).all()


@pytest.mark.parametrize("hold_out", [True, False])
def test_held_out_frames_reach_the_scene_only_without_hold_out(scan, tmp_path, hold_out):
    spoiled = shutil.copytree(scan, tmp_path / "scan")
    for path in spoiled.glob("frame-000004.*.png"):
        Image.fromarray(np.array(Image.open(path)) // 2).save(path)
    quality = "token" if hold_out else "short"
    folders = [
        reconstruct.build(source, tmp_path / name, quality, hold_out=hold_out)
        for source, name in ((scan, "a"), (spoiled, "b"))
    ]
    first, second = ((folder / "background/splats.ply").read_bytes() for folder in folders)
    assert (first == second) == hold_out


@pytest.mark.parametrize(
    ("things", "poses", "warning"),
    [
        (THINGS, orbit()[:1], "single frame"),
        ([(trimesh.creation.icosphere(4, 0.15), stages.RED)], orbit(6), "support"),
    ],
    ids=["one frame", "a ball in the void"],
)
def test_a_poor_scan_builds_with_a_warning(tmp_path, caplog, things, poses, warning):
    folder = reconstruct.build(write_scan(tmp_path / "scan", things, poses), tmp_path / "scene", "token")
    assert any(warning in text for text in simbridge.load_scene(folder).manifest.quality.warnings)
    assert warning in caplog.text


def test_poses_in_map_coordinates_give_the_same_object(scan, scene, tmp_path):
    for path in shutil.copytree(scan, tmp_path / "scan").glob("*.pose.txt"):
        np.savetxt(path, make_pose(None, (4e5, 5e6, 100)) @ np.loadtxt(path))
    far = simbridge.load_scene(reconstruct.build(tmp_path / "scan", tmp_path / "scene", "token"))
    assert far.manifest.objects[0].size == pytest.approx(scene.manifest.objects[0].size, abs=0.001)


def test_a_scan_whose_name_is_not_unicode_builds(scan, tmp_path):
    renamed = shutil.copytree(scan, tmp_path / os.fsdecode(b"caf\xe9"))
    scene = simbridge.load_scene(reconstruct.build(renamed, tmp_path / "scene", "token"))
    assert scene.manifest.built_from.scan_name == "caf\ufffd"


def test_an_unknown_quality_is_refused_and_leaves_nothing(scan, tmp_path):
    with pytest.raises(reconstruct.InputError, match="Did you mean 'draft'"):
        reconstruct.build(scan, tmp_path / "scene", "drafty")
    assert list(tmp_path.iterdir()) == []
