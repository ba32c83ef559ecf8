"""Find the calibration files beside a scan's images, and apply the intrinsics that the user gives."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.scans.calibration import Calibration
from reconstruct.scans.calibration_files import (
    COLOR,
    DEPTH,
    INTRINSICS_LAYOUT,
    SHARED,
    CalibrationFile,
    calibration_from_numbers,
    read_calibration_file,
)
from reconstruct.scans.files import is_small_file, list_folder, parse_float
from reconstruct.scans.listing import Listing
from reconstruct.scans.options import Intrinsics, ScanOptions

CalibrationPair = tuple[Calibration, Calibration]  # Color and depth, which may be one object.

OVERRULED_UNIT = "the depth unit (the scan has its own, which --depth-unit replaces)"

# A file with such a name must hold intrinsics.
INTRINSICS_FILE = (
    r".*intrinsic.*\.(txt|json|ya?ml)|calibration\.txt|(cam_)?k\.txt|.*camera_(info\.ya?ml|matrix\.csv)"
)
CALIBRATION_SUFFIXES = r"\.(txt|csv|json|ya?ml|xml|np[yz]|ini|cfg)"
# A file with such a name is used if it can be read, and is reported otherwise.
CALIBRATION_FILE = (
    r"(.*(intrinsic|calib|camchain|distortion|depth.?(scale|unit)|cam(era)?.?(matrix|param|info)).*"
    rf"|(.*[_.-])?(k|mtx|dist(.?coef\w*)?)([_-](colou?r|rgb|depth))?|d){CALIBRATION_SUFFIXES}"
)
# A file with such a name may hold a calibration among other settings.
SETTINGS_FILE = (
    rf"(.*[_.-])?(cam|cameras?|meta|metadata|info|config|settings|params){CALIBRATION_SUFFIXES}"
    r"|[^.]*\.ya?ml|(capture|recording|session|dataset|scan|sensor|device)\.json"
)


def parse_calibration(given: Intrinsics) -> Calibration:
    """Parse the color camera's intrinsics from a file, a matrix, or fx, fy, cx, cy as numbers or a string."""
    return _parse_option(given, "--intrinsics")[0]


def get_user_camera(options: ScanOptions) -> Calibration | None:
    """Return the color camera's calibration from --intrinsics, or None if that option is not given."""
    return None if options.intrinsics is None else parse_calibration(options.intrinsics)


def get_user_depth_camera(options: ScanOptions) -> Calibration | None:
    """Return the depth camera's calibration from the user's options, or None if it has no separate one."""
    if options.depth_intrinsics is not None:
        return _parse_option(options.depth_intrinsics, "--depth-intrinsics")[1]
    if options.intrinsics is None:
        return None
    color, depth = _parse_option(options.intrinsics, "--intrinsics")
    return None if depth is color else depth


def apply_calibrations(listing: Listing, options: ScanOptions) -> None:
    """Apply the user's intrinsics, and any depth unit in a calibration file, to a listing in place."""
    given, given_depth = get_user_camera(options), get_user_depth_camera(options)
    override = cache(lambda color, depth: _override_cameras(color, depth, given, given_depth))
    has_own_unit = listing.convention.is_depth_unit_stated
    unused_keys: dict[str, None] = {}
    for number, entry in enumerate(listing.entries):
        stored = (entry.color_calibration, entry.depth_calibration)
        color, depth = override(*stored)
        images = entry.images
        sources = (given_depth, given, *stored)
        unit = next((source.depth_unit for source in sources if source and source.depth_unit), 0)
        if unit and has_own_unit and images.depth_unit:
            unused_keys.update({} if np.isclose(unit, images.depth_unit) else {OVERRULED_UNIT: None})
        elif unit:
            images = replace(images, depth_unit=unit)
            listing.convention = replace(listing.convention, is_depth_unit_stated=True)
        listing.entries[number] = replace(
            entry, images=images, color_calibration=color, depth_calibration=depth
        )
        for camera in (*stored, color, depth):
            listing.used_files.update(camera.files or [camera.source])
        unused_keys.update(dict.fromkeys(color.unused_keys + depth.unused_keys))
    if unused_keys:
        listing.warn(
            "unused_input",
            f"These keys look like calibration, but are not used: {', '.join(list(unused_keys)[:8])}. "
            'Distortion is read from "distortion_coefficients", and the unit of depth from "depth_scale".',
        )


def find_calibrations(
    options: ScanOptions, *folders: Path | None, ignoring: str = "", default: Calibration | None = None
) -> CalibrationPair | None:
    """Return the color and depth calibrations from the first of `folders` that has any.

    The fallbacks are the user's intrinsics and then `default`. Distortion and the depth unit may come from
    other files. File names that match `ignoring` are skipped.
    """
    given = get_user_camera(options)
    try:
        files = _read_folders(folders, ignoring, required=(given or default) is None)
        return _combine_files(files, given or default)
    except InputError:
        if given is None:
            raise
        return given, given


def read_calibrations(paths: Iterable[Path]) -> CalibrationPair:
    """Read the color and depth calibrations from files. A file's name may say which camera it describes."""
    cameras = _combine_files([_read_with_camera(path) for path in paths], None)
    assert cameras is not None
    return cameras


def make_no_intrinsics_error(folder: Path, name: str = "intrinsics.txt") -> InputError:
    return InputError(
        f"{folder} has no intrinsics. Add {name} with {INTRINSICS_LAYOUT}, or give --intrinsics FX,FY,CX,CY."
    )


def _parse_option(given: Intrinsics, flag: str) -> CalibrationPair:
    if isinstance(given, str | PathLike):
        numbers = np.array([parse_float(field) for field in str(given).replace(",", " ").split()])
        if len(numbers) < 2 or np.isnan(numbers).all() or Path(given).expanduser().exists():
            return read_calibrations([Path(given).expanduser()])
    else:
        numbers = np.ravel(np.asarray(given, float))
    camera = calibration_from_numbers(numbers, Path(flag), "Give FX,FY,CX,CY in pixels.")
    return camera, camera


def _override_cameras(
    color: Calibration, depth: Calibration, given: Calibration | None, given_depth: Calibration | None
) -> CalibrationPair:
    """Replace stored cameras with the user's, keeping stored distortion where the user gives none.

    `given` replaces `color`, and also `depth` if both stored cameras have the same field of view.
    """

    def with_lens_of(new: Calibration, old: Calibration) -> Calibration:
        return new if new.lens.is_distorted else replace(new, lens=old.lens)

    new_color = color if given is None else with_lens_of(given, color)
    if given_depth is not None:
        return new_color, given_depth if color is depth else with_lens_of(given_depth, depth)
    views = [calibration.matrix[0, 0] / (calibration.matrix[0, 2] + 0.5) for calibration in (color, depth)]
    if given is not None and (color is depth or abs(views[0] - views[1]) < 0.005 * views[0]):
        return new_color, new_color if color.lens == depth.lens else replace(given, lens=depth.lens)
    return new_color, depth


def _read_with_camera(path: Path) -> CalibrationFile:
    file = read_calibration_file(path)
    if not file.cameras:
        raise InputError(
            f'{path} holds no valid intrinsics. Give "fx", "fy", "cx" and "cy" in it, in pixels.'
        )
    return file


def _read_folders(folders: Sequence[Path | None], ignoring: str, *, required: bool) -> list[CalibrationFile]:
    """Read the calibration files in `folders`, stopping after the first folder that has intrinsics."""
    files: list[CalibrationFile] = []
    optional: list[CalibrationFile] = []
    errors = []
    for folder in folders:
        for name, path in list_folder(folder).items():
            if re.fullmatch(ignoring, name):
                continue
            if re.fullmatch(INTRINSICS_FILE, name):
                files.append(_read_with_camera(path))
            elif re.fullmatch(CALIBRATION_FILE, name) and is_small_file(path):
                try:
                    optional.append(read_calibration_file(path))
                except InputError as error:
                    errors.append(error)
            elif re.fullmatch(SETTINGS_FILE, name) and is_small_file(path):
                with suppress(InputError):
                    file = read_calibration_file(path)
                    optional.append(file if file.cameras else replace(file, lenses={}, unused_keys=[]))
        if files:
            break
    if not files:
        files = [file for file in optional if file.cameras]
    if not files and errors and required:
        raise errors[0]
    known = [camera.matrix for file in files for camera in file.cameras.values()]

    def is_consistent(file: CalibrationFile) -> bool:
        if file.cameras:
            return any(np.allclose(cam.matrix, other) for cam in file.cameras.values() for other in known)
        return bool(file.lenses or file.depth_unit)

    return files + [file for file in optional if file not in files and is_consistent(file)]


def _combine_files(files: list[CalibrationFile], default: Calibration | None) -> CalibrationPair | None:
    """Merge several files into one calibration for color and one for depth."""
    by_role = {
        role: _choose_consistent([file.cameras[role] for file in files if role in file.cameras])
        for role in (COLOR, DEPTH, SHARED)
    }
    color = by_role[COLOR] or by_role[SHARED] or by_role[DEPTH] or default
    depth = by_role[DEPTH] or by_role[SHARED] or by_role[COLOR] or default
    if color is None or depth is None:
        return None
    lenses = {role: lens for file in files for role, lens in file.lenses.items()}
    unit = next((file.depth_unit for file in files if file.depth_unit), None)
    unused_keys = tuple(f"{key} in {file.path.name}" for file in files for key in file.unused_keys)

    def complete(camera: Calibration, role: str) -> Calibration:
        separate_lens = lenses.get(role, lenses.get(SHARED, camera.lens))
        return replace(
            camera,
            lens=camera.lens if camera.lens.is_distorted else separate_lens,
            depth_unit=unit or camera.depth_unit,
            files=(camera.source, *(file.path for file in files)),
            unused_keys=camera.unused_keys + unused_keys,
        )

    completed = complete(color, COLOR)
    return completed, completed if depth is color and DEPTH not in lenses else complete(depth, DEPTH)


def _choose_consistent(cameras: list[Calibration]) -> Calibration | None:
    """Check that the cameras have equal intrinsics, and return one, preferring one with distortion."""
    for other in cameras[1:]:
        if not np.allclose(cameras[0].matrix, other.matrix):
            raise InputError(
                f"{cameras[0].source} and {other.source.name} give different intrinsics. Remove one."
            )
    return max(cameras, key=lambda camera: camera.lens.is_distorted, default=None)
