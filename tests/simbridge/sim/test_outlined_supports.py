"""Everything that uses a support follows its outline."""

from contextlib import closing

import mujoco
import numpy as np
import pytest
import shapely
import trimesh
from pxr import Usd, UsdGeom, UsdPhysics

from reconstruct.core.transforms import transform_points
from reconstruct.physics.bodies import add_objects, add_static_geometry
from reconstruct.physics.bullet import BasePose, Client
from reconstruct.physics.settling import measure_drifts
from reconstruct.scene.supports import distance_outside_support
from simbridge.exports.formats import export_scene
from simbridge.rendering.visual_randomization import is_on_support_top
from tests.simbridge.episodes import expert_succeeds
from tests.simbridge.scenes import Thing, block, can

L_SHAPE = [[-0.5, -0.5], [0.5, -0.5], [0.5, 0], [0, 0], [0, 0.5], [-0.5, 0.5]]


def disc(radius):
    return shapely.get_coordinates(shapely.Point(0, 0).buffer(radius, quad_segs=12))[:-1].tolist()


@pytest.mark.parametrize(
    ("outline", "edge", "outward"),
    [(disc(0.5), (0.3536, 0.3536), (0.707, 0.707)), (L_SHAPE, (0.25, 0), (0, 1))],
    ids=["round", "L"],
)
def test_a_can_two_centimeters_past_the_edge_falls_and_one_inside_it_stays(scene_of, outline, edge, outward):
    for shift, falls in ((0.02, True), (-0.02, False)):
        things = {"can": Thing(can(0.033, 0.12), tuple(np.add(edge, shift * np.array(outward))))}
        scene = scene_of(things, outline=outline)
        (drift,) = measure_drifts(scene.folder, scene.manifest, 2)
        assert drift > 0.5 if falls else drift < 0.001
        scene.folder.rename(scene.folder.with_name(f"used{shift}"))


def test_objects_rest_on_a_seam_and_slide_across_it_as_on_a_box(scene_of):
    things = {"a": Thing(block(0.07, 0.045, 0.05), (0, -0.2), 0.4), "b": Thing(can(0.03, 0.1), (-0.2, 0))}
    scene = scene_of(things, outline=L_SHAPE)
    assert max(measure_drifts(scene.folder, scene.manifest, 10)) < 0.0005

    def slide(outline, start, velocity):
        table = scene.manifest.supports[0].model_copy(update={"outline": outline})
        manifest = scene.manifest.model_copy(
            update={"supports": [table], "objects": scene.manifest.objects[:1]}
        )
        with closing(Client.connect()) as client:
            client.set_gravity(9.81)
            assert len(add_static_geometry(client, scene.folder, manifest, visible=False)) == 1
            (body,) = add_objects(client, scene.folder, manifest, visible=False)
            client.set_base_pose(body, BasePose((*start, 0.0251), (0, 0, 0, 1)))
            client.set_velocity(body, (*velocity, 0), (0, 0, 0))
            for _ in range(120):
                client.step()
            return client.get_base_pose(body).position

    for start, velocity in (((-0.1, -0.25), (1.4, 0)), ((-0.25, -0.1), (0, 1.4)), ((0.1, -0.25), (-1.4, 0))):
        assert slide(L_SHAPE, start, velocity) == pytest.approx(slide(None, start, velocity), abs=0.01)


@pytest.mark.slow
def test_starts_and_distractors_keep_to_a_small_round_table(scene_of, open_env):
    scene = scene_of({"box": Thing(block(0.05, 0.04, 0.05), (0.13, 0.13))}, (0.46, 0.46), outline=disc(0.23))
    env = open_env(scene, "lift", randomize={"others": "exact", "environment.distractors": 4})
    table, distractors = scene.manifest.supports[0], 0
    for seed in range(8):
        env.reset(seed=seed)
        target = env.context.target
        assert distance_outside_support(table, transform_points(target.pose(), target.corners)).max() < 0
        for body in env.world.distractors.values():
            assert distance_outside_support(table, env.world.scene_from_body(body)[:3, 3]) < 0
            distractors += 1
    assert distractors
    assert expert_succeeds(env, seed=1000)


def test_only_the_top_within_the_outline_is_repainted(scene_of):
    table = scene_of({}, outline=L_SHAPE).manifest.supports[0]
    points = np.array([[(0.2, -0.2, 0), (0.2, 0.2, 0)], [(0.2, -0.2, 0.1), (-0.2, 0.2, 0.005)]])
    assert is_on_support_top(points, table).tolist() == [[True, False], [False, True]]


@pytest.mark.slow
def test_exports_leave_the_corner_of_an_l_empty(scene_of, tmp_path):
    scene = scene_of({"can": Thing(can(0.03, 0.1), (0, -0.2))}, outline=L_SHAPE)
    for kind in ("mjcf", "usd", "glb"):
        export_scene(scene.folder, kind, tmp_path / kind)
    model = mujoco.MjModel.from_xml_path(str(tmp_path / "mjcf/scene.xml"))
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data, 500)
    assert data.body("can").xpos == pytest.approx((0, -0.2, 0), abs=0.001)
    down = np.array([0, 0, -1.0])
    hits = [mujoco.mj_ray(model, data, np.array([0.2, y, 1.0]), down, None, 1, -1, None) for y in (-0.2, 0.2)]
    assert hits == pytest.approx([1, -1], abs=1e-4)

    stage = Usd.Stage.Open(str(tmp_path / "usd/scene.usd"))
    colliders = [
        trimesh.convex.convex_hull(np.array(UsdGeom.Mesh(prim).GetPointsAttr().Get()))
        for prim in stage.Traverse()
        if prim.HasAPI(UsdPhysics.CollisionAPI) and "table" in str(prim.GetPath())
    ]
    assert trimesh.boolean.union(colliders).volume == pytest.approx(0.75 * 0.05, rel=0.01)

    look = max(trimesh.load(tmp_path / "glb/scene.glb").geometry.values(), key=lambda mesh: mesh.area)
    assert abs(look.volume) == pytest.approx(0.75 * 0.05, rel=0.01)
