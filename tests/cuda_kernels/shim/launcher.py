"""Builds the .cu files for the host, and launches their kernels on CPU tensors."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import torch

import cuda_kernels
from cuda_kernels.backends.cuda import SOURCES, packed

CUDA_SOURCES = Path(cuda_kernels.__file__).parent / "csrc" / "cuda"
POINTER_LETTERS = {torch.float32: "f", torch.int64: "l", torch.int32: "i", torch.uint8: "B"}
FAILURES = {1: "its threads wait at different barriers", 2: "its arguments have the wrong types"}


class HostLauncher:
    def __init__(self, folder, files=None, kernels=SOURCES):
        lines = [f'#include "{Path(__file__).with_name("cuda_on_host.h")}"']
        lines += [f'#include "{path}"' for path in files or sorted(CUDA_SOURCES.glob("*.cu"))]
        lines += [f"EXPORT_KERNEL({kernel})" for kernel in kernels]
        source, library = folder / "kernels.cpp", folder / "kernels.so"
        source.write_text("\n".join(lines))
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-D_XOPEN_SOURCE=700"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        self._library = ctypes.CDLL(str(library))

    def __call__(self, kernel, blocks, arguments):
        values = [np.array(packed(argument)) for argument in arguments]
        letters = "".join(
            POINTER_LETTERS[argument.dtype] if torch.is_tensor(argument) else value.dtype.kind.upper()
            for argument, value in zip(arguments, values, strict=True)
        )
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        status = getattr(self._library, f"launch_{kernel}")(blocks, letters.encode(), addresses)
        if status:
            raise RuntimeError(f"{kernel} failed: {FAILURES[status]}")
