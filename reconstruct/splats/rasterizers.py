"""Turn the user's `--rasterizer` into the pair of functions that training draws with."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cuda_kernels import rasterize
from cuda_kernels.backends.interface import BackendUnavailableError
from cuda_kernels.views import Rendering
from reconstruct.core.errors import InputError, unknown_name_error


@dataclass(frozen=True)
class Rasterizer:
    name: str
    render: Callable[..., Rendering]
    render_backward: Callable[..., rasterize.Gradients]


DEFAULT_RASTERIZER = Rasterizer("simbridge", rasterize.render, rasterize.render_backward)
RASTERIZER_NAMES = (DEFAULT_RASTERIZER.name, "gsplat")


def choose_rasterizer(name: str, device: torch.device) -> Rasterizer:
    if name not in RASTERIZER_NAMES:
        raise unknown_name_error("rasterizer", name, RASTERIZER_NAMES)
    if name == DEFAULT_RASTERIZER.name:
        return DEFAULT_RASTERIZER
    try:
        if device.type != "cuda":
            raise BackendUnavailableError("It needs an NVIDIA GPU, and this build is on the CPU.")
        from cuda_kernels import through_gsplat

        through_gsplat.check_compiled()
    except BackendUnavailableError as error:
        raise InputError(f"Rasterizer 'gsplat' cannot be used. {error} Or leave --rasterizer out.") from error
    return Rasterizer(name, through_gsplat.render, through_gsplat.render_backward)
