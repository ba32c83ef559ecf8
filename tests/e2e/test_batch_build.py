import json
import shutil
import signal
import subprocess

import psutil
import pytest

from reconstruct.config import BuildConfig
from reconstruct.runtime.atomic_output import list_output_files
from reconstruct.scene.reader import read_manifest
from simbridge.batches.discovery import discover_scenes
from simbridge.building.build import is_up_to_date
from tests.reconstruct.scans import phone_writers, writers
from tests.simbridge.cli.commands import COMMAND, refusal, run, start
from tests.simbridge.processes import wait_until_gone

LINE = ("build", "scans", "-o", "scenes", "--quality=brief", "--segmenter=geometry", "--workers=1")
ODD_NAME = "<b>50% & more"


def list_workers(process):
    return [
        each for each in psutil.Process(process.pid).children() if "spawn_main" in " ".join(each.cmdline())
    ]


def read_statuses(folder, name="summary.json"):
    return {scene["name"]: scene["status"] for scene in json.loads((folder / name).read_text())["scenes"]}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A first run: one build crashes once it has its geometry, and one is killed as if for memory."""
    folder = tmp_path_factory.mktemp("batch")
    scans = folder / "scans"
    for name in ("crashing", "dark", "taken", ODD_NAME):
        writers.frame_files(scans / name)
    phone_writers.scanner_app(scans / "greedy" / "unpacked")
    for path in (scans / "dark").glob("*.color.png"):
        path.unlink()
    for name in ("scans/notes/a.txt", "scans/photos/a.jpg", "scenes/taken/mine.txt", "scenes/index.html"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    with start(*LINE, cwd=folder) as process:
        building = ""
        for line in process.stderr:
            building = line if line.startswith("Building") else building
            if "greedy" in building or ("crashing" in building and line.startswith("Covering")):
                (worker,) = list_workers(process)
                worker.send_signal(signal.SIGKILL if "greedy" in building else signal.SIGSEGV)
                building = ""
        stdout = process.stdout.read()
    return folder, process.returncode, stdout


def test_no_scan_stops_the_others_and_each_is_accounted_for(first_run, tab):
    folder, code, stdout = first_run
    failed, refused = dict.fromkeys(("crashing", "greedy"), "failed"), ("dark", "photos", "taken")
    expected = {ODD_NAME: "built", "notes": "passed over"} | failed | dict.fromkeys(refused, "refused")
    assert (code, read_statuses(folder / "scenes")) == (1, expected)
    for words in (
        "Segmentation fault",
        "memory runs out",
        "dark has no color",
        "taken is not empty",
        "1 built",
    ):
        assert words in stdout
    assert {(folder / "scenes" / name).read_text() for name in ("index.html", "taken/mine.txt")} == {"mine"}
    tab.goto((folder / "scenes" / "simbridge-index.html").as_uri())
    assert tab.locator("#undone li").count() == 5
    tab.get_by_role("link", name=ODD_NAME).click()
    assert tab.locator("img").count() > 0


def test_a_second_run_skips_what_is_done_and_resumes_from_the_last_stage(first_run, tmp_path):
    folder = shutil.copytree(first_run[0], tmp_path / "moved")
    scenes = folder / "scenes"
    for name in ("dark", "photos", "taken"):
        shutil.rmtree(folder / "scans" / name)
    stamp = (scenes / ODD_NAME / "scene.json").stat().st_ino
    result = run(*LINE, "--workers", "2", cwd=folder)
    assert result.returncode == 0, result.stderr
    assert read_statuses(scenes) == {
        ODD_NAME: "up to date",
        "crashing": "built",
        "greedy": "built",
        "notes": "passed over",
    }
    assert "[crashing] Resuming with the bodies" in result.stderr and "[crashing] Fusing" not in result.stderr
    assert (scenes / ODD_NAME / "scene.json").stat().st_ino == stamp and not list(scenes.glob(".*"))
    for name in list_output_files(scenes / ODD_NAME) - {"scene.json", "report.html"}:
        assert (scenes / ODD_NAME / name).read_bytes() == (scenes / "crashing" / name).read_bytes()
    phone = read_manifest(scenes / "greedy")
    assert phone.built_from.scan_format == "3d-scanner-app" and "too few frames" in result.stdout
    assert all(warning in result.stderr for warning in phone.quality.warnings)
    wanted = [scenes / name for name in (ODD_NAME, "crashing", "greedy")]
    assert discover_scenes([scenes]) == wanted == discover_scenes([*wanted, *scenes.glob("s*.*")])


def test_a_damaged_scene_is_built_again_and_one_changed_by_hand_is_not(first_run, tmp_path, caplog):
    scene = shutil.copytree(first_run[0] / "scenes" / ODD_NAME, tmp_path / "scene")
    reading = dict.fromkeys(["axes"])
    config = BuildConfig(
        first_run[0] / "scans" / ODD_NAME, scene, "brief", segmenter="geometry", scan_options=reading
    )
    (scene / "scene.json").write_text((scene / "scene.json").read_text() + "\n")
    assert is_up_to_date(config)
    splats = scene / "background" / "splats.ply"
    splats.write_bytes(splats.read_bytes()[:-100])
    caplog.set_level("INFO", "simbridge")
    assert not is_up_to_date(config)
    assert "since it is damaged" in caplog.text


def test_a_second_batch_is_refused_and_no_worker_outlives_a_killed_one(tmp_path):
    for name in "ab":
        writers.frame_files(tmp_path / "scans" / name)
    with start(*LINE, cwd=tmp_path) as process:
        assert any(line.startswith("Building") for line in process.stderr)
        family = psutil.Process(process.pid).children(recursive=True)
        (worker,) = list_workers(process)
        worker.suspend()  # It can now do nothing about its parent's end by itself.
        assert "Another run is writing to scenes" in refusal(tmp_path, *LINE)
        process.kill()
    assert wait_until_gone(family)


def test_a_full_disk_leaves_the_old_scene_whole(first_run, tmp_path):
    scene = first_run[0] / "scenes" / ODD_NAME
    size = sum(path.stat().st_size + 4096 for path in scene.rglob("*")) + 100_000
    script = f'mount -t tmpfs -o size={size} small "$PWD" && cd "$PWD" && cp -r "$0" scene && "$@"; '
    script += 'echo "status $?"; diff -r "$0" scene && ls -A'
    line = [*COMMAND, "build", first_run[0] / "scans" / ODD_NAME, "-o", "scene", "--quality=brief", "--force"]
    line.append("--segmenter=geometry")
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, scene, *line], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.split() in (["status", "1", "scene"], ["status", "1", ".scene.partial", "scene"]), (
        result.stderr
    )
    assert "error: The disk is full" in result.stderr and "Traceback" not in result.stderr
