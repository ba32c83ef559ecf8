import json
import subprocess
import sys

import numpy as np
import pytest

from reconstruct import InputError, read_scan
from reconstruct.scans.checks import check_buildable, summarize
from tests.reconstruct.scans import writers


def inspect(*arguments):
    command = [sys.executable, "-m", "simbridge", "inspect", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("format", writers.WRITERS)
def test_a_good_scan_draws_no_warning(tmp_path, format):
    summary = summarize(read_scan(writers.WRITERS[format](tmp_path / "scan")))
    assert summary.warnings == []
    depths = [writers.depth(step) for step in range(writers.COUNT)]
    assert summary.median_depth_m == pytest.approx(np.median(depths), abs=1e-3)


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ({"units": 10_000}, "unlikely for a workspace"),
        ({"poses": lambda step: writers.pose(step / 100)}, "hardly moved"),
        ({"poses": lambda step: np.linalg.inv(writers.pose(step))}, "direction of the poses"),
        ({"poses": lambda step: writers.pose(step) @ np.diag([1, -1, -1, 1])}, "axes"),
    ],
)
def test_a_doubtful_scan_draws_a_warning(tmp_path, fault, warning):
    assert warning in " ".join(summarize(read_scan(writers.frame_files(tmp_path / "scan", **fault))).warnings)


def test_sparse_depth_draws_a_warning(tmp_path):
    folder = writers.frame_files(tmp_path / "scan", [0])
    writers.save_depth(folder / "frame-000000.depth.png", np.resize([700] + [0] * 19, (48, 64)))
    assert "Only 5% of pixels" in summarize(read_scan(folder)).warnings[0]


@pytest.mark.parametrize(("pattern", "message"), [("*.pose.txt", "poses"), ("*.color.png", "no colour")])
def test_a_scan_without_poses_or_colour_reads_but_cannot_be_built(tmp_path, pattern, message):
    folder = writers.frame_files(tmp_path / "scan")
    for path in folder.glob(pattern):
        path.unlink()
    scan = read_scan(folder)
    assert len(scan) == writers.COUNT
    with pytest.raises(InputError, match=message):
        check_buildable(scan)
    refusal = inspect(folder, "--json")
    assert (refusal.returncode, refusal.stdout) == (2, "")
    assert message in refusal.stderr and "Traceback" not in refusal.stderr


def test_inspect_keeps_warnings_off_stdout(tmp_path):
    folder = writers.frame_files(tmp_path / "scan")
    (folder / "frame-000003.depth.png").write_bytes(b"")
    result = inspect(folder, "--json")
    report = json.loads(result.stdout)
    assert (report["format"], report["frames"]) == ("frame-files", 7)
    assert report["warnings"][0] in result.stderr
    assert "7 usable" in inspect(folder).stdout


@pytest.mark.parametrize(
    ("name", "format", "frames", "color_frames"),
    [
        ("boards", "3d-scanner-app", 32, 16),
        ("box", "frame-files", 50, 50),
        ("rgbd_dataset_freiburg3_cabinet", "tum", 58, 58),
    ],
)
def test_real_scans_read_whole_and_agree_with_themselves(real_data, name, format, frames, color_frames):
    summary = summarize(read_scan(real_data / "scans" / name))
    assert (summary.format, summary.frames, summary.color_frames) == (format, frames, color_frames)
    assert summary.warnings == []
    assert summary.depth_mismatch < 0.03
