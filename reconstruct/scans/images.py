"""Decode a frame's images, and tell beforehand whether that will work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from reconstruct.errors import InputError

Size = tuple[int, int]  # width, height

# Kinect recordings mark a pixel without depth by the largest 16-bit value.
SATURATED = 65535


@dataclass(frozen=True)
class ImageFiles:
    depth: Path
    color: Path | None = None
    confidence: Path | None = None
    depth_units_per_metre: float = 1000.0
    highest_confidence: float = 1.0


class BrokenFrameError(InputError):
    """One frame cannot be used, though the rest of its scan may be."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.path = path
        self.problem = problem


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, IndexError, EOFError, Image.DecompressionBombError) as error:
        raise BrokenFrameError(path, "is cut short, damaged or not an image") from error


def read_color(path: Path) -> np.ndarray:
    """The pixels as stored: an EXIF rotation is not applied, because the intrinsics do not follow it."""
    with _opened(path) as image:
        if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white.
            return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
        return np.array(image.convert("RGB"))


def read_depth(files: ImageFiles) -> np.ndarray:
    with _opened(files.depth) as image:
        mode, stored = image.mode, np.asarray(image)
    if not mode.startswith("I"):
        raise BrokenFrameError(files.depth, f"is not a 16-bit depth image (its pixels are {mode})")
    known = (stored > 0) & (stored != SATURATED)
    return (stored * known).astype(np.float32) / np.float32(files.depth_units_per_metre)


def read_confidence(files: ImageFiles) -> np.ndarray | None:
    if files.confidence is None:
        return None
    with _opened(files.confidence) as image:
        levels = np.asarray(image.convert("L"), dtype=np.float32)
    return np.minimum(levels / np.float32(files.highest_confidence), 1)


def checked_sizes(files: ImageFiles) -> tuple[Size, Size | None]:
    """The sizes of a frame's depth and colour. Raises `BrokenFrameError` unless all its images are sound."""
    depth = read_depth(files)
    if not depth.any():
        raise BrokenFrameError(files.depth, "holds no depth (every pixel is unknown)")
    confidence = read_confidence(files)
    if confidence is not None and confidence.shape != depth.shape:
        raise BrokenFrameError(files.depth, "is not the size of its confidence image")
    return (depth.shape[1], depth.shape[0]), _checked_color_size(files.color) if files.color else None


def _checked_color_size(path: Path) -> Size:
    """Reads every byte without a full decode: a PNG has checksums, and a JPEG decodes at an eighth."""
    with _opened(path) as image:
        size = image.size
        if image.format == "PNG":
            image.verify()
        else:
            image.draft("L", (1, 1))
            image.load()
    return size
