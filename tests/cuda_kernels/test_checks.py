import pytest
import torch

from cuda_kernels.backends import interface
from cuda_kernels.backends.cpu import CpuBackend
from cuda_kernels.backends.cuda import CUDA_SOURCES, KERNEL_FILES, CudaBackend
from cuda_kernels.checks import CHECKS, MAX_CHECK_ERROR, run_check
from cuda_kernels.known_answers.fusion import TRUNCATION_VOXELS, generate_frames
from cuda_kernels.known_answers.splats import generate_scene
from cuda_kernels.known_answers.workload import REALISTIC_WORKLOAD
from cuda_kernels.tsdf import MAX_CONCURRENT_BLOCKS, TsdfVolume
from tests.cuda_kernels.stand_ins import SMALL

CPU = torch.device("cpu")
SORT_CHUNK = 256 * 9  # As in csrc/cuda/sort.cu.
# How many of their last arguments are sizes or indices, which must not be left unwritten.
INDEX_OUTPUTS = {"count_cubes": 3, "write_cubes": 1}


def run_on_shim(monkeypatch, launcher, name, workload=SMALL):
    backend = CudaBackend(launcher)
    monkeypatch.setattr(interface, "_load_backend", lambda _: backend)
    return run_check(name, CPU, workload)


@pytest.fixture(scope="module")
def first_checks(host_launcher):
    """The first check that launches each kernel."""
    found = {}
    for name in CHECKS:

        def record(kernel, blocks, arguments, name=name):
            found.setdefault(kernel, name)
            host_launcher(kernel, blocks, arguments)

        with pytest.MonkeyPatch.context() as monkeypatch:
            assert run_on_shim(monkeypatch, record, name).passed
    return found


@pytest.mark.slow
def test_the_checks_launch_every_cuda_kernel(first_checks):
    sources = "".join(path.read_text() for path in CUDA_SOURCES.glob("*.cu"))
    assert sources.count("SB_KERNEL") + sources.count("__global__") == len(KERNEL_FILES)
    assert set(first_checks) == set(KERNEL_FILES)


@pytest.mark.slow
@pytest.mark.parametrize("broken", KERNEL_FILES)
def test_a_kernel_that_does_half_of_its_work_fails_a_check(monkeypatch, host_launcher, first_checks, broken):
    def launch(kernel, blocks, arguments):
        if kernel == broken:
            blocks //= 2
            for output in arguments[len(arguments) - INDEX_OUTPUTS.get(kernel, 0) :]:
                output.zero_()
        host_launcher(kernel, blocks, arguments)

    result = run_on_shim(monkeypatch, launch, first_checks[broken])
    assert not result.passed and "KernelLaunchError" not in result.summary


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_the_cuda_sources_pass_at_realistic_sizes(monkeypatch, host_launcher, name):
    result = run_on_shim(monkeypatch, host_launcher, name, REALISTIC_WORKLOAD)
    assert result.passed, result.summary


def test_the_realistic_workload_reaches_the_paths_that_only_large_inputs_take():
    gaussians, bodies, view = generate_scene(REALISTIC_WORKLOAD, view_count=1)
    in_camera = gaussians.means[bodies == 0] @ view.camera_from_body[0, 0, :, :3].T
    pixels = (in_camera @ torch.tensor(REALISTIC_WORKLOAD.intrinsics).float().T)[:, :2] / in_camera[:, 2:]
    assert (pixels // 16).unique(dim=0, return_counts=True)[1].max() > 2 * SORT_CHUNK
    volume = TsdfVolume(REALISTIC_WORKLOAD.voxel_size_m, TRUNCATION_VOXELS * REALISTIC_WORKLOAD.voxel_size_m)
    volume.reserve(generate_frames(REALISTIC_WORKLOAD)[0])
    assert volume.block_count > MAX_CONCURRENT_BLOCKS


def test_a_busy_gpu_is_told_from_a_broken_one(monkeypatch):
    def fail_with(message):
        def launch(*_):
            raise OSError(message)

        return run_on_shim(monkeypatch, launch, "adam")

    broken = fail_with("CUDA_ERROR_INVALID_IMAGE")
    assert not broken.passed and not broken.is_transient
    assert "`adam`: CUDA_ERROR_INVALID_IMAGE" in broken.summary
    assert fail_with("CUDA_ERROR_OUT_OF_MEMORY").is_transient


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_passes(device, check):
    assert CHECKS[check](device, REALISTIC_WORKLOAD if device.type == "cuda" else SMALL) < MAX_CHECK_ERROR


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_notices_kernels_that_give_wrong_numbers(monkeypatch, check):
    call = CpuBackend.call

    def off_by_a_tenth(backend, kernel, *arguments):
        before = {id(each): each.clone() for each in arguments if isinstance(each, torch.Tensor)}
        call(backend, kernel, *arguments)
        for each in arguments:
            is_picture = id(each) in before and (each.is_floating_point() or each.dtype == torch.uint8)
            if is_picture and not torch.equal(each, before[id(each)]):
                each.copy_(each * 0.9 + 0.05)

    monkeypatch.setattr(CpuBackend, "call", off_by_a_tenth)
    assert not CHECKS[check](CPU, SMALL) < MAX_CHECK_ERROR
