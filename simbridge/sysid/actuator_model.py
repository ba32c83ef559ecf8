"""The motor model without the physics engine, for many stretches of motion and many values at once.

It is the simulator's own `ServoModel`, on the path that `Motors` makes. A fit runs thousands of times faster
here, and is then checked in the simulator. Values are (..., joints, len(NAMES)), with the delay first.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reconstruct.scene.manifest import Manifest
from simbridge.robots.control_modes import ARM, GRIPPER, ControlMode, join_groups
from simbridge.sim.actuators import ServoModel, ServoParams
from simbridge.sim.world import World, count_substeps, strip_geometry
from simbridge.sysid.logs import JointLog

PARAMETER_NAMES = ("delay_s", *ServoParams._fields)
DELAY_INDEX, LIMIT_INDICES = (
    0,
    [PARAMETER_NAMES.index("top_speed_rad_s"), PARAMETER_NAMES.index("top_acceleration_rad_s2")],
)
MAX_DELAY_S = 0.5


@dataclass(frozen=True)
class MotionWindows:
    """Arrays are (steps, stretches, joints). `paths` begins `lead` steps before the others."""

    rate: float
    paths: np.ndarray  # Where the joint is meant to be as each step begins.
    loads: np.ndarray
    first_angles: np.ndarray
    first_speeds: np.ndarray
    substeps: int | None = None  # In each step, if not as many as the simulator takes.

    @property
    def lead(self) -> int:
        return len(self.paths) - len(self.loads)


def compute_parameter_scales(most_load: np.ndarray) -> np.ndarray:
    """(joints, values): the size of each in a poor motor, for joints that bear up to `most_load`."""
    per_nm = 0.03 / np.maximum(most_load, 0.02 * most_load.max() + 1e-6)
    sizes = np.broadcast_arrays(0.05, 0.05, 0.03, 0.01, per_nm, per_nm, 0.002, 2.0, 20.0)
    return np.stack(sizes, -1)


def limit_command_speed(
    commands: np.ndarray, first: np.ndarray, fastest: np.ndarray, rate: float
) -> np.ndarray:
    """Each command is arrived at one step later, unless a joint's rated speed holds all of them back."""
    path = [first]
    for command in commands[:-1]:
        change = command - path[-1]
        path.append(path[-1] + change / np.maximum(1, np.abs(change * rate / fastest).max(-1, keepdims=True)))
    return np.array(path)


def count_lead_steps(rate: float) -> int:
    return int(MAX_DELAY_S * rate) + 2


def simulate_response(stretches: MotionWindows, values: np.ndarray) -> np.ndarray:
    """(steps, sets, stretches, joints) angles, from (sets, joints, values)."""
    substeps = stretches.substeps or count_substeps(stretches.rate)
    shape = (len(values), *stretches.first_angles.shape)
    # Spread out once. NumPy is slow to broadcast over so short a last axis as the joints'.
    servo = ServoParams(
        *(np.broadcast_to(own[:, None], shape).copy() for own in np.moveaxis(values[..., 1:], -1, 0))
    )
    first = np.broadcast_to(stretches.first_angles, shape)
    follower = ServoModel(servo, 1 / (stretches.rate * substeps), first, stretches.first_speeds)
    delays, which = np.unique(values[:, 0, DELAY_INDEX], return_inverse=True)
    angles = np.empty((len(stretches.loads), *shape))
    steps = stretches.lead + np.arange(len(angles))[:, None, None]
    moments = steps + np.arange(1, substeps + 1)[:, None] / substeps - delays * stretches.rate
    befores = np.minimum(moments.astype(int), len(stretches.paths) - 2)
    shares, changes = (moments - befores)[..., None, None], np.diff(stretches.paths, axis=0)
    for step, (load, before, share) in enumerate(zip(stretches.loads, befores, shares, strict=True)):
        angles[step] = follower.angles
        follower.set_load(load)
        for path in (stretches.paths[before] + share * changes[before]).take(which, axis=1):
            follower.step(path)
    return angles


def compute_sensitivities(
    stretches: MotionWindows, values: np.ndarray, sizes: np.ndarray, share: float
) -> np.ndarray:
    """(steps, values, stretches, joints): how the angles change with each value, in units of its size.

    A joint's angle depends on its own values alone, so all joints are varied at once.
    """
    steps = share * sizes * np.eye(len(PARAMETER_NAMES))[:, None]
    angles = simulate_response(stretches, np.concatenate([values[None], values + steps]))
    return (angles[:, 1:] - angles[:, :1]) / share


class RobotTestbed:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._world = World(folder, strip_geometry(manifest))
        self.kinematics = self._world.robot.kinematics
        self.max_speeds = np.array([joint.max_speed for joint in self.kinematics.joints])

    def compute_gravity_torques(self, angles: np.ndarray) -> np.ndarray:
        """The torques that hold each of these postures, (..., joints), against gravity."""
        arm, torques = self._world.robot, []
        for posture in angles.reshape(-1, angles.shape[-1]):
            arm.teleport(posture, arm.model.gripper.max_opening)
            torques.append(arm.gravity_torques())
        return np.reshape(torques, angles.shape)

    def replay(self, log: JointLog) -> np.ndarray:
        """The angles that the encoders give, open loop from the log's first posture and its commands."""
        world = self._world
        world.control = ControlMode("joint_position", log.rate)
        world.rebuild()
        world.robot.teleport(log.angles[0], world.robot.model.gripper.max_opening)
        world.start_motors()
        angles = []
        for command in log.commands:
            angles.append(world.robot.read_encoders())
            world.act(join_groups({ARM: command, GRIPPER: [-1.0]}))
        return np.array(angles)

    def close(self) -> None:
        self._world.close()
