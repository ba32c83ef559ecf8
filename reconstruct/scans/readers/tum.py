"""Read the TUM RGB-D format: `rgb.txt`, `depth.txt` and `groundtruth.txt`, each with its own timestamps."""

import re
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_intrinsics
from reconstruct.scans.calibration import Calibration
from reconstruct.scans.files import list_folder, make_resolver, parse_float, read_field_rows, require_file
from reconstruct.scans.images import make_frame_images
from reconstruct.scans.intrinsics import find_calibrations, make_no_intrinsics_error
from reconstruct.scans.limits import check_frame_count
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import TRACK, ScanOptions
from reconstruct.scans.timeline import Trajectory, associate_timestamps

DEPTH_UNIT_M = 1 / 5000

# The data set's three Kinects, as fx, fy, cx, cy at 640x480.
FREIBURG = {
    "1": (517.3, 516.5, 318.6, 255.3),
    "2": (520.9, 521.0, 325.1, 249.7),
    "3": (535.4, 539.2, 320.1, 247.6),
}


def matches(folder: Path) -> bool:
    return bool({"rgb.txt", "depth.txt"} & list_folder(folder).keys())


def read(folder: Path, options: ScanOptions) -> Listing:
    files = list_folder(folder)
    listing = Listing()
    index = require_file(folder, "depth.txt", "Add it, with a line 'timestamp path' per depth image.")
    depths = _read_index(index, listing)
    colors = _read_index(files["rgb.txt"], Listing()) if "rgb.txt" in files else {}
    pose_file = files.get("groundtruth.txt", folder / "groundtruth.txt")
    lines = read_field_rows(pose_file) if pose_file.is_file() else []
    trajectory = Trajectory([[parse_float(field) for field in line] for line in lines if len(line) == 8])
    calibrations = find_calibrations(options, folder, default=_find_freiburg_camera(folder))
    if calibrations is None:
        raise InputError(f"{make_no_intrinsics_error(folder)} Its name does not say freiburg1, 2 or 3.")
    color_times = associate_timestamps(sorted(depths), list(colors), listing.warnings)
    for number, (time, path) in enumerate(sorted(depths.items())):
        color = colors[color_times[time]] if time in color_times else None
        images = make_frame_images(path, color, DEPTH_UNIT_M)
        pose = trajectory.interpolate(time)
        listing.entries.append(FrameEntry(images, *calibrations, pose, pose_file, number, time))
    if lines and depths and options.poses != TRACK and all(entry.pose is None for entry in listing.entries):
        raise InputError(
            f"{pose_file} has no pose at the time of any image. Write rows of 'time x y z qx qy qz qw' "
            "on the images' clock, or give --poses track."
        )
    return listing


def _find_freiburg_camera(folder: Path) -> Calibration | None:
    for name in (folder.absolute().name, folder.resolve().name, folder.absolute().parent.name):
        if match := re.search(r"(?:freiburg|(?<![a-z])fr)[-_ ]?([123])(?!\d)", name.lower()):
            return Calibration(make_intrinsics(*FREIBURG[match[1]]), folder, (640, 480))
    return None


def _read_index(index: Path, listing: Listing) -> dict[float, Path]:
    """Return the images that an index file lists and that exist, keyed by timestamp."""
    images = {}
    find = make_resolver(index.parent)
    lines = read_field_rows(index)
    check_frame_count(len(lines), index)
    for stamp, *words in lines:
        path = find(" ".join(words))
        if not words or not np.isfinite(parse_float(stamp)):
            listing.skip(index, "has a line that is not 'timestamp path'")
        elif not path.is_file():
            listing.skip(path, "is listed but missing")
        else:
            images[float(stamp)] = path
    return images
