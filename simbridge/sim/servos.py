"""How a joint follows its path: a position loop with inertia, against gravity and friction.

Everything is divided by the loop's stiffness, so torques appear as radians of error:

    lag * settle * acceleration = (path + offset - droop * load - angle) - lag * speed - friction

Friction opposes the motion, or holds the joint still, up to `friction + friction_per_nm * |load|`.
Values may be arrays of any shapes that broadcast, so that a fit can try many at once.
"""

from typing import NamedTuple

import numpy as np


class Servo(NamedTuple):
    """Named as the settings of `[motors]` are. All at 0, it follows exactly: a limit of 0 is none."""

    lag_s: np.ndarray
    settle_s: np.ndarray
    friction_rad: np.ndarray
    friction_rad_per_nm: np.ndarray
    droop_rad_per_nm: np.ndarray
    offset_rad: np.ndarray
    top_speed_rad_s: np.ndarray
    top_acceleration_rad_s2: np.ndarray


class Follower:
    def __init__(self, servo: Servo, time_step: float, angles: np.ndarray, speeds: np.ndarray) -> None:
        self._servo, self._time_step, self.angles, self.speeds = servo, time_step, angles, speeds
        self._momentum = servo.lag_s * servo.settle_s / time_step
        self._give = 1 / (self._momentum + servo.lag_s + time_step)
        self._fastest = np.where(servo.top_speed_rad_s > 0, servo.top_speed_rad_s, np.inf)
        self._change = np.where(servo.top_acceleration_rad_s2 > 0, servo.top_acceleration_rad_s2, np.inf)
        self._change *= time_step

    def bear(self, load: np.ndarray) -> None:
        """The torque that holds each joint against gravity, from now on."""
        self._shift = self._servo.offset_rad - self._servo.droop_rad_per_nm * load
        self._hold = self._servo.friction_rad + self._servo.friction_rad_per_nm * np.abs(load)

    def step(self, path: np.ndarray) -> None:
        """An implicit step, which is stable however stiff the loop is."""
        push = self._momentum * self.speeds + path + self._shift - self.angles
        speeds = (push - _within(push, self._hold)) * self._give
        self.speeds = _within(self.speeds + _within(speeds - self.speeds, self._change), self._fastest)
        self.angles = self.angles + self.speeds * self._time_step


def _within(values: np.ndarray, limit: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(values, -limit), limit)
