import numpy as np
import open3d
import pytest
import trimesh

from reconstruct.scene.shadow_casters import fit_shadow_casters
from reconstruct.splats.lighting import estimate_light

BOX = trimesh.creation.box((0.08, 0.05, 0.1)).apply_translation((0, 0, 0.05))


def estimated(to_lamp, share, spread=0.06):
    """From a speckled table whose shadow is ray traced."""
    random = np.random.default_rng(0)
    points = random.uniform((-0.25, -0.25, 0), (0.25, 0.25, 0), (8000, 3))
    points = points[(np.abs(points[:, :2]) > (0.045, 0.03)).any(axis=1)]
    caster = open3d.t.geometry.RaycastingScene()
    caster.add_triangles(np.float32(BOX.vertices), np.uint32(BOX.faces))
    ways = to_lamp + spread * random.standard_normal((24, *points.shape))
    ways[..., 2] = np.abs(ways[..., 2])
    shade = (
        caster.test_occlusions(np.float32(np.dstack(np.broadcast_arrays(points, ways)))).numpy().mean(axis=0)
    )
    colors = np.sqrt(1 - share * shade)[:, None] * (0.7, 0.6, 0.4) * random.normal(1, 0.04, (len(points), 1))
    return estimate_light(points, colors, [[], fit_shadow_casters(BOX.vertices)], np.array([np.eye(4)] * 2))


@pytest.mark.slow
@pytest.mark.parametrize("to_lamp", [(0.6, 0, 0.8), (-0.48, 0.64, 0.6)])
def test_the_lamp_is_found_from_a_shadow(to_lamp):
    light = estimated(np.array(to_lamp), 0.5)
    assert light.source == "identified" and np.dot(light.to_lamp, to_lamp) > np.cos(np.radians(4))
    assert light.lamp_share == pytest.approx([0.5] * 3, abs=0.06)


def test_without_a_shadow_the_light_is_marked_as_assumed():
    assert estimated(np.array([0.6, 0, 0.8]), 0.0).source == "assumed"


def test_under_diffuse_light_objects_still_darken_the_table_beside_them():
    light = estimated(np.array([0, 0, 0.3]), 0.7, spread=1.0)
    assert light.sky_share[0] > 0.3 > light.lamp_share[0]


def test_a_cup_casts_as_one_shape_and_a_bent_arm_as_several():
    tube = trimesh.sample.sample_surface(trimesh.creation.annulus(0.03, 0.04, 0.08), 2000, seed=0)[0]
    arm = trimesh.util.concatenate(
        [trimesh.creation.box(bounds=[(0, 0, 0), high]) for high in ((0.05, 0.05, 0.4), (0.4, 0.05, 0.05))]
    )
    assert (
        len(fit_shadow_casters(tube))
        == 1
        < len(fit_shadow_casters(trimesh.sample.sample_surface(arm, 2000, seed=0)[0]))
    )
