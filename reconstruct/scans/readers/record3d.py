"""Read Record3D: an unzipped `.r3d` (`metadata`, `rgbd/`), or an "EXR + JPG" export (`metadata.json`)."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_intrinsics
from reconstruct.runtime.text import read_bytes
from reconstruct.scans.calibration import make_calibration
from reconstruct.scans.conventions import ScanConvention
from reconstruct.scans.files import (
    get_array,
    get_numbers,
    index_by_number,
    list_folder,
    read_json,
    require_file,
)
from reconstruct.scans.images import (
    COLOR_TYPES,
    DAMAGED,
    MAX_ARKIT_CONFIDENCE,
    BrokenFrameError,
    FrameImages,
    Size,
    check_size,
    make_frame_images,
    make_image_file,
)
from reconstruct.scans.intrinsics import get_user_camera
from reconstruct.scans.listing import FrameEntry, Listing
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.pose_logs import parse_pose_matrix

COLOR, EXR = rf"(\d+){COLOR_TYPES}", r"(\d+)\.exr"


def matches_r3d(folder: Path) -> bool:
    files = list_folder(folder)
    return "rgbd" in files and (
        "metadata" in files or bool(index_by_number(list_folder(files["rgbd"]), r"(\d+)\.depth"))
    )


def matches_export(folder: Path) -> bool:
    files = list_folder(folder)
    if "metadata.json" in files:
        depths = list_folder(files.get("depth"))
        return bool(index_by_number(depths, EXR)) or ("rgb" in files and not depths)
    return False


def read_r3d(folder: Path, options: ScanOptions) -> Listing:
    source, files = require_file(folder, "metadata"), list_folder(require_file(folder, "rgbd"))
    record = read_json(source)
    colors, depths, confidences = (
        index_by_number(files, p) for p in (COLOR, r"(\d+)\.depth", r"(\d+)\.conf")
    )
    # Older files omit the depth's size. Its aspect ratio is the same as the color image's.
    shape = get_numbers(record, "dw", "dh") if "dw" in record else get_numbers(record, "w", "h")
    if shape is None or not 1 <= shape.min() <= shape.max() < 1e6:
        raise InputError(f'{source} has no valid image size ("w" and "h"). Export the scan again.')
    aspect = float(shape[0] / shape[1])

    def images(number: int) -> FrameImages:
        color, confidence = colors.get(number), confidences.get(number)
        depth = LzfseImage(depths[number], "<f4", aspect)
        levels = LzfseImage(confidence, "u1", aspect) if confidence else None
        return FrameImages(depth, make_image_file(color), levels, highest_confidence=MAX_ARKIT_CONFIDENCE)

    return _list_frames(record, source, colors, depths, images, options)


def read_export(folder: Path, options: ScanOptions) -> Listing:
    source = require_file(folder, "metadata.json")
    colors = index_by_number(list_folder(list_folder(folder).get("rgb")), COLOR)
    depth_folder = require_file(folder, "depth", 'Export the scan as "EXR + JPG sequence".')
    depths = index_by_number(list_folder(depth_folder), EXR)
    images = {number: make_frame_images(path, colors.get(number)) for number, path in depths.items()}
    return _list_frames(read_json(source), source, colors, depths, images.__getitem__, options)


def _list_frames(
    record: dict[str, Any],
    source: Path,
    colors: dict[int, Path],
    depths: dict[int, Path],
    images: Callable[[int], FrameImages],
    options: ScanOptions,
) -> Listing:
    size, by_columns = get_numbers(record, "w", "h"), get_array(record, "K", 3, 3)
    matrix = None if by_columns is None else by_columns.T
    default = make_calibration(matrix, source, size) or get_user_camera(options)
    listing = Listing(convention=ScanConvention(axes="opengl", is_depth_unit_stated=True))
    for number, path in sorted((colors | depths).items()):
        if number not in depths:
            listing.skip(path, "has no depth image")
            continue
        parameters = get_array(record.get("perFrameIntrinsicCoeffs"), number, 4)
        matrix = None if parameters is None else make_intrinsics(*parameters)
        camera = make_calibration(matrix, source, size) or default
        if camera is None:
            raise InputError(f'{source} has no valid intrinsics ("K"). Export the scan again.')
        row = get_array(record.get("poses"), number, 7)
        time = get_array(record.get("frameTimestamps"), number)
        pose = None if row is None else parse_pose_matrix(np.roll(row, 3))
        stamp = None if time is None else float(time)
        listing.entries.append(FrameEntry(images(number), camera, camera, pose, source, number, stamp))
    return listing


@dataclass(frozen=True, slots=True)
class LzfseImage:
    """A file of raw pixels, compressed with LZFSE."""

    path: Path
    dtype: str
    aspect: float

    def pixels(self) -> np.ndarray:
        import lzfse

        try:
            data = read_bytes(self.path)
            check_size((_count_unpacked_bytes(data) // np.dtype(self.dtype).itemsize, 1), self.path)
            values = np.frombuffer(lzfse.decompress(data), self.dtype)
            return values.reshape(round(math.sqrt(len(values) / self.aspect)), -1)
        except BrokenFrameError:
            raise
        except (lzfse.error, struct.error, ValueError) as error:
            raise BrokenFrameError(self.path, DAMAGED) from error

    def read_size(self) -> Size:
        height, width = self.pixels().shape
        return width, height


def _count_unpacked_bytes(data: bytes) -> int:
    """Return the unpacked size of LZFSE data from its block headers, without decompressing it."""
    total = at = 0
    while (kind := data[at : at + 4]) != b"bvx$":
        size, packed = struct.unpack_from("<II", data, at + 4)
        total += size
        if kind == b"bvx2":
            literals, matches, header = struct.unpack_from("<QQI", data, at + 8)
            at += max(header, 32) + (literals >> 20 & 0xFFFFF) + (matches >> 40 & 0xFFFFF)
        elif kind in (b"bvx-", b"bvxn"):
            at += 8 + size if kind == b"bvx-" else 12 + packed
        else:
            raise ValueError("not a block of LZFSE")
    return total
