import torch

from cuda_kernels.morton import compute_morton_order


def test_each_cube_of_a_grid_is_finished_before_the_next_begins():
    cells = torch.cartesian_prod(*[torch.arange(8)] * 3)
    cells = cells[torch.randperm(512, generator=torch.Generator().manual_seed(0))]
    ordered = cells[compute_morton_order(cells * 0.25 - 40)]
    for side in (2, 4):
        cubes = (ordered // side).reshape(-1, side**3, 3)
        assert (cubes == cubes[:, :1]).all()


def test_points_that_coincide_or_are_not_finite_are_all_kept():
    points = torch.tensor([[1.0, 1, 1], [torch.nan, 0, 0], [1, 1, 1], [torch.inf, -torch.inf, 0]])
    assert sorted(compute_morton_order(points).tolist()) == [0, 1, 2, 3]
    assert compute_morton_order(points[[0, 2]]).tolist() == [0, 1]
    assert not len(compute_morton_order(points[:0]))
