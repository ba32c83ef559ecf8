"""Decode a frame's color, depth and confidence images, and check them cheaply beforehand."""

import math
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

import numpy as np
from PIL import Image

from reconstruct.core.errors import InputError
from reconstruct.scans.limits import MAX_IMAGE_PIXELS, POSSIBLE_MEDIAN_DEPTH_M

Size = tuple[int, int]  # width, height

# Patterns of file suffixes.
COLOR_TYPES = r"\.(?:png|jpe?g|tiff?|bmp|ppm|webp)"
DEPTH_TYPES = r"\.(?:png|tiff?|pgm|exr|np[yz])"
DEPTH_ARRAY = r"depths?(_?(image|img|map|frame|raw|m|mm))?"  # The depth's key in an `.npz` file.

# Kinect recordings mark a pixel without depth by the largest 16-bit value.
SATURATED_DEPTH = 65535
MAX_STORED_DEPTH = 1e9  # Some sensors mark a pixel without depth by the largest float.
MAX_ARKIT_CONFIDENCE = 2.0

DAMAGED = "is cut short, damaged or not an image"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Our own limit is lower.


class BrokenFrameError(InputError):
    """One frame cannot be used, though the rest of its scan may be."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.path = path
        self.problem = problem


class ImageSource(Protocol):
    """A stored image. Its methods are thread-safe, and raise `BrokenFrameError` if it cannot be read."""

    @property
    def path(self) -> Path: ...

    def pixels(self) -> np.ndarray:
        """Return the stored values with shape (H, W) or (H, W, channels), in RGB order."""

    def read_size(self) -> Size:
        """Return a color image's (width, height), after a quick check that it can be decoded."""


@dataclass(frozen=True)
class FrameImages:
    """The sources of one frame's images, and the scales of their values."""

    depth: ImageSource
    color: ImageSource | None = None
    confidence: ImageSource | None = None
    depth_unit: float | None = None  # In meters. By default, integers are millimeters and floats are meters.
    highest_confidence: float = 1.0


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: Path

    def pixels(self) -> np.ndarray:
        suffix = self.path.suffix.lower()
        if suffix == ".npz":
            return read_archived_array(self.path, _choose_depth_array(self.path))
        if suffix not in (".exr", ".npy"):
            return decode_image(self.path, self.path)
        with _translate_decode_errors(self.path):
            return _read_exr(self.path) if suffix == ".exr" else _read_array(self.path)

    def read_size(self) -> Size:
        """Return the image's (width, height), after a quick check for damage that avoids a full decode."""
        with _translate_decode_errors(self.path), Image.open(self.path) as image:
            size = check_size(image.size, self.path)
            if image.format == "PNG":
                image.verify()
            else:
                image.draft("L", (1, 1))
                image.load()
        return size


def make_image_file(path: Path | None) -> ImageFile | None:
    return None if path is None else ImageFile(path)


def make_frame_images(depth: Path, color: Path | None = None, unit: float | None = None) -> FrameImages:
    return FrameImages(ImageFile(depth), make_image_file(color), depth_unit=unit)


def list_arrays(path: Path) -> list[str]:
    """Return the names of the arrays in an `.npz` file."""
    with _translate_decode_errors(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_archived_array(path: Path, name: str) -> np.ndarray:
    """Read one array of an `.npz` file. Its size is checked before it is unpacked."""
    with _translate_decode_errors(path), zipfile.ZipFile(path) as archive:
        check_size((math.ceil(archive.getinfo(f"{name}.npy").file_size / 8), 1), path)
        with archive.open(f"{name}.npy") as member:
            return _drop_single_channel(np.lib.format.read_array(member, allow_pickle=False))


def make_phone_images(
    depth: Path, color: Path | None, confidence: Path | None, highest: float = MAX_ARKIT_CONFIDENCE
) -> FrameImages:
    return FrameImages(ImageFile(depth), make_image_file(color), make_image_file(confidence), None, highest)


def check_size(size: Size, path: Path) -> Size:
    if size[0] * size[1] > MAX_IMAGE_PIXELS:
        raise _make_size_error(path)
    return size


def decode_image(file: Path | IO[bytes], path: Path) -> np.ndarray:
    """Decode an image to an array. EXIF rotation is ignored, since intrinsics describe the stored pixels."""
    with _translate_decode_errors(path), Image.open(file) as image:
        check_size(image.size, path)
        keeps_mode = image.mode[0] in "IF" or image.mode in ("L", "RGB")
        return np.asarray(image if keeps_mode else image.convert("RGB"))


def read_color(source: ImageSource) -> np.ndarray:
    stored = source.pixels()
    if stored.dtype.kind == "f":
        stored = (255 * np.nan_to_num(stored).clip(0, 1)).round()
    elif stored.itemsize > 1:
        # Cameras with 10 or 12 bits store them unscaled.
        stored = stored >> next((bits - 8 for bits in (8, 10, 12) if stored.max() < 1 << bits), 8)
    channels = np.atleast_3d(stored.astype(np.uint8, copy=False))
    return np.array(channels[..., :3] if channels.shape[2] >= 3 else channels[..., [0, 0, 0]], order="C")


def read_depth(images: FrameImages) -> tuple[np.ndarray, float]:
    """Return the stored depth values as float32, with 0 for unknown, and their unit in meters."""
    stored = images.depth.pixels()
    if stored.ndim != 2 or stored.itemsize < 2 or stored.dtype.kind not in "uif":
        kind = "in color" if stored.ndim == 3 else stored.dtype
        raise BrokenFrameError(images.depth.path, f"is not a 16-bit or float depth image (it is {kind})")
    with np.errstate(all="ignore"):
        values = stored.astype(np.float32)
        known = (values > 1 / MAX_STORED_DEPTH) & (values != SATURATED_DEPTH) & (values < MAX_STORED_DEPTH)
    depth, unit = np.where(known, values, 0), images.depth_unit
    if stored.dtype.kind != "f":
        return depth, unit or 0.001
    # A script may save the sensor's unit beside floats that it has already converted to meters.
    is_converted = unit is None or unit * depth.sum() < POSSIBLE_MEDIAN_DEPTH_M[0] * known.sum()
    return depth, unit if unit and not is_converted else 1.0


def read_confidence(images: FrameImages) -> np.ndarray | None:
    if images.confidence is None:
        return None
    levels = np.atleast_3d(images.confidence.pixels())[..., 0].astype(np.float32)
    return np.nan_to_num(levels / np.float32(images.highest_confidence)).clip(0, 1)


@contextmanager
def _translate_decode_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenFrameError:
        raise
    except Image.DecompressionBombError as error:
        raise _make_size_error(path) from error
    except FileNotFoundError as error:
        raise BrokenFrameError(path, "is listed but missing") from error
    except Exception as error:  # Decoders raise many types of error on damaged files.
        raise BrokenFrameError(path, DAMAGED) from error


def _make_size_error(path: Path) -> BrokenFrameError:
    millions = MAX_IMAGE_PIXELS // 1_000_000
    return BrokenFrameError(path, f"has over {millions} million pixels, which is the limit")


def _read_array(path: Path) -> np.ndarray:
    stored = np.load(path, mmap_mode="r")
    check_size((stored.size, 1), path)
    return np.array(_drop_single_channel(stored))


def _drop_single_channel(stored: np.ndarray) -> np.ndarray:
    if stored.ndim == 3 and 1 in (stored.shape[0], stored.shape[2]):
        return stored[..., 0] if stored.shape[2] == 1 else stored[0]
    return stored


def _choose_depth_array(path: Path) -> str:
    names = list_arrays(path)
    depths = [name for name in names if re.fullmatch(DEPTH_ARRAY, name.lower())] or names
    if len(depths) != 1:
        listed = ", ".join(names[:6]) or "none"
        raise BrokenFrameError(path, f'has no one array called "depth" (its arrays are: {listed})')
    return depths[0]


def _read_exr(path: Path) -> np.ndarray:
    """Read an EXR file's Z channel, or else its red channel, where Record3D stores depth."""
    import OpenEXR

    with path.open("rb") as file, OpenEXR.File(file, header_only=True) as image:
        for part in image.parts:
            low, high = (corner.tolist() for corner in part.header["dataWindow"])
            check_size(((high[0] - low[0] + 1) * len(image.parts), high[1] - low[1] + 1), path)
    with path.open("rb") as file, OpenEXR.File(file, separate_channels=True) as image:
        channels = image.channels()
        name = next(name for name in ("Z", "R", "Y", *channels) if name in channels)
        return np.array(channels[name].pixels)
