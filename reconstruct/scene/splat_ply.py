"""Splats as the PLY files that 3D Gaussian splatting tools exchange."""

from pathlib import Path

import numpy as np
import torch

from cuda_kernels.gaussians import SH_REST_COUNTS, Gaussians
from reconstruct.core.errors import InputError

FORMAT_LINE = "format binary_little_endian 1.0"
HEADER_END = b"end_header\n"


def _names(rest_count: int) -> list[str]:
    counts = {"f_dc": 3, "f_rest": 3 * rest_count}
    colour = [f"{name}_{index}" for name, count in counts.items() for index in range(count)]
    shape = [f"scale_{index}" for index in range(3)] + [f"rot_{index}" for index in range(4)]
    return ["x", "y", "z", "nx", "ny", "nz", *colour, "opacity", *shape]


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
    fields = [(name, "<f4") for name in _names(splats.sh_rest.shape[1])]
    write_vertices(path, torch.cat(columns, dim=1).numpy().astype("<f4").ravel().view(fields))


def write_vertices(path: Path, vertices: np.ndarray) -> None:
    """`vertices` are records whose fields are single floats or bytes."""
    kinds = {"<f4": "float", "|u1": "uchar"}
    properties = [f"property {kinds[kind]} {name}" for name, kind, *_ in vertices.dtype.descr]
    header = "\n".join(["ply", FORMAT_LINE, f"element vertex {len(vertices)}", *properties, ""])
    path.write_bytes(header.encode() + HEADER_END + vertices.tobytes())


def read_ply(path: Path) -> Gaussians:
    header, _, body = path.read_bytes().partition(HEADER_END)
    lines = header.decode("latin-1").splitlines()
    names = [line.split()[-1] for line in lines if line.startswith("property ")]
    rest_count = sum(name.startswith("f_rest_") for name in names) // 3
    if FORMAT_LINE not in lines or rest_count not in SH_REST_COUNTS or names != _names(rest_count):
        raise InputError(f"{path} is not a binary PLY file of Gaussian splats. Build the scene again.")
    count, spare = divmod(len(body), 4 * len(names))
    if spare or f"element vertex {count}" not in lines:
        raise InputError(f"{path} is cut short or damaged. Copy or build the scene again.")
    table = torch.from_numpy(np.frombuffer(body, "<f4").astype(np.float32).reshape(count, len(names)))
    if not table.isfinite().all():
        raise InputError(f"{path} holds values that are not finite. Copy or build the scene again.")
    means, _, dc, rest, opacity, scales, wxyz = table.split([3, 3, 3, 3 * rest_count, 1, 3, 4], dim=1)
    rest = rest.reshape(count, 3, rest_count).transpose(1, 2)
    return Gaussians(means, scales, wxyz, opacity[:, 0], dc, rest).map(torch.Tensor.contiguous)
