"""Apply the pose logs and hand-eye matrix beside a scan's images, and warn of such files that go unused."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose, orthonormalize_pose
from reconstruct.scans.calibration_files import read_calibration_file
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import find_first_file, is_small_file, list_folder
from reconstruct.scans.intrinsics import CALIBRATION_FILE, CALIBRATION_SUFFIXES
from reconstruct.scans.listing import Listing
from reconstruct.scans.options import TRACK, Location, ScanOptions
from reconstruct.scans.pose_logs import assign_logged_poses, read_pose, read_pose_log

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
LOG_FOLDERS = ("scene", "pose", "poses")
LOG_SUFFIXES = r"\.(txt|csv|tsv|log|tum|kitti|json|np[yz])"
# Any other readable log is used, unless its name says that it tracks something other than the camera.
NOT_THE_CAMERA = (
    r"tool|hand|(?<![a-z])(eef?|tcp|obj)(?![a-z])|object|effector|flange|gripper|robot|arm|marker"
)
LOOKS_LIKE_POSES = rf"(?<![a-z])(cam(era)?|(key)?frame)?({POSE_WORDS}|hand.?eye)(?![a-z])"
COLMAP_FOLDERS = ("sparse", "colmap")
NOT_DATA = r".*\.(png|jpe?g|pdf|md|py|sh|ply|obj|mp4|html|ipynb)"
CALIBRATION_FOLDER = r"intrinsics?|calib(ration)?|distortion"
MAX_PROBED_FILES, MAX_SEARCHED_FOLDERS = 20, 20
MAX_NAMED_FILES = 5

MAX_HAND_EYE_OFFSET_M = 2.0


def apply_tool_poses(listing: Listing, folder: Path, options: ScanOptions) -> Listing:
    """Return the listing with wrist camera poses from a tool pose log and a hand-eye matrix, if present."""
    files = list_folder(folder)
    log = _choose_file(options.tool_poses, files, "tool_poses.csv", "tool_poses.txt")
    hand_eye = _choose_file(options.hand_eye, files, "hand_eye.txt", "hand_eye.csv")
    if log is None:
        if options.hand_eye is not None:
            raise InputError("--hand-eye needs the tool's poses. Give them with --tool-poses.")
        return listing
    if hand_eye is None:
        raise InputError(
            f"{log} holds a tool's poses, not a camera's. Give the camera's place with --hand-eye."
        )
    if not hand_eye.is_file():
        raise InputError(f"{hand_eye} does not exist. Give the file of the hand-eye matrix.")
    stored = read_pose(hand_eye)
    if stored is None or (matrix := orthonormalize_pose(stored)) is None:
        raise InputError(
            f"{hand_eye} is not a rigid transform. Write tool_from_camera as a 4x4 matrix, in meters."
        )
    listing.used_files.add(hand_eye)
    offset = matrix[:3, 3]
    if (length := np.linalg.norm(offset)) > MAX_HAND_EYE_OFFSET_M:
        listing.warn("convention", f"{hand_eye.name} is read as millimeters: it is {length:.0f} long.")
        offset = offset / 1000
    convention = ScanConvention(
        hand_eye=make_pose(matrix[:3, :3], offset),
        is_depth_unit_stated=listing.convention.is_depth_unit_stated,
    )
    return replace(listing, entries=assign_logged_poses(listing.entries, log), convention=convention)


def apply_pose_log(listing: Listing, folder: Path) -> None:
    """If the listing's entries have no poses, assign them poses from a log file in `folder`, in place."""
    entries = listing.entries
    if not entries or any(entry.pose is not None for entry in entries):
        return
    files = list_folder(folder)
    for name in LOG_FOLDERS:
        inner = list_folder(files.get(name)).items()
        files = {inner_name: path for inner_name, path in inner if not re.search(r"\d", inner_name)} | files
    files = {name: path for name, path in files.items() if path != entries[0].pose_file}
    others = (
        path
        for name, path in files.items()
        if re.search(LOOKS_LIKE_POSES, name)
        and re.search(f"{LOG_SUFFIXES}$", name)
        and not re.search(f"{NOT_THE_CAMERA}|colou?r|depth", name)
        and _count_poses(path) >= min(len(entries), 2)
    )
    if log := find_first_file(files, *POSE_LOGS) or next(others, None):
        listing.entries = assign_logged_poses(entries, log, listing.unpaired_photos.keys())


def warn_of_unused_files(listing: Listing, folder: Path, options: ScanOptions) -> None:
    """Warn of files and folders that look like poses or calibration, but were not used."""
    used = listing.used_files | {entry.pose_file for entry in listing.entries if entry.pose is not None}
    used |= {Path(given).expanduser() for given in (options.tool_poses, options.hand_eye) if given}
    has_poses = any(entry.pose is not None for entry in listing.entries)
    poses, calibrations = [], []
    for number, paths in enumerate(_group_unused_files(folder, used)):
        path, name = paths[0], paths[0].name.lower()
        if re.fullmatch(CALIBRATION_FOLDER if path.is_dir() else CALIBRATION_FILE, name):
            calibrations.append(path)
        elif re.search(LOOKS_LIKE_POSES, name) or (name in COLMAP_FOLDERS and not has_poses):
            if list_folder(path) if path.is_dir() else not _is_identity(path):
                poses.append(path)
        elif number < MAX_PROBED_FILES and is_small_file(path):
            if re.search(f"{LOG_SUFFIXES}$", name) and len(paths) * _count_poses(path) >= 2:
                poses.append(path)
            elif re.search(f"{CALIBRATION_SUFFIXES}$", name) and _holds_calibration(path):
                calibrations.append(path)

    if poses and options.poses != TRACK:
        advice = (
            f"The poses come from {listing.entries[0].pose_file.name}."
            if has_poses
            else "The camera is tracked. To use them, write poses.txt with a row 'x y z qx qy qz qw' or a "
            "4x4 matrix for each frame, or give --tool-poses and --hand-eye for a wrist camera."
        )
        text = f"Not used, though it looks like poses: {_format_names(poses, folder)}. {advice}"
        listing.warn("unused_input", text)
    if calibrations and options.intrinsics is None:
        problem = f"Not used, though it looks like calibration: {_format_names(calibrations, folder)}."
        listing.warn("unused_input", f"{problem} If it is the camera's, give it with --intrinsics.")


def _group_unused_files(folder: Path, used: set[Path]) -> list[list[Path]]:
    """List the unused files in a folder and one level down, grouping names that differ only in numbers."""
    used_paths = {location.absolute() for path in used for location in (path, path.parent)}
    paths = list(list_folder(folder).values())
    for inner in [path for path in paths if path.is_dir()][:MAX_SEARCHED_FOLDERS]:
        is_named_whole = re.search(f"{LOOKS_LIKE_POSES}|^({CALIBRATION_FOLDER})$", inner.name.lower())
        if inner.absolute() in used_paths or not is_named_whole:
            with suppress(InputError):  # The scan does not need a folder that cannot be read.
                paths += list_folder(inner).values()

    def find_group(path: Path) -> tuple[Path, str]:
        return path.parent, re.sub(r"\d+", "0", path.name)

    groups = defaultdict(list)
    for path in paths:
        if not re.fullmatch(NOT_DATA, path.name.lower()) and path.absolute() not in used_paths:
            groups[find_group(path)].append(path)
    # Files like those that are used belong to frames that were skipped.
    used_groups = {find_group(path) for path in used}
    return [paths for group, paths in groups.items() if len(paths) == 1 or group not in used_groups]


def _holds_calibration(path: Path) -> bool:
    with suppress(InputError):
        file = read_calibration_file(path)
        return bool(file.cameras or file.lenses or file.depth_unit)
    return False


def _count_poses(path: Path) -> int:
    """Return the number of poses in a file, or 0 if most of them are invalid."""
    with suppress(InputError):
        matrices = read_pose_log(path)[2]
        sample = matrices[:: len(matrices) // 50 + 1]
        if 2 * sum(orthonormalize_pose(matrix) is not None for matrix in sample) > len(sample):
            return len(matrices)
    return 0


def _is_identity(path: Path) -> bool:
    pose = read_pose(path) if is_small_file(path) else None
    return pose is not None and np.allclose(pose, np.eye(4))


def _format_names(paths: list[Path], folder: Path) -> str:
    names = [
        path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")
        for path in paths[:MAX_NAMED_FILES]
    ]
    return ", ".join(names) + (", ..." if len(paths) > MAX_NAMED_FILES else "")


def _choose_file(given: Location | None, files: dict[str, Path], *names: str) -> Path | None:
    return find_first_file(files, *names) if given is None else Path(given).expanduser()
