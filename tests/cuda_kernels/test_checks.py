import pytest
import torch

from cuda_kernels.backends.cpu import CpuBackend
from cuda_kernels.checks import CHECKS, TOLERANCE


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_passes(device, check):
    assert check(device) < TOLERANCE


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
    assert not check(torch.device("cpu")) < TOLERANCE
