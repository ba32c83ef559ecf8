"""Pick the back end for a device. Neither is imported until it is needed."""

from functools import cache

import torch

from cuda_kernels.backends.interface import Backend, BackendUnavailableError


@cache
def _load_backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        from cuda_kernels.backends.cpu import CpuBackend, instruction_sets

        return CpuBackend(instruction_sets()[0])
    if device.type == "cuda":
        from cuda_kernels.backends.cuda import CudaBackend
        from cuda_kernels.backends.nvrtc import NvrtcLauncher

        return CudaBackend(NvrtcLauncher(device))
    raise BackendUnavailableError(f"The kernels run on 'cpu' and 'cuda', not on {device.type!r}.")


def get_backend(device: torch.device) -> Backend:
    return _load_backend(device)
