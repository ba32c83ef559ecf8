from dataclasses import replace

import numpy as np
import pytest
import torch

from cuda_kernels.gaussians import concatenate
from reconstruct.core.transforms import look_at
from reconstruct.scene.splat_operations import make_disc_splats, select_splats
from reconstruct.splats.background_inpainting import inpaint_background
from reconstruct.splats.quilting import inpaint_image
from tests.reconstruct.splats.textured_room import (
    CAMERAS,
    VOXEL,
    WALL_Y,
    draw,
    look_down_on,
    make_box,
    make_room,
    paint_grain,
    sample_rectangle,
    scan_room,
)

ROWS, COLUMNS = np.indices((130, 130))
HOLE = np.hypot(ROWS - 65, COLUMNS - 60) < 20


def inpaint(scanned, bodies, owner=0):
    result = inpaint_background(scanned, bodies, CAMERAS, VOXEL)
    return select_splats(result.splats, result.owners == owner)


def measure_fill_error(gray):
    truth = np.dstack([gray] * 3).astype(np.float32)
    filled = inpaint_image(np.where(HOLE[..., None], np.float32(1), truth), ~HOLE, HOLE)
    assert (filled[~HOLE] == truth[~HOLE]).all()
    return np.abs(filled - truth)[HOLE].mean()


def test_a_checkerboard_continues_through_a_hole_under_uneven_light():
    assert measure_fill_error(0.2 + 0.3 * ((ROWS // 9 + COLUMNS // 9) % 2) + 0.002 * COLUMNS) < 0.01


def test_a_lone_strip_of_tape_is_joined_across_a_hole_and_not_scattered():
    on_tape = (np.abs(0.8 * (ROWS - 65) - 0.6 * (COLUMNS - 60)) < 5) & (np.abs(COLUMNS - 60) < 30)
    assert measure_fill_error(0.7 - 0.6 * on_tape) < 0.03  # Without the tape, the error is 0.19.


def test_a_hole_with_too_little_around_it_for_a_patch_is_filled_smoothly():
    known = (np.hypot(ROWS - 65, COLUMNS - 60) < 23) & ~HOLE
    filled = inpaint_image(np.where(known[..., None], 0.4, np.zeros(3)), known, HOLE)
    assert np.abs(filled[HOLE] - 0.4).max() < 1e-3


@pytest.mark.slow
def test_grain_continues_under_an_object_without_its_shadow_and_the_same_every_time():
    def paint_shadowed(points):
        beside = (np.abs(points[:, :2] - (0, -0.05)) < 0.03 + 0.015).all(axis=1)
        return paint_grain(points) * np.where(beside[:, None], (0.7, 0.45, 0.45), 1)

    box = make_box((-0.03, -0.08, 0), (0.06, 0.06, 0.03))
    scanned = scan_room(make_room(paint_shadowed), [box])
    first, second = (inpaint(scanned, [box]) for _ in range(2))
    assert all(map(torch.equal, first.tensors(), second.tensors()))
    (color, opacity, depth), truth = (draw(splats, look_down_on(0, -0.05)) for splats in (first, make_room()))
    assert np.abs(color - truth[0]).mean() < 0.025  # The stripes alone are 0.055 from their mean.
    assert opacity.min() > 0.9 and np.abs(depth - truth[2]).max() < VOXEL
    places, is_inferred = first.means.numpy()[:, :2] - (0, -0.05), first.is_inferred().numpy()
    assert is_inferred[np.abs(places).max(axis=1) < 0.03].all()
    assert not is_inferred[np.abs(places).max(axis=1) > 0.12].any()


@pytest.mark.slow
def test_the_wall_and_the_table_behind_a_tall_object_continue_in_shape_and_pattern():
    box, room = make_box((-0.05, 0.08, 0), (0.1, 0.05, 0.16)), make_room()
    scanned = scan_room(room, [box])
    filled, bare = inpaint(scanned, [box]), select_splats(scanned.splats, scanned.owners == 0)
    for camera in (
        CAMERAS[1],
        CAMERAS[1]._replace(world_from_camera=look_at((0.1, -0.1, 0.2), (0, WALL_Y, 0))),
    ):
        (color, opacity, depth), truth = draw(filled, camera), draw(room, camera)
        hole = (draw(bare, camera)[1] < 0.5) & (truth[1] > 0.99)
        assert hole.sum() > 200 and (opacity[hole] > 0.9).mean() > 0.99
        assert np.quantile(np.abs(depth - truth[2])[hole], 0.95) < 0.01
        assert np.abs(color - truth[0])[hole].mean() < 0.04


@pytest.mark.slow
def test_the_table_ends_at_its_edge_under_an_object_that_overhangs_it():
    floor = sample_rectangle((-0.4, -0.3, -0.1), np.array([0.8, 0, 0]), np.array([0, 0.7, 0]), 0.01)
    room = concatenate([make_room(), make_disc_splats(*floor, np.full((len(floor[0]), 3), 0.2), 0.007)])
    box = make_box((-0.03, -0.24, 0), (0.06, 0.1, 0.02))
    cameras = [look_down_on(x, -0.2, distance=0.4) for x in (-0.1, 0.1)]
    result = inpaint_background(scan_room(room, [box]), [box], [*CAMERAS, *cameras], VOXEL)
    patch = select_splats(result.splats, result.inpainted).means.numpy()
    assert -0.2 - 5 * VOXEL < patch[patch[:, 2] > -0.05, 1].min() < -0.2 + 3 * VOXEL


@pytest.mark.slow
def test_the_top_of_an_object_under_another_is_patched_and_the_patch_moves_with_it():
    board = make_box((-0.12, -0.15, 0), (0.24, 0.2, 0.03))
    block = make_box((-0.02, -0.07, 0.03), (0.04, 0.04, 0.02), supporting_body=1)
    scanned = scan_room(make_room(), [board, block], paint_grain)
    truth = select_splats(scanned.splats, scanned.owners == 1)
    under = (scanned.splats.means[:, :2] - torch.tensor([0, -0.05])).abs().amax(dim=1) < 0.02
    under &= scanned.splats.means[:, 2] > 0.025
    smeared = replace(scanned.splats, sh_dc=scanned.splats.sh_dc * ~under[:, None])
    patched = inpaint(replace(scanned, splats=smeared), [board, block], owner=1)
    camera = look_down_on(0, -0.05, 0.03, 0.06)
    assert np.abs(draw(patched, camera)[0] - draw(truth, camera)[0]).mean() < 0.02
    assert np.abs(patched.means.numpy() - (0, -0.05, 0.015)).max(axis=0) == pytest.approx(
        (0.12, 0.1, 0.015), abs=0.002
    )
