"""Read the layout of 7-Scenes and 3DMatch: `frame-N.color.png`, `frame-N.depth.png`, `frame-N.pose.txt`."""

import re
from collections import defaultdict
from pathlib import Path

from reconstruct.core.errors import InputError
from reconstruct.scans.calibration import Calibration
from reconstruct.scans.files import index_by_number, list_folder
from reconstruct.scans.images import COLOR_TYPES, DEPTH_TYPES, ImageFile, make_frame_images
from reconstruct.scans.intrinsics import find_calibrations, make_no_intrinsics_error, read_calibrations
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.pose_logs import read_pose

COLOR = rf"frame[-_](\d+)\.color{COLOR_TYPES}"
DEPTH = rf"frame[-_](\d+)\.depth{DEPTH_TYPES}"
POSE = r"frame[-_](\d+)\.pose\.(?:txt|npy|json|csv)"
INTRINSICS = r"frame[-_](\d+)\..*intrinsic.*\.(txt|json|ya?ml)"
SEQUENCE = r"seq[-_]?(\d+)"


def matches(folder: Path) -> bool:
    return bool(_list_sequences(folder))


def find_sequence_parent(scan: Path) -> Path | None:
    """Return the parent of a `seq-NN` folder, which may hold its intrinsics, or None for other folders."""
    return scan.resolve().parent if re.fullmatch(SEQUENCE, scan.resolve().name.lower()) else None


def read(folder: Path, options: ScanOptions) -> Listing:
    listing = Listing()
    start = 0
    for sequence in _list_sequences(folder):
        files = list_folder(sequence)
        colors, depths, poses = (index_by_number(files, pattern) for pattern in (COLOR, DEPTH, POSE))
        if not depths:
            raise InputError(f"{sequence} has no depth images. Add a 16-bit frame-N.depth.png per frame.")
        per_frame = _find_frame_calibrations(files)
        listing.used_files.update(poses.values())
        shared = None
        if not per_frame.keys() >= depths.keys():
            shared = find_calibrations(options, sequence, find_sequence_parent(sequence), ignoring=INTRINSICS)
        for number, path in sorted((poses | colors | depths).items()):
            if number not in depths:
                listing.skip(path, "has no depth image")
                if number in colors:
                    listing.unpaired_photos[start + number] = ImageFile(colors[number])
                continue
            if (calibrations := per_frame.get(number, shared)) is None:
                raise make_no_intrinsics_error(sequence, "camera-intrinsics.txt")
            pose_file = poses.get(number, path.with_name(f"{path.name.partition('.')[0]}.pose.txt"))
            images, pose = make_frame_images(path, colors.get(number)), read_pose(poses.get(number))
            listing.entries.append(FrameEntry(images, *calibrations, pose, pose_file, start + number))
        start += max(poses | colors | depths) + 1
    return listing


def _find_frame_calibrations(files: dict[str, Path]) -> dict[int, tuple[Calibration, Calibration]]:
    """Return the color and depth calibrations of those frames that have intrinsics files of their own."""
    by_frame: dict[int, dict[str, Path]] = defaultdict(dict)
    for name, path in files.items():
        if match := re.fullmatch(INTRINSICS, name):
            by_frame[int(match[1])][name] = path
    return {number: read_calibrations(paths.values()) for number, paths in by_frame.items()}


def _list_sequences(folder: Path) -> list[Path]:
    """Return `[folder]` if it holds frames, or else its `seq-NN` folders, which share one world frame."""
    if _holds_frames(folder):
        return [folder]
    sequences = index_by_number(list_folder(folder), SEQUENCE)
    return [path for _, path in sorted(sequences.items()) if _holds_frames(path)]


def _holds_frames(folder: Path) -> bool:
    return any(re.fullmatch(f"{COLOR}|{DEPTH}|{POSE}", name) for name in list_folder(folder))
