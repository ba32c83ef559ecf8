"""The actuator model: delay, jitter, dead band, limits, servo, backlash, sag and drift.

The encoders are on the motors' side of the gears, so the robot cannot sense the last three.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from reconstruct.scene import manifest
from simbridge.randomization.domain_params import DomainParams
from simbridge.robots.control_modes import ARM, GRIPPER
from simbridge.sim.actions import JointTargets
from simbridge.sim.robot import SimulatedRobot


def _clip_magnitude(values: np.ndarray, limit: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(values, -limit), limit)


class ServoParams(NamedTuple):
    """A servo's parameters, named as in `[motors]`. A limit of 0 is none, so all zeros is an ideal servo."""

    lag_s: np.ndarray
    settle_s: np.ndarray
    friction_rad: np.ndarray
    friction_rad_per_nm: np.ndarray
    droop_rad_per_nm: np.ndarray
    offset_rad: np.ndarray
    top_speed_rad_s: np.ndarray
    top_acceleration_rad_s2: np.ndarray


class ServoModel:
    """Integrates a joint's position loop, with inertia, gravity and friction, along a path.

    Everything is divided by the loop's stiffness, so torques appear as radians of error:

        lag * settle * acceleration = (path + offset - droop * load - angle) - lag * speed - friction

    Friction opposes the motion, or holds the joint still, up to `friction + friction_per_nm * |load|`.
    Values may be arrays of any shapes that broadcast, so that a fit can try many at once.
    """

    def __init__(self, servo: ServoParams, time_step: float, angles: np.ndarray, speeds: np.ndarray) -> None:
        self._servo, self._time_step, self.angles, self.speeds = servo, time_step, angles, speeds
        self._momentum = servo.lag_s * servo.settle_s / time_step
        self._give = 1 / (self._momentum + servo.lag_s + time_step)
        self._fastest = np.where(servo.top_speed_rad_s > 0, servo.top_speed_rad_s, np.inf)
        self._change = np.where(servo.top_acceleration_rad_s2 > 0, servo.top_acceleration_rad_s2, np.inf)
        self._change *= time_step

    def set_load(self, load: np.ndarray) -> None:
        """Set the torque that holds each joint against gravity."""
        self._shift = self._servo.offset_rad - self._servo.droop_rad_per_nm * load
        self._hold = self._servo.friction_rad + self._servo.friction_rad_per_nm * np.abs(load)

    def step(self, path: np.ndarray) -> None:
        """Take an implicit Euler step, which is stable however stiff the loop is."""
        push = self._momentum * self.speeds + path + self._shift - self.angles
        speeds = (push - _clip_magnitude(push, self._hold)) * self._give
        self.speeds = _clip_magnitude(
            self.speeds + _clip_magnitude(speeds - self.speeds, self._change), self._fastest
        )
        self.angles = self.angles + self.speeds * self._time_step


class ActuatorModel:
    """The actuator model of one robot. The delay applies to all its groups, and the rest to its arm."""

    def __init__(
        self,
        robot: SimulatedRobot,
        conditions: DomainParams,
        rate: float,
        substeps: int,
        rng: np.random.Generator,
        stored: manifest.Motors | None = None,
    ) -> None:
        self._robot, self._rate, self._substeps, self._rng = robot, rate, substeps, rng
        self._time_step = 1 / (rate * substeps)
        self._delay = conditions.get("delay_s", otherwise=stored.delay_s.value if stored else 0.0)
        # A goal is approached over one control step. Identified motors answer as they did in their logs,
        # whatever the rate is now: sooner if those had shorter steps, and later if longer.
        logged = 1 / stored.log_period_s if stored and stored.log_period_s else rate
        self._haste = max(logged, rate)  # 1 over the time that it takes.
        self._delay += (1 / logged - 1 / self._haste) / 2
        self._jitter = conditions.get("jitter_s")
        self._backlash, self._dead_band = conditions.get_vector("{}_rad", ("backlash", "dead_band"))
        self._sag, self._drift = conditions.get("sag_rad_per_nm"), conditions.get("drift_rad")
        self._torque = conditions.get("torque_share", otherwise=1.0)
        fastest = np.array([joint.max_speed for joint in robot.kinematics.joints])
        self._fastest = fastest * conditions.get("speed_share", otherwise=1.0)
        self._on_the_way: deque[tuple[int, JointTargets]] = deque()
        self._tick = self._began = 0
        self._span = float(substeps)  # The steps of physics that the present move takes.
        self._speeds = self._drifted = self._play = np.zeros(len(fastest))
        robot.encoder_errors = self._bent = self._bending()
        self._start = self._geared = self._path = robot.read_encoders()
        servo = _make_servo_params(robot.kinematics.names, conditions, stored)
        self._follower = (
            ServoModel(servo, self._time_step, self._start, self._speeds) if np.any(servo) else None
        )
        self._feels_load = servo.droop_rad_per_nm.any() or servo.friction_rad_per_nm.any()

    def send(self, targets: JointTargets) -> None:
        """Send one control step's targets. Commands arrive in the order in which they were sent."""
        late = self._delay + (self._rng.normal(0, self._jitter) if self._jitter else 0.0)
        self._on_the_way.append((self._tick + round(late / self._time_step), targets))
        if self._drift:
            self._drifted = self._rng.normal(self._drifted, self._drift / np.sqrt(self._rate))
        self._bent = self._bending()
        if self._follower:
            self._follower.set_load(self._robot.gravity_torques() if self._feels_load else np.zeros(1))

    def tick(self) -> None:
        """Set the motors for the next physics step."""
        while self._on_the_way and self._on_the_way[0][0] <= self._tick:
            _, targets = self._on_the_way.popleft()
            self._begin(targets)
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
        self._robot.encoder_errors = self._bent + self._play
        self._robot.arm.track(angles + self._robot.encoder_errors, speeds, self._torque)

    def _begin(self, targets: JointTargets) -> None:
        """Move evenly towards the targets for at most one control step, within the speed limits."""
        self._start, self._began = self._robot.read_encoders(), self._tick
        if self._follower:  # The path goes on from where it is, which is ahead of the joints.
            self._start = self._start + self._path - self._follower.angles
        change = targets[ARM] - self._start
        speeds = np.where(np.abs(change) < self._dead_band, 0.0, change) * self._haste
        too_fast = max(1.0, np.abs(speeds / self._fastest).max())
        self._speeds, self._span = (
            speeds / too_fast,
            self._substeps * min(too_fast * self._rate / self._haste, 1),
        )
        self._robot.gripper.drive(targets[GRIPPER])

    def _bending(self) -> np.ndarray:
        return self._drifted - self._sag * self._robot.gravity_torques() if self._sag else self._drifted


def _make_servo_params(
    joints: list[str], conditions: DomainParams, stored: manifest.Motors | None
) -> ServoParams:
    """Return the joints' servos. Joints that were never identified share the episode's values."""

    def value(name: str, joint: str) -> float:
        if stored is None or joint not in stored.joints:
            return conditions.get(name)
        held = stored.joints[joint].get(name)
        return conditions.get(name, joint, held.value if held else 0.0)

    return ServoParams(*(np.array([value(name, joint) for joint in joints]) for name in ServoParams._fields))
