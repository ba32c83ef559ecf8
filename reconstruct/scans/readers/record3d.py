"""Record3D: an unpacked `.r3d` file (`metadata`, `rgbd/`), or its "EXR + JPG" export (`metadata.json`)."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import pinhole
from reconstruct.runtime.text import read_bytes
from reconstruct.scans.calibrations import calibration_of
from reconstruct.scans.conventions import Reading
from reconstruct.scans.files import array_in, contents, numbered, numbers_in, read_json, required
from reconstruct.scans.images import (
    ARKIT_CONFIDENCE,
    COLOR_TYPES,
    DAMAGED,
    BrokenFrameError,
    Images,
    Size,
    check_size,
    file_at,
    image_files,
)
from reconstruct.scans.intrinsics import stated
from reconstruct.scans.listing import Entry, Listing
from reconstruct.scans.options import ScanOptions
from reconstruct.scans.pose_logs import matrix_of

COLOR, EXR = rf"(\d+){COLOR_TYPES}", r"(\d+)\.exr"


def matches_r3d(folder: Path) -> bool:
    files = contents(folder)
    return "rgbd" in files and (
        "metadata" in files or bool(numbered(contents(files["rgbd"]), r"(\d+)\.depth"))
    )


def matches_export(folder: Path) -> bool:
    files = contents(folder)
    if "metadata.json" in files:
        depths = contents(files.get("depth"))
        return bool(numbered(depths, EXR)) or ("rgb" in files and not depths)
    return False


def read_r3d(folder: Path, options: ScanOptions) -> Listing:
    source, files = required(folder, "metadata"), contents(required(folder, "rgbd"))
    record = read_json(source)
    colors, depths, confidences = (numbered(files, p) for p in (COLOR, r"(\d+)\.depth", r"(\d+)\.conf"))
    # Older files do not give the depth's size. It has the colour's shape.
    shape = numbers_in(record, "dw", "dh") if "dw" in record else numbers_in(record, "w", "h")
    if shape is None or not 1 <= shape.min() <= shape.max() < 1e6:
        raise InputError(f'{source} has no valid image size ("w" and "h"). Export the scan again.')
    aspect = float(shape[0] / shape[1])

    def images(number: int) -> Images:
        color, confidence = colors.get(number), confidences.get(number)
        depth = Packed(depths[number], "<f4", aspect)
        levels = Packed(confidence, "u1", aspect) if confidence else None
        return Images(depth, file_at(color), levels, highest_confidence=ARKIT_CONFIDENCE)

    return _listing(record, source, colors, depths, images, options)


def read_export(folder: Path, options: ScanOptions) -> Listing:
    source = required(folder, "metadata.json")
    colors = numbered(contents(contents(folder).get("rgb")), COLOR)
    depths = numbered(contents(required(folder, "depth", 'Export the scan as "EXR + JPG sequence".')), EXR)
    return _listing(
        read_json(source), source, colors, depths, lambda n: image_files(depths[n], colors.get(n)), options
    )


def _listing(
    record: dict[str, Any],
    source: Path,
    colors: dict[int, Path],
    depths: dict[int, Path],
    images: Callable[[int], Images],
    options: ScanOptions,
) -> Listing:
    size, by_columns = numbers_in(record, "w", "h"), array_in(record, "K", 3, 3)
    usual = calibration_of(None if by_columns is None else by_columns.T, source, size) or stated(options)
    listing = Listing(convention=Reading(axes="opengl", is_depth_unit_stated=True))
    for number, path in sorted((colors | depths).items()):
        if number not in depths:
            listing.skip(path, "has no depth image")
            continue
        own = array_in(record.get("perFrameIntrinsicCoeffs"), number, 4)
        camera = calibration_of(None if own is None else pinhole(*own), source, size) or usual
        if camera is None:
            raise InputError(f'{source} has no valid intrinsics ("K"). Export the scan again.')
        row, time = array_in(record.get("poses"), number, 7), array_in(record.get("frameTimestamps"), number)
        pose = None if row is None else matrix_of(np.roll(row, 3))
        stamp = None if time is None else float(time)
        listing.entries.append(Entry(images(number), camera, camera, pose, source, number, stamp))
    return listing


@dataclass(frozen=True, slots=True)
class Packed:
    """Bare pixels, compressed with LZFSE."""

    path: Path
    dtype: str
    aspect: float

    def pixels(self) -> np.ndarray:
        import lzfse

        try:
            data = read_bytes(self.path)
            check_size((_unpacked_bytes(data) // np.dtype(self.dtype).itemsize, 1), self.path)
            values = np.frombuffer(lzfse.decompress(data), self.dtype)
            return values.reshape(round(math.sqrt(len(values) / self.aspect)), -1)
        except BrokenFrameError:
            raise
        except (lzfse.error, struct.error, ValueError) as error:
            raise BrokenFrameError(self.path, DAMAGED) from error

    def checked_size(self) -> Size:
        height, width = self.pixels().shape
        return width, height


def _unpacked_bytes(data: bytes) -> int:
    """From the headers of the blocks. The library would take any amount of memory to find out."""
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
