"""Read a scene of a BOP data set: `rgb/`, `depth/` and `scene_camera.json`.

With several sensors, each name ends in the sensor's name, as in `depth_photoneo/`.
"""

import re
from pathlib import Path

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import make_pose
from reconstruct.scans.calibration import make_calibration
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import (
    find_first_file,
    get_array,
    index_by_number,
    list_folder,
    read_json,
    require_file,
)
from reconstruct.scans.images import COLOR_TYPES, DEPTH_TYPES, make_frame_images
from reconstruct.scans.intrinsics import get_user_camera
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import CAMERA_FROM_WORLD, ScanOptions

MILLIMETER_M = 0.001


def matches(folder: Path) -> bool:
    return any(re.fullmatch(r"scene_(camera|gt)(_\w+)?\.json", name) for name in list_folder(folder))


def read(folder: Path, options: ScanOptions) -> Listing:
    suffix = _choose_sensor(folder, options.sensor)
    source = require_file(folder, f"scene_camera{suffix}.json")
    records = {int(key): record for key, record in read_json(source).items() if key.isdecimal()}
    color_folder = find_first_file(list_folder(folder), f"rgb{suffix}", f"gray{suffix}")
    colors = index_by_number(list_folder(color_folder), rf"(\d+){COLOR_TYPES}")
    depths = index_by_number(list_folder(require_file(folder, f"depth{suffix}")), rf"(\d+){DEPTH_TYPES}")
    convention = ScanConvention(poses=CAMERA_FROM_WORLD, pose_unit=MILLIMETER_M, is_depth_unit_stated=True)
    listing = Listing(convention=convention)
    for number, path in sorted((colors | depths).items()):
        record = records.get(number, {})
        camera = make_calibration(get_array(record, "cam_K", 3, 3), source) or get_user_camera(options)
        scale = get_array(record, "depth_scale") if camera and "depth_scale" in record else 1.0
        if number not in depths:
            listing.skip_photo(path, number)
        elif camera is None or scale is None or not 1e-6 < scale < 1e6:
            listing.skip(source, 'has no valid "cam_K" and "depth_scale"')
        else:
            rotation = get_array(record, "cam_R_w2c", 3, 3)
            position = get_array(record, "cam_t_w2c", 3)
            pose = None if rotation is None or position is None else make_pose(rotation, position)
            images = make_frame_images(path, colors.get(number), float(scale) * MILLIMETER_M)
            listing.entries.append(FrameEntry(images, camera, camera, pose, source, number))
    return listing


def _choose_sensor(folder: Path, given: str | None) -> str:
    """Return the suffix of the sensor's file names, which is empty in the single-sensor layout."""
    files = list_folder(folder)
    sensors = [match[1] for name in files if (match := re.fullmatch(r"scene_camera_(\w+)\.json", name))]
    if given is not None:
        if given.lower() not in sensors:
            raise unknown_name_error("--sensor", given, sensors)
        return f"_{given.lower()}"
    if not sensors or "scene_camera.json" in files:
        return ""
    with_depth = [sensor for sensor in sensors if f"depth_{sensor}" in files]
    if not with_depth:
        raise InputError(f"{folder} has no depth_SENSOR folder for any of its sensors: {', '.join(sensors)}.")
    if len(with_depth) > 1:
        raise InputError(f"{folder} has depth from several sensors: {', '.join(with_depth)}. Give --sensor.")
    return f"_{with_depth[0]}"
