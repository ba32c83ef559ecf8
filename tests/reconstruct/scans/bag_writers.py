"""The ball as ROS and RealSense's library record it. Shares no code with the readers."""

from contextlib import contextmanager

import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from tests.reconstruct.scans.writers import BALL, START, made, matrix, xyz_and_xyzw

LINK_FROM_OPTICAL = matrix(np.array([-1, 1, -1]) * 2 * np.pi / 3**1.5, (0.01, 0.02, 0.03))


class Recorder:
    def __init__(self, writer, ros1):
        self._writer, self._ros1, self._connections = writer, ros1, {}
        self._store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
        if "tf2_msgs/msg/TFMessage" not in self._store.types:
            definition = "geometry_msgs/TransformStamped[] transforms"
            self._store.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))

    def new(self, name, *fields):
        return self._store.types[name.replace("/", "/msg/")](*fields)

    def put(self, topic, step, message, tail=b""):
        kind = message.__msgtype__
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(topic, kind, typestore=self._store)
        data = (self._store.serialize_ros1 if self._ros1 else self._store.serialize_cdr)(message, kind)
        self._writer.write(self._connections[topic], round(1e9 * (START + step + 0.05)), bytes(data) + tail)

    def header(self, step, frame):
        stamp = self.new("builtin_interfaces/Time", int(START + step), round(step % 1 * 1e9) % 10**9)
        return self.new("std_msgs/Header", *[0] * self._ros1, stamp, frame)

    def image(self, step, frame, pixels, encoding):
        data, (height, width) = np.frombuffer(pixels.tobytes(), np.uint8), pixels.shape[:2]
        return self.new(
            "sensor_msgs/Image",
            self.header(step, frame),
            height,
            width,
            encoding,
            0,
            len(data) // height,
            data,
        )

    def info(self, frame, capture, scale=1, bend=0.0):
        size, k = (capture.height * scale, capture.width * scale), capture.intrinsics(scale)
        matrices = (np.array([bend, 0, 0, 0, 0]), k.ravel(), np.eye(3).ravel(), np.c_[k, np.zeros(3)].ravel())
        region = self.new("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
        return self.new(
            "sensor_msgs/CameraInfo", self.header(0, frame), *size, "plumb_bob", *matrices, 0, 0, region
        )

    def transform(self, pose):
        numbers = xyz_and_xyzw(pose)
        parts = (
            self.new("geometry_msgs/Vector3", *numbers[:3]),
            self.new("geometry_msgs/Quaternion", *numbers[3:]),
        )
        return self.new("geometry_msgs/Transform", *parts)

    def link(self, topic, step, parent, child, pose):
        link = self.new(
            "geometry_msgs/TransformStamped", self.header(step, parent), child, self.transform(pose)
        )
        self.put(topic, step, self.new("tf2_msgs/TFMessage", [link]))


@contextmanager
def recording(folder, storage):
    if storage == "bag":
        writer = rosbag1.Writer(made(folder) / "take.bag")
    else:
        plugin = rosbag2.StoragePlugin.MCAP if storage == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(made(folder) / "take", version=9, storage_plugin=plugin)
    with writer:
        yield Recorder(writer, storage == "bag")


def ros(
    folder, capture=BALL, storage="bag", color_from_depth=None, bend=0.0, cameras=("camera",), packed=False
):
    """TF runs on a clock of its own. ROS 1 has depth in millimetres, and ROS 2 in float metres."""
    depth_frame = "optical" if color_from_depth is None else "depth_optical"
    with recording(folder, storage) as bag:
        bag.link("/tf_static", 0, "camera_link", "optical", LINK_FROM_OPTICAL)
        if color_from_depth is not None:
            bag.link("/tf_static", 0, "optical", depth_frame, color_from_depth)
        for step in np.arange(-0.03, capture.count, 0.1):
            bag.link("/tf", step, "map", "camera_link", capture.pose(step) @ np.linalg.inv(LINK_FROM_OPTICAL))
        for camera in cameras:
            bag.put(f"/{camera}/color/camera_info", 0, bag.info("optical", capture, 2))
            bag.put(f"/{camera}/depth/camera_info", 0, bag.info(depth_frame, capture, bend=bend))
            for step in range(capture.count):
                metres, bgr = capture.depth(step, color_from_depth, bend), capture.color(step, 2)[..., ::-1]
                millimetres = np.rint(1000 * metres).astype("<u2")
                if packed:
                    for kind, frame, form, data in (
                        ("color", "optical", "bgr8; jpeg compressed bgr8", cv2.imencode(".jpg", bgr)[1]),
                        (
                            "depth",
                            depth_frame,
                            "16UC1; compressedDepth png",
                            np.r_[np.zeros(12, "u1"), cv2.imencode(".png", millimetres)[1]],
                        ),
                    ):
                        message = bag.new("sensor_msgs/CompressedImage", bag.header(step, frame), form, data)
                        bag.put(f"/{camera}/{kind}/image_raw/compressed", step, message)
                    continue
                pixels = (millimetres, "16UC1") if storage == "bag" else (metres.astype("<f4"), "32FC1")
                bag.put(f"/{camera}/depth/image_raw", step, bag.image(step, depth_frame, *pixels))
                bag.put(f"/{camera}/color/image_raw", step, bag.image(step + 0.01, "optical", bgr, "bgr8"))
    return folder


def realsense(folder, capture=BALL, color_from_depth=None):
    """As the library writes one: each image ends with its depth unit, which its definition leaves out."""
    depth, color = "/device_0/sensor_0/Depth_0", "/device_0/sensor_1/Color_0"
    with recording(folder, "bag") as bag:
        bag.put("/device_0/sensor_0/option/Depth_Units/value", 0, bag.new("std_msgs/Float32", 0.0001))
        for stream, scale, pose in ((depth, 1, None), (color, 2, color_from_depth)):
            bag.put(f"{stream}/info/camera_info", 0, bag.info("", capture, scale))
            bag.put(f"{stream}/tf/0", 0, bag.transform(np.eye(4) if pose is None else pose))
        for step in range(capture.count):
            steps, tail = (
                np.rint(10_000 * capture.depth(step, color_from_depth)).astype("<u2"),
                np.float32(1e-4).tobytes(),
            )
            bag.put(f"{depth}/image/data", step, bag.image(step, "0", steps, "mono16"), tail)
            bag.put(
                f"{color}/image/data", step, bag.image(step + 0.01, "0", capture.color(step, 2), "rgb8"), tail
            )
    return folder
