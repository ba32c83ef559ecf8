"""A scene of a BOP data set: `rgb/`, `depth/` and `scene_camera.json`.

With several sensors, each name ends in that of its sensor, as in `depth_photoneo/`.
"""

import re
from pathlib import Path

from reconstruct.core.errors import InputError, unknown_name
from reconstruct.core.transforms import rigid
from reconstruct.scans.calibrations import calibration_of
from reconstruct.scans.conventions import Reading
from reconstruct.scans.files import array_in, contents, first_of, numbered, read_json, required
from reconstruct.scans.images import COLOR_TYPES, DEPTH_TYPES, image_files
from reconstruct.scans.intrinsics import stated
from reconstruct.scans.listing import Entry, Listing
from reconstruct.scans.options import INVERSE, ScanOptions

MILLIMETRE = 0.001


def matches(folder: Path) -> bool:
    return any(re.fullmatch(r"scene_(camera|gt)(_\w+)?\.json", name) for name in contents(folder))


def read(folder: Path, options: ScanOptions) -> Listing:
    end = _choose_sensor(folder, options.sensor)
    source = required(folder, f"scene_camera{end}.json")
    records = {int(key): record for key, record in read_json(source).items() if key.isdecimal()}
    color_folder = first_of(contents(folder), f"rgb{end}", f"gray{end}")
    colors = numbered(contents(color_folder), rf"(\d+){COLOR_TYPES}")
    depths = numbered(contents(required(folder, f"depth{end}")), rf"(\d+){DEPTH_TYPES}")
    listing = Listing(convention=Reading(poses=INVERSE, pose_unit=MILLIMETRE, is_depth_unit_stated=True))
    for number, path in sorted((colors | depths).items()):
        record = records.get(number, {})
        camera = calibration_of(array_in(record, "cam_K", 3, 3), source) or stated(options)
        scale = array_in(record, "depth_scale") if camera and "depth_scale" in record else 1.0
        if number not in depths:
            listing.skip_photo(path, number)
        elif camera is None or scale is None or not 1e-6 < scale < 1e6:
            listing.skip(source, 'has no valid "cam_K" and "depth_scale"')
        else:
            turn, shift = array_in(record, "cam_R_w2c", 3, 3), array_in(record, "cam_t_w2c", 3)
            pose = None if turn is None or shift is None else rigid(turn, shift)
            images = image_files(path, colors.get(number), float(scale) * MILLIMETRE)
            listing.entries.append(Entry(images, camera, camera, pose, source, number))
    return listing


def _choose_sensor(folder: Path, given: str | None) -> str:
    """Return the end of the names of the sensor's files, which is empty in the layout for one sensor."""
    files = contents(folder)
    sensors = [match[1] for name in files if (match := re.fullmatch(r"scene_camera_(\w+)\.json", name))]
    if given is not None:
        if given.lower() not in sensors:
            raise unknown_name("--sensor", given, sensors)
        return f"_{given.lower()}"
    if not sensors or "scene_camera.json" in files:
        return ""
    with_depth = [sensor for sensor in sensors if f"depth_{sensor}" in files]
    if not with_depth:
        raise InputError(f"{folder} has no depth_SENSOR folder for any of its sensors: {', '.join(sensors)}.")
    if len(with_depth) > 1:
        raise InputError(f"{folder} has depth from several sensors: {', '.join(with_depth)}. Give --sensor.")
    return f"_{with_depth[0]}"
