"""The control modes and the layouts of actions and states. Trained policies use them without PyBullet."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from reconstruct.core.errors import InputError, unknown_name_error

ACTION_SPACES = ("tool_delta", "tool_pose", "joint_position", "joint_velocity")
DEFAULT_CONTROL_RATE_HZ = 15.0
CONTROL_RATE_RANGE_HZ = (0.5, 1000.0)

# The joint groups of a robot. An action has one term for each, in this order.
ARM, GRIPPER = "arm", "gripper"
GRIPPER_NAMES = (GRIPPER,)
ARM_DELTA_NAMES = ("dx", "dy", "dz", "drx", "dry", "drz")
TOOL_DELTA_NAMES = (*ARM_DELTA_NAMES, *GRIPPER_NAMES)

# The layout of the observation `state`. The pose of every object follows these, in the manifest's order.
GOAL_POSITION = slice(0, 3)
TARGET_POSITION = slice(3, 6)
TARGET_XYZW = slice(6, 10)
POSE_SIZE = 7


def find_group_slices(size: int) -> dict[str, slice]:
    """Return each joint group's slice of an action or a state vector of `size` values."""
    boundary = size - len(GRIPPER_NAMES)
    return {ARM: slice(0, boundary), GRIPPER: slice(boundary, size)}


def split_groups(values: np.ndarray) -> dict[str, np.ndarray]:
    """Split actions or state vectors along their last axis, into a view for each joint group."""
    return {group: values[..., part] for group, part in find_group_slices(values.shape[-1]).items()}


def join_groups(parts: Mapping[str, ArrayLike]) -> np.ndarray:
    """Concatenate each joint group's values along the last axis. This is the inverse of `split_groups`."""
    return np.concatenate([parts[ARM], parts[GRIPPER]], axis=-1)


@dataclass(frozen=True)
class ControlMode:
    """An action space and a control rate."""

    space: str = ACTION_SPACES[0]
    rate: float = DEFAULT_CONTROL_RATE_HZ  # In hertz.

    def __post_init__(self) -> None:
        if not isinstance(self.space, str) or self.space not in ACTION_SPACES:
            raise unknown_name_error("action space", f"{self.space!s:.60}", ACTION_SPACES)
        low, high = CONTROL_RATE_RANGE_HZ
        if isinstance(self.rate, bool) or not isinstance(self.rate, Real) or not low <= self.rate <= high:
            raise InputError(f"The control rate is {self.rate!r:.60}. Give {low:g} to {high:g}, in hertz.")
        object.__setattr__(self, "rate", float(self.rate))

    def count_steps(self, seconds: float) -> int:
        """Return the number of control steps that cover `seconds`, which is at least 1."""
        return max(1, math.ceil(seconds * self.rate - 1e-9))
