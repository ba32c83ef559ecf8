"""The action: seven values in [-1, 1], 15 times a second.

The first three move the tool and the next three turn it (a rotation vector), both in the frame of the
robot's base. The last sets the gripper, from -1 (open) to +1 (closed).
"""

import numpy as np

from simbridge.physics.arm import Arm
from simbridge.poses import difference, displaced
from simbridge.robots.model import Gripper

CONTROL_RATE = 15
ACTION_SIZE = 7
ACTION_SPACE = "tool_delta"

# What a value of 1 asks for in one step, in metres and radians.
MAX_TRANSLATION = 0.03
MAX_ROTATION = 0.15
SCALE = np.repeat([MAX_TRANSLATION, MAX_ROTATION], 3)

# One step's move is small, and a few iterations settle it. More would only chase a pose out of reach.
SOLVER_ITERATIONS = 4


def decode(arm: Arm, action: np.ndarray) -> tuple[np.ndarray, float]:
    """The joint angles and the gripper's opening that `action` asks for. It is clipped to [-1, 1]."""
    action = np.clip(action, -1.0, 1.0)
    angles = arm.joint_positions()
    wanted = displaced(arm.kinematics.forward(angles)[0], action[:6] * SCALE)
    angles, _ = arm.kinematics.inverse(wanted, angles, SOLVER_ITERATIONS)
    return angles, float((1 - action[6]) / 2 * arm.model.gripper.max_opening)


def encode(
    base_from_tool: np.ndarray, base_from_wanted: np.ndarray, opening: float, gripper: Gripper, pace: float
) -> np.ndarray:
    """The action that heads straight for a pose, at no more than `pace` times the full speed."""
    move = difference(base_from_tool, base_from_wanted) / SCALE
    move /= max(1.0, float(np.linalg.norm(move[:3])) / pace, float(np.linalg.norm(move[3:])))
    return np.append(move, 2 * gripper.closure(opening) - 1).astype(np.float32)
