import logging
import os
from dataclasses import replace

import pytest
import torch

from cuda_kernels.checks import CHECKS, CheckResult
from cuda_kernels.gpus import verification
from cuda_kernels.gpus.driver import Driver, Gpu
from cuda_kernels.gpus.toolchain import Toolchain
from reconstruct.core.errors import InputError
from reconstruct.runtime import devices
from reconstruct.runtime.devices import (
    DEVICE_VARIABLE,
    choose_device,
    describe_device,
    list_usable_gpus,
    use_device,
)

A100 = Gpu(0, "A100", "00", (8, 0), 40_000_000_000)


@pytest.fixture
def list_gpus(tmp_path, monkeypatch, caplog):
    """Make the driver list some GPUs, for which the libraries look right."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    toolchain = Toolchain("2.13.0", (13, 0), "1.3.1", (13, 0), (13, 0), ((8, 0),))
    monkeypatch.setattr(verification, "read_toolchain", lambda: toolchain)
    monkeypatch.setattr(logging.getLogger("reconstruct"), "propagate", True)
    devices._warn_once.cache_clear()
    yield lambda *gpus: monkeypatch.setattr(
        devices, "query_driver", lambda: Driver("580.65.06", (13, 0), gpus)
    )
    devices._find_obstacle.cache_clear()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_on_which_the_checks_fail_is_not_used(list_gpus, caplog):
    """The real checks run in their child process, where the listed GPU does not exist."""
    list_gpus(A100)
    assert choose_device("auto") == choose_device("auto") == torch.device("cpu")
    assert list_usable_gpus() == []
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert warning.startswith("The CPU is used. GPU 0, A100") and "rendering check" in warning
    with pytest.raises(InputError, match=r"(?s)cannot be used.*A100.*rendering check.*--device cpu"):
        choose_device("cuda")


def test_only_gpus_that_pass_are_chosen_and_given_to_workers(list_gpus, monkeypatch, caplog):
    def check(device):
        return tuple(CheckResult(name, device != "cuda:0", "WRONG") for name in CHECKS)

    list_gpus(*(replace(A100, index=index, uuid=str(index)) for index in range(3)))
    monkeypatch.setattr(verification, "run_checks_in_child", check)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,GPU-abc")
    assert choose_device("auto") == choose_device("cuda") == torch.device("cuda", 1)
    assert list_usable_gpus() == ["3", "GPU-abc"]
    assert "GPU 0, A100" in caplog.text and "The CPU is used" not in caplog.text
    with use_device("cpu"):
        assert (choose_device("auto"), list_usable_gpus()) == (torch.device("cpu"), [])
        assert choose_device("cuda").type == "cuda"
    assert DEVICE_VARIABLE not in os.environ


def test_a_wrong_value_of_the_variable_is_named(monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "gpu")
    with pytest.raises(InputError, match="Unknown SIMBRIDGE_DEVICE 'gpu'"):
        choose_device("auto")


def test_the_cpu_is_described_with_its_threads():
    device = choose_device("cpu")
    assert device == torch.device("cpu")
    assert describe_device(device).startswith(
        "cpu ("
    ) and f"{torch.get_num_threads()} threads" in describe_device(device)


def test_an_unknown_device_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"Unknown device 'gpu'.*auto, cpu, cuda"):
        choose_device("gpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_refused():
    assert choose_device("auto") == torch.device("cpu")
    with pytest.raises(InputError, match=r"cannot be used.*PyTorch.*--device cpu"):
        choose_device("cuda")


@pytest.mark.gpu
def test_with_a_gpu_auto_chooses_it():
    device = choose_device("auto")
    assert device == choose_device("cuda")
    assert torch.cuda.get_device_name(device) in describe_device(device)
