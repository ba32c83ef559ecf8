"""Forward and inverse kinematics of an arm, in the frame of its base.

PyBullet's solver starts from the simulated joints and does not say whether it arrived. This one is a pure
function, so starts can be planned without touching the simulation.
"""

from functools import lru_cache

import numpy as np

from simbridge.physics.robots import RobotModel
from simbridge.physics.urdf import read_chain
from simbridge.poses import difference

DAMPING = 0.02
MAX_JOINT_STEP = 0.4
CONVERGED = 2e-5  # Metres and radians alike.
ARRIVED = 1e-3
ITERATIONS = 30

# The share of the way to the rest posture that the spare freedom of the arm is moved in one solve.
POSTURE_GAIN = 0.1


class Kinematics:
    def __init__(self, model: RobotModel) -> None:
        self.joints, self._last_from_tool = read_chain(model.urdf, model.tool_link)
        self.rest = np.array(model.rest_joints)
        self.low, self.high = np.array([(joint.low, joint.high) for joint in self.joints]).T
        self._offsets = np.array([joint.previous_from_joint for joint in self.joints])
        self._axes = np.array([joint.axis for joint in self.joints])
        self._cross = np.zeros((len(self.joints), 4, 4))
        self._cross[:, :3, :3] = np.cross(np.eye(3), self._axes[:, None])
        # A control step asks again and again about the present posture and the episode's first.
        self._remembered = lru_cache(maxsize=8)(self._forward)

    def forward(self, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`base_from_tool`, and the (6, joints) Jacobian of its position and rotation. Both are read-only."""
        return self._remembered(np.asarray(angles, float).tobytes())

    def _forward(self, packed_angles: bytes) -> tuple[np.ndarray, np.ndarray]:
        angles = np.frombuffer(packed_angles)
        sin, cos = np.sin(angles)[:, None, None], np.cos(angles)[:, None, None]
        frames = self._offsets @ (np.eye(4) + sin * self._cross + (1 - cos) * self._cross @ self._cross)
        for index in range(1, len(frames)):
            frames[index] = frames[index - 1] @ frames[index]
        tool = frames[-1] @ self._last_from_tool
        axes = (frames[:, :3, :3] @ self._axes[:, :, None])[:, :, 0]
        jacobian = np.hstack([np.cross(axes, tool[:3, 3] - frames[:, :3, 3]), axes]).T
        tool.flags.writeable = jacobian.flags.writeable = False
        return tool, jacobian

    def inverse(
        self, base_from_tool: np.ndarray, angles: np.ndarray, iterations: int = ITERATIONS
    ) -> tuple[np.ndarray, bool]:
        """The joint angles near `angles` that come nearest to a pose, and whether they reach it.

        Damped least squares: each step is J^T (J J^T + DAMPING^2 I)^-1 times the error.
        """
        tool, jacobian = self.forward(angles)
        error = difference(tool, base_from_tool)
        drift = POSTURE_GAIN * (self.rest - angles)
        drift -= np.linalg.pinv(jacobian) @ (jacobian @ drift)
        for _ in range(iterations):
            if np.abs(error).max() < CONVERGED:
                break
            gram = jacobian @ jacobian.T + DAMPING**2 * np.eye(6)
            step = jacobian.T @ np.linalg.solve(gram, error) + drift
            step /= max(1.0, np.abs(step).max() / MAX_JOINT_STEP)
            angles, drift = np.clip(angles + step, self.low, self.high), np.zeros_like(drift)
            tool, jacobian = self.forward(angles)
            error = difference(tool, base_from_tool)
        return angles, bool(np.abs(error).max() < ARRIVED)
