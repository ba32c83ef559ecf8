"""Builds the .cu files for the host, and launches their kernels on CPU tensors."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import torch

from cuda_kernels.backends.cuda import CUDA_SOURCES, KERNEL_FILES

POINTER_LETTERS = {torch.float32: "f", torch.int64: "l", torch.int32: "i", torch.uint8: "B"}
FAILURES = {1: "its threads wait at different barriers", 2: "its arguments have the wrong types"}


def typed(argument):
    """The letter of an argument's type, and its value as a kernel receives it."""
    if argument is None:
        return "0", np.array(0, np.uint64)
    if torch.is_tensor(argument):
        assert argument.is_contiguous()
        return POINTER_LETTERS[argument.dtype], np.array(argument.data_ptr(), np.uint64)
    return (
        ("I", np.array(argument, np.int32))
        if isinstance(argument, int)
        else ("F", np.array(argument, np.float32))
    )


class HostLauncher:
    def __init__(self, folder, files=None, kernels=KERNEL_FILES):
        lines = [f'#include "{Path(__file__).with_name("cuda_on_host.h")}"']
        lines += [f'#include "{path}"' for path in files or sorted(CUDA_SOURCES.glob("*.cu"))]
        lines += [f"EXPORT_KERNEL({kernel})" for kernel in kernels]
        source, library = folder / "kernels.cpp", folder / "kernels.so"
        source.write_text("\n".join(lines))
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-D_XOPEN_SOURCE=700"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        self._library = ctypes.CDLL(str(library))

    def __call__(self, kernel, blocks, arguments):
        letters, values = zip(*map(typed, arguments), strict=True)
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        status = getattr(self._library, f"launch_{kernel}")(blocks, "".join(letters).encode(), addresses)
        if status:
            raise RuntimeError(f"{kernel} failed: {FAILURES[status]}")
