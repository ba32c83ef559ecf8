from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from cuda_kernels.gaussians import concatenate
from cuda_kernels.rasterize import render
from cuda_kernels.views import Views
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.transforms import look_at, make_pose
from reconstruct.scene.splat_operations import make_disc_splats
from reconstruct.splats.fill.coverage import Viewpoint
from reconstruct.splats.fill.room import fill_unseen

SIDE = 64
LENS = make_centered_intrinsics(45, SIDE, SIDE)
VIEWPOINTS = [Viewpoint(LENS, look_at((x, -0.45, 0.5), (x, 0, 0)), (SIDE, SIDE)) for x in (-0.1, 0.2, 0.45)]
WOOD, FLOOR, WALL = np.array([(0.6, 0.4, 0.2), (0.1, 0.3, 0.1), (0.5, 0.6, 0.9)])
NOTHING = np.zeros((0, 3))


def make_sheet(xs, ys, zs, step, color, stripes=0.0):
    """A rectangle of discs. One of the three ranges is a single number."""
    axes = [np.arange(*ends, step) if isinstance(ends, tuple) else [ends] for ends in (xs, ys, zs)]
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    normals = np.tile([float(len(axis) == 1) for axis in axes], (len(points), 1))
    return make_disc_splats(points, normals, color + stripes * np.sin(250 * points[:, 1:2]), 0.7 * step)


@pytest.fixture(scope="module")
def scanned():
    """A striped table whose edge at x = 0.3 was seen, some floor beyond that edge, and a piece of wall."""
    table = make_sheet((-0.3, 0.3), (-0.3, 0.5), 0, 0.006, WOOD, stripes=0.08)
    floor = make_sheet((0.2, 1.6), (-0.4, 0.5), -0.7, 0.03, FLOOR)
    return concatenate([table, floor, make_sheet((-0.4, 0.6), 0.5, (0.0, 0.4), 0.015, WALL)])


@pytest.fixture(scope="module")
def fill(scanned):
    return fill_unseen(scanned, VIEWPOINTS, np.zeros(3), NOTHING)


def view(splats, pose, lens=LENS):
    image = render(splats, Views.from_poses(lens, pose, SIDE, SIDE))
    return image.color[0].permute(1, 2, 0).numpy(), image.depth[0].numpy(), image.opacity[0].numpy()


def probe(splats, eye, target):
    color, depth, _ = view(
        splats, look_at(eye, target, up=(0.3, 0.2, 1)), make_centered_intrinsics(200, 64, 64)
    )
    return color, np.median(depth)


def test_no_direction_shows_a_void(scanned, fill):
    whole = concatenate([scanned, fill])
    for rotation in Rotation.random(24, rng=0).as_matrix():
        _, depth, opacity = view(whole, make_pose(rotation, (0.1, -0.2, 0.3)))
        assert opacity.min() > 0.9 and depth.min() > 0.1
    assert fill.is_inferred().all() and len(fill) < 25_000


def test_what_the_scan_saw_is_not_covered(scanned, fill):
    for viewpoint in VIEWPOINTS:
        color, depth, opacity = view(scanned, viewpoint.scene_from_camera)
        filled_color, filled_depth, _ = view(concatenate([scanned, fill]), viewpoint.scene_from_camera)
        seen = opacity > 0.98
        # A splat's soft edge may reach over an outline of what was seen.
        assert (np.abs(filled_color - color).max(axis=2)[seen] > 0.05).mean() < 0.03
        assert np.abs(filled_color - color)[seen].mean() < 0.01
        assert np.quantile((depth - filled_depth)[seen], 0.99) < 0.01


def test_the_table_continues_with_its_texture_but_not_past_its_seen_edge(fill):
    color, depth = probe(fill, (-0.55, 0, 0.5), (-0.55, 0, 0))
    assert depth == pytest.approx(0.5, abs=0.015)
    assert color.mean(axis=(0, 1)) == pytest.approx(WOOD, abs=0.05)
    assert color[..., 0].std() > 0.015
    # The scan saw neither this part of the edge nor the floor there.
    color, depth = probe(fill, (0.45, -0.8, 0.5), (0.45, -0.8, 0))
    assert depth == pytest.approx(1.2, abs=0.05)
    assert color.mean(axis=(0, 1)) == pytest.approx(FLOOR, abs=0.05)


def test_a_wall_continues_unless_something_must_stand_behind_it(scanned, fill):
    color, depth = probe(fill, (0, 0, 1), (0, 1, 1))
    assert depth == pytest.approx(0.5, abs=0.04)
    assert color.mean(axis=(0, 1)) == pytest.approx(WALL, abs=0.05)
    cleared = fill_unseen(scanned, VIEWPOINTS, np.zeros(3), np.array([(0, 3.0, 1.0)]))
    assert probe(cleared, (0, 0, 1), (0, 1, 1))[1] > 3.5


def test_a_support_without_a_seen_edge_is_the_floor_and_nothing_veils_it():
    table = make_sheet((-0.5, 0.8), (-0.5, 0.5), 0, 0.012, WOOD)
    fill = fill_unseen(table, VIEWPOINTS, np.zeros(3), NOTHING)
    assert probe(fill, (-1.5, 0, 0.5), (-1.5, 0, 0))[1] == pytest.approx(0.5, abs=0.01)
    white = replace(fill, sh_dc=torch.full_like(fill.sh_dc, 10.0))
    for eye in ((-0.5, -0.2, 0.5), (0.1, 0.1, 0.1), (0.7, 0.3, 0.4)):
        color = probe(concatenate([table, white]), eye, (0, 0, 0))[0]
        assert np.abs(color - WOOD).max() < 0.06


def test_the_fill_repeats(scanned, fill):
    again = fill_unseen(scanned, VIEWPOINTS, np.zeros(3), NOTHING)
    assert all(map(torch.equal, again.tensors(), fill.tensors()))


@pytest.mark.parametrize("count", [0, 3])
def test_a_background_with_almost_nothing_gets_a_room(scanned, count):
    fill = fill_unseen(scanned[:count], VIEWPOINTS[:1], np.zeros(3), NOTHING)
    assert view(fill, VIEWPOINTS[0].scene_from_camera)[2].min() > 0.9
