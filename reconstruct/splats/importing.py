"""Splats that were trained elsewhere: a PLY file of 3D or 2D Gaussians, whoever wrote it."""

import re
from pathlib import Path
from typing import IO

import numpy as np
import torch

from cuda_kernels.gaussians import SH_DC, SH_REST_COUNTS, Gaussians
from reconstruct.core.errors import InputError

MOST_SPLATS = 20_000_000
MOST_HEADER_LINES = 1000
ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}
TYPES = dict(char="i1", uchar="u1", short="i2", ushort="u2", int="i4", uint="u4", float="f4", double="f8")  # noqa: C408
SHAPE = ("opacity", "scale_0", "scale_1", "rot_0", "rot_1", "rot_2", "rot_3")
FLATNESS = 5.0  # A 2D Gaussian gets a third scale, this many e-folds below its smaller one.
LARGEST_LOG_SCALE = 30.0


def read_foreign(path: Path) -> tuple[Gaussians, list[str]]:
    """The splats, in the file's own frame and unit, and warnings."""
    table = _vertices(path)
    names, warnings = table.dtype.names or (), []
    if not set(SHAPE) & set(names):
        raise InputError(
            f"{path} is a plain point cloud or mesh, not Gaussian splats: it has no opacity or scales. "
            "Give the PLY that the trainer exported, or leave --splats out to train here."
        )
    painted = {"red", "green", "blue"} <= set(names) and "f_dc_0" not in names
    colors = ("red", "green", "blue") if painted else ("f_dc_0", "f_dc_1", "f_dc_2")
    rest = [f"f_rest_{index}" for index in range(sum(name.startswith("f_rest_") for name in names))]
    if missing := [name for name in ("x", "y", "z", *SHAPE, *colors, *rest) if name not in names]:
        raise InputError(f"{path} lacks {', '.join(missing)}. Export it again as a standard 3DGS PLY.")
    count, spare = divmod(len(rest), 3)
    if spare or round((count + 1) ** 0.5) ** 2 != count + 1:
        raise InputError(
            f"{path} has {len(rest)} f_rest values, which no degree of harmonics has. Export it again."
        )
    if count > SH_REST_COUNTS[-1]:
        warnings.append(f"The harmonics above degree 3 in {path.name} are left out.")

    def columns(*wanted: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.array([table[name] for name in wanted], np.float32).reshape(len(wanted), len(table)).T

    scales = columns("scale_0", "scale_1", "scale_2" if "scale_2" in names else "scale_1")
    if "scale_2" not in names:
        scales[:, 2] = scales.min(axis=1) - FLATNESS
    dc = columns(*colors)
    if painted:
        dc = (dc / (255 if table.dtype["red"].kind in "ui" else 1) - 0.5) / np.float32(SH_DC)
    # The file lists all of red, then green, then blue.
    harmonics = columns(*rest).reshape(len(table), 3, count).mT[:, : SH_REST_COUNTS[-1]]
    logits, wxyz = columns("opacity")[:, 0].clip(-20, 20), columns(*SHAPE[3:])
    arrays = (columns("x", "y", "z"), scales.clip(min=-LARGEST_LOG_SCALE), wxyz, logits, dc, harmonics)
    sound = np.all([(np.abs(array) < 1e15).all(axis=tuple(range(1, array.ndim))) for array in arrays], axis=0)
    sound &= (np.abs(wxyz).max(axis=1) > 1e-15) & (scales.max(axis=1) < LARGEST_LOG_SCALE)
    if not sound.any():
        raise InputError(f"{path} holds no splat that can be drawn. Export it again.")
    if not sound.all():
        warnings.append(
            f"Left out {np.sum(~sound)} of the {len(sound)} splats in {path.name}, which are not finite."
        )
    return Gaussians(*(torch.from_numpy(np.ascontiguousarray(array[sound])) for array in arrays)), warnings


def _vertices(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            encoding, count, dtype = _header(file, path)
            if encoding == "ascii":
                table = np.loadtxt(file, dtype, max_rows=count, ndmin=1) if count else np.zeros(0, dtype)
            else:
                table = np.fromfile(file, dtype, min(count, path.stat().st_size // dtype.itemsize))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a PLY file of splats.") from error
    except (ValueError, TypeError, LookupError, ZeroDivisionError) as error:
        raise InputError(
            f"{path} is damaged, or is not a PLY file of splats ({error}). Export it again."
        ) from error
    if len(table) < count:
        raise InputError(f"{path} is cut short: it has {len(table):,} of {count:,} splats. Copy it again.")
    return table


def _header(file: IO[bytes], path: Path) -> tuple[str, int, np.dtype]:
    """The encoding, and the number and type of the vertices."""
    if not file.readline(100).lstrip(b"\xef\xbb\xbf").startswith(b"ply"):
        raise InputError(f"{path} is not a PLY file. Convert it to a standard 3DGS PLY.")
    lines = []
    while (line := file.readline(10_000).decode("latin-1").split()) != ["end_header"]:
        lines.append(line or [""])
        if len(lines) > MOST_HEADER_LINES:
            raise ValueError("its header has no end")
    elements = [number for number, line in enumerate(lines) if line[0] == "element"] + [len(lines)]
    _, name, count = lines[elements[0]]
    if name != "vertex":
        raise InputError(f"{path} begins with {name!r}, as a compressed PLY does. Export it uncompressed.")
    if not 0 <= int(count) <= MOST_SPLATS:
        raise InputError(
            f"{path} has {int(count):,} splats, and the limit is {MOST_SPLATS:,}. Crop or prune it."
        )
    encoding = {line[0]: line[1:] for line in lines}["format"][0]
    properties = [line[1:] for line in lines[elements[0] : elements[1]] if line[0] == "property"]
    kinds = [(name, kind if re.search(r"\d", kind) else TYPES[kind]) for kind, name in properties]
    # CloudCompare saves every field that it does not know with this prefix.
    plain = [name.lower().removeprefix("scalar_") for name, _ in kinds]
    if len(set(plain)) == len(plain):
        kinds = [(name, kind) for name, (_, kind) in zip(plain, kinds, strict=True)]
    return encoding, int(count), np.dtype(kinds).newbyteorder(ORDERS[encoding])  # type: ignore[arg-type]
