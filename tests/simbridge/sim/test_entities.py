"""Physics, splats and segmentation labels all follow the entity table."""

from contextlib import closing

import numpy as np
import pytest

from cuda_kernels.illumination import EVEN_ILLUMINATION
from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.scene.entities import HIDDEN_POSE, EntityTable
from reconstruct.scene.manifest import Part, Robot
from simbridge import InputError
from simbridge.rendering.robot_meshes import make_link_looks
from simbridge.robots.model import PANDA
from simbridge.sim.world import World
from tests.simbridge.models import write_chest

LID_POSE = make_pose(None, (0.05, 0, 0.06))
ROBOTS = {
    name: Robot(model="panda", scene_from_base=make_pose(rotation_about_z(y), (-0.6, y, 0)))
    for name, y in (("left", 0.4), ("right", -0.4))
}


@pytest.fixture
def scene(scenes, scene_of):
    """Return the folder and manifest of a scene with a chest, then a rigid object, and one fixture."""
    stored = scene_of(scenes.tabletop())
    first, second, third, _ = stored.manifest.objects
    write_chest(stored.folder)
    lid = Part(link="lid", object_from_part=LID_POSE, splats=first.splats)
    joints = {"kind": "articulated", "urdf": "chest.urdf", "parts": [lid], "joints": {"slide": 0.05}}
    objects = [first.model_copy(update={"name": "chest", **joints}), second]
    return stored.folder, stored.manifest.model_copy(update={"objects": objects, "fixtures": [third]})


def test_links_are_named_after_their_owner_and_share_its_label(scene):
    table = EntityTable(*scene, {name: (robot, PANDA.tree) for name, robot in ROBOTS.items()})
    labels = table.instance_ids()
    assert table.indices("background", "object", "part") == [0, 1, 2, 3]
    assert table.joints()["chest/slide"] is table.find("part", "chest/lid")
    assert labels[:4].tolist() == [0, 1, 2, 1]
    assert not labels[table.indices("fixture", "support")].any()
    for name in ROBOTS:
        assert labels[table.joints()[f"{name}/panda_joint3"].index] == table.find("robot", name).index
    with pytest.raises(InputError, match="chest"):
        table.find("object", "chets")


def test_a_part_follows_its_object_unless_it_is_moved_itself(scene):
    table = EntityTable(*scene)
    chest, lid = table.find("object", "chest").index, table.find("part", "chest/lid").index
    moves = np.array([make_pose(rotation_about_z(angle), (angle, 0, 0)) for angle in (0.3, 0.6)])
    assert table.poses({chest: moves})[:, lid] == pytest.approx(moves @ LID_POSE)
    assert table.poses({chest: moves, lid: np.eye(4)})[1, lid] == pytest.approx(np.eye(4))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_world_reports_poses_and_gets_a_look_for_each_of_its_robots(scene, count):
    with closing(World(*scene, dict(list(ROBOTS.items())[:count]))) as world:
        table, poses = world.entities, world.scene_from_entities()
    stored = table.indices("background", "object", "part", "fixture", "support")
    assert poses[stored] == pytest.approx(table.poses()[stored], abs=1e-6)
    assert (poses[table.indices("distractor")] == HIDDEN_POSE).all()
    in_base = PANDA.tree.base_from_links(dict(zip(PANDA.tree.free_joints, PANDA.rest_joints, strict=False)))
    for name in list(ROBOTS)[:count]:
        expected = ROBOTS[name].scene_from_base @ in_base["panda_hand"]
        assert poses[table.find("robot_link", f"{name}/panda_hand").index] == pytest.approx(
            expected, abs=1e-6
        )
    assert list(make_link_looks(table, EVEN_ILLUMINATION)) == table.indices("robot", "robot_link")
    assert len(table.of_kind("robot")) == count
