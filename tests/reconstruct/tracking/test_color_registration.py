import shutil

import cv2
import numpy as np
import pytest

from benchmarks.sensor_scans import Sensor, Shot, look_from, render_true_depth, write_shots
from reconstruct import InputError, read_scan
from reconstruct.core.transforms import invert, look_at, transform_points
from reconstruct.inspect import inspect_scan
from reconstruct.scans import keyframes
from reconstruct.tracking.color_registration.register import register_color
from reconstruct.tracking.preparation import prepare_frames
from reconstruct.tracking.twists import twist_to_pose

pytestmark = pytest.mark.slow

DEPTH_M = 0.6
OFFSET = twist_to_pose(np.array([-0.025, 0.002, 0, 0.004, -0.006, 0.01]))
KINECT = Sensor(color_focal_scale=0.9, color_shift_px=(4, -6), color_from_depth=OFFSET)
POSES = [look_from(12 * step, 40 + 10 * np.sin(step / 2)) for step in range(14)]
OBJECTS = np.random.default_rng(0).uniform((-0.15, -0.15, 0), (0.15, 0.15, 0.1), (200, 3))


@pytest.fixture(scope="module")
def unregistered(tmp_path_factory):
    return write_shots(tmp_path_factory.mktemp("unregistered"), [Shot(KINECT, pose) for pose in POSES])


@pytest.fixture(scope="module")
def registered(tmp_path_factory):
    return write_shots(tmp_path_factory.mktemp("registered"), [Shot(Sensor(), pose) for pose in POSES])


def project(intrinsics, pose):
    local = transform_points(invert(pose), OBJECTS)
    return (local / local[:, 2:]) @ intrinsics[:2].T


def pixel_error(intrinsics, pose, sensor, true_pose):
    """How far from its true pixel a camera puts a point among the objects."""
    true = sensor.intrinsics @ np.diag([sensor.color_focal_scale, sensor.color_focal_scale, 1])
    true[:2, 2] += sensor.color_shift_px
    gaps = project(intrinsics, pose) - project(true, true_pose @ invert(sensor.color_from_depth))
    return np.linalg.norm(gaps, axis=1).mean()


def frame_error(frame, sensor, true_pose):
    return pixel_error(frame.color_intrinsics, frame.world_from_camera, sensor, true_pose)


def depth_error(depth, intrinsics, pose):
    return np.median(np.abs(depth - render_true_depth(intrinsics, depth.shape, pose))[depth > 0])


def test_every_frame_of_a_build_is_registered(unregistered, monkeypatch):
    monkeypatch.setattr(keyframes, "MAX_COLOR_FRAMES", 9)
    scan = read_scan(unregistered)
    assert frame_error(scan[0], KINECT, POSES[0]) > 8
    prepared = prepare_frames(scan, 320)
    frames, streamed = prepared.frames, list(prepared.streamed)
    assert (len(frames.training), len(frames.held_out), len(frames.references), len(streamed)) == (9, 2, 2, 3)
    for view in (*frames.training, *frames.held_out, *frames.references, *streamed):
        pose = np.linalg.solve(prepared.local_from_scan, view.world_from_camera)
        assert depth_error(view.depth, view.intrinsics, pose) < 0.0015
    for view in frames.training + frames.held_out:
        pose = np.linalg.solve(prepared.local_from_scan, view.world_from_camera)
        assert min(pixel_error(view.color_intrinsics, pose, KINECT, true) for true in POSES) < 0.5

    found = prepared.registration
    assert found.focal_scale == pytest.approx(0.9, abs=0.005) and found.lag_frames == 0
    np.testing.assert_allclose(np.array(found.color_from_depth)[:3, 3], OFFSET[:3, 3], atol=0.002)
    (warning,) = prepared.scan.warnings
    assert "pixels off its depth" in warning.text and f"{found.focal_scale:.3f} times" in warning.text


def test_inspect_reports_the_registration(unregistered):
    assert "has been registered" in inspect_scan(unregistered)[0].warnings[0]


def test_a_registered_scan_is_left_alone(registered):
    scan = read_scan(registered)
    result, found = register_color(scan, DEPTH_M)
    assert found is None and result is scan


def test_photos_that_belong_to_other_frames_are_refused_and_never_corrected(unregistered, tmp_path):
    folder = shutil.copytree(unregistered, tmp_path / "scan")
    for index in range(len(POSES)):
        other = unregistered / f"frame-{(5 * index + 3) % len(POSES):06d}.color.jpg"
        cv2.imwrite(str(folder / f"frame-{index:06d}.color.jpg"), cv2.imread(str(other))[::-1])
    with pytest.raises(InputError, match=r"do not match the photos.*--pairs stated"):
        register_color(read_scan(folder, axes="opencv"), DEPTH_M)
    scan, found = register_color(read_scan(folder, axes="opencv", pairs="stated"), DEPTH_M)
    assert found is None and "do not match the photos" in scan.warnings[-1].text


def test_held_out_frames_give_no_evidence(unregistered, tmp_path):
    folder = shutil.copytree(unregistered, tmp_path / "scan")
    for index in (4, 12):
        shutil.copy(folder / "frame-000000.color.jpg", folder / f"frame-{index:06d}.color.jpg")
    ours, theirs = (register_color(read_scan(each), DEPTH_M).registration for each in (folder, unregistered))
    assert ours is not None and ours == theirs


def test_a_scan_without_poses_is_registered_and_tracked(unregistered):
    prepared = prepare_frames(read_scan(unregistered, poses="track"), 320)
    assert prepared.registration.focal_scale == pytest.approx(0.9, abs=0.005)
    assert prepared.scan.tracked and len(prepared.scan) == len(POSES) and len(prepared.scan.warnings) == 1
    poses = prepared.scan.poses
    true = np.array(POSES) @ invert(OFFSET)
    travels = (np.linalg.norm(each[:, :3, 3] - each[0, :3, 3], axis=1) for each in (poses, true))
    np.testing.assert_allclose(*travels, atol=0.004)


@pytest.mark.parametrize(
    ("sensor", "whose", "pose_sources"),
    [
        (Sensor(color_focal_scale=1.6), "color", [None, "track"]),
        (Sensor(depth_focal_scale=1.07), "depth", [None]),
        (Sensor(depth_focal_scale=1 / 1.6), "depth", ["track"]),
    ],
)
def test_the_intrinsics_may_be_those_of_either_camera(tmp_path, sensor, whose, pose_sources):
    folder = write_shots(tmp_path, [Shot(sensor, pose) for pose in POSES])
    for poses in pose_sources:
        check_focal_lengths(read_scan(folder, poses=poses), sensor, whose)


def check_focal_lengths(stated, sensor, whose):
    scan, found = register_color(stated, DEPTH_M)
    assert found.focal_scale == pytest.approx(sensor.color_focal_scale / sensor.depth_focal_scale, rel=0.01)
    assert f"the {whose} camera's focal length" in scan.warnings[-1].text
    frame = scan[3]
    assert frame.color_intrinsics[0, 0] == pytest.approx(sensor.color_focal_scale * 281.6, rel=0.01)
    assert depth_error(frame.depth, frame.depth_intrinsics, POSES[3]) < 0.004


def test_poses_that_are_the_color_cameras_stay_so(unregistered, tmp_path):
    folder = shutil.copytree(unregistered, tmp_path / "scan")
    for path in folder.glob("*.pose.txt"):
        np.savetxt(path, np.loadtxt(path) @ invert(OFFSET))
    stated = read_scan(folder)
    scan, _ = register_color(stated, DEPTH_M)
    np.testing.assert_allclose(scan.poses, stated.poses, atol=1e-9)
    assert frame_error(scan[3], KINECT, POSES[3]) < 1


@pytest.mark.parametrize("poses_are_the_photos", [False, True])
def test_a_time_lag_is_found(tmp_path, poses_are_the_photos):
    def pose_at(time):
        return look_from(6 * time, 40) @ twist_to_pose(
            np.array([0, 0, 0, 0.1 * np.sin(time / 2), 0.1 * np.cos(time / 3), 0])
        )

    lag = 0.5
    shots = [
        Shot(Sensor(), pose_at(time), pose_at(time + lag), pose_at(time + lag * poses_are_the_photos))
        for time in range(20)
    ]
    scan, found = register_color(read_scan(write_shots(tmp_path, shots)), DEPTH_M)
    assert found.lag_frames == pytest.approx(lag, abs=0.08)
    assert "frames after their depth" in scan.warnings[-1].text
    assert np.mean([frame_error(scan[time], Sensor(), pose_at(time + lag)) for time in range(2, 18)]) < 0.8


@pytest.mark.parametrize("shift", [(3, -2), (25, -14)])
def test_a_flat_scene_is_registered_by_photo_consistency(tmp_path, shift):
    """The cameras see only the table's wood, so there is no contour."""
    sensor, middle = Sensor(focal_length=1.4, color_shift_px=shift), np.array([0.35, 0, 0])
    eyes = [(0.04 * np.cos(angle), 0.04 * np.sin(angle), 0.25) for angle in np.arange(18) * 0.35]
    poses = [look_at(middle + eye, middle, up=(*eye[:2], 0)) for eye in eyes]
    scan, found = register_color(
        read_scan(write_shots(tmp_path, [Shot(sensor, pose) for pose in poses])), 0.25
    )
    assert found is not None
    frame = scan[5]
    seen = frame.color_intrinsics @ (invert(frame.world_from_camera) @ (*middle, 1))[:3]
    np.testing.assert_allclose(seen[:2] / seen[2], sensor.intrinsics[:2, 2] + shift, atol=1)


def test_each_camera_of_a_rig_gets_its_own_registration(tmp_path):
    other = Sensor(color_focal_scale=1.08, color_from_depth=twist_to_pose(np.array([0.03, 0, 0, 0, 0, 0])))
    sensors, poses = [KINECT, Sensor(), other, KINECT], [look_from(90 * k + 20, 35) for k in range(4)]
    scan, _ = register_color(read_scan(write_shots(tmp_path, map(Shot, sensors, poses))), DEPTH_M)
    assert scan.stored[1].recalibration is None
    assert max(map(frame_error, scan, sensors, poses)) < 1


def test_a_single_frame_is_registered(tmp_path):
    scan, _ = register_color(read_scan(write_shots(tmp_path, [Shot(KINECT, POSES[0])])), DEPTH_M)
    assert frame_error(scan[0], KINECT, POSES[0]) < 1


@pytest.mark.parametrize(("source", "sensor"), [("registered", Sensor()), ("unregistered", KINECT)])
def test_a_hand_in_a_few_frames_derails_neither_registration_nor_refinement(
    request, tmp_path, source, sensor
):
    folder = shutil.copytree(request.getfixturevalue(source), tmp_path / "scan")
    for step, index in enumerate((5, 6, 7, 8)):
        # The hand moves between the two exposures, so its outline suggests a wrong registration.
        for name, lead, value in (("depth.png", 0, 330), ("color.jpg", 14, (110, 140, 200))):
            path = str(folder / f"frame-{index:06d}.{name}")
            image, palm = cv2.imread(path, cv2.IMREAD_UNCHANGED), (60 + 55 * step + lead, 150)
            cv2.line(image, palm, (palm[0] + 30, 260), value, 56)
            for finger in range(-2, 3):
                cv2.line(image, palm, (palm[0] + 22 * finger, 75), value, 11)
            cv2.imwrite(path, image)
    prepared = prepare_frames(read_scan(folder), 320)
    assert (prepared.registration is None) == (sensor is not KINECT)
    assert len(prepared.frames.training) >= 8
    for view in prepared.frames.training:
        pose = np.linalg.solve(prepared.local_from_scan, view.world_from_camera)
        assert min(pixel_error(view.color_intrinsics, pose, sensor, true) for true in POSES) < 0.6
