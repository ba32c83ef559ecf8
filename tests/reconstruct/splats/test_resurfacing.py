import numpy as np
import pytest
import torch

from cuda_kernels.gaussians import SH_DC, concatenate
from cuda_kernels.tsdf import DepthView
from reconstruct.core.pinhole import make_centered_intrinsics
from reconstruct.core.surface_points import SurfacePoints
from reconstruct.core.transforms import look_at
from reconstruct.scene.splat_operations import (
    compute_splat_axes,
    get_splat_colors,
    make_disc_splats,
    select_splats,
)
from reconstruct.splats.lighting import OVERHEAD_LIGHT, StaticShadows
from reconstruct.splats.object_surface import ObjectSurface
from reconstruct.splats.occlusion import ScanCamera
from reconstruct.splats.resurfacing import close_object
from reconstruct.splats.separation import confine_objects, remove_outline_depth, separate_splats
from reconstruct.splats.texture_completion import complete_texture
from tests.reconstruct.splats.textured_room import VOXEL, draw, make_box, sample_rectangle

TABLE, RED, WHITE, BLUE = np.array([(0.1, 0.7, 0.2), (0.9, 0.1, 0.1), (0.9, 0.9, 0.9), (0.1, 0.1, 0.9)])
RADIUS, HEIGHT = 0.03, 0.08
LENS = make_centered_intrinsics(300, 120, 120)
FROM_THE_FRONT = [
    ScanCamera(LENS, look_at((x, -0.3, 0.25), (0, 0, 0.03)), (120, 120)) for x in (-0.1, 0, 0.1)
]


def make_can(radius=RADIUS):
    angles, heights = np.meshgrid(np.linspace(0, 2 * np.pi, 96, endpoint=False), np.linspace(0, HEIGHT, 41))
    outward = np.column_stack([np.cos(angles.ravel()), np.sin(angles.ravel()), 0 * angles.ravel()])
    grid = np.mgrid[-radius:radius:0.002, -radius:radius:0.002, 0:1].reshape(3, -1).T
    disc = grid[np.linalg.norm(grid, axis=1) < radius - 0.001]
    points = np.vstack([radius * outward + np.outer(heights, (0, 0, 1)), disc, np.add(disc, (0, 0, HEIGHT))])
    normals = np.vstack([outward, np.repeat([(0, 0, -1), (0, 0, 1)], len(disc), axis=0)])
    is_rim = (np.abs(points[:, 2] - HEIGHT / 2) > HEIGHT / 2 - 0.001) & (normals[:, 2] == 0)
    normals[is_rim] = (normals[is_rim] + np.sign(points[is_rim] - HEIGHT / 2) * (0, 0, 1)) / np.sqrt(2)
    return SurfacePoints(points, normals, 0.002)


def paint_can(points):
    return np.where(np.abs(points[:, 2:] - 0.04) < 0.012, WHITE, RED)


def scan_can(shape):
    """Separate a can that was seen from the front. Its back and its fringe have the color of the table."""
    can = make_can()
    is_front = (can.normals @ (0, -0.77, 0.64) > -0.1)[:, None]
    table = sample_rectangle((-0.12, -0.12, 0), np.array([0.24, 0, 0]), np.array([0, 0.36, 0]))
    fringe = np.flatnonzero(np.abs(can.normals[:, 0]) > 0.99)[::9]
    parts = [
        make_disc_splats(can.points, can.normals, np.where(is_front, paint_can(can.points), TABLE), 0.0014),
        make_disc_splats(*table, np.tile(TABLE, (len(table[0]), 1)), 0.7 * VOXEL),
        make_disc_splats(
            can.points[fringe] * (1.3, 1, 1),
            can.normals[fringe][:, [1, 0, 2]],
            0 * can.points[fringe] + TABLE,
            0.002,
        ),
    ]
    shadows = StaticShadows(OVERHEAD_LIGHT, [[], []], np.tile(np.eye(4), (2, 1, 1)))
    return separate_splats(concatenate(parts), [shape], VOXEL, shadows, FROM_THE_FRONT)


@pytest.fixture(scope="module")
def separated():
    return scan_can(make_can())


def look_from(eye):
    return ScanCamera(make_centered_intrinsics(90, 120, 120), look_at(eye, (0, 0, HEIGHT / 2)), (120, 120))


@pytest.mark.parametrize("eye", [(0, 0.1, 0.04), (0.1, 0, 0.05), (0, -0.1, 0.08), (0.03, 0.03, -0.07)])
def test_a_lifted_can_looks_like_itself_from_close_by_on_every_side(separated, eye):
    can = make_can()
    truth, inside, _ = draw(
        make_disc_splats(can.points, can.normals, paint_can(can.points), 0.0014), look_from(eye)
    )
    color, opacity, _ = draw(select_splats(separated.splats, separated.owners == 1), look_from(eye))
    assert np.mean(opacity[inside > 0.999] > 0.95) > 0.97
    assert np.sum(opacity[inside < 0.01] > 0.2) < 0.01 * np.sum(inside > 0.5)
    assert (color[..., 1] - color[..., 0]).max() < 0.1  # Only the table is green.
    assert np.abs(color - truth)[inside > 0.999].mean() < 0.05  # The white band goes all round.


def test_guesses_are_marked_and_lie_flat_and_those_out_of_sight_are_frozen(separated):
    own = select_splats(separated.splats, separated.owners == 1)
    means, is_guess = own.means.numpy(), own.is_inferred().numpy()
    is_side = np.abs(means[:, 2] - 0.04) < 0.025
    is_back, is_front = is_side & (means[:, 1] > 0.025), is_side & (means[:, 1] < -0.025)
    assert is_guess[is_back].all() and not is_guess[is_front].any()
    assert separated.frozen[separated.owners == 1][is_back].all()
    thin_axes = compute_splat_axes(own).numpy()[np.arange(len(own)), :, own.log_scales.argmin(dim=1).numpy()]
    assert np.abs(np.sum(thin_axes * means * (1, 1, 0), axis=1))[is_side].min() > 0.6 * RADIUS


@pytest.mark.slow
def test_the_guess_for_too_large_a_shape_stays_within_the_photos_silhouettes():
    separated, can = scan_can(make_can(RADIUS + 2 * VOXEL)), make_can()
    own = select_splats(separated.splats, separated.owners == 1)
    inside = draw(make_disc_splats(can.points, can.normals, 0 * can.points, 0.0014), FROM_THE_FRONT[1])[1]
    opacity = draw(own, FROM_THE_FRONT[1])[1]
    assert np.sum((opacity > 0.5) & (inside < 0.5)) < 0.1 * np.sum(inside > 0.5)  # The shape has 25% more.


def test_training_cannot_grow_a_fringe_but_can_change_what_was_seen(separated):
    splats = separated.splats.map(torch.clone)
    means, is_trained = splats.means.numpy(), (separated.owners == 1) & ~splats.is_inferred().numpy()
    rim, face = (
        np.where(is_trained, np.linalg.norm(means - at, axis=1), 1).argmin()
        for at in [(0.03, 0, 0.015), (0, -0.03, 0.06)]
    )
    splats.sh_dc[[rim, face]] = torch.tensor((np.array([TABLE, BLUE]) - 0.5) / SH_DC).float()
    splats.means[rim, 0] += 0.03
    splats.log_scales[rim] += 3
    confine_objects(separated, splats)
    assert splats.means[rim, 0] < RADIUS + 5 * VOXEL and splats.log_scales[rim].exp().max() < 0.011
    assert get_splat_colors(splats)[rim, 1] < 0.25
    assert splats.opacity_logits[rim] < separated.splats.opacity_logits[rim] - 1
    np.testing.assert_allclose(get_splat_colors(splats)[face], BLUE, atol=1e-5)


def test_an_underside_gets_the_grain_and_the_main_color_of_the_sides():
    surface = ObjectSurface.from_body(make_box((0, 0, 0), (0.1, 0.08, 0.05)), VOXEL)
    random, seen = np.random.default_rng(0), surface.points[:, 2] > 0.004
    colors = 0.6 + 0.05 * random.normal(size=(len(surface), 1)) * np.ones(3)
    colors[np.linalg.norm(surface.points - (0.05, 0, 0), axis=1) < 0.012] = BLUE  # A stain at the foot.
    underside = complete_texture(surface, colors * seen[:, None], seen)[surface.normals[:, 2] < -0.99]
    assert np.quantile(np.ptp(underside, axis=1), 0.9) < 0.05
    assert abs(underside.mean() - 0.6) < 0.03 and 0.02 < underside[:, 0].std() < 0.08


def test_a_cut_face_is_closed_in_the_colors_around_it():
    whole, half = make_box((0, 0, 0), (0.06, 0.06, 0.06)), make_box((0, 0, 0), (0.06, 0.06, 0.03))
    splats = make_disc_splats(whole.points, whole.normals, 0 * whole.points + RED, 0.7 * VOXEL)
    lower = select_splats(splats, whole.points[:, 2] < 0.03)
    closed = close_object(lower, ObjectSurface.from_body(half, VOXEL))
    camera = ScanCamera(LENS, look_at((0.03, 0.03, 0.2), (0.03, 0.03, 0)), (120, 120))
    color, _, depth = draw(closed[closed.is_inferred()], camera)
    assert np.abs(depth[25:95, 25:95] - 0.17).max() < VOXEL
    assert np.abs(color[25:95, 25:95] - RED).max() < 0.1


def test_depth_does_not_hold_up_the_outline(separated):
    camera = FROM_THE_FRONT[1]
    depth = draw(separated.splats, camera)[2]
    view = DepthView(depth, LENS, camera.world_from_camera, np.ones_like(depth))
    is_known = remove_outline_depth(view, separated).depth[60] > 0
    assert is_known[[10, 60, 110]].all() and not is_known[[34, 37, 83, 86]].any()
