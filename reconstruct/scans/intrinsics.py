"""Pinhole intrinsics: read them from a file, check them, and carry them to an image of another size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from reconstruct.errors import InputError
from reconstruct.pinholes import pinhole
from reconstruct.scans.files import (
    array_in,
    contents,
    number_in,
    numbers_in,
    read_json,
    read_numbers,
    read_text,
)
from reconstruct.scans.images import Size
from reconstruct.scans.lenses import Lens, Optics
from reconstruct.scans.options import Intrinsics, ScanOptions

LAYOUT = "three lines, 'fx 0 cx', '0 fy cy' and '0 0 1', in pixels"
FLAG = Path("--intrinsics")
FILE_NAMES = (
    r".*intrinsic.*\.(txt|json|ya?ml)|calibration\.txt|(cam_)?k\.txt|.*camera_(info\.ya?ml|matrix\.csv)"
)

# Wider than any depth camera's, so that only a wrong unit or a wrong file falls outside.
FIELD_OF_VIEW_DEGREES = (5.0, 150.0)
# How far the principal point may lie from the middle, as a share of the image's side.
FARTHEST_OFF_CENTRE = 0.45
# Images that share a calibration must show the same view. This allows for sizes rounded to whole pixels.
ASPECT_TOLERANCE = 0.02
LARGEST_COEFFICIENT = 1e3


def is_pinhole(matrix: np.ndarray) -> bool:
    (fx, _, cx), (_, fy, cy), _ = matrix
    if not (np.abs(matrix) < 1e9).all() or min(fx, fy) <= 1e-9:
        return False
    return bool(np.abs(matrix - pinhole(fx, fy, cx, cy)).max() < 1e-3 and 0.5 < fx / fy < 2)


@dataclass(frozen=True, eq=False, slots=True)
class Calibration:
    """Intrinsics as a file gave them. `size` is that of the image they describe, where the format says."""

    matrix: np.ndarray
    source: Path
    size: Size | None = None
    lens: Lens = Lens()  # noqa: RUF009  # It is frozen.
    depth_unit: float | None = None  # Where the file gives that too.

    def for_image(self, size: Size, sizes: Sequence[Size]) -> Optics:
        """The camera at `size`, one of the `sizes` of the images that share this calibration."""
        own = self.size or min(sizes, key=lambda candidate: off_centre(self.matrix, candidate))
        (fx, _, cx), (_, fy, cy), _ = self.matrix.tolist()
        degrees = np.degrees(2 * np.arctan(own[0] / (2 * fx)))
        narrowest, widest = FIELD_OF_VIEW_DEGREES
        if off_centre(self.matrix, own) > FARTHEST_OFF_CENTRE or not narrowest < degrees < widest:
            raise InputError(
                f"The intrinsics in {self.source} (fx {fx:g}, fy {fy:g}, cx {cx:g}, cy {cy:g}) do not fit "
                f"images of {own[0]}x{own[1]}. Give them in pixels, for that size, with --intrinsics."
            )
        across, down = size[0] / own[0], size[1] / own[1]
        if abs(across / down - 1) > ASPECT_TOLERANCE:
            raise InputError(
                f"The intrinsics in {self.source} are for {own[0]}x{own[1]}, and images of "
                f"{size[0]}x{size[1]} have another shape. Export depth aligned to colour, with no crop."
            )
        # It is the image's corner, half a pixel outside the first centre, that stays put in a resize.
        numbers = (fx * across, fy * down, (cx + 0.5) * across - 0.5, (cy + 0.5) * down - 0.5)
        return Optics(numbers, size, self.lens)


def off_centre(matrix: np.ndarray, size: Size) -> float:
    """How far the principal point is from the middle of an image, as a share of its side."""
    return float(np.abs((matrix[:2, 2] + 0.5) / size - 0.5).max())


def calibration_of(
    matrix: np.ndarray | None, source: Path, size: Any = None, lens: Lens | None = None
) -> Calibration | None:
    """None unless `matrix` is a camera's. A `size` that is no image's is left out."""
    lens = lens or Lens()
    if (
        matrix is None
        or not is_pinhole(matrix)
        or not (np.abs(lens.coefficients) < LARGEST_COEFFICIENT).all()
    ):
        return None
    sized = size is not None and 1 <= min(size) <= max(size) < 1e6
    return Calibration(matrix, source, (round(size[0]), round(size[1])) if sized else None, lens)


def pinhole_in(record: Any, *keys: str) -> np.ndarray | None:
    """From the keys of fx, fy, cx and cy in parsed JSON."""
    numbers = numbers_in(record, *keys)
    return None if numbers is None else pinhole(*numbers)


def lens_of(model: str, coefficients: Sequence[float] | np.ndarray | None) -> Lens:
    """From the name that ROS, RealSense or nerfstudio gives to a model of distortion."""
    fisheye = re.search("equidistant|fisheye|kannala", model.lower()) is not None
    return Lens(tuple(map(float, () if coefficients is None else coefficients)), fisheye)


def given_calibration(given: Intrinsics) -> Calibration:
    """From a file, a matrix, or fx, fy, cx and cy, which may be in a string."""
    if isinstance(given, str | PathLike):
        numbers = np.array([number_in(field) for field in str(given).replace(",", " ").split()])
        if len(numbers) < 2 or np.isnan(numbers).all() or Path(given).expanduser().exists():
            return _read(Path(given).expanduser())
        return _from_numbers(numbers, FLAG)
    return _from_numbers(np.ravel(np.asarray(given, float)), FLAG)


def stated(options: ScanOptions) -> Calibration | None:
    return None if options.intrinsics is None else given_calibration(options.intrinsics)


def overridden(color: Calibration, depth: Calibration, given: Calibration) -> tuple[Calibration, Calibration]:
    """The user's intrinsics are the colour camera's. Depth keeps any view of its own, and each its lens."""
    own = given if given.lens.bends else replace(given, lens=color.lens)
    views = [calibration.matrix[0, 0] / (calibration.matrix[0, 2] + 0.5) for calibration in (color, depth)]
    if color is depth or abs(views[0] - views[1]) < 0.005 * views[0]:
        return own, own if color.lens == depth.lens else replace(given, lens=depth.lens)
    return own, depth


def find_calibrations(options: ScanOptions, *folders: Path | None) -> tuple[Calibration, Calibration] | None:
    """Those of colour and depth in the first folder that has any, or else the user's. They may be one."""
    given = stated(options)
    try:
        return _in_folders(folders) or (None if given is None else (given, given))
    except InputError:
        if given is None:
            raise
        return given, given


def _in_folders(folders: Sequence[Path | None]) -> tuple[Calibration, Calibration] | None:
    for folder in folders:
        found = {n: _read(path) for n, path in contents(folder).items() if re.fullmatch(FILE_NAMES, n)}
        color = [found[name] for name in found if re.search("colou?r|rgb", name)]
        depth = [found[name] for name in found if "depth" in name]
        shared = [calibration for calibration in found.values() if calibration not in color + depth]
        if found:
            return _agreed(color or shared or depth), _agreed(depth or shared or color)
    return None


def no_intrinsics(folder: Path, name: str = "intrinsics.txt") -> InputError:
    return InputError(
        f"{folder} has no intrinsics. Add {name} with {LAYOUT}, or give --intrinsics FX,FY,CX,CY."
    )


def _agreed(calibrations: list[Calibration]) -> Calibration:
    first, *others = calibrations
    for other in others:
        if not np.allclose(first.matrix, other.matrix):
            raise InputError(f"{first.source} and {other.source.name} give different intrinsics. Remove one.")
    return first


def _read(path: Path) -> Calibration:
    suffix = path.suffix.lower()
    if suffix in (".json", ".yaml", ".yml"):
        return _from_record(read_json(path) if suffix == ".json" else _read_yaml(path), path)
    try:
        return _from_numbers(read_numbers(path), path)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{path} does not hold intrinsics ({error}). Write {LAYOUT}.") from error


def _from_numbers(numbers: np.ndarray, source: Path) -> Calibration:
    advice = "Give FX,FY,CX,CY in pixels." if source == FLAG else f"Write {LAYOUT}."
    if len(numbers) not in (4, 9, 16):
        raise InputError(f"{source} holds {len(numbers)} numbers, not 3x3 intrinsics. {advice}")
    side = int(len(numbers) ** 0.5)
    matrix = pinhole(*numbers) if len(numbers) == 4 else numbers.reshape(side, side)[:3, :3]
    if not is_pinhole(matrix):
        values = " ".join(f"{number:g}" for number in numbers)
        raise InputError(f"{source} holds '{values}', which are not a camera's intrinsics. {advice}")
    return Calibration(matrix, source)


def _read_yaml(path: Path) -> dict[str, Any]:
    from ruamel.yaml import YAML

    text = read_text(path)
    try:
        return dict(next(YAML(typ="safe").load_all(text)))  # A message that ROS printed ends with `---`.
    except Exception as error:  # The parser's own errors, and those of what it builds.
        raise InputError(f"{path} is cut short or is not YAML. Copy it again.") from error


def _from_record(record: dict[str, Any], path: Path) -> Calibration:
    """As Open3D, ROS or RealSense's library writes one."""
    fields = {str(k).lower(): v.get("data") if isinstance(v, dict) else v for k, v in record.items()}
    by_columns = array_in(fields, "intrinsic_matrix", 3, 3)
    matrices = [
        None if by_columns is None else by_columns.T,
        *(array_in(fields, key, 3, 3) for key in ("intrinsic_matrix", "camera_matrix", "k", "cam_k")),
        *(pinhole_in(fields, "fx", "fy", *centre) for centre in (("cx", "cy"), ("ppx", "ppy"))),
    ]
    sizes = (numbers_in(fields, f"{start}width", f"{start}height") for start in ("", "image_"))
    size = next((size for size in sizes if size is not None), None)
    bending = (array_in(fields, key, -1) for key in ("distortion_coefficients", "d", "coeffs"))
    model = str(fields.get("distortion_model") or fields.get("model"))
    lens = lens_of(model, next((found for found in bending if found is not None), None))
    for matrix in matrices:
        if calibration := calibration_of(matrix, path, size, lens):
            return replace(calibration, depth_unit=_depth_unit(array_in(fields, "depth_scale")))
    raise InputError(f'{path} holds no valid intrinsics. Give "fx", "fy", "cx" and "cy" in it, in pixels.')


def _depth_unit(scale: np.ndarray | None) -> float | None:
    """Open3D gives the steps in a metre, and RealSense's library the metres in a step."""
    if scale is None or not 1e-6 < scale < 1e6 or scale == 1:
        return None
    return float(f"{min(scale, 1 / scale):.6g}")
