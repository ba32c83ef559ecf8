"""Use a log of poses that lies beside a scan's images, and name the poses and calibration that go unused."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scans.files import contents, first_of, is_small_file
from reconstruct.scans.intrinsics import CALIBRATION_FILE
from reconstruct.scans.listing import Listing
from reconstruct.scans.options import TRACK, ScanOptions
from reconstruct.scans.pose_logs import posed_from_log, read_log, read_pose
from reconstruct.transforms import made_rigid

# A file with one of these names must hold the camera's poses.
POSE_LOGS = (
    "trajectory.log",
    "poses.txt",
    "poses.csv",
    "trajectory.txt",
    "traj.txt",
    "odometry.log",
    "groundtruth.txt",
)
POSE_WORDS = (
    r"poses?|traj(ectory|ectories)?|odom(etry)?|ground[_ -]?truth|extrinsics?|[cw]2[cw]s?|cam(era)?2world"
)
LOG_SUFFIXES = r"\.(txt|csv|tsv|log|tum|kitti|json|np[yz])"
# Another log is used if it can be read, unless its name says that it follows something else than the camera.
NOT_THE_CAMERA = (
    r"tool|hand|(?<![a-z])(eef?|tcp|obj)(?![a-z])|object|effector|flange|gripper|robot|arm|marker"
)
LOOKS_LIKE_POSES = rf"(?<![a-z])(cam(era)?|(key)?frame)?({POSE_WORDS}|hand.?eye)(?![a-z])"
NOT_DATA = r".*\.(png|jpe?g|pdf|md|py|sh|ply|obj|mp4|html|ipynb)"
CALIBRATION_FOLDER = r"intrinsics?|calib(ration)?|distortion"
MAX_SNIFFED_FILES = 20
MAX_NAMED_FILES = 5


def apply_pose_log(listing: Listing, folder: Path) -> None:
    """Give the entries the poses of a log in the folder, if they have none."""
    entries = listing.entries
    if not entries or any(entry.pose is not None for entry in entries):
        return
    files = contents(contents(folder).get("scene")) | contents(folder)
    files = {name: path for name, path in files.items() if path != entries[0].pose_file}
    others = (
        path
        for name, path in files.items()
        if re.search(LOOKS_LIKE_POSES, name)
        and re.search(f"{LOG_SUFFIXES}$", name)
        and not re.search(f"{NOT_THE_CAMERA}|colou?r|depth", name)
        and _count_poses(path) >= min(len(entries), 2)
    )
    if log := first_of(files, *POSE_LOGS) or next(others, None):
        listing.entries = posed_from_log(entries, log, listing.spare_photos.keys())


def name_unused_files(listing: Listing, folder: Path, options: ScanOptions) -> list[str]:
    """Return warnings about files and folders that look like poses or calibration, and that were not used."""
    used = listing.used_files | {entry.pose_file for entry in listing.entries if entry.pose is not None}
    used |= {Path(given).expanduser() for given in (options.tool_poses, options.hand_eye) if given}
    used_places = {place.absolute() for path in used for place in (path, path.parent)}
    files = contents(folder)
    for name in ("intrinsic", "intrinsics", "calibration", "calib", "scene"):
        if name in files and files[name].absolute() in used_places:
            files |= {f"{name}/{inner}": path for inner, path in contents(files[name]).items()}
    unused = defaultdict(list)  # Files whose names differ only in their numbers count as one.
    for name, path in files.items():
        if path.absolute() not in used_places and not re.fullmatch(NOT_DATA, name):
            unused[re.sub(r"\d+", "0", name)].append(path)
    for paths in (paths for paths in unused.values() if len(paths) > 1):
        pattern = re.sub(r"\d+", "0", paths[0].name)
        if any(re.sub(r"\d+", "0", path.name) == pattern and path.parent == paths[0].parent for path in used):
            paths.clear()  # They belong to frames that were skipped.

    poses, calibrations = [], []
    for number, (name, paths) in enumerate(item for item in unused.items() if item[1]):
        path, name = paths[0], name.rpartition("/")[2]
        if re.fullmatch(CALIBRATION_FOLDER if path.is_dir() else CALIBRATION_FILE, name):
            calibrations.append(path)
        elif re.search(LOOKS_LIKE_POSES, name):
            if contents(path) if path.is_dir() else not _is_identity(path):
                poses.append(path)
        elif number < MAX_SNIFFED_FILES and re.search(f"{LOG_SUFFIXES}$", name) and is_small_file(path):
            poses += [path] if _count_poses(path) >= 2 else []

    warnings = []
    if poses and options.poses != TRACK:
        has_poses = any(entry.pose is not None for entry in listing.entries)
        advice = (
            f"The poses come from {listing.entries[0].pose_file.name}."
            if has_poses
            else "The camera is tracked. To use them, write poses.txt with a row 'x y z qx qy qz qw' or a "
            "4x4 matrix for each frame, or give --tool-poses and --hand-eye for a wrist camera."
        )
        warnings.append(f"Not used, though it looks like poses: {_list_names(poses)}. {advice}")
    if calibrations and options.intrinsics is None:
        warnings.append(
            f"Not used, though it looks like calibration: {_list_names(calibrations)}. "
            "If it is the camera's, give it with --intrinsics."
        )
    return warnings


def _count_poses(path: Path) -> int:
    """Return how many valid poses the file holds, or 0 if most of its rows are none."""
    with suppress(InputError):
        matrices = read_log(path)[2]
        sample = matrices[:: len(matrices) // 50 + 1]
        if 2 * sum(made_rigid(matrix) is not None for matrix in sample) > len(sample):
            return len(matrices)
    return 0


def _is_identity(path: Path) -> bool:
    pose = read_pose(path) if is_small_file(path) else None
    return pose is not None and np.allclose(pose, np.eye(4))


def _list_names(paths: list[Path]) -> str:
    names = [path.name + ("/" if path.is_dir() else "") for path in paths[:MAX_NAMED_FILES]]
    return ", ".join(names) + (", ..." if len(paths) > MAX_NAMED_FILES else "")
