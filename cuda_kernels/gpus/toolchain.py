"""Find the installed CUDA libraries, and say whether they suit a driver and a GPU."""

import ctypes
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, files

import torch

from cuda_kernels.gpus.driver import Driver, Gpu, Version, format_version
from cuda_kernels.installation import format_install_command

MIN_DRIVER_CUDA = (12, 0)
MIN_DRIVER_RELEASE = 525
MIN_CAPABILITY = (7, 0)  # The projection kernel uses `__match_any_sync`.
MIN_CAPABILITY_OF_CUDA_13 = (7, 5)


@dataclass(frozen=True)
class Toolchain:
    torch_version: str
    torch_cuda: Version | None  # None for a build without CUDA.
    cuda_core_version: str = ""
    bindings_cuda: Version = (0, 0)
    nvrtc: Version = (0, 0)
    capabilities: tuple[Version, ...] = ()  # The compute capabilities that NVRTC compiles for.
    failure: str | None = None  # Why cuda-core or NVRTC could not be loaded.

    def __str__(self) -> str:
        if self.failure is not None:
            return f"PyTorch {self.torch_version}, and no NVRTC"
        nvrtc = format_version(self.nvrtc)
        return f"PyTorch {self.torch_version}, cuda-core {self.cuda_core_version}, NVRTC {nvrtc}"


@cache
def read_toolchain() -> Toolchain:
    """Load NVRTC and return the versions of PyTorch and the CUDA libraries, without touching a GPU."""
    torch_cuda = None if torch.version.cuda is None else _parse_version(torch.version.cuda)
    try:
        from cuda import bindings, core
        from cuda.bindings import nvrtc

        preload_nvrtc()
        _, major, minor = nvrtc.nvrtcVersion()
        _, architectures = nvrtc.nvrtcGetSupportedArchs()
    except (ImportError, OSError, RuntimeError) as error:
        failure = str(error).partition("\n")[0].rstrip(".")
        return Toolchain(str(torch.__version__), torch_cuda, failure=failure)
    return Toolchain(
        str(torch.__version__),
        torch_cuda,
        core.__version__,
        _parse_version(bindings.__version__),
        (major, minor),
        tuple(divmod(architecture, 10) for architecture in architectures),
    )


@cache
def preload_nvrtc() -> None:
    """Load NVRTC 12 if the bindings are for CUDA 12.

    The bindings use an NVRTC that is already loaded. Otherwise they prefer version 13, which an earlier
    PyTorch may have left installed, and whose code a CUDA 12 driver cannot load.
    """
    from cuda import bindings

    if _parse_version(bindings.__version__)[0] != 12:
        return
    with suppress(PackageNotFoundError):
        for path in files("nvidia-cuda-nvrtc-cu12") or []:
            if path.name == "libnvrtc.so.12":
                ctypes.CDLL(str(path.locate()))


def find_incompatibility(driver: Driver, gpu: Gpu, toolchain: Toolchain) -> str | None:
    """Return why the kernels cannot run on `gpu` and how to fix it, or None if no problem is known."""
    if gpu.capability < MIN_CAPABILITY:
        needed = format_version(MIN_CAPABILITY)
        return f"The card is not supported: the kernels need compute capability {needed} or higher."
    if driver.cuda_version < MIN_DRIVER_CUDA:
        return f"{driver} is not supported. Install release {MIN_DRIVER_RELEASE} or newer, for CUDA 12 or 13."

    # Code that is built with any release of a major version of CUDA runs on all drivers of that version.
    if gpu.capability < MIN_CAPABILITY_OF_CUDA_13:
        max_major, limited_by = 12, "this card"
    else:
        max_major, limited_by = driver.cuda_version[0], str(driver)
    extra = "cuda12" if max_major == 12 else "cuda"
    remove_torch = shlex.join([sys.executable, "-m", "pip", "uninstall", "-y", "torch"])
    replace_torch = f"Run: {remove_torch} && {format_install_command(extra)}"
    if toolchain.torch_cuda is None:
        return f"This PyTorch is built without CUDA. {replace_torch}"
    if toolchain.torch_cuda[0] > max_major:
        built_for = format_version(toolchain.torch_cuda)
        return (
            f"This PyTorch is built for CUDA {built_for}, which is too new for {limited_by}. {replace_torch}"
        )

    if toolchain.torch_cuda[0] == 12:
        extra = "cuda12"
    install_extra = f"Run: {format_install_command(extra, keep_torch=True)}"
    if toolchain.failure is not None:
        return f"The kernels need the `{extra}` extra ({toolchain.failure}). {install_extra}"
    for name, version in (("cuda-bindings", toolchain.bindings_cuda), ("NVRTC", toolchain.nvrtc)):
        if version[0] > max_major:
            return f"{name} {format_version(version)} is too new for {limited_by}. {install_extra}"
    if gpu.capability not in toolchain.capabilities:
        return (
            f"The card is not supported by NVRTC {format_version(toolchain.nvrtc)}. "
            "Install a PyTorch that is built for a newer CUDA, which brings a newer NVRTC."
        )
    return None


def _parse_version(text: str) -> Version:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)
