"""From a command to what the joints do: delay, jitter, dead band, limits, servo, backlash, sag and drift.

The encoders are on the motors' side of the gears, so the robot cannot sense the last three.
"""

from collections import deque

import numpy as np

from reconstruct.scene import manifest
from simbridge.randomization.domain_params import Conditions
from simbridge.sim.arm import Arm
from simbridge.sim.servos import Follower, Servo


class Motors:
    def __init__(
        self,
        arm: Arm,
        conditions: Conditions,
        rate: float,
        substeps: int,
        stored: manifest.Motors | None = None,
    ) -> None:
        self._arm, self._rate, self._substeps = arm, rate, substeps
        self._time_step, self._rng = 1 / (rate * substeps), conditions.noise("motors")
        self._delay = conditions.get("delay_s", otherwise=stored.delay_s.value if stored else 0.0)
        # A goal is approached over one control step. Identified motors answer as they did in their logs,
        # whatever the rate is now: sooner if those had shorter steps, and later if longer.
        logged = 1 / stored.log_period_s if stored and stored.log_period_s else rate
        self._haste = max(logged, rate)  # 1 over the time that it takes.
        self._delay += (1 / logged - 1 / self._haste) / 2
        self._jitter = conditions.get("jitter_s")
        self._backlash, self._dead_band = conditions.vector("{}_rad", ("backlash", "dead_band"))
        self._sag, self._drift = conditions.get("sag_rad_per_nm"), conditions.get("drift_rad")
        self._torque = conditions.get("torque_share", otherwise=1.0)
        fastest = np.array([joint.max_speed for joint in arm.kinematics.joints])
        self._fastest = fastest * conditions.get("speed_share", otherwise=1.0)
        self._on_the_way: deque[tuple[int, np.ndarray, float]] = deque()
        self._tick = self._began = 0
        self._span = float(substeps)  # The steps of physics that the present move takes.
        self._speeds = self._drifted = self._play = np.zeros(len(fastest))
        arm.unsensed = self._bent = self._bending()
        self._start = self._geared = self._path = arm.encoders()
        servo = _servo(arm.kinematics.names, conditions, stored)
        self._follower = (
            Follower(servo, self._time_step, self._start, self._speeds) if np.any(servo) else None
        )
        self._feels_load = servo.droop_rad_per_nm.any() or servo.friction_rad_per_nm.any()

    def send(self, angles: np.ndarray, opening: float) -> None:
        """Once in each control step. Commands arrive in the order in which they were sent."""
        late = self._delay + (self._rng.normal(0, self._jitter) if self._jitter else 0.0)
        self._on_the_way.append((self._tick + round(late / self._time_step), angles, opening))
        if self._drift:
            self._drifted = self._rng.normal(self._drifted, self._drift / np.sqrt(self._rate))
        self._bent = self._bending()
        if self._follower:
            self._follower.bear(self._arm.gravity_torques() if self._feels_load else np.zeros(1))

    def tick(self) -> None:
        """Before each step of physics."""
        while self._on_the_way and self._on_the_way[0][0] <= self._tick:
            self._begin(*self._on_the_way.popleft()[1:])
        elapsed, self._tick = self._tick - self._began, self._tick + 1
        angles = self._start + self._speeds * min(elapsed, self._span) * self._time_step
        speeds = self._speeds * min(max(self._span - elapsed, 0), 1)
        if self._follower:
            self._path, angles = angles + speeds * self._time_step, self._follower.angles
            self._follower.step(self._path)
            speeds = self._follower.speeds
        if self._backlash:
            self._geared = np.clip(self._geared, angles - self._backlash / 2, angles + self._backlash / 2)
            self._play = self._geared - angles
            speeds = speeds * (self._play * np.sign(speeds) < -0.499 * self._backlash)
        self._arm.unsensed = self._bent + self._play
        self._arm.drive_joints(angles + self._arm.unsensed, speeds, self._torque)

    def _begin(self, angles: np.ndarray, opening: float) -> None:
        """Move evenly towards the angles for at most one control step, within the speed limits."""
        self._start, self._began = self._arm.encoders(), self._tick
        if self._follower:  # The path goes on from where it is, which is ahead of the joints.
            self._start = self._start + self._path - self._follower.angles
        change = angles - self._start
        speeds = np.where(np.abs(change) < self._dead_band, 0.0, change) * self._haste
        too_fast = max(1.0, np.abs(speeds / self._fastest).max())
        self._speeds, self._span = (
            speeds / too_fast,
            self._substeps * min(too_fast * self._rate / self._haste, 1),
        )
        self._arm.drive_fingers(opening)

    def _bending(self) -> np.ndarray:
        return self._drifted - self._sag * self._arm.gravity_torques() if self._sag else self._drifted


def _servo(joints: list[str], conditions: Conditions, stored: manifest.Motors | None) -> Servo:
    """Joints that were never identified share the episode's values."""

    def value(name: str, joint: str) -> float:
        if stored is None or joint not in stored.joints:
            return conditions.get(name)
        held = stored.joints[joint].get(name)
        return conditions.get(name, joint, held.value if held else 0.0)

    return Servo(*(np.array([value(name, joint) for joint in joints]) for name in Servo._fields))
