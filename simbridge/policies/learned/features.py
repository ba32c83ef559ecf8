"""From observations to what the network takes. Every array has a leading axis, with a row for each moment."""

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
MAX_CLOUD_POINTS = 384  # Those nearest to the tool.

# Lengths are divided by the first. A second, saturating copy resolves the last millimetres of a grasp.
LENGTH_SCALE_M, FINE_LENGTH_SCALE_M = 0.1, 0.02


def encode_observations(spec: TrainedPolicySpec, seen: Arrays) -> dict[str, np.ndarray]:
    tool, axes = Rotation.from_quat(seen["tool_pose"][:, 3:]).as_matrix(), compute_base_from_axes(spec, seen)
    found = {VECTOR_KEY: _encode_vector(spec, seen, tool, axes)}
    for name, shape in spec.inputs.items():
        if name.startswith("rgb_"):
            found[name] = np.array([_crop_and_resize(image, shape, cv2.INTER_AREA) for image in seen[name]])
        elif name.startswith("depth_"):
            depth = [
                _crop_and_resize(image.astype(np.float32), shape, cv2.INTER_NEAREST_EXACT)
                for image in seen[name]
            ]
            found[name] = (
                np.nan_to_num(np.array(depth), nan=0, posinf=0, neginf=0).clip(0, 1e3).astype(np.float16)
            )
        elif name == "points":
            found[name] = _select_nearest_points(seen[name] - seen["tool_pose"][:, None, :3], shape[0]) @ axes
            found[name] = found[name].astype(np.float16)
    return found


def compute_base_from_axes(spec: TrainedPolicySpec, seen: Arrays) -> np.ndarray:
    """(N, 3, 3)."""
    if spec.axes == "tool":
        return Rotation.from_quat(seen["tool_pose"][:, 3:]).as_matrix()
    turns = np.zeros((len(seen["tool_pose"]), 3))
    if spec.axes == "goal":
        way = seen["state"][:, GOAL_POSITION] - seen["state"][:, TARGET_POSITION]
        turns[:, 2] = np.arctan2(way[:, 1], way[:, 0])
    return Rotation.from_rotvec(turns).as_matrix()


def _encode_vector(spec: TrainedPolicySpec, seen: Arrays, tool: np.ndarray, axes: np.ndarray) -> np.ndarray:
    position = seen["tool_pose"][:, :3]
    parts = [
        position / (3 * LENGTH_SCALE_M),
        position[:, 2:] / LENGTH_SCALE_M,
        tool[..., :2],
        2 * seen["gripper"],
    ]
    if spec.action_space.startswith("joint"):
        parts.append(seen["joint_positions"])
    if "joint_velocities" in spec.inputs:
        parts.append(seen["joint_velocities"])
    if "state" in spec.inputs:
        state = seen["state"]
        goal, target = state[:, GOAL_POSITION], state[:, TARGET_POSITION]
        ways = np.stack([goal - position, target - position, goal - target], axis=1) @ axes
        turn = tool.swapaxes(1, 2) @ Rotation.from_quat(state[:, TARGET_XYZW]).as_matrix()
        # A gripper and most objects look the same after half a turn.
        doubled = 2 * np.arctan2(turn[:, 1, :1], turn[:, 0, :1])
        others = state[:, TARGET_XYZW.stop :].reshape(len(state), -1, POSE_SIZE)[..., :3]
        parts += [
            ways / LENGTH_SCALE_M,
            np.tanh(ways / FINE_LENGTH_SCALE_M),
            turn[..., :2],
            np.sin(doubled),
            np.cos(doubled),
        ]
        others = (others - position[:, None]) @ axes / LENGTH_SCALE_M
        parts += [axes[:, :2, 0], others * np.exp(-np.linalg.norm(others, axis=2, keepdims=True))]
        parts.append(2 * (axes.swapaxes(1, 2) @ tool))
    return np.concatenate([part.reshape(len(position), -1) for part in parts], axis=1).astype(np.float32)


def _crop_and_resize(image: np.ndarray, shape: list[int], interpolation: int) -> np.ndarray:
    """The middle of `image` that has the proportions of `shape`, at that size."""
    scale = min(image.shape[0] / shape[0], image.shape[1] / shape[1])
    top, left = (round((image.shape[axis] - scale * shape[axis]) / 2) for axis in (0, 1))
    middle = np.ascontiguousarray(image[top : image.shape[0] - top, left : image.shape[1] - left])
    return cv2.resize(middle, (shape[1], shape[0]), interpolation=interpolation)


def _select_nearest_points(offsets: np.ndarray, count: int) -> np.ndarray:
    """A cloud of another size is first thinned or repeated to `count`, which gives the usual density."""
    offsets = offsets[:, np.linspace(0, offsets.shape[1] - 1, count).astype(int)]
    order = np.argsort((offsets**2).sum(axis=2), axis=1, kind="stable")[:, :MAX_CLOUD_POINTS]
    return np.take_along_axis(offsets, order[..., None], axis=1)


def count_output_values(spec: TrainedPolicySpec) -> int:
    return len(TOOL_DELTA_NAMES if spec.action_space.startswith("tool") else spec.action_names)


def encode_actions(spec: TrainedPolicySpec, seen: Arrays, actions: np.ndarray) -> np.ndarray:
    terms = split_groups(actions)
    values = terms[ARM]
    if spec.action_space == "joint_position":
        values = values - seen["joint_positions"][:, None]
    if spec.action_space == "tool_pose":
        turns = (
            Rotation.from_quat(values[..., 3:].reshape(-1, 4)) * _repeat_tool_rotation(seen, actions).inv()
        )
        shifts = values[..., :3] - seen["tool_pose"][:, None, :3]
        values = np.concatenate([shifts, turns.as_rotvec().reshape(shifts.shape)], axis=-1)
    if spec.action_space.startswith("tool"):
        values = _rotate_deltas(values, compute_base_from_axes(spec, seen))
    return join_groups(terms | {ARM: values}).astype(np.float32)


def decode_actions(spec: TrainedPolicySpec, seen: Arrays, moves: np.ndarray) -> np.ndarray:
    terms = split_groups(moves)
    values = terms[ARM]
    if spec.action_space.startswith("tool"):
        values = _rotate_deltas(values, compute_base_from_axes(spec, seen).swapaxes(1, 2))
    if spec.action_space == "tool_pose":
        xyzw = (
            Rotation.from_rotvec(values[..., 3:].reshape(-1, 3)) * _repeat_tool_rotation(seen, moves)
        ).as_quat()
        xyzw = np.where(xyzw[:, :1] < 0, -xyzw, xyzw).reshape(*moves.shape[:2], 4)
        values = np.concatenate([values[..., :3] + seen["tool_pose"][:, None, :3], xyzw], axis=-1)
    if spec.action_space == "joint_position":
        values = values + seen["joint_positions"][:, None]
    return join_groups(terms | {ARM: values}).clip(spec.action_low, spec.action_high).astype(np.float32)


def _repeat_tool_rotation(seen: Arrays, chunks: np.ndarray) -> Rotation:
    return Rotation.from_quat(np.repeat(seen["tool_pose"][:, 3:], chunks.shape[1], axis=0))


def _rotate_deltas(values: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Both vectors of each row, by the inverses of `rotations`."""
    return (values.reshape(len(values), -1, 3) @ rotations).reshape(values.shape)
