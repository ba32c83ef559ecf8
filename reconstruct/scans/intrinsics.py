"""Pinhole intrinsics: read them from text, check them, and carry them to an image of another size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reconstruct.errors import InputError
from reconstruct.scans.files import contents, read_numbers
from reconstruct.scans.images import Size

LAYOUT = "three lines, 'fx 0 cx', '0 fy cy' and '0 0 1', in pixels"

# Wider than any depth camera's, so that only a wrong unit or a wrong file falls outside.
FIELD_OF_VIEW_DEGREES = (5.0, 150.0)
# How far the principal point may lie from the middle, as a share of the image's side.
FARTHEST_OFF_CENTRE = 0.45
# Images that share a calibration must show the same view. This allows for sizes rounded to whole pixels.
ASPECT_TOLERANCE = 0.02


def pinhole(fx: float, fy: float, cx: float, cy: float) -> np.ndarray:
    return np.array([[fx, 0.0, cx], [0.0, fy, cy], [0.0, 0.0, 1.0]])


def is_pinhole(matrix: np.ndarray) -> bool:
    (fx, _, cx), (_, fy, cy), _ = matrix
    if not np.isfinite(matrix).all() or min(fx, fy) <= 0:
        return False
    return bool(np.allclose(matrix, pinhole(fx, fy, cx, cy), atol=1e-3) and 0.5 < fx / fy < 2)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Intrinsics as a file gave them. `size` is that of the image they describe, where the format says."""

    matrix: np.ndarray
    source: Path
    size: Size | None = None

    def for_image(self, size: Size, sizes: Sequence[Size]) -> np.ndarray:
        """The intrinsics at `size`, one of the `sizes` of the images that share this calibration."""
        own = self.size or min(sizes, key=lambda candidate: off_centre(self.matrix, candidate))
        (fx, _, cx), (_, fy, cy), _ = self.matrix
        degrees = np.degrees(2 * np.arctan(own[0] / (2 * fx)))
        narrowest, widest = FIELD_OF_VIEW_DEGREES
        if off_centre(self.matrix, own) > FARTHEST_OFF_CENTRE or not narrowest < degrees < widest:
            raise InputError(
                f"The intrinsics in {self.source} (fx {fx:g}, fy {fy:g}, cx {cx:g}, cy {cy:g}) do not fit "
                f"images of {own[0]}x{own[1]}. Give them in pixels, for images of that size."
            )
        across, down = np.divide(size, own)
        if abs(across / down - 1) > ASPECT_TOLERANCE:
            raise InputError(
                f"The intrinsics in {self.source} are for {own[0]}x{own[1]}, and images of "
                f"{size[0]}x{size[1]} have another shape. Export depth aligned to colour, with no crop."
            )
        # It is the image's corner, half a pixel outside the first centre, that stays put in a resize.
        return pinhole(fx * across, fy * down, (cx + 0.5) * across - 0.5, (cy + 0.5) * down - 0.5)


def off_centre(matrix: np.ndarray, size: Size) -> float:
    """How far the principal point is from the middle of an image, as a share of its side."""
    return float(np.abs((matrix[:2, 2] + 0.5) / size - 0.5).max())


def find_calibrations(folder: Path) -> tuple[Calibration, Calibration] | None:
    """The colour and depth calibrations in a folder's text files. One file may serve for both."""
    files = {
        name: path
        for name, path in contents(folder).items()
        if ("intrinsic" in name and name.endswith(".txt")) or name == "calibration.txt"
    }
    if not files:
        return None
    found = {name: _read(path) for name, path in files.items()}
    color = [found[name] for name in found if "color" in name or "rgb" in name]
    depth = [found[name] for name in found if "depth" in name]
    shared = [calibration for calibration in found.values() if calibration not in color + depth]
    return _agreed(color or shared or depth), _agreed(depth or shared or color)


def _agreed(calibrations: list[Calibration]) -> Calibration:
    first, *others = calibrations
    for other in others:
        if not np.allclose(first.matrix, other.matrix):
            raise InputError(f"{first.source} and {other.source.name} give different intrinsics. Remove one.")
    return first


def _read(path: Path) -> Calibration:
    try:
        numbers = read_numbers(path)
    except ValueError as error:
        raise InputError(f"{path} does not hold intrinsics ({error}). Write {LAYOUT}.") from error
    if len(numbers) not in (4, 9, 16):
        raise InputError(f"{path} holds {len(numbers)} numbers, not 3x3 intrinsics. Write {LAYOUT}.")
    side = int(len(numbers) ** 0.5)
    matrix = pinhole(*numbers) if len(numbers) == 4 else numbers.reshape(side, side)[:3, :3]
    if not is_pinhole(matrix):
        values = " ".join(f"{number:g}" for number in numbers)
        raise InputError(f"{path} holds '{values}', which are not a camera's intrinsics. Write {LAYOUT}.")
    return Calibration(matrix, path)
