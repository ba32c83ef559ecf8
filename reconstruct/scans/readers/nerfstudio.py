"""A nerfstudio data set with depth: `transforms.json`, and the images that it names."""

import re
from pathlib import Path
from typing import Any

from reconstruct.errors import InputError
from reconstruct.scans.calibrations import Calibration, calibration_of, lens_of, pinhole_in
from reconstruct.scans.files import array_in, contents, finder, numbers_in, read_json
from reconstruct.scans.images import image_files
from reconstruct.scans.intrinsics import stated
from reconstruct.scans.limits import check_frame_count
from reconstruct.scans.listing import Entry, Listing
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.pose_logs import matrix_of
from reconstruct.scans.readings import Reading

INDEX = "transforms.json"
PIXEL_CENTRE = 0.5  # Where nerfstudio has that of the first pixel.
MODELS = ("OPENCV", "OPENCV_FISHEYE", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")  # In the order of "distortion_params".


def matches(folder: Path) -> bool:
    return INDEX in contents(folder)


def read(folder: Path, options: ScanOptions) -> Listing:
    source, find = contents(folder)[INDEX], finder(folder)
    whole = read_json(source)
    listed = whole.pop("frames", None)
    frames = [frame for frame in listed if isinstance(frame, dict)] if isinstance(listed, list) else []
    if not any("depth_file_path" in frame for frame in frames):
        raise InputError(
            f'{source} has no frame with a "depth_file_path". Shapes and metric scale come from depth, '
            "so give the capture that it was made from."
        )
    check_frame_count(len(frames), source)
    listing = Listing(reading=Reading(axes="opengl"))
    # Its own tools list frames in any order, and number the files in that of the capture.
    frames.sort(
        key=lambda frame: [int(digits[:18]) for digits in re.findall(r"\d+", str(frame.get("file_path")))]
    )
    for number, frame in enumerate(frames):
        color, depth = (find(str(frame.get(key))) for key in ("file_path", "depth_file_path"))
        if "depth_file_path" not in frame:
            listing.skip(color, "has no depth image")
        elif (camera := _calibration(whole | frame, source) or stated(options)) is None:
            listing.skip(source, 'has no valid "fl_x", "fl_y", "cx" and "cy" (give --intrinsics)')
        else:
            numbers, time = array_in(frame, "transform_matrix", -1), array_in(frame, "timestamp")
            pose = None if numbers is None else matrix_of(numbers)
            stamp = None if time is None else float(time)
            listing.entries.append(
                Entry(image_files(depth, color), camera, camera, pose, source, number, stamp)
            )
    return listing


def _calibration(record: dict[str, Any], source: Path) -> Calibration | None:
    model = str(record.get("camera_model", "OPENCV"))
    if model not in MODELS:
        raise InputError(f"{source} has the camera model {model!r}. These can be read: {', '.join(MODELS)}.")
    matrix = pinhole_in(record, "fl_x", "fl_y", "cx", "cy")
    bending = array_in(record, "distortion_params", len(COEFFICIENTS))
    if bending is None:
        bending = numbers_in(dict.fromkeys(COEFFICIENTS, 0) | record, *COEFFICIENTS)
    if matrix is None or bending is None:
        return None
    matrix[:2, 2] -= PIXEL_CENTRE
    lens = lens_of(model, bending[:4] if "FISHEYE" in model else bending[[0, 1, 4, 5, 2]])
    return calibration_of(matrix, source, numbers_in(record, "w", "h"), lens)
