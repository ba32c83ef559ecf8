"""A scene of a BOP data set: `rgb/`, `depth/` and `scene_camera.json`."""

from pathlib import Path

from reconstruct.scans.calibrations import calibration_of
from reconstruct.scans.files import array_in, contents, first_of, numbered, read_json, required
from reconstruct.scans.images import COLOR_TYPES, DEPTH_TYPES, image_files
from reconstruct.scans.intrinsics import stated
from reconstruct.scans.listing import Entry, Listing
from reconstruct.scans.options import INVERSE, ScanOptions
from reconstruct.scans.readings import Reading
from reconstruct.transforms import rigid

MILLIMETRE = 0.001


def matches(folder: Path) -> bool:
    return bool({"scene_camera.json", "scene_gt.json"} & contents(folder).keys())


def read(folder: Path, options: ScanOptions) -> Listing:
    source = required(folder, "scene_camera.json")
    records = {int(key): record for key, record in read_json(source).items() if key.isdecimal()}
    colors = numbered(contents(first_of(contents(folder), "rgb", "gray")), rf"(\d+){COLOR_TYPES}")
    depths = numbered(contents(required(folder, "depth")), rf"(\d+){DEPTH_TYPES}")
    listing = Listing(reading=Reading(poses=INVERSE, pose_unit=MILLIMETRE))
    for number, path in sorted((colors | depths).items()):
        record = records.get(number, {})
        camera = calibration_of(array_in(record, "cam_K", 3, 3), source) or stated(options)
        scale = array_in(record, "depth_scale") if camera and "depth_scale" in record else 1.0
        if number not in depths:
            listing.skip(path, "has no depth image")
        elif camera is None or scale is None or not 1e-6 < scale < 1e6:
            listing.skip(source, 'has no valid "cam_K" and "depth_scale"')
        else:
            turn, shift = array_in(record, "cam_R_w2c", 3, 3), array_in(record, "cam_t_w2c", 3)
            pose = None if turn is None or shift is None else rigid(turn, shift)
            images = image_files(path, colors.get(number), float(scale) * MILLIMETRE)
            listing.entries.append(Entry(images, camera, camera, pose, source, number))
    return listing
