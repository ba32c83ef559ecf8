"""Encode observations as the network's inputs, and convert between actions and the network's outputs.

The network predicts motion relative to the robot's current state, which is much easier to learn than absolute
positions. All arrays have a leading batch axis, and action chunks have shape (N, horizon, action_dim).
"""

from collections.abc import Mapping

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.robots.control_modes import (
    ARM,
    GOAL_POSITION,
    POSE_SIZE,
    TARGET_POSITION,
    TARGET_XYZW,
    TOOL_DELTA_NAMES,
    join_groups,
    split_groups,
)

Arrays = Mapping[str, np.ndarray]

VECTOR_KEY = "vector"
MAX_CLOUD_POINTS = 384
LENGTH_SCALE_M = 0.1
FINE_LENGTH_SCALE_M = 0.02  # A second, saturating copy of each offset resolves the last millimeters.


def encode_observations(spec: TrainedPolicySpec, batch: Arrays) -> dict[str, np.ndarray]:
    """Return the network's inputs: one feature vector, and each image and point cloud at its trained size."""
    axes = compute_base_from_axes(spec, batch)
    inputs = {VECTOR_KEY: _encode_vector(spec, batch, axes)}
    for name, shape in spec.inputs.items():
        if name.startswith("rgb_"):
            inputs[name] = np.array([_crop_and_resize(image, shape, cv2.INTER_AREA) for image in batch[name]])
        elif name.startswith("depth_"):
            images = (image.astype(np.float32) for image in batch[name])
            depth = np.array([_crop_and_resize(image, shape, cv2.INTER_NEAREST_EXACT) for image in images])
            inputs[name] = np.nan_to_num(depth, nan=0, posinf=0, neginf=0).clip(0, 1e3).astype(np.float16)
        elif name == "points":
            offsets = _select_nearest_points(batch[name] - batch["tool_pose"][:, None, :3], shape[0])
            inputs[name] = (offsets @ axes).astype(np.float16)
    return inputs


def compute_base_from_axes(spec: TrainedPolicySpec, batch: Arrays) -> np.ndarray:
    """Return (N, 3, 3) rotations from the network's frame (base, tool or goal) to the robot's base frame."""
    if spec.axes == "tool":
        return Rotation.from_quat(batch["tool_pose"][:, 3:]).as_matrix()
    rotvecs = np.zeros((len(batch["tool_pose"]), 3))
    if spec.axes == "goal":
        to_goal = batch["state"][:, GOAL_POSITION] - batch["state"][:, TARGET_POSITION]
        rotvecs[:, 2] = np.arctan2(to_goal[:, 1], to_goal[:, 0])
    return Rotation.from_rotvec(rotvecs).as_matrix()


def _encode_vector(spec: TrainedPolicySpec, batch: Arrays, axes: np.ndarray) -> np.ndarray:
    position, tool = batch["tool_pose"][:, :3], Rotation.from_quat(batch["tool_pose"][:, 3:]).as_matrix()
    parts = [position / (3 * LENGTH_SCALE_M), position[:, 2:] / LENGTH_SCALE_M]
    parts += [tool[..., :2], 2 * batch["gripper"]]
    if spec.action_space.startswith("joint"):
        parts.append(batch["joint_positions"])
    if "joint_velocities" in spec.inputs:
        parts.append(batch["joint_velocities"])
    if "state" in spec.inputs:
        state = batch["state"]
        goal, target = state[:, GOAL_POSITION], state[:, TARGET_POSITION]
        offsets = np.stack([goal - position, target - position, goal - target], axis=1) @ axes
        parts += [offsets / LENGTH_SCALE_M, np.tanh(offsets / FINE_LENGTH_SCALE_M)]
        tool_from_target = tool.swapaxes(1, 2) @ Rotation.from_quat(state[:, TARGET_XYZW]).as_matrix()
        # The yaw is doubled because a gripper and most objects look the same after half a turn.
        double_yaw = 2 * np.arctan2(tool_from_target[:, 1, :1], tool_from_target[:, 0, :1])
        parts += [tool_from_target[..., :2], np.sin(double_yaw), np.cos(double_yaw)]
        others = state[:, TARGET_XYZW.stop :].reshape(len(state), -1, POSE_SIZE)[..., :3]
        others = (others - position[:, None]) @ axes / LENGTH_SCALE_M
        parts += [axes[:, :2, 0], others * np.exp(-np.linalg.norm(others, axis=2, keepdims=True))]
        parts.append(2 * (axes.swapaxes(1, 2) @ tool))
    return np.concatenate([part.reshape(len(position), -1) for part in parts], axis=1).astype(np.float32)


def _crop_and_resize(image: np.ndarray, shape: list[int], interpolation: int) -> np.ndarray:
    """Crop the center of `image` to the aspect ratio of `shape`, and resize it to that shape."""
    scale = min(image.shape[0] / shape[0], image.shape[1] / shape[1])
    top, left = (round((image.shape[axis] - scale * shape[axis]) / 2) for axis in (0, 1))
    middle = np.ascontiguousarray(image[top : image.shape[0] - top, left : image.shape[1] - left])
    return cv2.resize(middle, (shape[1], shape[0]), interpolation=interpolation)


def _select_nearest_points(offsets: np.ndarray, count: int) -> np.ndarray:
    """Resample each cloud to `count` points, and keep the `MAX_CLOUD_POINTS` nearest to the end effector."""
    offsets = offsets[:, np.linspace(0, offsets.shape[1] - 1, count).astype(int)]
    order = np.argsort((offsets**2).sum(axis=2), axis=1, kind="stable")[:, :MAX_CLOUD_POINTS]
    return np.take_along_axis(offsets, order[..., None], axis=1)


def count_output_values(spec: TrainedPolicySpec) -> int:
    return len(TOOL_DELTA_NAMES if spec.action_space.startswith("tool") else spec.action_names)


def encode_actions(spec: TrainedPolicySpec, batch: Arrays, actions: np.ndarray) -> np.ndarray:
    """Convert action chunks to the relative motions that the network is trained to predict."""
    terms = split_groups(actions)
    values = terms[ARM]
    if spec.action_space == "joint_position":
        values = values - batch["joint_positions"][:, None]
    if spec.action_space == "tool_pose":
        current = _repeat_tool_rotation(batch, actions)
        rotations = Rotation.from_quat(values[..., 3:].reshape(-1, 4)) * current.inv()
        shifts = values[..., :3] - batch["tool_pose"][:, None, :3]
        values = np.concatenate([shifts, rotations.as_rotvec().reshape(shifts.shape)], axis=-1)
    if spec.action_space.startswith("tool"):
        values = _rotate_deltas(values, compute_base_from_axes(spec, batch))
    return join_groups(terms | {ARM: values}).astype(np.float32)


def decode_actions(spec: TrainedPolicySpec, batch: Arrays, outputs: np.ndarray) -> np.ndarray:
    """Convert the network's outputs to action chunks, clipped to the bounds of the action space."""
    terms = split_groups(outputs)
    values = terms[ARM]
    if spec.action_space.startswith("tool"):
        values = _rotate_deltas(values, compute_base_from_axes(spec, batch).swapaxes(1, 2))
    if spec.action_space == "tool_pose":
        rotations = Rotation.from_rotvec(values[..., 3:].reshape(-1, 3))
        xyzw = (rotations * _repeat_tool_rotation(batch, outputs)).as_quat()
        xyzw = np.where(xyzw[:, :1] < 0, -xyzw, xyzw).reshape(*outputs.shape[:2], 4)
        values = np.concatenate([values[..., :3] + batch["tool_pose"][:, None, :3], xyzw], axis=-1)
    if spec.action_space == "joint_position":
        values = values + batch["joint_positions"][:, None]
    actions = join_groups(terms | {ARM: values})
    return actions.clip(spec.action_low, spec.action_high).astype(np.float32)


def _repeat_tool_rotation(batch: Arrays, chunks: np.ndarray) -> Rotation:
    return Rotation.from_quat(np.repeat(batch["tool_pose"][:, 3:], chunks.shape[1], axis=0))


def _rotate_deltas(values: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Rotate the translation and the rotation vector of each delta by the inverse of `rotations`."""
    return (values.reshape(len(values), -1, 3) @ rotations).reshape(values.shape)
