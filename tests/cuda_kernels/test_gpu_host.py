"""The script for GPU hosts, as far as it runs without a GPU. It is here to share the compiled shim."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks.__main__ import GROUPS
from benchmarks.gpu_host import PARTS, ROOT, time_kernels, time_operations
from cuda_kernels.backends import interface
from cuda_kernels.backends.cuda import KERNEL_FILES, CudaBackend
from tests.cuda_kernels.stand_ins import SMALL, build_driver

pytestmark = pytest.mark.slow

TINY = replace(SMALL, width=32, height=24, gaussians=100, voxel_size_m=0.08)
# Runs the script with none of the packages that the project needs beyond PyTorch, NumPy and cuda-core.
ON_A_BARE_HOST = """
import runpy, sys
absent = "psutil scipy cv2 PIL rich pydantic reconstruct simbridge cuda_kernels._baseline"
sys.modules.update(dict.fromkeys(absent.split()))
runpy.run_module("benchmarks.gpu_host", run_name="__main__")
"""


def test_it_times_every_kernel_and_operation(host_launcher, monkeypatch):
    backend = CudaBackend(host_launcher)
    monkeypatch.setattr(interface, "_load_backend", lambda _: backend)
    _, *kernels = time_kernels(torch.device("cpu"), TINY)
    assert {row[0] for row in kernels} == set(KERNEL_FILES)
    _, *operations = time_operations(torch.device("cpu"), [TINY], rounds=1)
    assert [row[0].split()[0] for row in operations] == [
        "A",
        "2",
        "2",
        "Integrating",
        "Carving",
        "Extracting",
    ]
    assert set(PARTS) == set(GROUPS["gpu"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_starts_on_a_bare_host_and_says_why_a_gpu_is_not_usable(tmp_path):
    build_driver(tmp_path, cuda_version=11040)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, "-c", ON_A_BARE_HOST, "-o", tmp_path / "out"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("A100 (compute capability 8.0) is not usable")
    assert "CUDA 11.4" in (tmp_path / "out" / "gpu_host.json").read_text()
