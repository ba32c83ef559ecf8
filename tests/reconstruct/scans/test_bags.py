"""Calibration and poses in ROS bags and in RealSense's recordings."""

import sqlite3

import cv2
import numpy as np
import pytest
from backports import zstd

from reconstruct import InputError, read_scan
from tests.reconstruct.scans.bag_writers import LINK_FROM_OPTICAL, recording
from tests.reconstruct.scans.every_format import assert_holds
from tests.reconstruct.scans.test_sensors import COLOR_FROM_DEPTH, FINE, errors_against
from tests.reconstruct.scans.writers import BALL, COUNT, matrix, xyz_and_xyzw

STEPS = np.arange(-0.03, COUNT, 0.1)
OPTICAL_FROM_LINK = np.linalg.inv(LINK_FROM_OPTICAL)


def put_images(bag, depth_frame="optical", infos=("color", "depth")):
    bag.link("/tf_static", 0, "camera_link", "optical", LINK_FROM_OPTICAL)
    for kind in infos:
        bag.put(
            f"/camera/{kind}/camera_info", 0, bag.info(depth_frame if kind == "depth" else "optical", BALL)
        )
    for step in range(COUNT):
        bag.put(
            "/camera/depth/image_raw",
            step,
            bag.image(step, depth_frame, BALL.depth(step).astype("<f4"), "32FC1"),
        )
        bag.put("/camera/color/image_raw", step, bag.image(step, "optical", BALL.color(step), "rgb8"))


def put_poses(bag, topic, kind, optical_from_child=OPTICAL_FROM_LINK):
    for step in STEPS:
        numbers = xyz_and_xyzw(BALL.pose(step) @ optical_from_child)
        point, turn = (
            bag.new("geometry_msgs/Point", *numbers[:3]),
            bag.new("geometry_msgs/Quaternion", *numbers[3:]),
        )
        header, pose = bag.header(step, "map"), bag.new("geometry_msgs/Pose", point, turn)
        if kind == "PoseStamped":
            bag.put(topic, step, bag.new("geometry_msgs/PoseStamped", header, pose))
            continue
        still = bag.new("geometry_msgs/Twist", *[bag.new("geometry_msgs/Vector3", 0, 0, 0)] * 2)
        pose = bag.new("geometry_msgs/PoseWithCovariance", pose, np.zeros(36))
        twist = bag.new("geometry_msgs/TwistWithCovariance", still, np.zeros(36))
        bag.put(topic, step, bag.new("nav_msgs/Odometry", header, "camera_link", pose, twist))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "optical_from_child"),
    [("Odometry", OPTICAL_FROM_LINK), ("PoseStamped", OPTICAL_FROM_LINK), ("PoseStamped", np.eye(4))],
    ids=["odometry", "of the body", "of the camera"],
)
def test_poses_on_a_topic_are_used(tmp_path, kind, optical_from_child):
    with recording(tmp_path / "scan", "sqlite") as bag:
        put_images(bag)
        put_poses(bag, "/slam/pose", kind, optical_from_child)
    assert_holds(read_scan(tmp_path / "scan"))


def test_several_pose_topics_are_named_and_a_flag_chooses(tmp_path):
    with recording(tmp_path / "scan", "bag") as bag:
        put_images(bag)
        put_poses(bag, "/mocap/camera", "PoseStamped")
        put_poses(bag, "/mocap/wand", "PoseStamped", matrix((1, 0, 0), (0.3, 0, 0)))
    scan = read_scan(tmp_path / "scan")
    assert scan.poses is None and "/mocap/camera, /mocap/wand. Give --pose-topic" in scan.warnings[0].text
    assert_holds(read_scan(tmp_path / "scan", pose_topic="/mocap/camera"))


@pytest.mark.parametrize("corrections", [[0.5, 1.5, 2.5, 3.5, 4.5, 5.5], [2.5, 5.5]])
def test_a_slow_link_in_tf_loses_no_frame(tmp_path, corrections):
    map_from_odom = matrix((0, 0, 0.4), (1, 2, 0))
    with recording(tmp_path / "scan", "bag") as bag:
        put_images(bag)
        for step in corrections:
            bag.link("/tf", step, "map", "odom", matrix((0, 0, 0), (1e-5 * step, 0, 0)) @ map_from_odom)
        for step in STEPS:
            odom_from_link = np.linalg.inv(map_from_odom) @ BALL.pose(step) @ OPTICAL_FROM_LINK
            bag.link("/tf", step, "odom", "camera_link", odom_from_link)
    scan = read_scan(tmp_path / "scan")
    assert_holds(scan)
    assert scan.warnings == []


def test_a_separate_depth_camera_without_intrinsics_is_refused_until_they_are_given(tmp_path):
    with recording(tmp_path / "scan", "sqlite") as bag:
        put_images(bag, "depth_optical", ["color"])
        bag.link("/tf_static", 0, "optical", "depth_optical", matrix((0, 0, 0), (0.015, 0, 0)))
    for options in ({}, {"intrinsics": "60,61,32.5,22.5"}):
        with pytest.raises(InputError, match=r"/camera/depth/image_raw.*--depth-intrinsics"):
            read_scan(tmp_path / "scan", **options)
    frame = read_scan(tmp_path / "scan", depth_intrinsics="40,40,32,24")[0]
    assert (frame.color_intrinsics[0, 0], frame.depth_intrinsics[0, 0]) == (60, 40)


def record_db3(folder, packing):
    """As RealSense's library writes one: a lone file, with its calibration as strings."""
    depth, color = "/device_0/sensor_0/Depth_0", "/device_0/sensor_1/Color_0"
    with recording(folder, "sqlite") as bag:

        def put_text(topic, text):
            bag.put(topic, 0, bag.new("std_msgs/String", text))

        put_text("/device_0/sensor_0/option/Depth_Units/value", "0.000100")
        for stream, scale, pose in ((depth, 1, np.eye(4)), (color, 2, COLOR_FROM_DEPTH)):
            (fx, _, cx), (_, fy, cy), _ = FINE.intrinsics(scale)
            size = f"width={FINE.width * scale};height={FINE.height * scale}"
            lens = "model=Brown Conrady;coeffs=0,0,0,0,0"
            put_text(f"{stream}/camera_info", f"{size};fx={fx};ppx={cx};fy={fy};ppy={cy};{lens}")
            rotation, shift = (
                ",".join(f"{n:f}" for n in part) for part in (pose[:3, :3].T.flat, pose[:3, 3])
            )
            put_text(f"{stream}/tf/ref_0", f"rotation={rotation};translation={shift}")
        for step in range(FINE.count):
            steps, photo = (
                np.rint(10_000 * FINE.depth(step, COLOR_FROM_DEPTH)).astype("<u2"),
                FINE.color(step, 2),
            )
            if packing != "images":
                bag.put(f"{depth}/image/data", step, bag.image(step, "Depth", steps, "mono16"))
                bag.put(f"{color}/image/data", step, bag.image(step, "Color", photo, "rgb8"))
                continue
            png = np.r_[np.zeros(12, "u1"), cv2.imencode(".png", steps)[1]]
            packed = np.frombuffer(zstd.compress(photo.tobytes()), "u1")
            for topic, form, data in (
                (f"{depth}/image/data/compressedDepth", "16UC1; compressedDepth png", png),
                (f"{color}/image/data/compressed", "RGB8; zstd; 384x288 step=1152", packed),
            ):
                bag.put(topic, step, bag.new("sensor_msgs/CompressedImage", bag.header(step, ""), form, data))
    path = next(folder.rglob("*.db3")).rename(folder / "take.db3")
    if packing == "messages":
        with sqlite3.connect(path) as database:
            database.create_function("pack", 1, zstd.compress)
            database.execute("UPDATE messages SET data = pack(data)")
        database.close()
    return path


@pytest.mark.parametrize("packing", [None, "images", "messages"])
def test_a_realsense_db3_gives_each_camera_its_calibration(tmp_path, packing):
    scan = read_scan(record_db3(tmp_path / "scan", packing))
    assert (scan.format, len(scan), scan.warnings) == ("realsense-bag", FINE.count, [])
    frame = scan[1]
    np.testing.assert_allclose(frame.color_intrinsics, FINE.intrinsics(2))
    np.testing.assert_allclose(frame.depth_intrinsics, FINE.intrinsics())
    np.testing.assert_array_equal(frame.color, FINE.color(1, 2))
    assert np.quantile(errors_against(frame, FINE.depth(1)), 0.95) < 0.004
