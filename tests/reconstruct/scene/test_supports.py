import numpy as np
import pytest
import shapely
import trimesh
from pydantic import ValidationError

from reconstruct.core.transforms import make_pose, rotation_about_z, transform_points
from reconstruct.scene.manifest import PhysicalValue, Support
from reconstruct.scene.supports import (
    decompose_support,
    distance_outside_support,
    make_support_mesh,
    make_test_table,
    make_top_polygon,
    overhangs_support,
)

POSE = make_pose(rotation_about_z(0.7), (0.3, -0.2, 0.1))
L_SHAPE = [[-0.5, -0.5], [0.5, -0.5], [0.5, 0], [0, 0], [0, 0.5], [-0.5, 0.5]]
HOLE = [[-0.4, -0.4], [-0.2, -0.4], [-0.2, -0.2], [-0.4, -0.2]]


def support(outline=None, holes=()):
    surface = {"friction": PhysicalValue(value=0.8), "restitution": PhysicalValue(value=0)}
    return Support(
        name="t", scene_from_support=POSE, size=[1, 1, 0.05], outline=outline, holes=holes, **surface
    )


def in_scene(*points):
    return transform_points(POSE, np.array(points, float))


def test_distances_are_signed_and_horizontal():
    points = in_scene((0.2, 0.3, 5), (-0.1, -0.1, 0), (0.8, -0.9, -1), (-0.3, -0.3, 0))
    assert distance_outside_support(support(), points) == pytest.approx([-0.2, -0.4, 0.5, -0.2])
    assert distance_outside_support(support(L_SHAPE, [HOLE]), points) == pytest.approx(
        [0.2, -(0.02**0.5), 0.5, 0.1]
    )


def test_a_bar_across_the_inner_corner_overhangs_though_its_ends_do_not():
    assert overhangs_support(support(L_SHAPE), in_scene((0.3, -0.01, 0), (-0.01, 0.3, 0), (-0.02, 0.29, 0)))
    assert not overhangs_support(support(L_SHAPE), in_scene((0.3, -0.01, 0), (-0.3, -0.01, 0), (0, -0.1, 0)))


def test_a_test_table_does_not_inherit_the_outline():
    assert make_top_polygon(make_test_table(support(L_SHAPE, [HOLE]), 4.0, 0.1)).area == 16


def star(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(5, 16)
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False) + rng.uniform(0, 0.35, count)
    return support(rng.uniform(0.15, 0.5, (count, 1)) * np.column_stack([np.cos(angles), np.sin(angles)]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "table", [support(), support(L_SHAPE), support(L_SHAPE, [HOLE]), *map(star, [*range(20), 118, 176, 246])]
)
def test_the_pieces_and_the_mesh_fill_the_outline_and_no_more(table):
    top, pieces = make_top_polygon(table), decompose_support(table)
    level = [shapely.multipoints(each.vertices[each.vertices[:, 2] == 0, :2]).convex_hull for each in pieces]
    shadows = [shapely.multipoints(each.vertices[:, :2]).convex_hull for each in pieces]
    assert top.difference(shapely.union_all(level)).area < 5e-5
    assert shapely.union_all(shadows).difference(top).area < 5e-5
    assert all(trimesh.Trimesh(*each).volume > 0 for each in pieces)
    mesh = trimesh.Trimesh(*make_support_mesh(table))
    assert mesh.is_volume
    assert mesh.volume == pytest.approx(0.05 * top.area)


def test_a_box_is_stored_as_before_and_an_outline_is_read_back():
    assert set(support().model_dump()) == {"name", "scene_from_support", "size", "friction", "restitution"}
    stored = support(L_SHAPE, [HOLE]).model_dump_json()
    assert Support.model_validate_json(stored).holes == [HOLE]


@pytest.mark.parametrize(
    ("outline", "holes"),
    [([[0, 0], [1, 1], [1, 0], [0, 1]], []), ([[0, 0], [1, 1]], []), (None, [HOLE]), (HOLE, [L_SHAPE])],
)
def test_an_outline_that_is_no_polygon_is_refused(outline, holes):
    with pytest.raises(ValidationError):
        support(outline, holes)
