"""Compile the .cu files with NVRTC at first use, keep the result on disk, and launch on PyTorch's stream."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cuda.core import Device, LaunchConfig, ObjectCode, Program, ProgramOptions, launch
from cuda.core.utils import FileStreamProgramCache, make_program_cache_key
from torch import Tensor

from cuda_kernels.backends.cuda import CUDA_SOURCES, KERNEL_FILES, THREADS_PER_BLOCK
from cuda_kernels.backends.interface import KernelArgument
from cuda_kernels.gpus.toolchain import preload_nvrtc
from cuda_kernels.installation import get_cache_home

MAX_CACHE_BYTES = 1 << 27  # Beyond this, the least recently used kernels are evicted.
DIGEST_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger(__name__)


def get_kernel_cache_folder() -> Path:
    return get_cache_home() / "kernels"


@cache
def load_cubin(name: str, architecture: str) -> bytes:
    """Compile `name`.cu for an architecture such as "sm_90", or read it from the cache. It needs no GPU.

    Cache entries are written atomically, so processes that start together at worst compile twice.
    """
    preload_nvrtc()
    source = (CUDA_SOURCES / f"{name}.cu").read_text()
    options = ProgramOptions(
        name=f"{name}.cu",
        arch=architecture,
        std="c++17",
        include_path=str(CUDA_SOURCES),
        use_fast_math=True,
        device_as_default_execution_space=True,
    )
    headers = sorted([*CUDA_SOURCES.glob("*.cuh"), *CUDA_SOURCES.with_name("common").glob("*.h")])
    included = _digest(b"".join(path.read_bytes() for path in headers))
    key = make_program_cache_key(
        code=source, code_type="c++", options=options, target_type="cubin", extra_digest=included
    )
    code = b""
    try:
        with FileStreamProgramCache(get_kernel_cache_folder(), max_size_bytes=MAX_CACHE_BYTES) as stored:
            entry = stored.get(key) or b""
            # The driver trusts machine code, and may crash on a damaged file.
            if entry[-DIGEST_BYTES:] == _digest(entry[:-DIGEST_BYTES]):
                return entry[:-DIGEST_BYTES]
            code = _compile_cubin(source, options)
            stored[key] = code + _digest(code)
    except (OSError, RuntimeError) as error:  # A user without a home folder gets a RuntimeError.
        logger.warning("Compiled kernels are not kept: %s. Set XDG_CACHE_HOME to a writable folder.", error)
    return code or _compile_cubin(source, options)


def _compile_cubin(source: str, options: Any) -> bytes:
    return bytes(Program(source, "c++", options).compile("cubin").code)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class _TorchStream:
    """Exposes a PyTorch stream through the `__cuda_stream__` protocol that cuda-core uses."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class NvrtcLauncher:
    """Launches CUDA kernels by name. Kernels and streams are cached, since launch overhead slows training."""

    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._device = Device(self._index)
        self._architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(self._index))
        self._kernels: dict[str, Any] = {}
        self._streams: dict[int, Any] = {}

    def __call__(self, kernel: str, blocks: int, arguments: Sequence[KernelArgument | None]) -> None:
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self(kernel, blocks, arguments)
        self._device.set_current()
        handle = torch.cuda.current_stream(self._index).cuda_stream
        if handle not in self._streams:
            self._streams[handle] = self._device.create_stream(_TorchStream(handle))
        if kernel not in self._kernels:
            code = load_cubin(KERNEL_FILES[kernel], self._architecture)
            self._kernels[kernel] = ObjectCode.from_cubin(code).get_kernel(kernel)
        return launch(
            self._streams[handle],
            _make_launch_config(blocks),
            self._kernels[kernel],
            *map(_pack_argument, arguments),
        )


@lru_cache(maxsize=256)
def _make_launch_config(blocks: int) -> Any:
    return LaunchConfig(grid=blocks, block=THREADS_PER_BLOCK)


def _pack_argument(argument: KernelArgument | None) -> int | np.float32:
    """Convert an argument for a launch. An int is passed as 64 bits, and a kernel may read the low 32."""
    if isinstance(argument, int):
        return argument
    if isinstance(argument, Tensor):
        if not argument.is_contiguous():
            raise ValueError("Kernels take contiguous tensors.")
        return argument.data_ptr()
    return 0 if argument is None else np.float32(argument)
