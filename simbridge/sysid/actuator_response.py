"""The motor model without the physics engine, for many stretches of motion and many values at once.

It is the simulator's own `ServoModel`, on the path that `Motors` makes. A fit runs thousands of times faster
here, and is then checked in the simulator. Values are (..., joints, len(NAMES)), with the delay first.
"""

from dataclasses import dataclass

import numpy as np

from simbridge.sim.motors import ServoModel, ServoParams
from simbridge.sim.world import count_substeps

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
