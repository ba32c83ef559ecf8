"""Splats that were trained elsewhere: a PLY file of 3D or 2D Gaussians, whoever wrote it."""

from pathlib import Path

import numpy as np
import torch

from cuda_kernels.gaussians import SH_DC, SH_REST_COUNTS, Gaussians
from reconstruct.core.errors import InputError
from reconstruct.core.warnings import BuildWarning
from reconstruct.scene.splat_ply import read_vertices

MAX_IMPORTED_SPLATS = 20_000_000
SHAPE_PROPERTIES = ("opacity", "scale_0", "scale_1", "rot_0", "rot_1", "rot_2", "rot_3")
FLAT_LOG_SCALE_GAP = 5.0  # A 2D Gaussian gets a third scale, this many e-folds below its smaller one.
MAX_LOG_SCALE = 30.0


def read_external_ply(path: Path) -> tuple[Gaussians, list[BuildWarning]]:
    """The splats, in the file's own frame and unit, and warnings."""
    table = read_vertices(path, "Export it again as a standard, uncompressed 3DGS PLY.", MAX_IMPORTED_SPLATS)
    names, warnings = table.dtype.names or (), []
    if not set(SHAPE_PROPERTIES) & set(names):
        raise InputError(
            f"{path} is a plain point cloud or mesh, not Gaussian splats: it has no opacity or scales. "
            "Give the PLY that the trainer exported, or leave --splats out to train here."
        )
    painted = {"red", "green", "blue"} <= set(names) and "f_dc_0" not in names
    colors = ("red", "green", "blue") if painted else ("f_dc_0", "f_dc_1", "f_dc_2")
    rest = [f"f_rest_{index}" for index in range(sum(name.startswith("f_rest_") for name in names))]
    if missing := [name for name in ("x", "y", "z", *SHAPE_PROPERTIES, *colors, *rest) if name not in names]:
        raise InputError(f"{path} lacks {', '.join(missing)}. Export it again as a standard 3DGS PLY.")
    count, spare = divmod(len(rest), 3)
    if spare or round((count + 1) ** 0.5) ** 2 != count + 1:
        raise InputError(
            f"{path} has {len(rest)} f_rest values, which no degree of harmonics has. Export it again."
        )
    if count > SH_REST_COUNTS[-1]:
        warnings.append(
            BuildWarning("splats_left_out", f"The harmonics above degree 3 in {path.name} are left out.")
        )

    def columns(*wanted: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.array([table[name] for name in wanted], np.float32).reshape(len(wanted), len(table)).T

    scales = columns("scale_0", "scale_1", "scale_2" if "scale_2" in names else "scale_1")
    if "scale_2" not in names:
        scales[:, 2] = scales.min(axis=1) - FLAT_LOG_SCALE_GAP
    dc = columns(*colors)
    if painted:
        dc = (dc / (255 if table.dtype["red"].kind in "ui" else 1) - 0.5) / np.float32(SH_DC)
    # The file lists all of red, then green, then blue.
    harmonics = columns(*rest).reshape(len(table), 3, count).mT[:, : SH_REST_COUNTS[-1]]
    logits, wxyz = columns("opacity")[:, 0].clip(-20, 20), columns(*SHAPE_PROPERTIES[3:])
    arrays = (columns("x", "y", "z"), scales.clip(min=-MAX_LOG_SCALE), wxyz, logits, dc, harmonics)
    sound = np.all([(np.abs(array) < 1e15).all(axis=tuple(range(1, array.ndim))) for array in arrays], axis=0)
    sound &= (np.abs(wxyz).max(axis=1) > 1e-15) & (scales.max(axis=1) < MAX_LOG_SCALE)
    if not sound.any():
        raise InputError(f"{path} holds no splat that can be drawn. Export it again.")
    if not sound.all():
        warnings.append(
            BuildWarning(
                "splats_left_out",
                f"Left out {np.sum(~sound)} of the {len(sound)} splats in {path.name}, which are not finite.",
            )
        )
    return Gaussians(*(torch.from_numpy(np.ascontiguousarray(array[sound])) for array in arrays)), warnings
