import pytest
import torch

from cuda_kernels.backends import interface
from cuda_kernels.backends.cpu import CpuBackend, instruction_sets
from cuda_kernels.backends.cuda import CudaBackend
from tests.cuda_kernels.shim.launcher import HostLauncher


@pytest.fixture(scope="session")
def host_launcher(tmp_path_factory):
    return HostLauncher(tmp_path_factory.mktemp("shim"))


SHIM = pytest.param("cuda-on-host", marks=pytest.mark.slow)  # It takes several seconds to compile.
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["avx512", "avx2", "baseline", SHIM, GPU])
def device(request, monkeypatch):
    """Runs a test on every back end that this machine has, and gives the device for its tensors."""
    if request.param == "cuda":
        return torch.device("cuda")
    if request.param == "cuda-on-host":
        backend = CudaBackend(request.getfixturevalue("host_launcher"))
    elif request.param in instruction_sets():
        backend = CpuBackend(request.param)
    else:
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setattr(interface, "_load_backend", lambda _: backend)
    return torch.device("cpu")


@pytest.fixture(autouse=True)
def poisoned_memory():
    """New tensors start as NaN or a huge integer, so an output that a kernel fails to write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
