"""Forward and inverse kinematics of an arm, in the frame of its base.

PyBullet's solver starts from the simulated joints and does not say whether it arrived. This one is a pure
function, so starts can be planned without touching the simulation.
"""

from functools import cached_property, lru_cache

import numpy as np

from reconstruct.scene.urdf import ForwardKinematics, make_mimic_matrix
from simbridge.core.poses import compute_heading, compute_pose_delta
from simbridge.robots.model import RobotModel

IK_DAMPING = 0.02
MAX_JOINT_STEP_RAD = 0.4
CONVERGENCE_TOLERANCE = 2e-5  # Metres and radians alike.
ARRIVAL_TOLERANCE = 1e-3
MAX_IK_ITERATIONS = 30

# Takes a flattened outer product to the cross product, in a tenth of the time of `np.cross`.
CROSS_FROM_OUTER = np.cross(np.eye(3)[:, None], np.eye(3)).reshape(9, 3)

# The share of the way to the rest posture that the spare freedom of the arm is moved in one solve.
POSTURE_GAIN = 0.1


# The arm never takes quite the planned path, and it stalls where a joint meets its limit.
REVOLUTE_CLEARANCE_RAD = 0.15
PRISMATIC_CLEARANCE_M = 0.01
MAX_LIMIT_EXCESS_RAD = 0.35  # A real joint may pass its model's limit by a little.
# An arm of under six joints cannot take every pose. It gets its position, and may be turned by up to this.
MAX_ORIENTATION_ERROR_RAD = 0.7
# A last joint whose axis is nearer than this cosine to the vertical sets the heading of the tool.
MIN_WRIST_YAW_RATE = 0.7


class Kinematics:
    """`joints` are the free ones from the base to the tool. Others on the way may mimic them."""

    def __init__(self, model: RobotModel) -> None:
        tree = model.tree
        self._chain = ForwardKinematics(tree.base, tree.chain_to(model.tool_link))
        chain = self._chain.joints
        self.names = list(dict.fromkeys(joint.mimic.leader if joint.mimic else joint.name for joint in chain))
        self.joints = [tree.joints[name] for name in self.names]
        self.low, self.high = np.array([(joint.low, joint.high) for joint in self.joints]).T
        self.rest = np.array(model.rest_joints) if model.rest_joints else (self.low + self.high) / 2
        self._rest_yaw = model.rest_yaw
        self.is_revolute = np.array([joint.kind != "prismatic" for joint in self.joints])
        self.orientation_tolerance = MAX_ORIENTATION_ERROR_RAD if len(self.joints) < 6 else 0.0
        self.clearance = np.where(self.is_revolute, REVOLUTE_CLEARANCE_RAD, PRISMATIC_CLEARANCE_M)
        if self.orientation_tolerance:
            self.clearance = np.zeros(len(self.joints))
        self._gains, self._shifts = make_mimic_matrix(chain, self.names)
        self._last_from_tool = self._chain.mounts[model.tool_link][1] @ np.reshape(
            model.link_from_tool, (4, 4)
        )
        # A control step asks again and again about the present posture and the episode's first.
        self._remembered = lru_cache(maxsize=8)(self._forward)

    def forward(self, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`base_from_tool`, and the (6, joints) Jacobian of its position and rotation. Both are read-only."""
        return self._remembered(np.asarray(angles, float).tobytes())

    def _forward(self, packed_angles: bytes) -> tuple[np.ndarray, np.ndarray]:
        frames = self._chain.base_from_joints(self._gains @ np.frombuffer(packed_angles) + self._shifts)
        slides = self._chain.is_prismatic
        tool = frames[-1] @ self._last_from_tool
        axes = (frames[:, :3, :3] @ self._chain.axes[:, :, None])[:, :, 0]
        levers = tool[:3, 3] - frames[:, :3, 3]
        moves = np.where(slides, axes, (axes[:, :, None] * levers[:, None]).reshape(-1, 9) @ CROSS_FROM_OUTER)
        jacobian = np.hstack([moves, axes * ~slides]).T @ self._gains
        tool.flags.writeable = jacobian.flags.writeable = False
        return tool, jacobian

    def inverse(
        self, base_from_tool: np.ndarray, angles: np.ndarray, iterations: int = MAX_IK_ITERATIONS
    ) -> tuple[np.ndarray, bool]:
        """The joint angles near `angles` that come nearest to a pose, and whether they reach it.

        Damped least squares: each step is J^T (J J^T + DAMPING^2 I)^-1 times the error.
        """
        if self.orientation_tolerance:
            return self._position_first(base_from_tool, angles, iterations)
        tool, jacobian = self.forward(angles)
        error = compute_pose_delta(tool, base_from_tool)
        drift = POSTURE_GAIN * (self.rest - angles)
        drift -= np.linalg.pinv(jacobian) @ (jacobian @ drift)
        for _ in range(iterations):
            if np.abs(error).max() < CONVERGENCE_TOLERANCE:
                break
            step = _solve_damped_least_squares(jacobian, error, IK_DAMPING) + drift
            step /= max(1.0, np.abs(step).max() / MAX_JOINT_STEP_RAD)
            angles, drift = np.clip(angles + step, self.low, self.high), np.zeros_like(drift)
            tool, jacobian = self.forward(angles)
            error = compute_pose_delta(tool, base_from_tool)
        return angles, bool(np.abs(error).max() < ARRIVAL_TOLERANCE)

    @cached_property
    def yaw_range(self) -> tuple[float, float]:
        """How far the last joint can turn the tool about the vertical from the model's `rest_yaw`."""
        tool, jacobian = self.forward(self.rest)
        rate = jacobian[5, -1]
        if abs(rate) < MIN_WRIST_YAW_RATE:
            return 0.0, 0.0
        ends = np.array([self.low[-1] + self.clearance[-1], self.high[-1] - self.clearance[-1]])
        turned = (
            compute_heading(tool[:3, 0]) - compute_heading(tool[:3, 3]) - self._rest_yaw
        )  # Not 0 for a user's `rest`.
        low, high = np.sort(rate * (ends - self.rest[-1]) + (turned + np.pi) % (2 * np.pi) - np.pi).tolist()
        return low, high

    def _position_first(
        self, wanted: np.ndarray, angles: np.ndarray, iterations: int
    ) -> tuple[np.ndarray, bool]:
        """The tool is turned only in ways that leave its position alone. A joint at its limit drops out."""
        for _ in range(iterations):
            tool, jacobian = self.forward(angles)
            error, free = compute_pose_delta(tool, wanted), np.ones(len(angles), bool)
            while True:
                moves, turns = jacobian[:3] * free, jacobian[3:] * free
                step = _solve_damped_least_squares(moves, error[:3], IK_DAMPING / 4)
                spare = np.eye(len(angles)) - np.linalg.pinv(moves) @ moves
                step += _solve_damped_least_squares(turns @ spare, error[3:] - turns @ step, 10 * IK_DAMPING)
                stopped = free & np.where(step > 0, angles >= self.high, angles <= self.low)
                if not stopped.any():
                    break
                free &= ~stopped
            step /= max(1.0, np.abs(step).max() / MAX_JOINT_STEP_RAD)
            angles = np.clip(angles + step, self.low, self.high)
            if np.abs(step).max() < CONVERGENCE_TOLERANCE:
                break
        error = compute_pose_delta(self.forward(angles)[0], wanted)
        return angles, bool(
            np.abs(error[:3]).max() < ARRIVAL_TOLERANCE
            and np.linalg.norm(error[3:]) < self.orientation_tolerance
        )


def _solve_damped_least_squares(jacobian: np.ndarray, error: np.ndarray, damping: float) -> np.ndarray:
    return jacobian.T @ np.linalg.solve(jacobian @ jacobian.T + damping**2 * np.eye(len(error)), error)
