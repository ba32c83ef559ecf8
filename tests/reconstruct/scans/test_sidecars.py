"""Poses and calibration that lie beside the images are used, or else named."""

import json
import shutil

import cv2
import numpy as np
import pytest

from reconstruct import InputError, read_scan
from tests.reconstruct.scans import bag_writers, phone_writers, writers
from tests.reconstruct.scans.every_format import assert_holds
from tests.reconstruct.scans.test_plain_folders import POSES, plain
from tests.reconstruct.scans.writers import COUNT, INTRINSICS, xyz_and_xyzw

ROWS = [xyz_and_xyzw(pose) for pose in POSES]
K, PINHOLE = INTRINSICS.tolist(), {"fx": 60, "fy": 61, "cx": 32.5, "cy": 22.5}
DISTORTION = [-0.2, 0.05, 0.001, 0.002]


def as_json(record):
    return lambda path: path.write_text(json.dumps(record))


def as_text(text):
    return lambda path: path.write_text(text)


def named(numbers, names="xyzw"):
    return dict(zip(names, map(float, numbers), strict=False))


def with_a_file_per_pose(path):
    for step, pose in enumerate(POSES):
        np.savetxt(path.with_stem(str(step)), pose)


def with_opencv(path):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    storage.write("camera_matrix", INTRINSICS)
    storage.write("distortion_coefficients", np.array([DISTORTION]))
    storage.release()


POSE_LOGS = {
    "pose.txt": lambda path: np.savetxt(path, ROWS),
    "CameraTrajectory.txt": lambda path: np.savetxt(path, np.c_[np.arange(COUNT) / 30, ROWS]),
    "poses.npy": lambda path: np.save(path, POSES),
    "cam_poses.npy": lambda path: np.save(path, ROWS),
    "trajectory.npz": lambda path: np.savez(path, poses=POSES, times=np.arange(COUNT)),
    "poses.json": as_json(POSES.tolist()),
    "poses/poses.txt": lambda path: np.savetxt(writers.made(path.parent) / path.name, ROWS),
    "odometry.json": as_json([{"position": named(row[:3]), "orientation": named(row[3:])} for row in ROWS]),
    "pose.json": as_json([named(row, ("x", "y", "z", "qx", "qy", "qz", "qw")) for row in ROWS]),
    "extrinsics.json": as_json([{"R": pose[:3, :3].tolist(), "t": pose[:3, 3].tolist()} for pose in POSES]),
    "trajectory.json": as_json(
        {"frames": [{"file": f"rgb/{step}.png", "pose": POSES[step].tolist()} for step in range(COUNT)][::-1]}
    ),
    "camera_poses.json": as_json({f"{step}.png": {"pose": POSES[step].tolist()} for step in range(COUNT)}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POSE_LOGS)
def test_a_log_of_poses_is_used_under_its_usual_names(tmp_path, name):
    POSE_LOGS[name](plain(tmp_path) / name)
    scan = read_scan(tmp_path)
    assert_holds(scan)
    assert scan.warnings == []


@pytest.mark.parametrize("name", ["rgb/{}.json", "depth/{}_pose.json"])
def test_pose_files_may_lie_among_the_images(tmp_path, name):
    plain(tmp_path)
    for step, pose in enumerate(POSES):
        as_json({"pose": pose.tolist()})(tmp_path / name.format(step))
    assert_holds(read_scan(tmp_path))


def test_frame_files_take_a_log_or_arrays_for_poses(tmp_path):
    folder = writers.frame_files(tmp_path / "scan")
    for path in folder.glob("*.pose.txt"):
        np.save(path.with_suffix(".npy"), np.loadtxt(path))
        path.unlink()
    assert_holds(read_scan(folder))
    for path in folder.glob("*.pose.npy"):
        path.unlink()
    np.savetxt(folder / "poses.txt", ROWS)
    assert_holds(read_scan(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("slam_output.txt", POSE_LOGS["pose.txt"]),
        ("robot_poses.txt", POSE_LOGS["pose.txt"]),
        ("slam/trajectory.txt", POSE_LOGS["pose.txt"]),
        ("camera/0.txt", with_a_file_per_pose),
        ("cameras.npz", lambda path: np.savez(path, K=INTRINSICS, poses=POSES)),
        ("camera.json", as_json(PINHOLE | {"fx": 90})),
        ("meta.json", as_json({"distortion": DISTORTION})),
        ("depth/depth_scale.txt", as_text("0.00025")),
        ("poses.pkl", as_text("unreadable")),
        ("extrinsics.txt", lambda path: np.savetxt(path, POSES[0])),
        ("calibration.bin.yaml", as_text("version: 3")),
    ],
)
def test_what_looks_like_poses_or_calibration_and_is_not_used_is_named(tmp_path, name, write):
    (plain(tmp_path) / name).parent.mkdir(exist_ok=True)
    write(tmp_path / name)
    scan = read_scan(tmp_path)
    assert scan.poses is None and len(scan.warnings) == 1 and name in scan.warnings[0].text


CALIBRATIONS = {
    "calib.json": as_json({"camera_matrix": K, "dist_coeffs": DISTORTION}),
    "camera.json": as_json(PINHOLE | dict(zip(("k1", "k2", "p1", "p2"), DISTORTION, strict=True))),
    "metadata.json": as_json({"color": {"intrinsics": PINHOLE, "distortion": {"coeffs": DISTORTION}}}),
    "calibration.yaml": as_text(f"camera_matrix: {K}\ndist_coeff: [{DISTORTION}]"),
    "camchain.yaml": as_text(
        "cam0:\n  camera_model: pinhole\n  intrinsics: [60, 61, 32.5, 22.5]\n  distortion_model: radtan\n"
        f"  distortion_coeffs: {DISTORTION}\n  resolution: [64, 48]"
    ),
    "orbslam.yaml": as_text(
        "%YAML:1.0\nCamera.fx: 60\nCamera.fy: 61\nCamera.cx: 32.5\nCamera.cy: 22.5\nCamera.k1: -0.2\n"
        "Camera.k2: 0.05\nCamera.p1: 0.001\nCamera.p2: 0.002\nORBextractor.scaleFactor: 1.2"
    ),
    "camera_params.yml": with_opencv,
    "calibration.xml": with_opencv,
    "calibration.npz": lambda path: np.savez(path, mtx=INTRINSICS, dist=[DISTORTION]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALIBRATIONS)
def test_intrinsics_and_distortion_are_read_from_the_usual_files(tmp_path, name):
    folder = plain(tmp_path / "scan")
    CALIBRATIONS[name](tmp_path / name)
    given = read_scan(folder, intrinsics=tmp_path / name)
    (folder / "intrinsics.txt").unlink()
    shutil.copy(tmp_path / name, folder)
    for scan in (given, read_scan(folder)):
        optics = scan.stored[0].depth_optics
        assert optics.focal_and_center == (60, 61, 32.5, 22.5) and scan.warnings == []
        assert list(optics.lens.coefficients[:4]) == DISTORTION


@pytest.mark.parametrize("name", ["dist_coeffs.npy", "D.npy"])
def test_distortion_and_the_depth_unit_may_be_in_files_of_their_own(tmp_path, name):
    np.save(plain(tmp_path) / name, DISTORTION)
    as_json({"operator": "night shift", "depth_scale": 0.0005})(tmp_path / "meta.json")
    scan = read_scan(tmp_path)
    assert list(scan.stored[0].color_optics.lens.coefficients) == DISTORTION
    assert scan.stored[0].depth_unit == 0.0005 and scan.warnings == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit", [{"depth_units": 0.00025}, {"DepthMapFactor": 4000}, {"depth": {"scale": 0.25}}], ids=str
)
@pytest.mark.parametrize("write", [writers.frame_files, writers.tum, bag_writers.ros])
def test_a_depth_unit_in_the_users_calibration_is_used(tmp_path, write, unit):
    as_json(PINHOLE | unit)(tmp_path / "camera.json")
    scan = read_scan(write(tmp_path / "scan"), intrinsics=tmp_path / "camera.json", poses="track")
    assert scan.stored[0].depth_unit == 0.00025


@pytest.mark.parametrize("unit", [{"depth_divisor": 4000}, {"depth_to_meters": 0.00025}], ids=str)
def test_a_depth_unit_in_the_record_of_a_capture_is_used(tmp_path, unit):
    as_json(unit)(plain(tmp_path) / "capture.json")
    assert read_scan(tmp_path).stored[0].depth_unit == 0.00025


def test_floats_that_are_already_meters_ignore_the_sensors_unit(tmp_path):
    as_json({"depth_scale": 0.001})(writers.image_folders(tmp_path / "scan") / "metadata.json")
    scan = read_scan(tmp_path / "scan")
    assert_holds(scan)
    assert scan.warnings == []


def test_one_file_may_give_both_cameras(tmp_path):
    (plain(tmp_path) / "intrinsics.txt").unlink()
    as_json({"color_intrinsics": PINHOLE | {"fx": 80, "fy": 80}, "depth_K": K})(tmp_path / "intrinsics.json")
    frame = read_scan(tmp_path)[0]
    assert (frame.color_intrinsics[0, 0], frame.depth_intrinsics[0, 0]) == (80, 60)


def test_a_key_that_looks_like_calibration_and_is_not_used_is_named(tmp_path):
    as_json(PINHOLE | {"radial_terms": [0.1, 0.2], "serial": 7})(plain(tmp_path) / "intrinsics.json")
    (warning,) = read_scan(tmp_path).warnings
    assert "radial_terms in intrinsics.json" in warning.text and "serial" not in warning.text


def test_a_camera_model_that_cannot_be_read_is_refused(tmp_path):
    as_json(PINHOLE | {"camera_model": "ds", "xi": -0.2})(tmp_path / "camera.json")
    with pytest.raises(InputError, match="camera model 'ds'"):
        read_scan(plain(tmp_path / "scan"), intrinsics=tmp_path / "camera.json")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("color", "depth", "pose"),
    [
        ("{}.jpg", "{}.png", "{}.txt"),
        ("{}.png", "{}.npy", "{}_pose.txt"),
        ("{}.png", "{}_depth.png", "pose_{}.txt"),
        ("rgb/{}.png", "depth/{}.npz", "extrinsics/{}.txt"),
        ("color_frames/{}.png", "depth_maps/{}.png", "cam_poses/{}.txt"),
    ],
)
def test_plain_layouts_are_read(tmp_path, color, depth, pose):
    np.savetxt(tmp_path / "intrinsics.txt", INTRINSICS)
    for step in range(COUNT):
        paths = [tmp_path / name.format(step) for name in (color, depth, pose)]
        for path in paths:
            path.parent.mkdir(exist_ok=True)
        writers.save_color(paths[0], writers.color(step))
        if depth.endswith("png"):
            writers.save_depth(paths[1], 1000 * writers.depth(step))
        elif depth.endswith("npy"):
            np.save(paths[1], writers.depth(step))
        else:
            np.savez_compressed(paths[1], confidence=np.ones(3), depth=writers.depth(step))
        np.savetxt(paths[2], POSES[step])
    scan = read_scan(tmp_path)
    assert_holds(scan)
    assert len(scan.color_frames) == COUNT and scan.warnings == []


def test_an_archive_without_an_array_of_depth_is_refused_with_what_it_holds(tmp_path):
    for path in list((plain(tmp_path) / "depth").iterdir()):
        np.savez(path.with_suffix(".npz"), left=np.ones((48, 64)), right=np.ones((48, 64)))
        path.unlink()
    with pytest.raises(InputError, match="its arrays are: left, right"):
        read_scan(tmp_path)


@pytest.mark.slow
def test_a_bop_scene_with_several_sensors_is_read_for_one(tmp_path):
    folder = writers.bop(tmp_path / "scan")
    for old, new in (
        ("rgb", "gray_xyz"),
        ("depth", "depth_xyz"),
        ("scene_camera.json", "scene_camera_xyz.json"),
    ):
        (folder / old).rename(folder / new)
    shutil.copy(folder / "scene_camera_xyz.json", folder / "scene_camera_cam1.json")
    assert_holds(read_scan(folder))
    (folder / "depth_cam1").mkdir()
    with pytest.raises(InputError, match=r"several sensors: cam1, xyz\. Give --sensor"):
        read_scan(folder)
    assert_holds(read_scan(folder, sensor="xyz"))


def test_polycams_raw_frames_are_used_where_only_some_are_corrected(tmp_path):
    keyframes = phone_writers.polycam(tmp_path / "scan") / "keyframes"
    for name in ("images", "cameras"):
        for path in sorted((keyframes / name).iterdir())[:3]:
            (keyframes / f"corrected_{name}").mkdir(exist_ok=True)
            shutil.copy(path, keyframes / f"corrected_{name}")
    scan = read_scan(tmp_path / "scan")
    assert_holds(scan)
    assert len(scan.color_frames) == COUNT
