"""Frame files, as in 7-Scenes and 3DMatch: `frame-N.color.png`, `frame-N.depth.png`, `frame-N.pose.txt`."""

import re
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scans.files import contents, numbered, read_numbers
from reconstruct.scans.images import BrokenFrameError, ImageFiles
from reconstruct.scans.intrinsics import LAYOUT, Calibration, find_calibrations
from reconstruct.scans.listing import Entry, Listing

COLOR = r"frame[-_](\d+)\.color\.(?:png|jpe?g)"
DEPTH = r"frame[-_](\d+)\.depth\.png"
POSE = r"frame[-_](\d+)\.pose\.txt"
SEQUENCE = r"seq[-_]?(\d+)"

# The format has no clock. This is the rate of the Kinect that it was made for.
FRAMES_PER_SECOND = 30.0


def matches(folder: Path) -> bool:
    return bool(_sequences(folder))


def read(folder: Path) -> Listing:
    listing = Listing()
    start = 0.0
    for sequence in _sequences(folder):
        files = contents(sequence)
        colors, depths, poses = (numbered(files, pattern) for pattern in (COLOR, DEPTH, POSE))
        if not depths:
            raise InputError(f"{sequence} has no depth images. Add a 16-bit frame-N.depth.png per frame.")
        calibrations = _calibrations(sequence)
        for number, path in sorted((poses | colors | depths).items()):
            if number not in depths:
                listing.skipped.append(BrokenFrameError(path, "has no depth image"))
                continue
            pose_file = poses.get(number, path.with_name(f"{path.name.partition('.')[0]}.pose.txt"))
            images = ImageFiles(path, colors.get(number))
            timestamp = start + number / FRAMES_PER_SECOND
            listing.entries.append(Entry(images, *calibrations, _read_pose(pose_file), pose_file, timestamp))
        start = listing.entries[-1].timestamp + 1 / FRAMES_PER_SECOND
    return listing


def _sequences(folder: Path) -> list[Path]:
    """The folder itself, or its `seq-NN` folders, which are passes over one place in one world frame."""
    if _holds_frames(folder):
        return [folder]
    inside = sorted(numbered(contents(folder), SEQUENCE).items())
    return [path for _, path in inside if path.is_dir() and _holds_frames(path)]


def _holds_frames(folder: Path) -> bool:
    return any(re.fullmatch(f"{COLOR}|{DEPTH}|{POSE}", name) for name in contents(folder))


def _calibrations(sequence: Path) -> tuple[Calibration, Calibration]:
    found = find_calibrations(sequence)
    # Only a sequence looks above itself: beside any other scan, a file may belong to another camera.
    if found is None and re.fullmatch(SEQUENCE, sequence.resolve().name.lower()):
        found = find_calibrations(sequence.resolve().parent)
    if found is None:
        raise InputError(f"{sequence} has no intrinsics. Add camera-intrinsics.txt with {LAYOUT}.")
    return found


def _read_pose(path: Path) -> np.ndarray | None:
    try:
        numbers = read_numbers(path)
        return (np.append(numbers, (0, 0, 0, 1)) if len(numbers) == 12 else numbers).reshape(4, 4)
    except ValueError:
        return None
