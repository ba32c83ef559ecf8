import json

import numpy as np
import open3d
import pytest

from reconstruct import read_scan
from tests.reconstruct.scans import phone_writers, writers
from tests.reconstruct.scans.every_format import assert_holds
from tests.reconstruct.stages import trajectory_error
from tests.simbridge.cli.commands import refusal, run


def test_an_export_reads_back_the_same_and_has_nerfstudios_conventions(tmp_path):
    result = run(
        "export", phone_writers.scanner_app(tmp_path / "scan"), "--to", "nerfstudio", "-o", tmp_path / "out"
    )
    assert result.returncode == 0 and "4 frames that have depth alone" in result.stderr
    assert_holds(read_scan(tmp_path / "out"), [0, 2, 4, 6])
    text = (tmp_path / "out" / "transforms.json").read_text()
    index = json.loads(text)
    assert (index["cx"], index["w"]) == (132, 256) and "latitude" not in text
    np.testing.assert_allclose(
        index["frames"][1]["transform_matrix"], writers.pose(2) @ writers.TO_OPENGL, atol=1e-9
    )
    seeds = np.array(open3d.io.read_point_cloud(str(tmp_path / "out" / index["ply_file_path"])).points)
    to_ball = np.linalg.norm(seeds - (0.05, 0, 0.1), axis=1) - 0.1
    assert len(seeds) > 1000 and np.minimum(np.abs(seeds[:, 2]), np.abs(to_ball)).max() == pytest.approx(
        0, abs=1e-3
    )


def test_a_scan_without_poses_is_tracked_for_its_export(circled, tmp_path):
    assert (
        run("export", circled, "--poses", "track", "--to", "nerfstudio", "-o", tmp_path / "out").returncode
        == 0
    )
    assert trajectory_error(read_scan(tmp_path / "out").poses, read_scan(circled).poses) < 0.001


def test_an_unknown_format_is_refused(circled, tmp_path):
    assert "Did you mean 'nerfstudio'" in refusal(
        tmp_path, "export", "scan", "--to", "nerfstudo", "-o", "out"
    )
