"""Compile the .cu files with NVRTC at first use, and launch them on PyTorch's current stream."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from cuda_kernels.backends.cuda import SOURCES, THREADS, packed
from cuda_kernels.backends.interface import Argument, BackendUnavailableError

try:
    from cuda.core import Device, LaunchConfig, Program, ProgramOptions, launch
except ImportError as error:
    _ADVICE = "The CUDA kernels need the `cuda` extra. Run `pip install '.[cuda]'` in the checkout."
    raise BackendUnavailableError(_ADVICE) from error

CUDA_SOURCES = Path(__file__).parents[1] / "csrc" / "cuda"


@cache
def compile_source(name: str, architecture: str) -> Any:
    """The machine code of `name`.cu for an architecture such as "sm_90". This needs no GPU."""
    options = ProgramOptions(
        name=f"{name}.cu",
        arch=architecture,
        std="c++17",
        include_path=str(CUDA_SOURCES),
        use_fast_math=True,
        device_as_default_execution_space=True,
    )
    return Program((CUDA_SOURCES / f"{name}.cu").read_text(), "c++", options).compile("cubin")


class _TorchStream:
    """Shows a PyTorch stream to cuda-core."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class NvrtcLauncher:
    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._device = Device(self._index)
        self._architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(self._index))
        self._kernels: dict[str, Any] = {}

    def __call__(self, kernel: str, blocks: int, arguments: Sequence[Argument]) -> None:
        with torch.cuda.device(self._index):
            self._device.set_current()
            if kernel not in self._kernels:
                self._kernels[kernel] = compile_source(SOURCES[kernel], self._architecture).get_kernel(kernel)
            stream = self._device.create_stream(_TorchStream(torch.cuda.current_stream().cuda_stream))
            shape = LaunchConfig(grid=blocks, block=THREADS)
            launch(stream, shape, self._kernels[kernel], *map(packed, arguments))
