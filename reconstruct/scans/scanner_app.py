"""The "All Data" export of 3D Scanner App: `frame_N.json`, `frame_N.jpg`, `depth_N.png`, `conf_N.png`.

The JSON can hold GPS positions. Only the pose, the intrinsics and the time are taken from it.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scans.files import contents, numbered
from reconstruct.scans.images import BrokenFrameError, ImageFiles, Size
from reconstruct.scans.intrinsics import Calibration, is_pinhole
from reconstruct.scans.listing import Entry, Listing

RECORD = r"frame_(\d+)\.json"
COLOR = r"frame_(\d+)\.(?:jpe?g|png)"
DEPTH = r"depth_(\d+)\.png"
CONFIDENCE = r"conf_(\d+)\.png"

HIGHEST_CONFIDENCE = 2.0
GL_FROM_CV = np.diag([1.0, -1.0, -1.0, 1.0])
EXPORT_AGAIN = 'Export the scan again from the app as "All Data".'


def matches(folder: Path) -> bool:
    files = contents(folder)
    return bool(numbered(files, RECORD) or (numbered(files, COLOR) and numbered(files, DEPTH)))


def read(folder: Path) -> Listing:
    files = contents(folder)
    records, colors, depths, confidences = (numbered(files, p) for p in (RECORD, COLOR, DEPTH, CONFIDENCE))
    if not depths:
        raise InputError(f"{folder} has no depth images (depth_N.png), which need LiDAR. {EXPORT_AGAIN}")
    listing = Listing()
    for number, path in sorted((records | colors | depths).items()):
        if number not in depths:
            listing.skipped.append(BrokenFrameError(path, "has no depth image"))
        elif number not in records:
            listing.skipped.append(BrokenFrameError(path, "has no frame_N.json"))
        else:
            images = ImageFiles(path, colors.get(number), confidences.get(number), 1000.0, HIGHEST_CONFIDENCE)
            try:
                listing.entries.append(_entry(records[number], images, number))
            except BrokenFrameError as error:
                listing.skipped.append(error)
    if not listing.entries:
        raise InputError(f"{folder} has no frame with intrinsics: {listing.skipped[-1]}. {EXPORT_AGAIN}")
    return listing


def _entry(path: Path, images: ImageFiles, number: int) -> Entry:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BrokenFrameError(path, "is not valid JSON") from error
    matrix = _array(record, "intrinsics", (3, 3))
    if matrix is None or not is_pinhole(matrix):
        raise BrokenFrameError(path, 'has no valid "intrinsics"')
    calibration = Calibration(matrix, path, _calibrated_size(record, matrix))
    pose = _array(record, "cameraPoseARFrame", (4, 4))
    time = _array(record, "time", ())
    timestamp = float(number if time is None else time)
    return Entry(
        images, calibration, calibration, None if pose is None else pose @ GL_FROM_CV, path, timestamp
    )


def _array(record: Any, key: str, shape: tuple[int, ...]) -> np.ndarray | None:
    try:
        values = np.array(record[key], dtype=float).reshape(shape)
    except (KeyError, TypeError, ValueError):
        return None
    return values if np.isfinite(values).all() else None


def _calibrated_size(record: Any, intrinsics: np.ndarray) -> Size | None:
    """The camera's own image size, which holds even where the JPEGs were shrunk or left out.

    ARKit's projection has 2 fx / width and 2 fy / height on its diagonal. Its other terms put the middle
    of the image at (width - 1) / 2, so ARKit's pixel centres are at whole numbers, like ours. A projection
    that does not agree with the intrinsics in those terms was made for some other viewport.
    """
    projection = _array(record, "projectionMatrix", (4, 4))
    if projection is None or projection.diagonal()[:2].min() < 1e-3:
        return None
    size = 2 * intrinsics.diagonal()[:2] / projection.diagonal()[:2]
    centre = size * (1 + projection[:2, 2] * (-1, 1)) / 2 - 0.5
    if np.abs(size - size.round()).max() > 0.05 or np.abs(centre - intrinsics[:2, 2]).max() > 1:
        return None
    return round(size[0]), round(size[1])
