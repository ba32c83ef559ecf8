"""Read a nerfstudio or Instant NGP data set with depth: `transforms.json`, and the images that it names."""

import re
from pathlib import Path
from typing import Any

from reconstruct.core.errors import InputError
from reconstruct.scans.calibration import Calibration, make_calibration, make_lens, parse_pinhole
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import get_array, get_numbers, list_folder, make_resolver, read_json
from reconstruct.scans.frame_names import parse_times
from reconstruct.scans.images import make_frame_images
from reconstruct.scans.intrinsics import get_user_camera
from reconstruct.scans.limits import check_frame_count
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.pose_logs import parse_pose_matrix

TRANSFORMS_FILE = "transforms.json"
PIXEL_CENTER_PX = 0.5  # nerfstudio puts the first pixel's center here.
MODELS = ("OPENCV", "OPENCV_FISHEYE", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")  # In the order of "distortion_params".
DEPTH_KEYS = ("depth_file_path", "depth_path")
DEPTH_UNIT_KEYS = ("integer_depth_scale", "depth_unit_scale_factor")  # Both give the depth unit in meters.
UNUSED_KEY = r"depth.*(scale|unit|factor)|^dist(?!ance|ortion_params)|^k[456]$"
IMPLIED_SUFFIXES = ("", ".png", ".jpg", ".jpeg")


def matches(folder: Path) -> bool:
    return TRANSFORMS_FILE in list_folder(folder)


def read(folder: Path, options: ScanOptions) -> Listing:
    source, find = list_folder(folder)[TRANSFORMS_FILE], make_resolver(folder)
    record = read_json(source)
    listed = record.pop("frames", None)
    frames = [frame for frame in listed if isinstance(frame, dict)] if isinstance(listed, list) else []
    if not any(key in frame for frame in frames for key in DEPTH_KEYS):
        raise InputError(
            f'{source} has no frame with a "depth_file_path". Shapes and metric scale come from depth, '
            "so give the capture that it was made from."
        )
    check_frame_count(len(frames), source)
    units = (get_array(record, key) for key in DEPTH_UNIT_KEYS)
    unit = next((float(unit) for unit in units if unit is not None and 1e-7 < unit <= 1), None)
    convention = ScanConvention(
        axes="opengl", is_depth_unit_stated=unit is not None, has_arbitrary_scale=True
    )
    listing = Listing(convention=convention)

    def find_image(name: str) -> Path:
        """Resolve an image path, which Instant NGP allows to omit its suffix."""
        return next((path for end in IMPLIED_SUFFIXES if (path := find(name + end)).is_file()), find(name))

    for number, frame in enumerate(_sort_frames(frames)):
        color = find_image(str(frame.get("file_path")))
        depth = next((find_image(str(frame[key])) for key in DEPTH_KEYS if key in frame), None)
        if depth is None:
            listing.skip(color, "has no depth image")
        elif (camera := _parse_camera(record | frame, source) or get_user_camera(options)) is None:
            listing.skip(source, 'has no valid "fl_x", "fl_y", "cx" and "cy" (give --intrinsics)')
        else:
            numbers = get_array(frame, "transform_matrix", -1)
            time = get_array(frame, "timestamp")
            pose = None if numbers is None else parse_pose_matrix(numbers)
            stamp = None if time is None else float(time)
            images = make_frame_images(depth, color, unit)
            listing.entries.append(FrameEntry(images, camera, camera, pose, source, number, stamp))
    if unused := _list_unused_keys(record, has_unit=unit is not None):
        text = f"These keys in {source.name} look like calibration, but are not used: {', '.join(unused)}."
        listing.warn("unused_input", text)
    return listing


def _list_unused_keys(record: dict[str, Any], *, has_unit: bool) -> list[str]:
    is_fisheye = record.get("is_fisheye") or "FISHEYE" in str(record.get("camera_model"))
    used = {*(DEPTH_UNIT_KEYS if has_unit else ()), *(["k4"] if is_fisheye else ())}
    return [key for key, value in record.items() if value and key not in used and re.search(UNUSED_KEY, key)]


def _sort_frames(frames: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort frames into capture order by their file names, since nerfstudio's tools list them in any order."""
    names = [str(frame.get("file_path")) for frame in frames]
    times = parse_times([Path(name).stem for name in names], [len(names)])
    numbers = [[int(digits[:19]) for digits in re.findall(r"\d+", name)] for name in names]
    keys: list[Any] = times[0] if times else numbers
    return [frames[row] for row in sorted(range(len(frames)), key=keys.__getitem__)]


def _parse_camera(record: dict[str, Any], source: Path) -> Calibration | None:
    model = str(record.get("camera_model", "OPENCV_FISHEYE" if record.get("is_fisheye") else "OPENCV"))
    if model not in MODELS:
        raise InputError(f"{source} has the camera model {model!r}. These can be read: {', '.join(MODELS)}.")
    matrix = parse_pinhole(record, "fl_x", "fl_y", "cx", "cy")
    distortion = get_array(record, "distortion_params", len(COEFFICIENTS))
    if distortion is None:
        distortion = get_numbers(dict.fromkeys(COEFFICIENTS, 0) | record, *COEFFICIENTS)
    if matrix is None or distortion is None:
        return None
    matrix[:2, 2] -= PIXEL_CENTER_PX
    lens = make_lens(model, distortion[:4] if "FISHEYE" in model else distortion[[0, 1, 4, 5, 2]])
    return make_calibration(matrix, source, get_numbers(record, "w", "h"), lens)
