"""Replica as NICE-SLAM rendered it: `results/frameN.jpg`, `results/depthN.png` and `traj.txt`."""

from pathlib import Path

from reconstruct.core.pinhole import pinhole
from reconstruct.scans.calibrations import Calibration
from reconstruct.scans.files import contents, numbered
from reconstruct.scans.images import COLOR_TYPES, image_files
from reconstruct.scans.intrinsics import find_calibrations
from reconstruct.scans.listing import Entry, Listing
from reconstruct.scans.options import TRACK, ScanOptions
from reconstruct.scans.pose_logs import posed_from_log

COLOR, DEPTH = rf"frame(\d+){COLOR_TYPES}", r"depth(\d+)\.png"
DEPTH_UNIT = 1 / 6553.5
CAMERA, CAMERA_SIZE = pinhole(600, 600, 599.5, 339.5), (1200, 680)


def matches(folder: Path) -> bool:
    return bool(numbered(contents(contents(folder).get("results")), r"(?:frame|depth)(\d+)\.\w+"))


def read(folder: Path, options: ScanOptions) -> Listing:
    files, listing = contents(folder), Listing()
    colors, depths = (numbered(contents(files["results"]), pattern) for pattern in (COLOR, DEPTH))
    usual = Calibration(CAMERA, folder, CAMERA_SIZE)
    cameras = find_calibrations(options, folder, default=usual) or (usual, usual)
    for number, path in sorted((colors | depths).items()):
        if number in depths:
            images = image_files(path, colors.get(number), DEPTH_UNIT)
            listing.entries.append(Entry(images, *cameras, None, folder / "traj.txt", number))
        else:
            listing.skip_photo(path, number)
    if "traj.txt" in files and depths and options.poses != TRACK:
        listing.entries = posed_from_log(listing.entries, files["traj.txt"])
    return listing
