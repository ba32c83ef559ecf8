import numpy as np
import pytest
import trimesh

from benchmarks.masses import fit_prior, make_solid, read_specimens, score_prior
from reconstruct.bodies.convex_decomposition import to_triangles
from reconstruct.bodies.mass_prior import HOUSEHOLD_PRIOR, estimate_mass, measure_shape
from reconstruct.bodies.rigid_bodies import make_rigid_body
from reconstruct.core.transforms import make_pose, rotation_about_z


@pytest.mark.slow
def test_the_shipped_prior_is_the_fit_to_the_published_masses():
    refitted = fit_prior(read_specimens("fit"))
    assert refitted.weights == pytest.approx(HOUSEHOLD_PRIOR.weights, abs=0.005)
    assert refitted.range_factors == pytest.approx(HOUSEHOLD_PRIOR.range_factors, abs=0.02)


@pytest.mark.slow
def test_it_beats_a_uniform_density_on_held_out_objects(real_data):
    score = score_prior(read_specimens("held_out", real_data))
    assert score["within_two"] > max(0.6, score["baseline_within_two"])
    assert score["in_range"] > 0.7


@pytest.mark.parametrize(
    ("form", "size", "least", "most"),
    [
        ("open_box", (0.35, 0.25, 0.2), 0.2, 0.8),
        ("box", (0.83, 0.47, 0.56), 5, 40),
        ("open_box", (0.21, 0.09, 0.04), 0.03, 0.25),
        ("ring", (0.1, 0.1, 0.05), 0.04, 0.3),
    ],
    ids=["carton", "cabinet", "pencil case", "tape"],
)
def test_everyday_things_get_everyday_masses(form, size, least, most):
    assert least < estimate_mass(make_solid(form, np.array(size))).mass < most


@pytest.mark.parametrize(("form", "size"), [("open_box", (0.35, 0.25, 0.2)), ("cup", (0.09, 0.09, 0.1))])
def test_neither_thick_walls_nor_roughness_nor_the_pose_matter(form, size):
    exact = make_solid(form, np.array(size), wall=0.002)
    scanned = make_solid(form, np.array(size), wall=0.01).subdivide().subdivide()
    scanned.vertices += np.random.default_rng(0).normal(0, 0.0003, scanned.vertices.shape)
    scanned.apply_transform(make_pose(rotation_about_z(0.6), (1, 2, 3)))
    assert estimate_mass(scanned).mass == pytest.approx(estimate_mass(exact).mass, rel=0.15)


def test_a_wedge_is_not_taken_for_a_can():
    wedge = trimesh.convex.convex_hull(
        [(x, y, z) for x in (0, 0.25) for y, z in ((0, 0), (0.15, 0), (0, 0.08))]
    )
    assert measure_shape(wedge).cylindrical == 0
    assert measure_shape(trimesh.creation.cylinder(0.033, 0.12)).cylindrical == 1


def test_nothing_is_denser_than_steel():
    foil = trimesh.creation.box((0.02, 0.02, 0.0001))
    assert estimate_mass(foil).range[1] <= 7900 * foil.volume * (1 + 1e-9)


def test_a_body_has_the_prior_s_mass_and_the_inertia_that_goes_with_it():
    cube = trimesh.creation.box((0.1, 0.1, 0.1))
    body = make_rigid_body(cube, [to_triangles(cube)], np.eye(4))
    assert (body.mass, body.mass_range) == estimate_mass(cube)
    assert body.inertia == pytest.approx(body.mass * 0.01 / 6 * np.eye(3))
