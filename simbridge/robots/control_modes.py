"""How a policy commands the robot. Trained policies use this on machines that have no PyBullet."""

import math
from dataclasses import dataclass
from numbers import Real

from reconstruct.core.errors import InputError, unknown_name

ACTION_SPACES = ("tool_delta", "tool_pose", "joint_position", "joint_velocity")
CONTROL_RATE = 15.0
RATE_RANGE = (0.5, 1000.0)


@dataclass(frozen=True)
class Control:
    space: str = ACTION_SPACES[0]
    rate: float = CONTROL_RATE  # Actions a second.

    def __post_init__(self) -> None:
        if not isinstance(self.space, str) or self.space not in ACTION_SPACES:
            raise unknown_name("action space", f"{self.space!s:.60}", ACTION_SPACES)
        low, high = RATE_RANGE
        if isinstance(self.rate, bool) or not isinstance(self.rate, Real) or not low <= self.rate <= high:
            raise InputError(f"The control rate is {self.rate!r:.60}. Give {low:g} to {high:g}, in hertz.")
        object.__setattr__(self, "rate", float(self.rate))

    def steps(self, seconds: float) -> int:
        """The fewest control steps that last so long."""
        return max(1, math.ceil(seconds * self.rate - 1e-9))
