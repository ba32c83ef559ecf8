from typing import NamedTuple

import numpy as np
import pytest
import shapely
import shapely.affinity

from reconstruct.core.pinhole import make_pixel_rays
from reconstruct.core.transforms import look_at
from reconstruct.fusion.supports import fit_supports
from reconstruct.scene.supports import decompose_support, distance_outside_support, get_top_corners

INTRINSICS = np.array([[260.0, 0, 159.5], [0, 260.0, 119.5], [0, 0, 1]])
NOISE_M = 0.002
FLOOR_M = -0.7


def placed(shape):
    return shapely.affinity.translate(shapely.affinity.rotate(shape, 25, origin=(0, 0)), 0.04, -0.03)


RECTANGLE = placed(shapely.box(-0.4, -0.3, 0.4, 0.3))
ROUND = placed(shapely.Point(0, 0).buffer(0.3, quad_segs=64))
OVAL = placed(shapely.affinity.scale(shapely.Point(0, 0).buffer(0.3, quad_segs=64), 1.4, 0.9))
L_SHAPE = placed(shapely.box(-0.4, -0.4, 0.4, 0.4).difference(shapely.box(0, 0, 1, 1)))
SINK = placed(shapely.box(-0.4, -0.3, 0.4, 0.3).difference(shapely.box(0, -0.1, 0.25, 0.1)))


class View(NamedTuple):
    depth: np.ndarray
    intrinsics: np.ndarray
    world_from_camera: np.ndarray


def orbit(count=8):
    return [(0.8 * np.cos(a), 0.8 * np.sin(a), 0.9) for a in np.linspace(0, 2 * np.pi, count, endpoint=False)]


def scan(table, eyes, floor=True, blind=None, covered=None):
    """Depth of a top over a floor. `blind` gives no depth, and a lid 10 cm above `covered` hides things."""
    rng, views, points = np.random.default_rng(0), [], []
    for eye in eyes:
        pose = look_at(eye, (0, 0, 0))
        directions = make_pixel_rays(INTRINSICS, (240, 320)) @ pose[:3, :3].T

        def meet(height, shape, eye=eye, directions=directions):
            depth = (height - eye[2]) / directions[..., 2]
            at = eye + depth[..., None] * directions
            return depth, at, shapely.contains_xy(shape or shapely.Polygon(), at[..., 0], at[..., 1])

        to_top, at, on_top = meet(0.0, table)
        to_lid, _, on_lid = meet(0.1, covered)
        depth = np.where(on_top, to_top, meet(FLOOR_M, None)[0] * floor)
        depth = np.where(on_lid, to_lid, np.where(meet(0.0, blind)[2], 0, depth))
        noisy = np.where(depth > 0, depth + rng.normal(0, NOISE_M, depth.shape), 0)
        views.append(View(noisy.astype(np.float32), INTRINSICS, pose))
        points.append(at[on_top & ~on_lid & (depth > 0)][::3])
    return np.vstack(points), views


def fitted(table, eyes=None, feet=(), **options):
    points, views = scan(table, eyes or orbit(), **options)
    (support,) = fit_supports(points, feet, 0.0, 0.05, views, 2 * NOISE_M)
    return support


def edge_error(support, table):
    edge = shapely.get_coordinates(table.boundary.segmentize(0.01))
    from_truth = np.abs(distance_outside_support(support, np.pad(edge, ((0, 0), (0, 1)))))
    return max(
        from_truth.max(), table.boundary.distance(shapely.points(get_top_corners(support)[:, :2])).max()
    )


@pytest.mark.slow
@pytest.mark.parametrize("floor", [True, False])
@pytest.mark.parametrize(
    ("table", "pieces"), [(ROUND, 1), (OVAL, 1), (L_SHAPE, 2)], ids=["round", "oval", "L"]
)
def test_the_outline_follows_the_table_in_few_pieces(table, pieces, floor):
    support = fitted(table, floor=floor)
    assert edge_error(support, table) < 0.008
    assert len(decompose_support(support)) == pieces


@pytest.mark.parametrize("eyes", [orbit(), orbit(1)], ids=["orbit", "one frame"])
def test_a_rectangular_table_is_a_box_whatever_hides_parts_of_it(eyes):
    blind, covered = placed(shapely.box(0.1, 0.2, 0.25, 0.35)), placed(shapely.box(-0.35, -0.25, -0.1, 0))
    support = fitted(RECTANGLE, eyes, blind=blind.intersection(RECTANGLE), covered=covered)
    assert support.outline is None
    assert edge_error(support, RECTANGLE) < 0.01


def test_the_hidden_edge_of_a_round_table_is_completed_from_one_frame():
    support = fitted(
        ROUND, orbit(1), blind=shapely.box(0, 0, 0.1, 0.1), covered=shapely.box(-0.3, -0.2, 0, 0.1)
    )
    assert edge_error(support, ROUND) < 0.008


@pytest.mark.slow
def test_an_opening_is_cut_unless_an_object_stands_over_it_as_on_glass():
    middle = np.array([*placed(shapely.Point(0.125, 0)).coords[0], 0])
    support = fitted(SINK)
    assert distance_outside_support(support, middle) == pytest.approx(0.1, abs=0.008)
    assert edge_error(support, SINK) < 0.008
    assert fitted(SINK, feet=[middle + np.array([(0.02, 0.02, 0), (-0.02, -0.02, 0)])]).outline is None


def test_tables_at_one_height_are_separate_supports_with_their_own_shapes():
    tables = [shapely.box(-0.45, -0.25, 0.02, 0.25), shapely.Point(0.3, 0).buffer(0.18, quad_segs=64)]
    points, views = scan(placed(shapely.union_all(tables)), orbit())
    supports = fit_supports(points, [], 0.0, 0.05, views, 2 * NOISE_M)
    assert [support.outline is None for support in supports] == [True, False]
    for support, table in zip(supports, tables, strict=True):
        assert edge_error(support, placed(table)) < 0.008


def test_without_views_or_with_few_points_it_is_the_rectangle_around_them():
    corners = np.array([(0, 0, 0.3), (0.2, 0, 0.3), (0.2, 0.1, 0.3), (0, 0.1, 0.3)])
    for views in ([], scan(ROUND, orbit(3))[1]):
        (support,) = fit_supports(corners, [], 0.3, 0.012, views, 0.004)
        assert support.outline is None
        assert support.size == pytest.approx([0.2, 0.1, 0.012], abs=1e-5)
    assert fit_supports(corners[:1], [], 0.3, 0.012, [], 0.004)[0].size == pytest.approx([0.012] * 3)


def test_a_ragged_edge_is_filled_rather_than_cut():
    bites = [shapely.box(x, y, x + 0.06, y + 0.2) for x in np.arange(-0.33, 0.3, 0.12) for y in (-0.42, 0.22)]
    table = placed(shapely.box(-0.4, -0.3, 0.4, 0.3).difference(shapely.union_all(bites)))
    support = fitted(table)
    assert support.outline is not None
    assert len(decompose_support(support)) <= 10
    corners = np.pad(shapely.get_coordinates(table), ((0, 0), (0, 1)))
    assert distance_outside_support(support, corners).max() < 0.01
