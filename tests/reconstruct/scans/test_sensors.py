import json

import numpy as np
import pytest
from PIL import Image

from reconstruct import InputError, read_scan
from reconstruct.scans.depth import clean_depth
from tests.reconstruct.scans import bag_writers, phone_writers, writers
from tests.reconstruct.scans.every_format import WRITERS, assert_holds
from tests.reconstruct.scans.writers import Capture, matrix

FINE = Capture(192, 144, (180.0, 183.0, 97.5, 67.5), count=3)
COLOR_FROM_DEPTH = matrix((0.01, 0.02, 0.03), (0.05, 0.002, 0.004))


def errors_against(frame, true):
    known = frame.depth > 0
    assert known.mean() > 0.8
    return np.abs(frame.depth - true)[known]


@pytest.mark.parametrize("write", [bag_writers.ros, bag_writers.realsense])
def test_depth_from_a_separate_camera_is_seen_from_the_colour_camera(tmp_path, write):
    frame = read_scan(write(tmp_path / "scan", FINE, color_from_depth=COLOR_FROM_DEPTH))[1]
    assert np.quantile(errors_against(frame, FINE.depth(1)), 0.95) < 0.004
    assert np.quantile(np.abs(FINE.depth(1, COLOR_FROM_DEPTH) - FINE.depth(1)), 0.95) > 0.015


@pytest.mark.slow
@pytest.mark.parametrize("bend", [-0.2, 0.2])
def test_a_lens_is_straightened(tmp_path, bend):
    frame = read_scan(bag_writers.ros(tmp_path / "scan", FINE, bend=bend))[1]
    straight = Capture(192, 144, tuple(frame.depth_intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]]))
    assert np.quantile(errors_against(frame, straight.depth(1)), 0.95) < 0.004
    assert np.quantile(np.abs(FINE.depth(1, bend=bend) - straight.depth(1)), 0.95) > 0.01


def test_intrinsics_may_change_from_frame_to_frame(tmp_path):
    folder = writers.nerfstudio(tmp_path / "scan")
    index = json.loads((folder / "transforms.json").read_text())
    index["frames"][0]["fl_x"] = 60.5
    (folder / "transforms.json").write_text(json.dumps(index))
    assert [frame.depth_intrinsics[0, 0] for frame in read_scan(folder)] == [60] * 7 + [60.5]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["record3d", "stray-scanner", "polycam"])
def test_confidence_runs_from_nothing_to_one(tmp_path, format):
    confidence = read_scan(WRITERS[format](tmp_path / "scan"))[0].confidence
    np.testing.assert_allclose(confidence, phone_writers.levels(writers.BALL) / 2, atol=0.01)


def test_float_depth_that_is_not_finite_is_unknown(tmp_path):
    folder = writers.image_folders(tmp_path / "scan", Capture(count=1))
    np.save(folder / "depth" / "shot_0.npy", np.resize([np.nan, np.inf, -1, 0.7], (48, 64)))
    np.testing.assert_allclose(read_scan(folder)[0].depth[0, :4], [0, 0, 0, 0.7])


def test_pixels_that_fly_between_two_surfaces_are_removed():
    depth = np.tile(np.float32([0.5] * 4 + [0.8] + [1.1] * 4), (5, 1))
    np.testing.assert_array_equal(clean_depth(depth, FINE.intrinsics()), depth * (np.arange(9) != 4))


@pytest.mark.slow
def test_plain_folders_take_their_intrinsics_from_a_flag(tmp_path):
    folder = writers.image_folders(tmp_path / "scan")
    (folder / "camera_info.yaml").rename(tmp_path / "elsewhere.yaml")
    with pytest.raises(InputError, match="--intrinsics"):
        read_scan(folder)
    for given in ("60,61,32.5,22.5", writers.INTRINSICS, tmp_path / "elsewhere.yaml"):
        assert_holds(read_scan(folder, intrinsics=given))


def test_a_bag_with_two_cameras_asks_which(tmp_path):
    folder = bag_writers.ros(tmp_path / "scan", cameras=("head", "wrist"))
    with pytest.raises(
        InputError, match=r"/head/depth/image_raw, /wrist/depth/image_raw\. Give --depth-topic"
    ):
        read_scan(folder)
    assert_holds(read_scan(folder, depth_topic="/wrist/depth/image_raw"))


def test_polycams_corrected_images_lose_their_black_border(tmp_path):
    keyframes = phone_writers.polycam(tmp_path / "scan") / "keyframes"
    for name in ("images", "cameras"):
        (keyframes / name).rename(keyframes / f"corrected_{name}")
    for path in (keyframes / "corrected_images").iterdir():
        Image.fromarray(np.pad(np.array(Image.open(path))[5:-5, 5:-5], ((5, 5), (5, 5), (0, 0)))).save(
            path, "PNG"
        )
    frame = read_scan(tmp_path / "scan")[0]
    cut = (192 - len(frame.color)) // 2
    assert frame.color[..., 1].min() > 190 and 5 <= cut <= 8
    np.testing.assert_allclose(frame.color_intrinsics[:2, 2], writers.LARGE_INTRINSICS[:2, 2] - cut)


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("nerfstudio", "transforms.json"),
        ("bop", "scene_camera.json"),
        ("record3d-export", "metadata.json"),
        ("record3d", "take.r3d"),
        ("stray-scanner", "rgb.mp4"),
        ("replica", "traj.txt"),
        ("open3d", "camera_intrinsic.json"),
        ("ros-bag 1", "take.bag"),
        ("ros-bag mcap", "take"),
    ],
)
def test_a_required_file_that_is_cut_short_is_named(tmp_path, format, name):
    folder = WRITERS[format](tmp_path / "scan")
    path = next(path for path in folder.rglob("*") if path.name in (name, f"{name}.mcap") and path.is_file())
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=name):
        read_scan(folder)
