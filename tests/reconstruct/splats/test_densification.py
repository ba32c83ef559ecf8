import numpy as np
import pytest
import torch

from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.splats.densification import DensificationStats, densify_and_prune
from reconstruct.splats.initialization import seed_surface


def test_unused_splats_go_and_the_most_strained_is_split_along_its_length():
    splats = make_disc_splats(
        np.arange(30.0).reshape(10, 3), np.tile((0, 0, 1.0), (10, 1)), np.ones((10, 3)), 0.1
    )
    splats.log_scales[:, 1] = 0.0
    usage = DensificationStats(splats)
    usage.peak_weights[1:] = 10
    usage.scores[:] = torch.tensor([9.0, 1, 1, 1, 5, 1, 1, 1, 1, 1])
    kept, added, parents = densify_and_prune(splats, usage, 10)
    assert kept.tolist() == [1, 2, 3, 5, 6, 7, 8, 9]
    assert parents.tolist() == [4, 4]
    assert added.means.mean(dim=0).tolist() == pytest.approx([12, 13, 14])
    assert float(added.means[:, 1].var(correction=0) + added.log_scales[0, 1].exp() ** 2) == pytest.approx(1)


def test_seeds_keep_to_the_budget_and_are_finer_near_the_camera():
    points = np.mgrid[0:2:0.005, 0:0.5:0.005, 0:1].reshape(3, -1).T
    normals = np.tile((0, 0, 1.0), (len(points), 1))
    seeds = seed_surface(points, normals, np.full(points.shape, 0.5), np.array([(0, 0.25, 0.3)]), 0.005, 3000)
    widths, along = seeds.log_scales[:, 0].exp(), seeds.means[:, 0]
    assert 1500 < len(seeds) <= 3000
    assert widths[along > 1.5].min() > 2 * widths[along < 0.2].max()
