"""The observations that need no camera. Poses are x, y, z and an `xyzw` quaternion, in the base's frame."""

import numpy as np

from reconstruct.core.transforms import pose_to_xyzw, transform_points
from simbridge.robots.control_modes import POSE_SIZE, TARGET_XYZW
from simbridge.sim.robot import SimulatedRobot
from simbridge.sim.world import World


def read_proprioception(arm: SimulatedRobot) -> dict[str, np.ndarray]:
    """Return the observations `joint_positions`, `gripper` and `tool_pose`, as the encoders report them."""
    closed = arm.model.gripper.closure(arm.opening())
    return {
        "joint_positions": arm.read_encoders().astype(np.float32),
        "gripper": np.clip([closed], 0, 1).astype(np.float32),
        "tool_pose": np.concatenate(pose_to_xyzw(arm.base_from_tool()), dtype=np.float32),
    }


def read_privileged_state(world: World, scene_from_target: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Return the observation `state`: the goal's position, the target's pose, and every object's pose."""
    base_from_scene = world.robot.base_from_scene
    poses = base_from_scene @ np.concatenate([scene_from_target[None], world.scene_from_objects()])
    rows = np.hstack(pose_to_xyzw(poses))
    return np.concatenate([transform_points(base_from_scene, goal), rows.ravel()], dtype=np.float32)


def compute_state_size(world: World) -> int:
    return TARGET_XYZW.stop + POSE_SIZE * len(world.objects)
