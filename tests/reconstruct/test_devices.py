import pytest
import torch

from reconstruct.devices import choose_device, describe
from reconstruct.errors import InputError


def test_the_cpu_is_described_with_its_threads():
    device = choose_device("cpu")
    assert device == torch.device("cpu")
    assert describe(device).startswith("cpu (") and f"{torch.get_num_threads()} threads" in describe(device)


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
    assert torch.cuda.get_device_name(device) in describe(device)
