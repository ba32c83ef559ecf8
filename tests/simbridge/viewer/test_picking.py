from contextlib import closing

import numpy as np
import pytest

from reconstruct.core.transforms import make_pose
from reconstruct.scene.manifest import Robot
from reconstruct.scene.splat_ply import write_ply
from simbridge.sim.world import World
from simbridge.viewer.picking import Pick, Picker
from simbridge.viewer.selection import Selection, suggest_cut_axis
from tests.simbridge import scenes
from tests.simbridge.scenes import GREY, Thing, block

DOWN = np.array([0.0, 0.0, -2.0])


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A box and a fixture stand on a table, under a ceiling of fill."""
    things = {
        "box": Thing(block(0.1, 0.06, 0.05), (0.1, 0), np.pi / 2),
        "post": Thing(block(0.04, 0.04, 0.2)),
    }
    folder = scenes.write_scene(tmp_path_factory.mktemp("picking"), things, table=(0.5, 0.5))
    manifest = scenes.Manifest.model_validate_json((folder / "scene.json").read_bytes())
    write_ply(folder / "fill.ply", scenes._splats(block(3, 3, 0.01, (0, 0, 1.2)), GREY, 0.05))
    changes = {
        "objects": manifest.objects[:1],
        "fixtures": manifest.objects[1:],
        "background": manifest.background.model_copy(update={"fill": "fill.ply"}),
        "robot": Robot(model="panda", scene_from_base=make_pose(None, (0, -0.6, 0))),
    }
    with closing(World(folder, manifest.model_copy(update=changes))) as world:
        yield world


@pytest.mark.parametrize(
    ("place", "kind", "name", "height"),
    [
        ((0.1, 0.04), "object", "box", 0.05),
        ((0.14, 0.0), "background", "", 0.0),
        ((0.0, 0.0), "object", "post", 0.2),
        ((-0.7, 0.3), "unscanned", "", 0.0),
        ((-0.2, 0.2), "camera", "side", 0.5),
    ],
)
def test_a_ray_picks_the_first_scanned_thing_on_it(world, place, kind, name, height):
    cameras = {"side": np.array([-0.2, 0.2, 0.5]), "mine": np.array([*place, 1.5])}
    pick = Picker(world).pick(np.array([*place, 1.5]), DOWN, cameras, with_robot=True)
    assert (pick.kind, pick.name) == (kind, name)
    assert pick.locate(world) == pytest.approx((*place, height), abs=0.002)


def test_a_hidden_robot_and_the_sky_are_not_picked(world):
    picker, origin = Picker(world), np.array([0.0, -0.6, 1.1])
    assert picker.pick(origin, DOWN, {}, with_robot=True).kind == "robot"
    assert picker.pick(origin, DOWN, {}, with_robot=False).kind == "unscanned"
    assert picker.pick(origin, -DOWN, {}, with_robot=True) is None


def test_a_moved_object_is_picked_where_it_is_now(world):
    picker = Picker(world)
    world.place_object(0, make_pose(None, (-0.15, -0.1, 0.1)))
    pick = picker.pick(np.array([-0.12, -0.1, 1.0]), DOWN, {}, with_robot=False)
    world.rebuild()
    assert pick.name == "box" and pick.point == pytest.approx((0.03, 0, 0.05), abs=0.002)


def test_shift_clicks_toggle_only_objects():
    selection = Selection()
    selection.select(Pick("background", np.zeros(3)))
    for kind, name in [
        ("object", "a"),
        ("object", "b"),
        ("camera", "fixed"),
        ("object", "c"),
        ("object", "b"),
    ]:
        selection.toggle(Pick(kind, np.zeros(3), name))
    assert selection.describe() == "Selected: a and c"


def test_a_click_on_the_top_suggests_an_upright_cut():
    bounds = np.array([[-0.1, -0.05, 0], [0.1, 0.05, 0.08]])
    assert suggest_cut_axis(bounds, np.array([0.01, 0.03, 0.08]), preferred=2) == 0
    assert suggest_cut_axis(bounds, np.array([0.01, 0.05, 0.02]), preferred=2) == 2
