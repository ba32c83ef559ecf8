import re
import shutil
import signal
from dataclasses import replace

import pytest

import simbridge
from reconstruct.scene.reader import list_scene_files, read_manifest
from reconstruct.splats.presets import QUALITY_PRESETS
from simbridge import load_scene
from simbridge.demo.tabletop import make_tabletop, write_scan
from tests.reconstruct.scans import phone_writers, writers
from tests.simbridge.cli.commands import run, start
from tests.simbridge.reports.pages import read_page

OPTIONS = ("--quality=brief", "--segmenter=geometry")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A scan of a box and a can that has lost a depth image, and two of a ball."""
    folder = tmp_path_factory.mktemp("build")
    tabletop, scan = make_tabletop(), folder / "table ü"
    write_scan(replace(tabletop, objects=tabletop.objects[:2]), scan, frames=16, width=160, height=120)
    (scan / "frame-000015.depth.png").unlink()
    writers.frame_files(folder / "scans" / "sensor")
    phone_writers.scanner_app(folder / "scans" / "phone" / "unpacked")
    return folder


@pytest.fixture(scope="module")
def built(folder):
    result = run("build", "table ü", "-o", "scene", *OPTIONS, "--hold-out", cwd=folder)
    assert result.returncode == 0, result.stderr
    return result


def warnings(result):
    return re.findall(r"^warning: (.*)$", result.stderr, re.MULTILINE)


def test_one_scan_becomes_a_scene_with_a_robot_cameras_and_a_report(folder, built):
    manifest = load_scene(folder / "scene").manifest
    assert manifest.robot.model == "panda"
    assert [camera.name for camera in manifest.cameras] == ["fixed", "wrist"]
    origin = manifest.built_from
    assert (origin.scan_name, origin.quality, origin.hold_out) == ("table ü", "brief", True)
    page = read_page(folder / "scene" / "report.html")
    assert len(page.section("robot").all("figure")) == 6
    assert [list(camera.shares) for camera in manifest.quality.inferred] == [["start", "grasp", "end"]] * 2
    assert not list(folder.glob(".*"))


def test_the_summary_is_on_stdout_and_the_device_and_each_warning_on_stderr(folder, built):
    manifest = read_manifest(folder / "scene")
    box, can = (f"{entry.name}: {100 * entry.size[0]:.1f} x" for entry in manifest.objects)
    for words in (box, can, f"PSNR {manifest.quality.psnr_db:.1f} dB", "never used", "scene/report.html"):
        assert words in built.stdout
    assert 0 < manifest.quality.perceptual_distance < 1
    assert f"perceptual distance {manifest.quality.perceptual_distance:.3f}" in built.stdout
    assert built.stderr.startswith("Device: cpu")
    assert warnings(built) == manifest.quality.warnings != []


def test_the_function_builds_the_scene_that_the_command_builds(folder, built, tmp_path, monkeypatch):
    monkeypatch.setitem(
        QUALITY_PRESETS,
        "brief",
        replace(QUALITY_PRESETS["draft"], steps=40, max_splats=8000, longest_side=160),
    )
    scene = simbridge.build(
        folder / "table ü", tmp_path / "scene", "brief", hold_out=True, segmenter="geometry"
    )
    for name in list_scene_files(scene.folder, scene.manifest):
        assert (scene.folder / name).read_bytes() == (folder / "scene" / name).read_bytes(), name
    assert (scene.folder / "report.html").exists()
    assert "frames_skipped" in [record.code for record in scene.manifest.quality.warning_records]


def test_the_function_only_opens_a_scene_that_is_up_to_date(folder, built):
    before = (folder / "scene").stat().st_ino
    scene = simbridge.build(
        str(folder / "table ü"), str(folder / "scene"), quality="brief", hold_out=True, segmenter="geometry"
    )
    assert scene.folder.stat().st_ino == before and scene.manifest.robot.model == "panda"
    with pytest.raises(simbridge.InputError, match="Did you mean 'high'"):
        simbridge.build(folder / "table ü", folder / "scene", "hihg")


def test_a_second_build_is_skipped_and_a_rebuild_keeps_the_corrections(folder, built, tmp_path):
    scene, line = (
        shutil.copytree(folder / "scene", tmp_path / "scene"),
        ["build", folder / "table ü", "-o", "scene"],
    )
    (tmp_path / "edits.toml").write_text('[objects.object_2]\nname = "can"\nmass = 0.2')
    simbridge.edit(scene, tmp_path / "edits.toml")
    edited = (scene / "scene.json").read_bytes()
    again = run(*line, *OPTIONS, "--hold-out", cwd=tmp_path)
    assert "up to date" in again.stderr and "can: " in again.stdout
    assert (scene / "scene.json").read_bytes() == edited
    rebuilt = run(*line, *OPTIONS, cwd=tmp_path)
    assert "since its hold out differs" in rebuilt.stderr and "are kept" in rebuilt.stderr
    manifest = read_manifest(scene)
    assert not manifest.built_from.hold_out and not (scene / "before-rebuild").exists()
    assert (manifest.objects[1].name, manifest.objects[1].mass.value) == ("can", 0.2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_build_that_is_stopped_leaves_nothing(folder, tmp_path, number):
    with start("build", folder / "scans", "-o", tmp_path / "new" / "scenes", *OPTIONS) as process:
        assert any(line.startswith("Building") for line in process.stderr)
        assert list(tmp_path.iterdir())
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert not list(tmp_path.iterdir())
