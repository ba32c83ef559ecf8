"""Between actions and what the network predicts: moves from where the robot is, in the network's own axes.

A network finds it far easier to say "a little to the left" than to give a position to the millimetre.
Chunks are (N, chunk, values), beside N observations.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from simbridge.policies.learned.inputs import Arrays, compute_base_from_axes
from simbridge.policies.learned.spec import TrainedPolicySpec
from simbridge.robots.control_modes import ARM, TOOL_DELTA_NAMES, join_groups, split_groups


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
