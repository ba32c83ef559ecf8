"""The scripted experts: grasps from any direction, paths around obstacles, and the pace of demonstrations."""

import json

import numpy as np
import pytest
import trimesh

from reconstruct.core.transforms import make_pose, rotation_about_z
from simbridge import InputError
from simbridge.core.poses import make_downward_pose
from simbridge.datasets.collecting import CollectionConfig
from simbridge.robots.model import PANDA
from simbridge.sim import clearance
from simbridge.sim.motion_planning import MotionPlanner
from simbridge.tasks.grasp_planning import find_grasps
from tests.simbridge.scenes import Thing, block, can


def run_expert(env, speed=None):
    """Return whether the expert succeeded, the tool's poses, and the bodies that the robot touched."""
    world, poses, touched = env.world, [env.world.robot.scene_from_tool()], set()
    expert = env.adapt_delta_policy(env.episode.make_expert(speed))
    while True:
        observation = env.observe(["joint_positions", "gripper", "tool_pose", "state"])
        _, _, terminated, truncated, info = env.step(expert(observation))
        poses.append(world.robot.scene_from_tool())
        touched |= {each.other_body for each in world.client.get_contacts(world.robot.body) if each.force > 0}
        if terminated or truncated:
            return info["is_success"], np.array(poses), touched


def sample_points(pieces):
    mesh = trimesh.util.concatenate(pieces)
    return trimesh.sample.sample_surface(mesh, 8000, seed=0)[0] - mesh.center_mass


def test_a_side_grasp_closes_across_a_can_and_keeps_the_palm_off_the_table():
    grasps = find_grasps(sample_points(can(0.025, 0.12)), PANDA.gripper, tilt=np.pi / 2, azimuth=np.pi / 2)
    best = grasps[0].pose
    assert best[:3, 2] == pytest.approx((0, -1, 0), abs=1e-9)
    assert np.abs(best[:3, 1]) == pytest.approx((1, 0, 0), abs=1e-9)
    assert np.linalg.norm(best[:3, 3]) < 0.012
    assert not find_grasps(sample_points(can(0.025, 0.02)), PANDA.gripper, tilt=np.pi / 2)


def test_surfaces_outside_the_friction_cone_give_no_grasp():
    assert find_grasps(sample_points([trimesh.creation.cone(0.02, 0.12)]), PANDA.gripper)
    assert not find_grasps(sample_points([trimesh.creation.cone(0.05, 0.03)]), PANDA.gripper)


@pytest.mark.slow
def test_a_path_goes_around_an_obstacle_and_is_the_same_every_time(scene_of, open_env):
    world = open_env(scene_of({"can": Thing(can(0.02, 0.15))}), "reach").world
    bodies, yaw = clearance.list_obstacles(world), clearance.compute_facing_yaw(world, np.zeros(3))
    first, last = (make_downward_pose(rotation_about_z(yaw) @ (0, y, 0.06), yaw) for y in (-0.16, 0.16))
    angles = clearance.try_tool_pose(world, first, world.robot.kinematics.rest, 0.0, bodies)
    path, again = (MotionPlanner(world, angles, 0.0).plan(last) for _ in range(2))
    assert not path.is_straight and path.end.tool == pytest.approx(last, abs=1e-3)
    for one, other in zip(path.waypoints, again.waypoints, strict=True):
        assert np.array_equal(one.angles, other.angles)
        world.robot.teleport(one.angles, 0.0)
        assert clearance.is_arm_clear(world, bodies)
    assert MotionPlanner(world, angles, 0.0).plan(make_downward_pose((0, 0, 0.06), yaw)) is None


@pytest.fixture
def cubby(scene_of):
    """A bottle behind a lip and under a roof, which is too low to lift it by 5 cm where it stands."""
    walls = [
        *block(0.12, 0.34, 0.01, at=(0, 0, 0.17)),
        *block(0.01, 0.34, 0.17, at=(0.06, 0, 0)),
        *block(0.01, 0.34, 0.02, at=(-0.055, 0, 0)),
        *block(0.12, 0.01, 0.17, at=(0, 0.17, 0)),
        *block(0.12, 0.01, 0.17, at=(0, -0.17, 0)),
    ]
    bottle = Thing(block(0.035, 0.04, 0.135), (0, -0.02))
    return {"cubby": Thing(walls, yaw=np.pi / 2, density=3000), "bottle": bottle}


@pytest.mark.slow
@pytest.mark.parametrize(("task", "space"), [("lift", "joint_velocity"), ("pick_place", "tool_delta")])
def test_the_expert_takes_a_bottle_out_from_under_a_roof(cubby, scene_of, open_env, task, space):
    folder = scene_of(cubby).folder
    # The base is fixed, because the default one depends on the camera. From some, the hand brushes the cubby.
    base = make_pose(rotation_about_z(np.pi / 6), (-0.52 * np.cos(np.pi / 6), -0.27, 0))
    manifest = json.loads((folder / "scene.json").read_text())
    manifest["robot"] = {"model": "panda", "scene_from_base": base.tolist(), "source": "measured"}
    (folder / "scene.json").write_text(json.dumps(manifest))
    env = open_env(folder, task, "bottle", action_space=space)
    env.reset(seed=1000)
    assert env.start.scene_from_target[:2, 3] == pytest.approx((0, -0.02))
    success, _, touched = run_expert(env)
    assert success and touched == {env.context.target.body}
    assert env.start.scene_from_approach[2, 2] > -0.8
    assert env.world.scene_from_object(0)[:3, 3] == pytest.approx(np.zeros(3), abs=0.002)


@pytest.mark.slow
def test_a_target_that_falls_over_gets_another_grasp(scene_of, open_env):
    env = open_env(scene_of({"bar": Thing(block(0.03, 0.03, 0.12))}), "lift")
    env.reset(seed=1000)
    lying = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]])
    env.world.place_object(0, make_pose(lying, (0, 0.05, 0.0155)))
    success, poses, _ = run_expert(env)
    assert success and poses[-1, 2, 2] < -0.99


@pytest.mark.slow
def test_a_round_target_gets_the_same_grasp_at_any_yaw(table_scene, open_env):
    env, turns = open_env(table_scene, "lift", "can"), []
    for seed in range(1000, 1004):
        env.reset(seed=seed)
        grasp = env.start.scene_from_approach
        yaw = clearance.compute_resting_yaw(env.world.robot, grasp[:3, 3])
        turns.append(grasp[:3, 0] @ rotation_about_z(yaw)[:, 0])
    assert min(turns) > np.cos(np.radians(20))


@pytest.mark.slow
def test_demonstrations_move_smoothly_at_a_human_pace(table_scene, open_env):
    env = open_env(table_scene, "lift", "box", action_space="joint_position", control_rate=30)
    env.reset(seed=1000)
    success, poses, _ = run_expert(env, CollectionConfig().resolve_policy().speed)
    velocities = 30 * np.diff(poses[:, :3, 3], axis=0)
    speeds = np.linalg.norm(velocities, axis=1)
    assert success and 0.08 < speeds.mean() < 0.13 and speeds.max() < 0.17
    assert 30 * np.linalg.norm(np.diff(velocities, axis=0, prepend=0), axis=1).max() < 1.0


@pytest.mark.parametrize("options", [{"speed": 0}, {"speed": np.nan}, {"speed": 0.1, "policy": "random"}])
def test_a_speed_must_be_positive_and_for_the_expert(options):
    with pytest.raises(InputError, match="speed"):
        CollectionConfig(**options)
