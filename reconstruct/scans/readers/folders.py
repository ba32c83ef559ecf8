"""Colour and depth images, side by side or in a folder each. ScanNet's and Open3D's layouts are two such."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scans.files import contents, first_of
from reconstruct.scans.images import COLOR_TYPES, DEPTH_TYPES, image_files
from reconstruct.scans.intrinsics import find_calibrations, no_intrinsics
from reconstruct.scans.listing import Entry, Listing
from reconstruct.scans.options import TRACK, ScanOptions
from reconstruct.scans.pose_logs import posed_from_log, read_pose
from reconstruct.scans.timeline import associate

COLOR_FOLDERS = ("color", "colour", "rgb", "image", "images", "colors", "rgbs")
DEPTH_FOLDERS = ("depth", "depths", "depth_images")
POSE_LOGS = (
    "trajectory.log",
    "poses.txt",
    "poses.csv",
    "trajectory.txt",
    "traj.txt",
    "odometry.log",
    "groundtruth.txt",
)
POSE_FILE = r".*\d.*\.(txt|npy)"
ARRAYS = (".npy", ".exr")
DUPLICATE = r"\(\d+\)$| copy( \d+)?$"  # As a file manager names one.
COLOR_WORDS = "colou?r|rgb|image|img|frame"

# Names whose number is a time, with the unit of that number: seconds with a fraction, Redwood's
# index-microseconds, and whole milli-, micro- or nanoseconds since 1970.
TIMES = {r"\d+\.\d+": 1.0, r"(?<=^\d{7}-)\d{12}": 1e-6, r"1\d{12}": 1e-3, r"1\d{15}": 1e-6, r"1\d{18}": 1e-9}


def matches(folder: Path) -> bool:
    colors, depths = _images(folder)
    return bool(depths and (colors or first_of(contents(folder), *DEPTH_FOLDERS)))


def matches_scannet(folder: Path) -> bool:
    files = contents(folder)
    return "intrinsic_depth.txt" in files | contents(files.get("intrinsic")) and "color" in files


def matches_open3d(folder: Path) -> bool:
    files = contents(folder)
    signs = {"camera_intrinsic.json", "trajectory.log"} & (files | contents(files.get("scene"))).keys()
    return bool(signs and first_of(files, *DEPTH_FOLDERS, *COLOR_FOLDERS))


def read(folder: Path, options: ScanOptions) -> Listing:
    files, listing = contents(folder), Listing()
    color_files, depth_files = _images(folder)
    if not depth_files:
        raise InputError(
            f"{folder} has no depth images. Add a folder depth/ with a 16-bit PNG for each frame."
        )
    calibrations = find_calibrations(options, folder, first_of(files, "intrinsic", "intrinsics"))
    if calibrations is None:
        raise no_intrinsics(folder)
    timed = all(_time(path) is not None for path in depth_files + color_files)
    colors, depths = _by_key(color_files, timed), _by_key(depth_files, timed)
    partners = (associate if timed else _partners)(sorted(depths), sorted(colors), listing.warnings)
    pose_folder = first_of(files, "pose", "poses")
    poses = _by_key(
        [path for name, path in contents(pose_folder).items() if re.fullmatch(POSE_FILE, name)], timed
    )
    for index, (key, path) in enumerate(sorted(depths.items())):
        partner = partners.get(key, -1)
        images = image_files(path, colors.get(partner), calibrations[1].depth_unit)
        source = poses.get(key) or poses.get(partner if timed else key)
        number, named = index if timed else int(key), source or (pose_folder or folder) / f"{path.stem}.txt"
        listing.entries.append(
            Entry(images, *calibrations, read_pose(source), named, number, key if timed else None)
        )
    for key in [] if timed else sorted(colors.keys() - partners.values()):
        listing.skip(colors[key], "has no depth image")
    if options.poses == TRACK:
        return listing
    log = first_of(contents(files.get("scene")) | files, *POSE_LOGS)
    if log and not poses:
        listing.entries = posed_from_log(listing.entries, log, [] if timed else [int(key) for key in colors])
    elif contents(pose_folder) and all(entry.pose is None for entry in listing.entries):
        listing.warnings.append(
            f"No file in {pose_folder} is a .txt or .npy named as an image is, so none is used."
        )
    return listing


def _images(folder: Path) -> tuple[list[Path], list[Path]]:
    """Those of colour and those of depth, if they have a number in their names."""

    def among(files: dict[str, Path], types: str) -> list[Path]:
        return [path for name, path in files.items() if re.fullmatch(rf".*\d.*{types}", name)]

    files = contents(folder)
    if depth_folder := first_of(files, *DEPTH_FOLDERS):
        color_folder = first_of(files, *COLOR_FOLDERS)
        return among(contents(color_folder), COLOR_TYPES), among(contents(depth_folder), DEPTH_TYPES)
    colors = {
        name: path for name, path in files.items() if re.search(COLOR_WORDS, name) and "depth" not in name
    }
    depths = {name: path for name, path in files.items() if "depth" in name}
    return among(colors, COLOR_TYPES), among(depths, DEPTH_TYPES)


def _time(path: Path) -> float | None:
    for pattern, unit in TIMES.items():
        if match := re.search(rf"(?<!\d)(?:{pattern})(?!\d)", path.stem):
            return float(match[0]) * unit
    return None


def _by_key(paths: list[Path], timed: bool) -> dict[float, Path]:
    """By time, or by the last number in the names that is not the same in all."""
    paths = [path for path in paths if not re.search(DUPLICATE, path.stem.lower())]
    numbers = [re.findall(r"\d+", path.name)[::-1] for path in paths]
    place = next(
        (place for place, column in enumerate(zip(*numbers, strict=False)) if len(set(column)) > 1), 0
    )
    found: dict[float, Path] = {}
    # Beside an array, a picture of the same name is a preview.
    for path, own in sorted(
        zip(paths, numbers, strict=True), key=lambda pair: pair[0].suffix.lower() in ARRAYS
    ):
        key = (_time(path) or 0.0) if timed else float(own[place][-15:])
        if key in found and found[key].stem != path.stem:
            raise InputError(
                f"{found[key]} and {path.name} have the same frame number. Remove or rename one."
            )
        found[key] = path
    return found


def _partners(depths: Sequence[float], colors: Sequence[float], warnings: list[str]) -> dict[float, float]:
    """By number, unless one kind is simply counted from another start."""
    if len(depths) == len(colors) > 2 and depths != colors and np.ptp(np.subtract(depths, colors)) == 0:
        warnings.append(
            f"Depth is numbered from {depths[0]:.0f} and colour from {colors[0]:.0f}, "
            "so they are paired in order. If instead one file of each is missing, remove their partners."
        )
        return dict(zip(depths, colors, strict=True))
    return {number: number for number in set(depths) & set(colors)}
