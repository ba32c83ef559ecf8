import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import open3d
import pytest

from benchmarks.sensor_scans import Sensor, Shot, look_from, render_true_depth, write_shots
from reconstruct import read_scan
from simbridge.exports.nerfstudio import write_nerfstudio
from tests.reconstruct.scans import phone_writers, writers
from tests.reconstruct.scans.every_format import assert_holds
from tests.reconstruct.stages import clutter, orbit, trajectory_error, write_scan
from tests.simbridge.cli.commands import refusal, run

pytestmark = pytest.mark.slow

NERFSTUDIO = Path(sys.prefix) / "nerfstudio"
LOAD_IN_NERFSTUDIO = """
import sys
from pathlib import Path
import numpy as np
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from nerfstudio.data.utils.data_utils import get_depth_image_from_path

in_metres = {"orientation_method": "none", "center_method": "none", "auto_scale_poses": False}
config = NerfstudioDataParserConfig(data=Path(sys.argv[1]), eval_mode="all", load_3D_points=True, **in_metres)
outputs = config.setup().get_dataparser_outputs()
cameras, extras = outputs.cameras, outputs.metadata
rays, size = cameras.generate_rays(1), (int(cameras.height[1]), int(cameras.width[1]))
depth = get_depth_image_from_path(extras["depth_filenames"][1], *size, extras["depth_unit_scale_factor"])
results = {"poses": cameras.camera_to_worlds, "rays": rays.directions, "seeds": extras["points3D_xyz"]}
np.savez(sys.argv[2], depth=depth, **results)
"""


@pytest.mark.skipif(not NERFSTUDIO.is_dir(), reason="nerfstudio is not installed; run scripts/setup")
def test_nerfstudios_own_dataparser_gives_the_same_cameras_in_metres(tmp_path):
    run("export", phone_writers.polycam(tmp_path / "scan"), "--to", "nerfstudio", "-o", tmp_path / "out")
    command = [sys.executable, "-c", LOAD_IN_NERFSTUDIO, tmp_path / "out", tmp_path / "loaded.npz"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(NERFSTUDIO)}, check=True)
    loaded = np.load(tmp_path / "loaded.npz")
    poses = [(writers.pose(step) @ writers.TO_OPENGL)[:3] for step in range(writers.COUNT)]
    np.testing.assert_allclose(loaded["poses"], poses, atol=1e-6)
    pixels = np.dstack([*np.meshgrid(np.arange(256), np.arange(192)), np.ones((192, 256))])
    rays = pixels @ np.linalg.inv(writers.LARGE_INTRINSICS).T @ writers.pose(1)[:3, :3].T
    np.testing.assert_allclose(loaded["rays"], rays / np.linalg.norm(rays, axis=2, keepdims=True), atol=1e-5)
    np.testing.assert_allclose(loaded["depth"][::4, ::4, 0], writers.depth(1), atol=5.1e-4)
    assert np.median(np.abs(loaded["seeds"][:, 2])) < 0.001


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


def test_a_scan_without_poses_is_tracked_for_its_export(tmp_path):
    scan = write_scan(tmp_path / "scan", clutter(), orbit(30, elevations=(45,)))
    result = run("export", scan, "--poses", "track", "--to", "nerfstudio", "-o", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert trajectory_error(read_scan(tmp_path / "out").poses, read_scan(scan).poses) < 0.0015


def test_an_unknown_format_is_refused(tmp_path):
    phone_writers.polycam(tmp_path / "scan")
    message = refusal(tmp_path, "export", "scan", "--to", "nerfstudo", "-o", "out")
    assert "Did you mean 'nerfstudio'" in message


def test_depth_with_a_wider_view_than_the_photos_is_exported_registered(tmp_path):
    sensor, poses = Sensor(color_focal_scale=1.6), [look_from(15 * step, 40) for step in range(4)]
    scan = read_scan(write_shots(tmp_path / "scan", [Shot(sensor, pose) for pose in poses]))
    write_nerfstudio(scan, writers.made(tmp_path / "out"))
    frame = read_scan(tmp_path / "out")[1]
    assert frame.color_intrinsics[0, 0] == pytest.approx(1.6 * sensor.intrinsics[0, 0], rel=0.01)
    true = render_true_depth(frame.depth_intrinsics, frame.depth.shape, poses[1])
    assert np.median(np.abs(frame.depth - true)[frame.depth > 0]) < 0.004
