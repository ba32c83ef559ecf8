"""The action spaces. Each is a way to say where the joints should be after one control step.

Poses and changes of pose are in the frame of the robot's base. The last value of every action sets the
gripper, from -1 (open) to +1 (closed).
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from reconstruct.core.transforms import from_xyzw, to_xyzw
from simbridge.core.poses import difference, displaced
from simbridge.robots.control_modes import CONTROL_RATE, Control
from simbridge.robots.kinematics import Kinematics
from simbridge.robots.model import RobotModel

# What a tool delta of 1 asks for in one step at the default rate, in metres and radians. At another rate it
# asks for the same speed.
SCALE = np.repeat([0.03, 0.15], 3)

# One step's move is small, and a few iterations settle it. More would only chase a pose out of reach.
SOLVER_ITERATIONS = 4

POSE_NAMES = ("x", "y", "z", "qx", "qy", "qz", "qw")
FARTHEST = 2.0  # That a tool pose may lie from the base along an axis, in the arm's reaches.
FASTEST = 20.0  # For a joint whose URDF states no speed.

# A value is far outside its bounds once it passes one by this share of the range between them.
MAX_OVERSHOOT = 0.5


class Actions(ABC):
    """`joints` are always the present ones, as the robot's encoders give them."""

    units: ClassVar[str]  # Completes "The action space takes ...".
    mistaken_unit: ClassVar[tuple[str, float] | None] = (
        None  # A likely one, with its factor to the right unit.
    )

    def __init__(self, model: RobotModel, kinematics: Kinematics, rate: float) -> None:
        self._model, self._kinematics, self._rate = model, kinematics, rate
        names, low, high = self._layout()
        self.names = (*names, "gripper")
        self.low, self.high = np.append(low, -1.0), np.append(high, 1.0)

    def decode(self, action: np.ndarray, joints: np.ndarray) -> tuple[np.ndarray, float]:
        """The joint angles and the gripper's opening that `action` asks for. It is clipped to its bounds."""
        action = np.clip(action, self.low, self.high)
        opening = (1 - action[-1]) / 2 * self._model.gripper.max_opening
        return self._angles(action[:-1], joints), float(opening)

    def find_excess(self, actions: np.ndarray) -> np.ndarray:
        """Return a mask, shaped like `actions`, of the values that lie far outside their bounds."""
        margin = MAX_OVERSHOOT * (self.high - self.low)
        return np.asarray((actions < self.low - margin) | (actions > self.high + margin))

    def explain_excess(self, actions: np.ndarray) -> str:
        """Name the value that is most often far outside its bounds, and the likely cause.

        Args:
            actions: One action, or several with shape (steps, action_dim).

        Returns:
            A few sentences, or "" if no value is far outside.
        """
        actions = np.atleast_2d(actions)
        excess = self.find_excess(actions)
        if not excess.any():
            return ""
        counts = excess.sum(axis=0)
        index = int(counts[:-1].argmax()) if counts[:-1].any() else len(counts) - 1
        values = actions[excess[:, index], index]
        finding = (
            f"{self.names[index]} is {values[np.abs(values).argmax()]:.4g}, and is clipped to "
            f"{self.low[index]:.3g} to {self.high[index]:.3g}."
        )
        if index == len(counts) - 1:
            return f"{finding} The gripper takes -1 (open) to 1 (closed)."
        if self.mistaken_unit is not None:
            unit, factor = self.mistaken_unit
            if not self.find_excess(actions * factor)[:, index].any():
                return f"{finding} The values look like {unit}, and the action space takes {self.units}."
        return f"{finding} The action space takes {self.units}."

    def from_delta(self, delta: np.ndarray, joints: np.ndarray) -> np.ndarray:
        """The action that asks for the same as a tool delta."""
        angles, _ = ToolDelta(self._model, self._kinematics, self._rate).decode(delta, joints)
        return np.append(self._values(angles, joints), delta[-1]).clip(self.low, self.high).astype(np.float32)

    @abstractmethod
    def _layout(self) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
        """The names and the bounds of the values before the gripper's."""

    @abstractmethod
    def _angles(self, values: np.ndarray, joints: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _values(self, angles: np.ndarray, joints: np.ndarray) -> np.ndarray: ...


class ToolDelta(Actions):
    """A change of position and a rotation vector, as shares of `SCALE`."""

    units = "shares of the tool's full speed, from -1 to 1. Declare `action_space` if the policy has another"

    def _layout(self) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
        return ("dx", "dy", "dz", "drx", "dry", "drz"), -np.ones(6), np.ones(6)

    def _angles(self, values: np.ndarray, joints: np.ndarray) -> np.ndarray:
        wanted = displaced(self._kinematics.forward(joints)[0], values * step_scale(self._rate))
        iterations = SOLVER_ITERATIONS * int(np.ceil(np.sqrt(CONTROL_RATE / self._rate)))
        return self._kinematics.inverse(wanted, joints, iterations)[0]

    def _values(self, angles: np.ndarray, joints: np.ndarray) -> np.ndarray:
        forward = self._kinematics.forward
        return difference(forward(joints)[0], forward(angles)[0]) / step_scale(self._rate)

    def from_delta(self, delta: np.ndarray, joints: np.ndarray) -> np.ndarray:
        return delta


class ToolPose(Actions):
    """A position in metres and an `xyzw` quaternion, like the observation `tool_pose`."""

    units = "metres and an xyzw quaternion"
    mistaken_unit = "millimetres or centimetres", 0.001

    def _layout(self) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
        high = np.repeat([FARTHEST * self._model.reach[1], 1.0], [3, 4])
        return POSE_NAMES, -high, high

    def _angles(self, values: np.ndarray, joints: np.ndarray) -> np.ndarray:
        turned = np.linalg.norm(values[3:]) > 1e-6  # A quaternion of zeros leaves the rotation as it is.
        xyzw = values[3:] if turned else to_xyzw(self._kinematics.forward(joints)[0])[1]
        return self._kinematics.inverse(from_xyzw(values[:3], xyzw), joints)[0]

    def _values(self, angles: np.ndarray, joints: np.ndarray) -> np.ndarray:
        return np.concatenate(to_xyzw(self._kinematics.forward(angles)[0]))


class JointPosition(Actions):
    units = "radians"
    mistaken_unit = "degrees", np.pi / 180

    def _layout(self) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
        return tuple(self._kinematics.names), self._kinematics.low, self._kinematics.high

    def _angles(self, values: np.ndarray, joints: np.ndarray) -> np.ndarray:
        return values

    def _values(self, angles: np.ndarray, joints: np.ndarray) -> np.ndarray:
        return angles


class JointVelocity(Actions):
    units = "radians a second"
    mistaken_unit = "degrees a second", np.pi / 180

    def _layout(self) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
        high = np.minimum([joint.max_speed for joint in self._kinematics.joints], FASTEST)
        return tuple(f"{name}.velocity" for name in self._kinematics.names), -high, high

    def _angles(self, values: np.ndarray, joints: np.ndarray) -> np.ndarray:
        return np.clip(joints + values / self._rate, self._kinematics.low, self._kinematics.high)

    def _values(self, angles: np.ndarray, joints: np.ndarray) -> np.ndarray:
        return (angles - joints) * self._rate


SPACES: dict[str, type[Actions]] = {
    "tool_delta": ToolDelta,
    "tool_pose": ToolPose,
    "joint_position": JointPosition,
    "joint_velocity": JointVelocity,
}


def actions_of(model: RobotModel, kinematics: Kinematics, control: Control) -> Actions:
    return SPACES[control.space](model, kinematics, control.rate)


def step_scale(rate: float) -> np.ndarray:
    return SCALE * (CONTROL_RATE / rate)
