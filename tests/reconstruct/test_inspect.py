import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

from reconstruct import read_scan
from reconstruct.inspect import inspect_scan
from reconstruct.scans import formats
from tests.reconstruct.scans import writers
from tests.simbridge.cli.commands import refusal, run

pytestmark = pytest.mark.slow


def summarize(folder):
    return inspect_scan(folder)[0]


def test_a_good_scan_draws_no_warning(tmp_path):
    summary = summarize(writers.frame_files(tmp_path / "scan"))
    assert summary.warnings == []
    depths = [writers.depth(step) for step in range(writers.COUNT)]
    assert summary.median_depth_m == pytest.approx(np.median(depths), abs=1e-3)


def test_a_camera_that_hardly_moved_draws_a_warning(tmp_path):
    folder = writers.frame_files(tmp_path / "scan", capture=writers.Capture(turn=0.0025))
    assert "hardly moved" in summarize(folder).warnings[0]


def test_an_unlikely_scale_is_refused_and_draws_a_warning_if_it_is_stated(tmp_path):
    folder = writers.frame_files(tmp_path / "a", [0], units=10_000)
    assert "--depth-unit 0.0001" in refusal(tmp_path, "inspect", "a")
    assert "unlikely for a workspace" in inspect_scan(folder, depth_unit="mm")[0].warnings[0]


def test_sparse_depth_draws_a_warning(tmp_path):
    folder = writers.frame_files(tmp_path / "scan", [0])
    writers.save_depth(folder / "frame-000000.depth.png", np.resize([700] + [0] * 19, (48, 64)))
    assert "Only 5% of pixels" in summarize(folder).warnings[0]


def test_the_sides_that_were_not_seen_are_named(orbit_folder):
    assert summarize(orbit_folder).unseen_sides == ["top"]
    for path in orbit_folder.glob("frame-0000[12]?.*"):  # A third of the circle is left, counter-clockwise.
        path.unlink()
    assert summarize(orbit_folder).unseen_sides == ["back", "back left", "left", "front left", "top"]


def test_blurred_photos_draw_a_warning(orbit_folder):
    sharp = summarize(orbit_folder)
    for path in sorted(orbit_folder.glob("*.color.png"))[::3]:
        Image.open(path).filter(ImageFilter.GaussianBlur(3)).save(path)
    blurred = summarize(orbit_folder)
    assert (sharp.blurred_share, sharp.warnings) == (0, [])
    assert blurred.blurred_share == pytest.approx(1 / 3, abs=0.05) and "blurred" in blurred.warnings[0]


def test_a_scan_without_poses_is_tracked_for_its_figures(orbit_folder):
    given, tracked = summarize(orbit_folder), inspect_scan(orbit_folder, poses="track")[0]
    assert (given.poses, tracked.poses, tracked.warnings) == ("given", "tracked", [])
    assert tracked.unseen_sides == given.unseen_sides and tracked.depth_mismatch < 0.01


@pytest.mark.parametrize("broken", [3, 15])  # Among the frames that are checked, and among the others.
def test_a_long_scan_is_sampled_until_a_broken_frame_is_met(orbit_folder, monkeypatch, broken):
    monkeypatch.setattr(formats, "SKIMMED_FRAMES", 20)
    clean = summarize(orbit_folder)
    assert (clean.frames, clean.checked_frames) == (30, 20)
    (orbit_folder / f"frame-{broken:06d}.depth.png").write_bytes(b"")
    damaged = summarize(orbit_folder)
    assert (damaged.frames, damaged.checked_frames) == (29, 29) and "Skipped 1 of 30" in damaged.warnings[0]


def test_a_scan_without_colour_reads_but_is_refused(tmp_path):
    folder = writers.frame_files(tmp_path / "scan")
    for path in folder.glob("*.color.png"):
        path.unlink()
    assert len(read_scan(folder)) == writers.COUNT
    assert "no color" in refusal(tmp_path, "inspect", "scan", "--json")


def test_the_command_keeps_warnings_off_stdout_and_draws_the_path(tmp_path):
    folder = writers.frame_files(tmp_path / "scan", poses=lambda step: np.linalg.inv(writers.pose(step)))
    (folder / "frame-000003.depth.png").write_bytes(b"")
    result = run(
        "inspect", folder, "--json", "--poses", "camera-from-world", "--picture", tmp_path / "path.png"
    )
    report = json.loads(result.stdout)
    assert (report["format"], report["frames"], len(report["warnings"])) == ("frame-files", 7, 1)
    assert report["warnings"][0] in result.stderr
    assert np.array(Image.open(tmp_path / "path.png")).std() > 20
    table, _, drawing = run("inspect", folder).stdout.partition("looked at):")
    assert "7 usable" in table and sorted("".join(drawing.split())) == sorted("SE+ooooo")


@pytest.mark.parametrize(
    ("name", "format", "frames", "color_frames"),
    [
        ("boards", "3d-scanner-app", 32, 16),
        ("box", "frame-files", 50, 50),
        ("rgbd_dataset_freiburg3_cabinet", "tum", 58, 58),
    ],
)
def test_real_scans_read_whole_and_agree_with_themselves(real_data, name, format, frames, color_frames):
    summary = summarize(real_data / "scans" / name)
    assert (summary.format, summary.frames, summary.color_frames) == (format, frames, color_frames)
    assert summary.warnings == []
    assert summary.depth_mismatch < 0.03
