"""From a command to what the joints do: delay, jitter, dead band, limits, lag, backlash, sag and drift.

The encoders are on the motors' side of the gears, so the robot cannot sense the last three.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from simbridge.gap.conditions import Conditions
from simbridge.physics.arm import Arm

# From the joint angles when it arrives, to the angles and the gripper's opening that it asks for.
Command = Callable[[np.ndarray], tuple[np.ndarray, float]]


class Motors:
    def __init__(self, arm: Arm, conditions: Conditions, rate: float, substeps: int) -> None:
        self._arm, self._rate, self._substeps = arm, rate, substeps
        self._time_step, self._rng = 1 / (rate * substeps), conditions.noise("motors")
        self._delay, self._jitter, self._lag = conditions.vector("{}_s", ("delay", "jitter", "lag"))
        self._backlash, self._dead_band = conditions.vector("{}_rad", ("backlash", "dead_band"))
        self._sag, self._drift = conditions.get("sag_rad_per_nm"), conditions.get("drift_rad")
        self._torque = conditions.get("torque_share", otherwise=1.0)
        fastest = np.array([joint.max_speed for joint in arm.kinematics.joints])
        self._fastest = fastest * conditions.get("speed_share", otherwise=1.0)
        self._on_the_way: deque[tuple[int, Command]] = deque()
        self._tick = self._began = 0
        self._speeds = self._drifted = self._play = np.zeros(len(fastest))
        arm.unsensed = self._bent = self._bending()
        self._start = self._lagging = self._geared = arm.encoders()

    def send(self, command: Command) -> None:
        """Once in each control step. Commands arrive in the order in which they were sent."""
        late = self._delay + (self._rng.normal(0, self._jitter) if self._jitter else 0.0)
        self._on_the_way.append((self._tick + round(late / self._time_step), command))
        if self._drift:
            self._drifted = self._rng.normal(self._drifted, self._drift / np.sqrt(self._rate))
        self._bent = self._bending()

    def tick(self) -> None:
        """Before each step of physics."""
        while self._on_the_way and self._on_the_way[0][0] <= self._tick:
            self._begin(self._on_the_way.popleft()[1])
        elapsed, self._tick = self._tick - self._began, self._tick + 1
        angles = self._start + self._speeds * min(elapsed, self._substeps) * self._time_step
        speeds = self._speeds * (elapsed < self._substeps)
        if self._lag:
            aim, angles = angles + speeds * self._time_step, self._lagging
            self._lagging = angles - (aim - angles) * np.expm1(-self._time_step / self._lag)
            speeds = (self._lagging - angles) / self._time_step
        if self._backlash:
            self._geared = np.clip(self._geared, angles - self._backlash / 2, angles + self._backlash / 2)
            self._play = self._geared - angles
            speeds = speeds * (self._play * np.sign(speeds) < -0.499 * self._backlash)
        self._arm.unsensed = self._bent + self._play
        self._arm.drive_joints(angles + self._arm.unsensed, speeds, self._torque)

    def _begin(self, command: Command) -> None:
        """Move evenly towards its angles for one control step, within the speed limits."""
        self._start, self._began = self._arm.encoders(), self._tick
        angles, opening = command(self._start)
        change = angles - self._start
        speeds = np.where(np.abs(change) < self._dead_band, 0.0, change) * self._rate
        self._speeds = speeds / max(1.0, np.abs(speeds / self._fastest).max())
        self._arm.drive_fingers(opening)

    def _bending(self) -> np.ndarray:
        return self._drifted - self._sag * self._arm.gravity_torques() if self._sag else self._drifted
