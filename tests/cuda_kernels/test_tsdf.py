from collections import Counter
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from cuda_kernels import tsdf
from cuda_kernels.tsdf import CONFIDENCE, DISTANCE, DepthView, DeviceView, TsdfVolume
from reconstruct.core.transforms import look_at
from tests.cuda_kernels import reference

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


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (150, 166, 3), dtype=np.uint8)


def assert_same_volume(a, b):
    first, second = (np.argsort(volume.keys()) for volume in (a, b))
    assert np.array_equal(a.keys()[first], b.keys()[second])
    assert torch.equal(a.voxels[first], b.voxels[second])


def test_voxels_match_the_reference(device):
    rng = np.random.default_rng(0)
    colors = [rng.integers(0, 256, (150, 120, 3), dtype=np.uint8), None, np.tile(ORANGE, (150, 166, 1))]
    views = [view_of_ball(d, c) for d, c in zip([(1, 0, 0.2), (1, 1, 0), (0, 1, 1)], colors, strict=True)]
    views[0].depth[30:35, 40:45] = np.nan
    volume = TsdfVolume(0.01, 0.03, device)
    volume.cover(CENTRE - 0.1, CENTRE + 0.1)
    for view in views:
        volume.carve(view)
    expected = reference.fuse(torch.tensor(volume.positions().reshape(-1, 3)), views, 0.03)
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


def test_blocks_are_made_only_near_the_surface_even_when_the_table_overflows(device):
    view, volume = view_of_ball((1, 0, 0.2)), TsdfVolume(0.003, 0.009, device, capacity=1)
    volume.integrate(view)
    positions = volume.positions()
    assert np.abs(np.linalg.norm(positions - CENTRE, axis=2) - RADIUS).min(axis=1).max() < 0.012
    v, u = np.nonzero(view.depth)
    points = np.stack([u, v, np.ones_like(u)], 1) @ np.linalg.inv(INTRINSICS).T * view.depth[v, u, None]
    points = points @ view.world_from_camera[:3, :3].T + view.world_from_camera[:3, 3]
    assert KDTree(positions.reshape(-1, 3)).query(points, p=np.inf)[0].max() <= 0.00151


@pytest.mark.slow
def test_any_field_gives_a_closed_mesh_with_the_reference_vertices(device):
    field = torch.ones(24, 24, 24)
    field[1:-1, 1:-1, 1:-1] = torch.randn(22, 22, 22, generator=torch.Generator().manual_seed(0))
    volume = TsdfVolume(1.0, 1.0, device)
    volume.cover(np.full(3, -8.0), np.full(3, 15.0))
    x, y, z = torch.tensor(volume.positions() + 8).long().unbind(2)
    volume.voxels[:, DISTANCE], volume.voxels[:, CONFIDENCE] = field[x, y, z].to(device), 1.0
    surface, expected = volume.extract(), reference.surface_vertices(field).numpy() - 8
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
    assert_same_volume(reserved, fused)


def test_reserving_leaves_out_depth_beyond_its_reach(device):
    limited, cut = (TsdfVolume(0.004, 0.012, device) for _ in range(2))
    view = view_of_ball((1, 0, 0))
    limited.reserve(view, reach=0.33)
    cut.reserve(replace(view, depth=view.depth * (view.depth < 0.33)))
    assert_same_volume(limited, cut)
    cut.reserve(view)
    assert 0 < limited.block_count < cut.block_count


def test_frames_queued_past_an_overflow_are_each_fused_once(device, monkeypatch):
    monkeypatch.setattr(tsdf, "MAX_QUEUED_SEARCHES", 3)
    views = [view_of_ball(direction, noise(1)) for direction in [(1, 0, 0), (1, 0.1, 0), *-np.eye(3)]]
    roomy = TsdfVolume(0.008, 0.024, device)
    roomy.integrate(views[0])
    tight = TsdfVolume(0.008, 0.024, device, capacity=roomy.block_count + 1)
    for view in views[1:]:
        roomy.integrate(view)
    tight.integrate(*views)
    assert_same_volume(tight, roomy)


def test_frames_may_be_tensors_of_any_layout(device):
    view, volumes = view_of_ball((1, 1, 0), noise(2)), [TsdfVolume(0.01, 0.03, device) for _ in range(2)]
    depth, confidence, color = (
        torch.tensor(image.swapaxes(0, 1).copy(), device=device).transpose(0, 1)
        for image in (view.depth, view.confidence, view.color)
    )
    camera = (view.intrinsics, view.world_from_camera)
    volumes[0].integrate(DeviceView(device, depth, *camera, confidence, color, view.color_intrinsics))
    volumes[1].integrate(view)
    assert_same_volume(*volumes)


def test_the_mesh_does_not_depend_on_the_order_in_which_blocks_were_made(device):
    views, surfaces = [view_of_ball(direction, noise(3)) for direction in np.eye(3)], []
    for order in (views, views[::-1]):
        volume = TsdfVolume(0.01, 0.03, device)
        volume.reserve(*order)
        volume.carve(views[0])
        surfaces.append(volume.extract())
    assert len(surfaces[0].faces) > 100
    np.testing.assert_equal(*map(asdict, surfaces))


def test_the_cpu_repeats_bit_for_bit_whatever_the_thread_count():
    views, threads, volumes = [view_of_ball(d, noise(4)) for d in np.eye(3)], torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        volumes.append(TsdfVolume(0.002, 0.006))
        volumes[-1].integrate(*views)
    torch.set_num_threads(threads)
    assert np.array_equal(volumes[0].keys(), volumes[1].keys())
    assert torch.equal(volumes[0].voxels, volumes[1].voxels)


@pytest.mark.parametrize("image", ["depth", "confidence"])
def test_readings_that_are_not_positive_and_finite_count_as_unknown(device, image):
    volumes = [TsdfVolume(0.01, 0.03, device) for _ in range(2)]
    for volume, readings in zip(volumes, ([np.nan, np.inf, -np.inf, -1.0, 3e38], 0), strict=True):
        view = view_of_ball((1, 0, 0), noise(5))
        getattr(view, image)[25:50, 38:43] = readings
        volume.integrate(view)
    assert_same_volume(*volumes)


def test_a_frame_of_one_pixel_paints_with_that_pixel(device):
    volume, pinhole = TsdfVolume(0.01, 0.03, device), np.diag([4.0, 4.0, 1.0])
    volume.integrate(
        DepthView(np.full((1, 1), 0.403), pinhole, np.eye(4), np.ones((1, 1)), ORANGE[None, None])
    )
    surface = volume.extract()
    assert len(surface.faces) > 0
    assert np.allclose(surface.vertices[:, 2], 0.403, atol=1e-5)
    assert np.allclose(surface.colors, ORANGE / 255, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"world_from_camera": np.full((4, 4), np.nan)}, "finite"),
        ({"intrinsics": np.diag([np.inf, 1, 1])}, "finite"),
        ({"color_intrinsics": np.diag([1, np.nan, 1])}, "finite"),
        ({"intrinsics": np.diag([1e300, 1, 1])}, "single precision"),
        ({"world_from_camera": np.zeros((4, 4))}, "invertible"),
        ({"intrinsics": np.diag([0.0, 1, 1])}, "invertible"),
        ({"world_from_camera": np.eye(3)}, "4x4"),
        ({"depth": np.zeros((0, 5)), "confidence": np.zeros((0, 5))}, "pixels"),
    ],
)
def test_a_bad_frame_is_refused_and_those_before_it_are_kept(change, complaint):
    view, volumes = view_of_ball((1, 0, 0)), [TsdfVolume(0.01, 0.03) for _ in range(2)]
    with pytest.raises(ValueError, match=complaint):
        volumes[0].integrate(view, replace(view, **change))
    volumes[1].integrate(view)
    assert_same_volume(*volumes)


def test_volumes_that_cannot_be_held_are_refused(monkeypatch):
    for voxel, truncation in [(0, 1), (np.nan, 1), (1, 0.5), (1e-9, 1), (np.inf, np.inf)]:
        with pytest.raises(ValueError, match="voxel size"):
            TsdfVolume(voxel, truncation)
    volume = TsdfVolume(0.001, 0.003)
    with pytest.raises(ValueError, match="beyond the reach"):
        volume.cover(np.zeros(3), np.full(3, np.nan))
    with pytest.raises(MemoryError, match="larger voxels"):
        volume.cover(np.zeros(3), np.full(3, 100.0))
    monkeypatch.setattr(tsdf, "MAX_BLOCKS", 300)
    with pytest.raises(MemoryError, match="larger voxels"):
        volume.integrate(view_of_ball((1, 0, 0)))
