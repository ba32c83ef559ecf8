import re
import signal
from dataclasses import replace

import pytest

from reconstruct.scene.reader import read_manifest
from simbridge import load_scene
from simbridge.demo.tabletop import make_tabletop, write_scan
from tests.reconstruct.scans import phone_writers, writers
from tests.simbridge.cli.commands import run, start
from tests.simbridge.reports.pages import read_page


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
    result = run("build", "table ü", "-o", "scene", "--quality", "brief", "--hold-out", cwd=folder)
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
    assert len(page.section("robot").all("img")) == 2
    assert not list(folder.glob(".*"))


def test_the_summary_is_on_stdout_and_the_device_and_each_warning_on_stderr(folder, built):
    manifest = read_manifest(folder / "scene")
    box, can = (f"{entry.name}: {100 * entry.size[0]:.1f} x" for entry in manifest.objects)
    for words in (box, can, f"PSNR {manifest.quality.psnr_db:.1f} dB", "never used", "scene/report.html"):
        assert words in built.stdout
    assert built.stderr.startswith("Device: cpu")
    assert warnings(built) == manifest.quality.warnings != []


def test_a_folder_of_scans_becomes_a_scene_each_under_the_scans_own_name(folder):
    result = run("build", "scans", "-o", "scenes", "--quality", "brief", cwd=folder)
    assert result.returncode == 0, result.stderr
    origins = {path.name: read_manifest(path).built_from for path in (folder / "scenes").iterdir()}
    assert {name: (origin.scan_format, origin.hold_out) for name, origin in origins.items()} == {
        "phone": ("3d-scanner-app", False),
        "sensor": ("frame-files", False),
    }
    assert "Objects   object_1" in result.stdout and "too few frames" in result.stdout
    stored = [w for name in sorted(origins) for w in read_manifest(folder / "scenes" / name).quality.warnings]
    assert warnings(result) == stored


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_build_that_is_stopped_leaves_nothing(folder, tmp_path, number):
    with start("build", folder / "scans", "-o", tmp_path / "new" / "scenes") as process:
        assert any(line.startswith("Building") for line in process.stderr)
        assert list(tmp_path.iterdir())
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert not list(tmp_path.iterdir())
