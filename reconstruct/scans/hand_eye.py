"""Poses for a camera on a robot's wrist, from the tool's logged poses and a hand-eye matrix."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose, orthonormalize_pose
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import find_first_file, list_folder
from reconstruct.scans.listing import Listing
from reconstruct.scans.options import Location, ScanOptions
from reconstruct.scans.pose_logs import assign_logged_poses, read_pose

MAX_HAND_EYE_OFFSET_M = 2.0


def apply_tool_poses(listing: Listing, folder: Path, options: ScanOptions) -> Listing:
    """The listing as it is, unless the user or the folder has the two files."""
    files = list_folder(folder)
    log = _choose_file(options.tool_poses, files, "tool_poses.csv", "tool_poses.txt")
    mount = _choose_file(options.hand_eye, files, "hand_eye.txt", "hand_eye.csv")
    if log is None:
        if options.hand_eye is not None:
            raise InputError("--hand-eye needs the tool's poses. Give them with --tool-poses.")
        return listing
    if mount is None:
        raise InputError(
            f"{log} holds a tool's poses, not a camera's. Give the camera's place with --hand-eye."
        )
    if not mount.is_file():
        raise InputError(f"{mount} does not exist. Give the file of the hand-eye matrix.")
    stored, warnings = read_pose(mount), list(listing.warnings)
    if stored is None or (matrix := orthonormalize_pose(stored)) is None:
        raise InputError(
            f"{mount} is not a rigid transform. Write tool_from_camera as a 4x4 matrix, in metres."
        )
    listing.used_files.add(mount)
    offset = matrix[:3, 3]
    if np.linalg.norm(offset) > MAX_HAND_EYE_OFFSET_M:
        warnings.append(
            BuildWarning(
                "convention", f"{mount.name} is read as millimetres: it is {np.linalg.norm(offset):.0f} long."
            )
        )
        offset = offset / 1000
    reading = ScanConvention(
        hand_eye=make_pose(matrix[:3, :3], offset),
        is_depth_unit_stated=listing.convention.is_depth_unit_stated,
    )
    return replace(
        listing, entries=assign_logged_poses(listing.entries, log), convention=reading, warnings=warnings
    )


def _choose_file(given: Location | None, files: dict[str, Path], *names: str) -> Path | None:
    return find_first_file(files, *names) if given is None else Path(given).expanduser()
