"""Read 3D Scanner App's "All Data" export: `frame_N.json`, `frame_N.jpg`, `depth_N.png`, `conf_N.png`.

The JSON can hold GPS positions. Only the pose, the intrinsics and the time are taken from it.
"""

from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.scans.calibration import make_calibration
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import get_array, index_by_number, list_folder
from reconstruct.scans.images import COLOR_TYPES, make_phone_images
from reconstruct.scans.intrinsics import get_user_camera
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import ScanOptions

RECORD = r"frame_(\d+)\.json"
COLOR = rf"frame_(\d+){COLOR_TYPES}"
DEPTH = r"depth_(\d+)\.png"
CONFIDENCE = r"conf_(\d+)\.png"

EXPORT_AGAIN = 'Export the scan again from the app as "All Data".'


def matches(folder: Path) -> bool:
    files = list_folder(folder)
    return bool(index_by_number(files, RECORD)) or all(index_by_number(files, p) for p in (CONFIDENCE, DEPTH))


def read(folder: Path, options: ScanOptions) -> Listing:
    files = list_folder(folder)
    records, colors, depths, confidences = (
        index_by_number(files, p) for p in (RECORD, COLOR, DEPTH, CONFIDENCE)
    )
    if not depths:
        raise InputError(f"{folder} has no depth images (depth_N.png), which need LiDAR. {EXPORT_AGAIN}")
    listing = Listing(convention=ScanConvention(axes="opengl", is_depth_unit_stated=True))
    for number, path in sorted((records | colors | depths).items()):
        if number not in depths or number not in records:
            listing.skip(path, "has no frame_N.json" if number in depths else "has no depth image")
            continue
        source = records[number]
        if (record := listing.read_or_skip(source)) is None:
            continue
        matrix = get_array(record, "intrinsics", 3, 3)
        size = _infer_calibrated_size(record, matrix)
        camera = make_calibration(matrix, source, size) or get_user_camera(options)
        if camera is None:
            listing.skip(source, 'has no valid "intrinsics"')
            continue
        images = make_phone_images(path, colors.get(number), confidences.get(number))
        pose, time = get_array(record, "cameraPoseARFrame", 4, 4), get_array(record, "time")
        stamp = None if time is None else float(time)
        listing.entries.append(FrameEntry(images, camera, camera, pose, source, number, stamp))
    if not listing.entries:
        raise InputError(f"{folder} has no frame with intrinsics: {listing.skipped[-1]}. {EXPORT_AGAIN}")
    return listing


def _infer_calibrated_size(record: Any, intrinsics: np.ndarray | None) -> np.ndarray | None:
    """Return the image size that the intrinsics describe, from ARKit's projection matrix, or None.

    That matrix has 2 fx / width and 2 fy / height on its diagonal, even if the JPEGs were resized or left
    out. If its principal point disagrees with the intrinsics, it was made for another viewport and is
    ignored.
    """
    projection = get_array(record, "projectionMatrix", 4, 4)
    if intrinsics is None or projection is None or projection.diagonal()[:2].min() < 1e-3:
        return None
    size = 2 * intrinsics.diagonal()[:2] / projection.diagonal()[:2]
    center = size * (1 + projection[:2, 2] * (-1, 1)) / 2 - 0.5
    if np.abs(size - size.round()).max() > 0.05 or np.abs(center - intrinsics[:2, 2]).max() > 1:
        return None
    return size
