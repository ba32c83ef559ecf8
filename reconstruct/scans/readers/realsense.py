"""Read a recording from the RealSense SDK or viewer. It has no poses, and depth is not aligned to color.

A `.bag` holds its calibration as ROS messages, and a `.db3` as strings of the form `key=value;key=value`.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert, make_pose, orthonormalize_pose
from reconstruct.scans.calibration import Calibration, make_calibration, make_lens, parse_pinhole
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import get_array, get_numbers, has_magic_bytes, parse_float
from reconstruct.scans.intrinsics import get_user_camera, get_user_depth_camera
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.readers.bags import (
    ROS1_MAGIC,
    Bag,
    is_bag,
    make_bag_images,
    pair_image_streams,
    parse_camera_info,
    parse_transform,
)

# The pattern's two groups capture the stream and the sensor.
IMAGE_TOPIC = r"((/device_\d+/sensor_\d+)/{}_\d+)/image/data(/compressed\w*)?"
INDEX_BYTES = 1 << 22  # The list of a ROS 1 bag's topics is near its end.


def matches(path: Path) -> bool:
    if has_magic_bytes(path, ROS1_MAGIC):
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - INDEX_BYTES, 0))
            return re.search(rb"topic=/device_\d+/sensor_\d+/\w+/image/data", file.read()) is not None
    try:
        return is_bag(path) and any(re.fullmatch(IMAGE_TOPIC.format(r"\w+"), t) for t in Bag(path).topics)
    except InputError:  # The reader of ROS bags reports the damage.
        return False


def read(path: Path, options: ScanOptions) -> Listing:
    bag = Bag(path)
    depth_topic, depth, sensor = _find_stream(bag, "Depth")
    color_topic, color, _ = _find_stream(bag, "Color", "Infrared")
    color_camera = _read_camera(bag, color) or get_user_camera(options)
    depth_camera = _read_camera(bag, depth) or get_user_depth_camera(options)
    if color_camera is None or depth_camera is None:
        stream, flag = (color, "--intrinsics") if color_camera is None else (depth, "--depth-intrinsics")
        raise InputError(f"{path} has no intrinsics for {stream}. Give them with {flag} FX,FY,CX,CY.")
    unit = _read_depth_unit(bag, sensor, depth)
    listing = Listing(convention=ScanConvention(is_depth_unit_stated=unit is not None))
    color_from_shared, depth_from_shared = _read_extrinsics(bag, color), _read_extrinsics(bag, depth)
    color_from_depth = None
    if color_from_shared is None or depth_from_shared is None:
        text = "The file has no extrinsics, so depth and color are taken to be aligned."
        listing.warn("calibration", text)
    elif not np.allclose(color_from_shared, depth_from_shared, atol=1e-6):
        color_from_depth = color_from_shared @ invert(depth_from_shared)
    for number, (image, partner) in enumerate(pair_image_streams(bag, depth_topic, color_topic, listing)):
        images = make_bag_images(bag, image, partner, unit)
        cameras = (color_camera, depth_camera)
        listing.entries.append(
            FrameEntry(images, *cameras, None, path, number, image.stamp, color_from_depth)
        )
    return listing


def _find_stream(bag: Bag, *kinds: str) -> tuple[str, str, str]:
    """Return the image topic, stream prefix and sensor prefix of the first stream in `kinds` that exists."""
    for kind in kinds:
        for topic in sorted(bag.topics):
            if match := re.fullmatch(IMAGE_TOPIC.format(kind), topic):
                return topic, match[1], match[2]
    raise InputError(f"{bag.path} has no {kinds[0].lower()} stream. Record with both depth and color on.")


def _read_camera(bag: Bag, stream: str) -> Calibration | None:
    for topic in (f"{stream}/{end}" for end in ("info/camera_info", "camera_info", "image/camera_info")):
        if bag.topics.get(topic) == "CameraInfo":
            return parse_camera_info(bag.read_first(topic), bag.path)
        if fields := _parse_fields(bag.read_first(topic)):
            lens = make_lens(str(fields.get("model")), get_array(fields, "coeffs", -1))
            matrix = parse_pinhole(fields, "fx", "fy", "ppx", "ppy")
            return make_calibration(matrix, bag.path, get_numbers(fields, "width", "height"), lens)
    return None


def _read_extrinsics(bag: Bag, stream: str) -> np.ndarray | None:
    """Return `stream_from_shared`, where `shared` is the reference frame of all streams."""
    message = _read_first(bag, rf"{stream}/tf/(ref_)?\d+")
    if not hasattr(message, "data"):
        return parse_transform(message)
    fields = _parse_fields(message)
    by_columns = get_array(fields, "rotation", 3, 3)
    translation = get_array(fields, "translation", 3)
    if by_columns is None or translation is None:
        return None
    return orthonormalize_pose(make_pose(by_columns.T, translation))


def _read_depth_unit(bag: Bag, sensor: str, stream: str) -> float | None:
    option = _read_first(bag, rf"{sensor}/option/Depth[ _]Units/value")
    metadata = {} if option else _parse_fields(_read_first(bag, f"{stream}/image/metadata"))
    unit = parse_float(str(option.data if option else metadata.get("depth_units")))
    return float(f"{unit:.7g}") if 1e-7 < unit < 1 else None


def _parse_fields(message: Any) -> dict[str, Any]:
    """Parse a `key=value;key=value` string message into a dict. A value with commas becomes a list."""
    pairs = (field.partition("=") for field in str(getattr(message, "data", "")).split(";"))
    return {key: value.split(",") if "," in value else value for key, equals, value in pairs if equals}


def _read_first(bag: Bag, pattern: str) -> Any:
    return next((bag.read_first(topic) for topic in bag.topics if re.fullmatch(pattern, topic)), None)
