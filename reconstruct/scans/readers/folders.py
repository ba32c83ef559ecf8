"""Read color and depth images that lie side by side or in a folder each, as in ScanNet and Open3D."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.scans.files import find_first_file, list_folder
from reconstruct.scans.frame_names import is_array_file, key_frames, pair_keys
from reconstruct.scans.images import (
    COLOR_TYPES,
    DEPTH_TYPES,
    BrokenFrameError,
    list_arrays,
    make_frame_images,
    read_depth,
)
from reconstruct.scans.intrinsics import find_calibrations, make_no_intrinsics_error
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import TRACK, ScanOptions
from reconstruct.scans.pose_logs import read_pose
from reconstruct.scans.sidecars import POSE_WORDS

COLOR_FOLDERS = ("color", "colour", "rgb", "image", "images", "colors", "rgbs")
DEPTH_FOLDERS = ("depth", "depths", "depth_images")
FOLDER_NAME_SUFFIX = r"([_ -]?(images?|imgs?|frames?|maps?|raw|png|jpg|np[yz]))?"
OTHER_COLOR_FOLDER = rf"(colou?r|rgb|imgs?|photos?){FOLDER_NAME_SUFFIX}"
OTHER_DEPTH_FOLDER = rf"((aligned|raw)[_ -]?)?depth([_ -]?aligned|_to_color)?{FOLDER_NAME_SUFFIX}"
POSE_FOLDER = rf"((cam|camera)[_ -]?)?({POSE_WORDS})"
POSE_FILE = r".*\d.*\.(txt|csv|npy|json)"
CAMERA_ARRAY = rf"{POSE_WORDS}|intrinsic|^k$|dist|scale|unit|colou?r|rgb"
COLOR_WORDS = "colou?r|rgb|image|img|frame"
NOT_COLOR_WORDS = r"depth|mask|label|seg|conf|normal|(?<![a-z])ir(?![a-z])|infra"


def matches(folder: Path) -> bool:
    colors, depths = _find_images(folder)
    return bool(depths and (colors or find_first_file(list_folder(folder), *DEPTH_FOLDERS)))


def matches_scannet(folder: Path) -> bool:
    files = list_folder(folder)
    return "intrinsic_depth.txt" in files | list_folder(files.get("intrinsic")) and "color" in files


def matches_open3d(folder: Path) -> bool:
    files = list_folder(folder)
    signs = {"camera_intrinsic.json", "trajectory.log"} & (files | list_folder(files.get("scene"))).keys()
    return bool(signs and find_first_file(files, *DEPTH_FOLDERS, *COLOR_FOLDERS))


def read(folder: Path, options: ScanOptions) -> Listing:
    files = list_folder(folder)
    listing = Listing()
    color_files, depth_files = _find_images(folder)
    if not depth_files:
        raise InputError(
            f"{folder} has no depth images. Add a folder depth/ with a 16-bit PNG for each frame."
        )
    subfolder = find_first_file(files, "intrinsic", "intrinsics", "calibration", "calib")
    calibrations = find_calibrations(options, folder, subfolder)
    if calibrations is None:
        raise make_no_intrinsics_error(folder)
    pose_files = [] if options.poses == TRACK else _find_pose_files(folder, depth_files + color_files)
    (colors, depths), timed = key_frames(color_files, depth_files)
    partners = pair_keys(list(depths), list(colors), "color", listing.warnings, are_times=timed)
    poses = _pair_pose_files(pose_files, depths, colors, partners, listing.warnings)
    pose_folder = pose_files[0].parent if pose_files else folder
    for index, (key, path) in enumerate(depths.items()):
        images = make_frame_images(path, colors[partners[key]] if key in partners else None)
        source = poses.get(key, pose_folder / f"{path.stem}.txt")
        number, time = (index, key) if timed else (int(key), None)
        pose = read_pose(poses.get(key))
        listing.entries.append(FrameEntry(images, *calibrations, pose, source, number, time))
    # A photo without depth is numbered as the depth images are, so that it keeps its place among them.
    start = min(partners.values()) - min(partners) if partners else 0
    for key in [] if timed else sorted(colors.keys() - partners.values()):
        listing.skip_photo(colors[key], int(key - start))
    if poses:
        listing.used_files.update(pose_files)
    if depth_files[0].suffix.lower() == ".npz":
        _warn_of_unused_arrays(listing, depth_files[0])
    return listing


def _warn_of_unused_arrays(listing: Listing, path: Path) -> None:
    with suppress(BrokenFrameError):
        if names := [name for name in list_arrays(path) if re.search(CAMERA_ARRAY, name.lower())]:
            problem = f"Only depth is read from {path.name} and the files like it."
            listing.warn("unused_input", f"{problem} Not used: {', '.join(names)}.")


def _find_folder(files: dict[str, Path], names: tuple[str, ...], pattern: str) -> Path | None:
    others = (path for name, path in files.items() if re.fullmatch(pattern, name) and path.is_dir())
    return find_first_file(files, *names) or next(others, None)


def _select_numbered(files: dict[str, Path], types: str) -> dict[str, Path]:
    return {name: path for name, path in files.items() if re.fullmatch(rf".*\d.*{types}", name)}


def _find_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the color files and the depth files that have a number in their names."""
    files = list_folder(folder)
    pictures = {
        name: path for name, path in _select_numbered(files, COLOR_TYPES).items() if "depth" not in name
    }
    named = [name for name in pictures if re.search(COLOR_WORDS, name)]
    likely = [name for name in named or pictures if not re.search(NOT_COLOR_WORDS, name)]
    colors = [pictures[name] for name in likely or named]
    if depth_folder := _find_folder(files, DEPTH_FOLDERS, OTHER_DEPTH_FOLDER):
        if color_folder := _find_folder(files, COLOR_FOLDERS, OTHER_COLOR_FOLDER):
            colors = list(_select_numbered(list_folder(color_folder), COLOR_TYPES).values())
        return colors, list(_select_numbered(list_folder(depth_folder), DEPTH_TYPES).values())
    if depths := [path for name, path in _select_numbered(files, DEPTH_TYPES).items() if "depth" in name]:
        return colors, depths
    return _split_by_suffix(_select_numbered(files, f"({COLOR_TYPES}|{DEPTH_TYPES})"))


def _split_by_suffix(files: dict[str, Path]) -> tuple[list[Path], list[Path]]:
    """Return the color and the depth files where only their suffixes differ, as with `7.jpg` and `7.png`."""
    by_suffix = defaultdict(list)
    for name, path in files.items():
        if not re.search(f"{NOT_COLOR_WORDS}|{POSE_WORDS}|intrinsic", name):
            by_suffix[path.suffix.lower()].append(path)
    if len(by_suffix) < 2:
        return [], []
    depth_groups = [paths for paths in by_suffix.values() if any(map(_is_depth_image, paths[:3]))]
    depths = max(depth_groups, key=len, default=[])
    photos = [
        paths for paths in by_suffix.values() if paths not in depth_groups and not is_array_file(paths[0])
    ]
    return max(photos, key=len, default=[]), depths


def _is_depth_image(path: Path) -> bool:
    with suppress(BrokenFrameError):
        if re.fullmatch(DEPTH_TYPES, path.suffix.lower()):
            return min(read_depth(make_frame_images(path))[0].shape) > 4  # A pose is an array too.
    return False


def _find_pose_files(folder: Path, images: list[Path]) -> list[Path]:
    """Return the files that hold one pose each: in a folder of their own, or beside the images."""
    files = list_folder(folder)
    if pose_folder := _find_folder(files, ("pose", "poses"), POSE_FOLDER):
        return [path for name, path in list_folder(pose_folder).items() if re.fullmatch(POSE_FILE, name)]
    for image_folder in {path.parent for path in images}:
        files = list_folder(image_folder) | files
    taken, stems = set(images), {path.stem for path in images}
    beside = [
        path
        for name, path in files.items()
        if re.fullmatch(POSE_FILE, name)
        and path not in taken
        and (path.stem in stems or re.search(POSE_WORDS, name))
    ]
    holds_poses = any((pose := read_pose(path)) is not None and pose.any() for path in beside[:3])
    return beside if holds_poses and 8 * len(beside) > len(stems) else []


def _pair_pose_files(
    paths: list[Path],
    depths: dict[float, Path],
    colors: dict[float, Path],
    partners: dict[float, float],
    warnings: list[BuildWarning],
) -> dict[float, Path]:
    """Return the pose file for each key of `depths`. It may be named after the depth image or the photo."""
    if not paths:
        return {}
    by_stem = {path.stem: path for path in paths}
    photos = {key: colors[partner] for key, partner in partners.items()}
    for images in (depths, photos):
        if by_stem.keys() <= {path.stem for path in images.values()}:
            return {key: by_stem[path.stem] for key, path in images.items() if path.stem in by_stem}
    (named, poses), timed = key_frames(list(depths.values()), paths)
    pairs = pair_keys(list(named), list(poses), "poses", warnings, are_times=timed)
    by_depth = {named[key]: poses[partner] for key, partner in pairs.items()}
    return {key: by_depth[path] for key, path in depths.items() if path in by_depth}
