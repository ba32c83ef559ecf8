import torch

from cuda_kernels.adam import VisibleAdam
from cuda_kernels.rasterize import Gradients
from tests.cuda_kernels import reference
from tests.cuda_kernels.test_rasterize import random_gaussians

RATES = (0.01, 0.02, 0.03, 0.04, 0.05, 0.06)


def test_steps_match_the_reference_and_leave_unseen_gaussians_alone(device):
    start = random_gaussians(107, 3)
    optimizer = VisibleAdam(start.to(device))
    states = [[t.double(), 0 * t.double(), 0 * t.double()] for t in start.tensors()]
    for step in range(1, 5):
        gradients = random_gaussians(107, 3, seed=step)
        weights = gradients.opacity_logits.clamp(min=0)
        weights[32:70] = 0
        optimizer.step(Gradients(gradients.to(device), weights.to(device), weights.to(device)), RATES)
        for state, gradient, rate in zip(states, gradients.tensors(), RATES, strict=True):
            reference.adam(*state, gradient.double(), weights > 0, rate, step)
    for found, state, original in zip(optimizer.gaussians.tensors(), states, start.tensors(), strict=True):
        torch.testing.assert_close(found.cpu(), state[0].float(), atol=1e-5, rtol=1e-5)
        assert torch.equal(found[32:70].cpu(), original[32:70])


def test_kept_gaussians_go_on_as_before_a_rebuild_and_a_new_order():
    def step(optimizer, rows, seed):
        seen = torch.ones(len(rows))
        optimizer.step(Gradients(random_gaussians(40, 1, seed)[rows], seen, seen), RATES)

    everything, kept, parents = torch.arange(40), torch.arange(5, 30), torch.tensor([1, 1])
    plain, rebuilt = VisibleAdam(random_gaussians(40, 1)), VisibleAdam(random_gaussians(40, 1))
    step(plain, everything, 1), step(rebuilt, everything, 1)
    rebuilt.rebuild(kept, rebuilt.gaussians[parents], parents)
    rebuilt.reorder(torch.arange(27).flip(0))
    step(plain, everything, 2), step(rebuilt, torch.cat([kept, parents]).flip(0), 2)
    assert len(rebuilt.gaussians) == 27
    torch.testing.assert_close(rebuilt.gaussians.means.flip(0)[:25], plain.gaussians.means[kept])
