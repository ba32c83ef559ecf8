from collections import Counter

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from cuda_kernels.tsdf import CONFIDENCE, DISTANCE, DepthView, TsdfVolume
from reconstruct.transforms import look_at
from tests.cuda_kernels import twins

CENTRE, RADIUS = np.array([0.013, -0.021, 0.007]), 0.08
INTRINSICS = np.array([[140.0, 0, 41.2], [0, 143.0, 37.9], [0, 0, 1]])
ORANGE = np.array([255, 128, 0], np.uint8)


def view_of_ball(direction, color=None):
    pose = look_at(CENTRE + 0.4 * np.array(direction) / np.linalg.norm(direction), CENTRE + 0.003)
    v, u = np.indices((75, 83))
    rays = np.stack([u, v, np.ones_like(u)], axis=-1) @ np.linalg.inv(INTRINSICS).T @ pose[:3, :3].T
    offset, squares = pose[:3, 3] - CENTRE, (rays**2).sum(-1)
    discriminant = (rays @ offset) ** 2 - squares * (offset @ offset - RADIUS**2)
    root = np.sqrt(discriminant.clip(0))
    depth = np.where(discriminant > 0, (-(rays @ offset) - root) / squares, 0)
    facing = root / RADIUS / np.sqrt(squares)
    return DepthView(depth.astype(np.float32), INTRINSICS, pose, facing, color, INTRINSICS * [[2], [2], [1]])


def is_closed(faces):
    edges = Counter(map(tuple, faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2).tolist()))
    return all(count == 1 and edges[b, a] == 1 for (a, b), count in edges.items())


def test_voxels_match_the_twin(device):
    rng = np.random.default_rng(0)
    colors = [rng.integers(0, 256, (150, 120, 3), dtype=np.uint8), None, np.tile(ORANGE, (150, 166, 1))]
    views = [view_of_ball(d, c) for d, c in zip([(1, 0, 0.2), (1, 1, 0), (0, 1, 1)], colors, strict=True)]
    views[0].depth[30:35, 40:45] = np.nan
    volume = TsdfVolume(0.01, 0.03, device)
    volume.cover(CENTRE - 0.1, CENTRE + 0.1)
    for view in views:
        volume.carve(view)
    expected = twins.fuse(torch.tensor(volume.positions().reshape(-1, 3)), views, 0.03)
    found = volume.voxels.cpu().transpose(1, 2).reshape(-1, 6)
    assert (expected[:, 5] > 0).sum() > 1000
    # A voxel that projects between two pixels may round to either.
    assert (~((found - expected).abs() < 1e-3)).any(1).sum() <= 5


def test_a_fused_ball_is_closed_round_and_coloured(device):
    volume = TsdfVolume(0.006, 0.018, device)
    for direction in [*np.eye(3), *-np.eye(3), *(np.indices((2, 2, 2)).reshape(3, -1).T - 0.5)]:
        volume.integrate(view_of_ball(direction, np.tile(ORANGE, (150, 166, 1))))
    surface = volume.extract()
    assert np.abs(np.linalg.norm(surface.vertices - CENTRE, axis=1) - RADIUS).mean() < 3e-4
    assert is_closed(surface.faces)
    assert np.linalg.det(surface.vertices[surface.faces]).sum() / 6 == pytest.approx(
        4.189 * RADIUS**3, rel=0.02
    )
    assert np.abs(surface.colors - ORANGE / 255).max() < 1e-4
    assert len(volume.extract(min_confidence=surface.confidence.max() + 1).faces) == 0


def test_blocks_are_made_only_near_the_surface_even_when_the_search_overflows(device):
    view, volume = view_of_ball((1, 0, 0.2)), TsdfVolume(0.003, 0.009, device)
    volume._search_capacity = 4
    volume.integrate(view)
    positions = volume.positions()
    assert np.abs(np.linalg.norm(positions - CENTRE, axis=2) - RADIUS).min(axis=1).max() < 0.012
    v, u = np.nonzero(view.depth)
    points = np.stack([u, v, np.ones_like(u)], 1) @ np.linalg.inv(INTRINSICS).T * view.depth[v, u, None]
    points = points @ view.world_from_camera[:3, :3].T + view.world_from_camera[:3, 3]
    assert KDTree(positions.reshape(-1, 3)).query(points, p=np.inf)[0].max() <= 0.00151


def test_any_field_gives_a_closed_mesh_with_the_twins_vertices(device):
    field = torch.ones(24, 24, 24)
    field[1:-1, 1:-1, 1:-1] = torch.randn(22, 22, 22, generator=torch.Generator().manual_seed(0))
    volume = TsdfVolume(1.0, 1.0, device)
    volume.cover(np.full(3, -8.0), np.full(3, 15.0))
    x, y, z = torch.tensor(volume.positions() + 8).long().unbind(2)
    volume.voxels[:, DISTANCE], volume.voxels[:, CONFIDENCE] = field[x, y, z].to(device), 1.0
    surface, expected = volume.extract(), twins.surface_vertices(field).numpy() - 8
    assert len(surface.vertices) == len(expected)
    assert KDTree(surface.vertices).query(expected)[0].max() < 1e-4
    assert is_closed(surface.faces)


def test_an_empty_volume_has_no_surface(device):
    volume, view = TsdfVolume(0.01, 0.03, device), view_of_ball((1, 0, 0))
    view.depth[:] = 0
    volume.integrate(view)
    assert volume.extract().faces.shape == (0, 3)


def test_reserving_makes_the_blocks_that_fusing_would_and_fuses_nothing(device):
    reserved, fused = (TsdfVolume(0.01, 0.03, device) for _ in range(2))
    view = view_of_ball((1, 0, 0))
    reserved.reserve(view)
    fused.integrate(view)
    assert not reserved.voxels.any()
    reserved.carve(view)
    assert fused.voxels.any()
    assert torch.equal(reserved.voxels, fused.voxels)
