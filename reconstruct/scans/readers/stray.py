"""Read Stray Scanner's export: `rgb.mp4`, `depth/`, `confidence/`, `odometry.csv` and `camera_matrix.csv`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.runtime.text import read_text
from reconstruct.scans.calibration import make_calibration, parse_pinhole
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import get_numbers, index_by_number, list_folder, parse_float, require_file
from reconstruct.scans.images import DEPTH_TYPES, make_phone_images
from reconstruct.scans.intrinsics import find_calibrations, make_no_intrinsics_error
from reconstruct.scans.limits import MAX_SCAN_FRAMES
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.pose_logs import POSE_COLUMNS, parse_pose_matrix
from reconstruct.scans.video import Video, VideoFrame

CAMERA_SIZE = (1920, 1440)
IMAGE = rf"(\d+){DEPTH_TYPES}"


def matches(folder: Path) -> bool:
    return len({"odometry.csv", "camera_matrix.csv", "rgb.mp4"} & list_folder(folder).keys()) >= 2


def read(folder: Path, options: ScanOptions) -> Listing:
    files, source = list_folder(folder), require_file(folder, "odometry.csv")
    depths = index_by_number(list_folder(files.get("depth")), IMAGE)
    confidences = index_by_number(list_folder(files.get("confidence")), IMAGE)
    if not depths:
        raise InputError(f"{folder} has no depth images in depth/. Record on a device that has LiDAR.")
    rows = _read_odometry(source)
    video = Video(require_file(folder, "rgb.mp4"))
    listing = Listing(convention=ScanConvention(is_depth_unit_stated=True))
    default = find_calibrations(options, folder)
    listing.used_files.update(default[0].files if default else ())
    # The app stamps its first video frame at -1/60 s, so that frame is left out or hidden by an edit list.
    count = int(max(*depths, *(number for number in rows if 0 <= number <= MAX_SCAN_FRAMES), 0)) + 1
    first = 1 if count - len(video) == 1 else video.hidden
    for number, path in sorted(depths.items()):
        row = rows.get(number, {})
        matrix = parse_pinhole(row, "fx", "fy", "cx", "cy")
        camera = make_calibration(matrix, source) or (default and default[0])
        if not camera:
            raise make_no_intrinsics_error(folder, "camera_matrix.csv")
        if camera.size is None and np.allclose(camera.matrix[:2, 2], np.divide(CAMERA_SIZE, 2), rtol=0.05):
            camera = replace(camera, size=CAMERA_SIZE)  # This holds even if the video was resized.
        color = VideoFrame(video, number - first) if 0 <= number - first < len(video) else None
        images = replace(make_phone_images(path, None, confidences.get(number)), color=color)
        numbers, time = get_numbers(row, *POSE_COLUMNS), get_numbers(row, "timestamp")
        pose = None if numbers is None else parse_pose_matrix(numbers)
        stamp = None if time is None else float(time[0])
        listing.entries.append(FrameEntry(images, camera, camera, pose, source, number, stamp))
    if (missing := max(depths) + 1 - first - len(video)) > 0:
        text = f"rgb.mp4 ends {missing} frames before the depth does. Those have no color."
        listing.warn("frame_pairing", text)
    return listing


def _read_odometry(path: Path) -> dict[float, dict[str, float]]:
    """Return the rows of `odometry.csv` by frame number. Newer files have more columns, some empty."""
    header, *lines = [
        [field.strip() for field in line.split(",")] for line in read_text(path).lower().split("\n")
    ]
    if not {"frame", *POSE_COLUMNS} <= set(header):
        raise InputError(f"{path} is cut short, or lacks the header 'timestamp, frame, x, y, z, qx, ...'.")
    rows = [dict(zip(header, map(parse_float, line), strict=False)) for line in lines]
    return {row["frame"]: row for row in rows if "frame" in row}
