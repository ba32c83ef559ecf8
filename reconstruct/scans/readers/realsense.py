"""A recording of RealSense's own library or viewer. It has no poses, and depth and colour are two cameras."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scans.files import starts_with
from reconstruct.scans.intrinsics import no_intrinsics, stated
from reconstruct.scans.listing import Entry, Listing
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.readers.bag_images import calibration_in, images_of, paired_shots, transform_of
from reconstruct.scans.readers.bags import ROS1_MAGIC, Bag
from reconstruct.transforms import invert

STREAM = r"(/device_\d+/sensor_\d+)/({})_\d+(?=/image/data$)"
INDEX_BYTES = 1 << 22  # The list of a bag's topics is near its end.


def matches(path: Path) -> bool:
    if not starts_with(path, ROS1_MAGIC):
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - INDEX_BYTES, 0))
        return re.search(rb"topic=/device_\d+/sensor_\d+/\w+/image/data", file.read()) is not None


def read(path: Path, options: ScanOptions) -> Listing:
    bag, listing = Bag(path), Listing()
    (sensor, depth), (_, color) = _stream(bag, "Depth"), _stream(bag, "Color", "Infrared")
    color_camera, depth_camera = (
        calibration_in(bag.first(f"{s}/info/camera_info"), path) or stated(options) for s in (color, depth)
    )
    if color_camera is None or depth_camera is None:
        raise no_intrinsics(path, "a file")
    # Each is the stream's frame from a frame that they share.
    color_from_shared, depth_from_shared = (transform_of(_first(bag, rf"{s}/tf/\d+")) for s in (color, depth))
    color_from_depth = None
    if color_from_shared is None or depth_from_shared is None:
        listing.warnings.append("The file has no extrinsics, so depth and colour are taken to be aligned.")
    elif not np.allclose(color_from_shared, depth_from_shared, atol=1e-6):
        color_from_depth = color_from_shared @ invert(depth_from_shared)
    option = _first(bag, rf"{sensor}/option/Depth[ _]Units/value")
    unit = float(f"{option.data:.7g}") if option is not None and 1e-7 < option.data < 1 else None
    for number, (shot, partner) in enumerate(
        paired_shots(bag, f"{depth}/image/data", f"{color}/image/data", listing)
    ):
        images = images_of(bag, shot, partner, unit)
        entry = Entry(images, color_camera, depth_camera, None, path, number, shot.stamp, color_from_depth)
        listing.entries.append(entry)
    return listing


def _stream(bag: Bag, *kinds: str) -> tuple[str, str]:
    """The topics of the sensor and of the stream, for the first of `kinds` that was recorded."""
    for kind in kinds:
        for topic in sorted(bag.topics):
            if match := re.match(STREAM.format(kind), topic):
                return match[1], match[0]
    raise InputError(f"{bag.path} has no {kinds[0].lower()} stream. Record with both depth and colour on.")


def _first(bag: Bag, pattern: str) -> Any:
    return next((bag.first(topic) for topic in bag.topics if re.fullmatch(pattern, topic)), None)
