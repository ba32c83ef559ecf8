"""Read and write PLY files: any table of vertices, and splats in the layout of 3D Gaussian splatting."""

import math
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import IO

import numpy as np
import torch

from cuda_kernels.gaussians import SH_REST_COUNTS, Gaussians
from reconstruct.core.errors import InputError

MAX_HEADER_LINES = 1000
# Some trainers and viewers mark splats with this line if they are meant for Mip-Splatting's pixel filter.
MIP_COMMENT = "comment SplatRenderMode: mip"
BYTE_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}
# NumPy understands PLY's other type names, such as float32, as they are.
NUMPY_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
NUMPY_TYPES |= {"float": "f4", "double": "f8"}


def _list_property_names(rest_count: int, has_marks: bool) -> list[str]:
    counts = {"f_dc": 3, "f_rest": 3 * rest_count}
    color = [f"{name}_{index}" for name, count in counts.items() for index in range(count)]
    shape = [f"scale_{index}" for index in range(3)] + [f"rot_{index}" for index in range(4)]
    standard = ["x", "y", "z", "nx", "ny", "nz", *color, "opacity", *shape]
    return [*standard, "inferred"] if has_marks else standard


def write_ply(path: Path, gaussians: Gaussians) -> None:
    splats = gaussians.map(torch.Tensor.detach).to("cpu")
    columns = [
        splats.means,
        torch.zeros_like(splats.means),
        splats.sh_dc,
        splats.sh_rest.transpose(1, 2).flatten(1),  # The file lists all of red, then green, then blue.
        splats.opacity_logits[:, None],
        splats.log_scales,
        torch.nn.functional.normalize(splats.wxyz, dim=1),
    ]
    has_marks = splats.inferred is not None
    if has_marks:
        columns.append(splats.is_inferred()[:, None].float())
    fields = [(name, "<f4") for name in _list_property_names(splats.sh_rest.shape[1], has_marks)]
    write_vertices(path, torch.cat(columns, dim=1).numpy().astype("<f4").ravel().view(fields), [MIP_COMMENT])


def write_vertices(path: Path, vertices: np.ndarray, comments: Sequence[str] = ()) -> None:
    """Write a structured array, whose fields are float32 or uint8, as a binary PLY file."""
    kinds = {"<f4": "float", "|u1": "uchar"}
    properties = [f"property {kinds[kind]} {name}" for name, kind, *_ in vertices.dtype.descr]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *comments,
        f"element vertex {len(vertices)}",
        *properties,
    ]
    path.write_bytes("\n".join([*header, "end_header", ""]).encode() + vertices.tobytes())


def read_ply(path: Path) -> Gaussians:
    """Read splats that `write_ply` wrote."""
    advice = "Copy or build the scene again."
    vertices = read_vertices(path, advice)
    names = vertices.dtype.names or ()
    rest_count = sum(name.startswith("f_rest_") for name in names) // 3
    has_marks = "inferred" in names
    fields = [(name, "<f4") for name in _list_property_names(rest_count, has_marks)]
    if rest_count not in SH_REST_COUNTS or vertices.dtype != np.dtype(fields):
        raise InputError(f"{path} does not have the properties of Gaussian splats. {advice}")
    table = torch.from_numpy(vertices.view("<f4").reshape(len(vertices), len(names)))
    if not table.isfinite().all():
        raise InputError(f"{path} holds values that are not finite. {advice}")
    widths = [3, 3, 3, 3 * rest_count, 1, 3, 4, int(has_marks)]
    means, _, dc, rest, opacity, scales, wxyz, marks = table.split(widths, dim=1)
    rest = rest.reshape(len(table), 3, rest_count).transpose(1, 2)
    inferred = marks[:, 0] > 0 if has_marks else None
    return Gaussians(means, scales, wxyz, opacity[:, 0], dc, rest, inferred).map(torch.Tensor.contiguous)


def read_vertices(path: Path, advice: str, max_count: float = math.inf) -> np.ndarray:
    """Read the vertices of an ASCII or binary PLY file as a structured array, with a field per property.

    A file with over `max_count` vertices is refused. `advice` ends the error message for a damaged file.
    """
    try:
        with path.open("rb") as file:
            encoding, count, dtype = _read_header(file)
            if count > max_count:
                problem = f"{path} has {count:,} splats, and the limit is {max_count:,}."
                raise InputError(f"{problem} Crop or prune it.")
            if encoding == "ascii" and count:
                vertices = np.loadtxt(file, dtype, max_rows=count, ndmin=1)
            else:
                vertices = np.fromfile(file, dtype, min(count, path.stat().st_size // dtype.itemsize))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a PLY file of splats.") from error
    except (ValueError, TypeError, LookupError, ZeroDivisionError) as error:
        raise InputError(f"{path} is damaged, or is not a PLY file of splats ({error}). {advice}") from error
    if len(vertices) < count:
        raise InputError(f"{path} is cut short: it has {len(vertices):,} of {count:,} splats. {advice}")
    return vertices


def declares_pixel_filter(path: Path) -> bool:
    """Return whether the header of a readable PLY file has `MIP_COMMENT`."""
    with path.open("rb") as file:
        header = takewhile(lambda line: line != b"end_header", map(bytes.strip, file))
        return MIP_COMMENT.encode() in header


def _read_header(file: IO[bytes]) -> tuple[str, int, np.dtype]:
    """Parse a PLY header, and return the encoding, the vertex count and the vertices' NumPy dtype."""
    if b"ply" not in file.readline(100):
        raise ValueError("its first line is not 'ply'")
    lines = []
    while (line := file.readline(10_000).decode("latin-1").split()) != ["end_header"]:
        lines.append(line or [""])
        if len(lines) > MAX_HEADER_LINES:
            raise ValueError("its header has no end")
    elements = [number for number, line in enumerate(lines) if line[0] == "element"] + [len(lines)]
    _, element, count = lines[elements[0]]
    if element != "vertex":
        raise ValueError(f"it begins with {element!r}, as a compressed PLY does")
    if int(count) < 0:
        raise ValueError(f"it has {count} vertices")
    encoding = {line[0]: line[1:] for line in lines}["format"][0]
    properties = [line[1:] for line in lines[elements[0] : elements[1]] if line[0] == "property"]
    fields = [(name, kind if kind[-1].isdigit() else NUMPY_TYPES[kind]) for kind, name in properties]
    # CloudCompare saves every field that it does not know with this prefix.
    unprefixed = [(name.lower().removeprefix("scalar_"), kind) for name, kind in fields]
    if len(dict(unprefixed)) == len(unprefixed):
        fields = unprefixed
    return encoding, int(count), np.dtype(fields).newbyteorder(BYTE_ORDERS[encoding])  # type: ignore[arg-type]
