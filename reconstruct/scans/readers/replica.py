"""Read Replica as NICE-SLAM rendered it: `results/frameN.jpg`, `results/depthN.png` and `traj.txt`."""

from pathlib import Path

from reconstruct.core.pinhole import make_intrinsics
from reconstruct.scans.calibration import Calibration
from reconstruct.scans.files import index_by_number, list_folder
from reconstruct.scans.images import COLOR_TYPES, make_frame_images
from reconstruct.scans.intrinsics import find_calibrations
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import TRACK, ScanOptions
from reconstruct.scans.pose_logs import assign_logged_poses

COLOR, DEPTH = rf"frame(\d+){COLOR_TYPES}", r"depth(\d+)\.png"
DEPTH_UNIT_M = 1 / 6553.5
CAMERA, CAMERA_SIZE = make_intrinsics(600, 600, 599.5, 339.5), (1200, 680)


def matches(folder: Path) -> bool:
    results = list_folder(list_folder(folder).get("results"))
    return bool(index_by_number(results, r"(?:frame|depth)(\d+)\.\w+"))


def read(folder: Path, options: ScanOptions) -> Listing:
    files = list_folder(folder)
    listing = Listing()
    colors, depths = (index_by_number(list_folder(files["results"]), pattern) for pattern in (COLOR, DEPTH))
    default = Calibration(CAMERA, folder, CAMERA_SIZE)
    cameras = find_calibrations(options, folder, default=default) or (default, default)
    for number, path in sorted((colors | depths).items()):
        if number in depths:
            images = make_frame_images(path, colors.get(number), DEPTH_UNIT_M)
            listing.entries.append(FrameEntry(images, *cameras, None, folder / "traj.txt", number))
        else:
            listing.skip_photo(path, number)
    if "traj.txt" in files and depths and options.poses != TRACK:
        listing.entries = assign_logged_poses(listing.entries, files["traj.txt"])
    return listing
