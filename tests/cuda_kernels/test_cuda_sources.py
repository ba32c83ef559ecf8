import pytest
import torch

from cuda_kernels.backends.cuda import KERNEL_FILES
from tests.cuda_kernels.shim.launcher import CUDA_SOURCES, HostLauncher

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("name", sorted(path.stem for path in CUDA_SOURCES.glob("*.cu")))
def test_every_file_compiles_through_nvrtc_and_holds_its_kernels(name, architecture):
    from cuda_kernels.backends.nvrtc import load_cubin

    code = load_cubin(name, architecture)
    kernels = [kernel for kernel, source in KERNEL_FILES.items() if source == name]
    assert kernels
    assert all(f".text.{kernel}\0".encode() in code for kernel in kernels)


def test_the_shim_exposes_faulty_barriers_and_arguments(tmp_path):
    source = tmp_path / "faults.cu"
    source.write_text("""
        extern "C" __global__ void reverse(int* values, int barrier_for) {
          __shared__ int held[256];
          held[threadIdx.x] = values[threadIdx.x];
          if (int(threadIdx.x) < barrier_for) __syncthreads();
          values[threadIdx.x] = held[255 - threadIdx.x];
        }""")
    launch = HostLauncher(tmp_path, [source], ["reverse"])

    def reverses(first, barrier_for):
        values = torch.arange(first, first + 256, dtype=torch.int32)
        launch("reverse", 1, (values, barrier_for))
        return values.tolist() == list(range(first + 255, first - 1, -1))

    assert reverses(0, 256)
    assert not reverses(1000, 0)
    with pytest.raises(RuntimeError, match="different barriers"):
        reverses(0, 100)
    with pytest.raises(RuntimeError, match="wrong types"):
        reverses(0, 256.0)
