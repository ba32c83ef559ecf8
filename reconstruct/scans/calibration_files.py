"""Read a calibration file, as OpenCV, Kalibr, ROS, Open3D, RealSense, ORB-SLAM or a script wrote it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.pinhole import make_intrinsics
from reconstruct.runtime.text import read_text
from reconstruct.scans.calibration import (
    Calibration,
    Lens,
    is_pinhole,
    make_calibration,
    make_lens,
    measure_center_offset,
)
from reconstruct.scans.files import get_array, get_numbers, parse_json, read_numbers
from reconstruct.scans.images import ImageFile, list_arrays, read_archived_array
from reconstruct.scans.options import parse_length_unit

INTRINSICS_LAYOUT = "three lines, 'fx 0 cx', '0 fy cy' and '0 0 1', in pixels"
COLOR, DEPTH, SHARED = "color", "depth", ""
ROLES = {"color": COLOR, "colour": COLOR, "rgb": COLOR, "depth": DEPTH}
MAX_NESTING = 6
MAX_LISTED_CAMERAS = 8

# Keys are compared in lower case, without separators and without the words in ROLES.
MATRIX_KEYS = (
    "intrinsicmatrix",
    "cameramatrix",
    "k",
    "camk",
    "mtx",
    "intrinsics",
    "intrinsic",
    "intrinsicsmatrix",
    "cameraintrinsics",
    "matrix",
    "camera",
)
PINHOLE_KEYS = (
    ("fx", "fy", "cx", "cy"),
    ("fx", "fy", "ppx", "ppy"),
    ("fx", "fy", "mx", "my"),
    ("fx", "fy", "u0", "v0"),
)
SIZE_KEYS = (("width", "height"), ("imagewidth", "imageheight"), ("w", "h"))
SIZE_PAIR_KEYS = ("resolution", "imagesize", "size")
COEFFICIENTS_KEY = r"d|kc|(dist|distortion)(coef+s?|coefficients?|params|parameters)?|coef+s|coefficients"
COEFFICIENT_COUNTS = (4, 5, 8, 12, 14)
BROWN_CONRADY_KEYS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
FISHEYE_KEYS = ("k1", "k2", "k3", "k4")
MODEL_KEYS = ("distortionmodel", "model", "cameramodel", "type")
UNSUPPORTED_MODELS = r"omni\w*|ds|double.?sphere|e?ucm|fov|f.?theta|mei"
DEPTH_UNIT_KEY = (
    r"(png|integer|map)?(scale|scaling|units?|factor|shift|divisor|multiplier|to|(unit)?scalefactor)"
    r"(m|meters?|metres?)?"
)
# Sections with such names only group the keys of one camera.
SECTION_WORDS = (
    r"intrinsics?|distortion|cam|camera|calib|calibration|params?|parameters|resolution|size|image"
)
CALIBRATION_KEY = (
    r"dist(?!ance)|^[kps]\d$|coef|radial|tangential|skew|^xi$|"
    r"scale(?!factor)|unit|extrinsic|rotation|translation|^[rt]$|poses?$|trajectory|^lens"
)
DEPTH_STEP_KEY = r"resolution|precision|step|quanti|conver|factor|per(m|meter|metre)$"


@dataclass
class CalibrationFile:
    """The calibration in one file. Cameras and lenses are keyed by role: COLOR, DEPTH or SHARED."""

    path: Path
    cameras: dict[str, Calibration] = field(default_factory=dict)
    lenses: dict[str, Lens] = field(default_factory=dict)  # Distortion that comes without intrinsics.
    depth_unit: float | None = None
    unused_keys: list[str] = field(default_factory=list)  # Unknown keys that look like calibration.


class _CameraSection:
    """One camera's values by normalized key. The `take_` methods remove the values that they parse."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.spellings: dict[str, str] = {}

    def take_numbers(self, *keys: str) -> np.ndarray | None:
        numbers = get_numbers(self.values, *keys)
        for key in () if numbers is None else keys:
            del self.values[key]
        return numbers

    def take_matrix(self) -> np.ndarray | None:
        for key in MATRIX_KEYS:
            numbers = get_array(self.values, key, -1)
            matrix = None if numbers is None else _make_matrix(numbers)
            for candidate in () if matrix is None else (matrix, matrix.T):  # Open3D stores it by columns.
                if is_pinhole(candidate):
                    del self.values[key]
                    return candidate
        parameters = (self.take_numbers(*keys) for keys in PINHOLE_KEYS)
        return next((make_intrinsics(*numbers) for numbers in parameters if numbers is not None), None)

    def take_size(self, matrix: np.ndarray) -> tuple[int, int] | None:
        for keys in SIZE_KEYS:
            if (size := self.take_numbers(*keys)) is not None:
                return round(size[0]), round(size[1])
        for key in SIZE_PAIR_KEYS:
            if (size := get_array(self.values, key, 2)) is not None and size.min() >= 1:
                pair = round(size[0]), round(size[1])  # NumPy's shapes have the height first.
                return min(pair, pair[::-1], key=lambda order: measure_center_offset(matrix, order))
        return None

    def take_lens(self, path: Path) -> Lens:
        models = [str(self.values.pop(key)).lower() for key in MODEL_KEYS if key in self.values]
        for model in models:
            if re.fullmatch(UNSUPPORTED_MODELS, model):
                raise InputError(
                    f"{path} has the camera model {model!r}, which cannot be read. Calibrate a pinhole "
                    "camera with radial-tangential or equidistant distortion."
                )
        model = " ".join(models)
        for key in [key for key in self.values if re.fullmatch(COEFFICIENTS_KEY, key)]:
            coefficients = get_array(self.values, key, -1)
            if coefficients is not None and len(coefficients) in COEFFICIENT_COUNTS:
                del self.values[key]
                return make_lens(model, coefficients)
        keys = FISHEYE_KEYS if make_lens(model, None).fisheye else BROWN_CONRADY_KEYS
        named = [self.take_numbers(key) for key in keys]
        if all(number is None for number in named):
            return make_lens(model, None)
        return make_lens(model, [0.0 if number is None else number[0] for number in named])

    def list_unused_keys(self) -> list[str]:
        """Return the unparsed keys that look like calibration and whose values are not zero or identity."""
        return [
            self.spellings[key]
            for key in self.values
            if re.search(CALIBRATION_KEY, key) and not _is_neutral(get_array(self.values, key, -1))
        ]


def read_calibration_file(path: Path) -> CalibrationFile:
    """Read whatever calibration a file holds, which may be none.

    Raises:
        InputError: If the file is damaged, has an unsupported model, or holds several unnamed cameras.
    """
    file = CalibrationFile(path)
    sections = defaultdict[tuple[str, ...], _CameraSection](_CameraSection)
    role_of_file = _find_role(_split_words(path.stem))
    for keys, value in _flatten(_load_record(path), ()):
        words = [_split_words(key) for key in keys]
        role = _find_role([word for part in words for word in part]) or role_of_file
        names = ["".join(word for word in part if word not in ROLES) for part in words]
        name = next((name for name in reversed(names) if name), "camera")
        if role == DEPTH and re.fullmatch(DEPTH_UNIT_KEY, name) and (unit := _parse_depth_unit(value)):
            file.depth_unit = unit
            continue
        if role == DEPTH and re.search(DEPTH_STEP_KEY, name) and _parse_depth_unit(value):
            file.unused_keys.append(".".join(keys))
            continue
        parents = [word for part in words[:-1] for word in part if word not in ROLES]
        section = sections[role, *(word for word in parents if not re.fullmatch(SECTION_WORDS, word))]
        section.values[name], section.spellings[name] = value, ".".join(keys)

    # If two cameras have the same role, the less deeply nested one is used.
    nesting: dict[str, int] = {}
    for (role, *parents), section in sorted(sections.items(), key=lambda item: len(item[0])):
        role = role or _find_role(_split_words(str(section.values.get("rostopic", ""))))
        lens, matrix = section.take_lens(path), section.take_matrix()
        camera = None if matrix is None else make_calibration(matrix, path, section.take_size(matrix), lens)
        if camera is None:
            if lens.is_distorted and not parents:
                file.lenses[role] = lens
        elif role not in file.cameras:
            file.cameras[role], nesting[role] = camera, len(parents)
        elif not np.allclose(camera.matrix, file.cameras[role].matrix):
            if len(parents) == nesting[role]:
                raise InputError(
                    f"{path} holds several cameras. Keep only the scan's, or name them color and depth."
                )
            file.unused_keys.append(".".join(parents))
        file.unused_keys += section.list_unused_keys()
    return file


def calibration_from_numbers(numbers: np.ndarray, source: Path, advice: str) -> Calibration:
    """Make a calibration from `fx fy cx cy`, or from a 3x3 or 4x4 matrix."""
    if (matrix := _make_matrix(numbers)) is None:
        raise InputError(f"{source} holds {len(numbers)} numbers, not 3x3 intrinsics. {advice}")
    if not is_pinhole(matrix):
        values = " ".join(f"{number:g}" for number in numbers)
        raise InputError(f"{source} holds '{values}', which are not a camera's intrinsics. {advice}")
    return Calibration(matrix, source)


def _make_matrix(numbers: np.ndarray) -> np.ndarray | None:
    if len(numbers) == 4:
        return make_intrinsics(*numbers)
    return numbers.reshape(round(len(numbers) ** 0.5), -1)[:3, :3] if len(numbers) in (9, 16) else None


def _load_record(path: Path) -> Any:
    """Return the file's content as nested dictionaries."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return _load_yaml(path)
    if suffix == ".xml":
        return _load_xml(path)
    if suffix == ".npz":
        return {name: read_archived_array(path, name).tolist() for name in list_arrays(path)}
    if suffix == ".json":
        record = parse_json(path)
        if not isinstance(record, list):
            return record
    try:
        if suffix == ".json":
            numbers = np.array(record, float).ravel()
        else:
            numbers = (
                ImageFile(path).pixels().astype(float).ravel() if suffix == ".npy" else read_numbers(path)
            )
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        if suffix == ".json":
            return {"cameras": record}
        if suffix != ".npy" and (settings := re.findall(r"([A-Za-z][\w.]*)[ \t]*[:=](.+)", read_text(path))):
            return {key: _split_values(text) for key, text in settings}
        raise InputError(f"{path} does not hold intrinsics ({error}). Write {INTRINSICS_LAYOUT}.") from error
    name = path.stem.lower()
    if ("dist" in name or name == "d") and len(numbers) in COEFFICIENT_COUNTS:
        return {"distortion": numbers}
    if re.search("scale|unit", name) and len(numbers) == 1:
        return {"depth_scale": numbers[0]}
    return {"camera_matrix": calibration_from_numbers(numbers, path, f"Write {INTRINSICS_LAYOUT}.").matrix}


def _load_yaml(path: Path) -> dict[str, Any]:
    """Load YAML with every value as a string, ignoring tags such as OpenCV's `!!opencv-matrix`."""
    from ruamel.yaml import YAML

    text = re.sub(r"\A%YAML.*", "", read_text(path))  # OpenCV's version line is not valid YAML.
    try:
        return dict(next(YAML(typ="base").load_all(text)))  # A message that ROS printed ends with `---`.
    except Exception as error:  # The parser and the constructors raise many types of error.
        raise InputError(f"{path} is cut short or is not YAML. Copy it again.") from error


def _load_xml(path: Path) -> Any:
    def convert(element: ElementTree.Element) -> Any:
        return {child.tag: convert(child) for child in element} or _split_values(element.text or "")

    try:
        return convert(ElementTree.fromstring(read_text(path)))
    except (ElementTree.ParseError, RecursionError) as error:
        raise InputError(f"{path} is cut short or is not XML. Copy it again.") from error


def _split_values(text: str) -> str | list[str]:
    values = re.sub(r"[][(),;]", " ", text.partition("#")[0]).split()
    return values[0] if len(values) == 1 else values


def _flatten(record: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield (key path, value) for each leaf of nested dicts. A key such as `Camera.fx` counts as two."""
    if isinstance(record, list) and len(record) <= MAX_LISTED_CAMERAS and dict in map(type, record):
        record = dict(enumerate(record))
    if not isinstance(record, dict):
        yield keys, record
    elif isinstance(record.get("data"), list):  # A matrix, as OpenCV and ROS write one.
        yield keys, record["data"]
    elif len(keys) < MAX_NESTING:
        for key, value in record.items():
            yield from _flatten(value, (*keys, *str(key).split(".")))


def _split_words(key: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())


def _find_role(words: list[str]) -> str:
    """Return COLOR or DEPTH if the words name one camera, or SHARED if they name both or neither."""
    roles = {ROLES[stem] for word in words if (stem := word.rstrip("0123456789")) in ROLES}
    return roles.pop() if len(roles) == 1 else SHARED


def _parse_depth_unit(value: Any) -> float | None:
    """Return a depth unit in meters, from steps per meter (Open3D), meters (RealSense) or mm (BOP)."""
    if (scale := get_array([value], 0)) is None:
        with suppress(InputError):
            symbol = re.sub(r"^(?:(m)illi|(c)enti)?met(?:er|re)s?$", r"\1\2m", str(value).lower())
            return parse_length_unit(symbol)
        return None
    if not 1e-6 < scale < 1e6 or scale == 1:  # 1 is millimeters to BOP, and meters to Open3D.
        return None
    return float(f"{scale / 1000 if 0.02 < scale < 1 else min(scale, 1 / scale):.6g}")


def _is_neutral(numbers: np.ndarray | None) -> bool:
    """Tell whether numbers are all zero, a factor of one, or an identity matrix."""
    if numbers is None:
        return False
    side = round(len(numbers) ** 0.5)
    return not numbers.any() or np.array_equal(numbers, np.eye(side).ravel())
