"""The motion that would tell the most about the motors' uncertain values.

A motion is a row of short legs. In each, every joint goes to a goal, at once or gradually, and waits there.
Motions are bred for the least expected error after fitting (a Bayesian A-optimal design): the trace of the
inverse of their Fisher information plus the prior's, as a mean over a few motors that the prior allows.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.runtime.progress import track
from reconstruct.scene.manifest import Manifest, Motors
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.sysid.actuator_least_squares import MEMORY_SECONDS
from simbridge.sysid.actuator_response import (
    DELAY,
    LIMITS,
    NAMES,
    Stretches,
    lead_at,
    path_of,
    sensitivities,
    typical,
)
from simbridge.sysid.robot_bench import Rig

LEG_SECONDS = 0.8
WIDEST, NARROWEST = 0.7, 0.04  # Radians from the first posture, or that share of a sliding joint's range.
LIMIT_ROOM = 0.1  # Kept from each joint's limits, likewise.
ROOM = 0.05  # Metres that the arm keeps from the scene, for an arm of the Panda's size.
CORNERS = 200
BROOD, GENERATIONS, MOTORS = 24, 50, 3
CHANGED_LEGS = 2.5  # In a child, on average.
NOISE = 0.003  # Radians that the model is expected to leave unexplained.
PLANNING_RATE, PLANNING_SUBSTEPS = 20.0, 3  # Coarser than a fit, since motions are only compared.


@dataclass(frozen=True)
class Room:
    """Where and how fast the joints may move."""

    home: np.ndarray
    low: np.ndarray
    high: np.ndarray
    max_speeds: np.ndarray


@dataclass(frozen=True)
class Proposal:
    rate: float
    commands: np.ndarray  # (steps, joints), from and back to the first posture.
    # (joints, values): the expected uncertainty as a share of the present one, and that after random motions.
    uncertainty_ratios: np.ndarray
    random_uncertainty_ratios: np.ndarray


def propose(
    folder: Path, manifest: Manifest, seconds: float, rate: float, speed: float, seed: int
) -> Proposal:
    """`speed` is a share of the joints' rated ones."""
    rng = np.random.default_rng(seed)
    with closing(Rig(folder, manifest)) as rig, closing(World(folder, manifest)) as world:
        room = find_room(world, speed * rig.max_speeds, rng)
        doubts = _Doubts(rig, room, world.robot.entry.motors, rng)
        brood = random_legs(rng, BROOD, seconds, len(room.home))
        by_chance = doubts.predict_uncertainty_ratios(brood)
        for _ in track(range(GENERATIONS), "Improving the motion"):
            # Joints are nearly independent, so each takes the legs of the child that served it best.
            winners = doubts.compute_costs(doubts.predict_uncertainty_ratios(brood)).argmin(0)
            best = brood[winners, :, np.arange(len(winners))].swapaxes(0, 1)
            changed = rng.random(brood.shape[:-1]) < CHANGED_LEGS / len(best)
            changed[0] = False
            brood = np.where(
                changed[..., None], _bold(random_legs(rng, BROOD, seconds, len(room.home))), best
            )
        left, commands = (
            doubts.predict_uncertainty_ratios(best[None])[0],
            commands_of(best[None], room, rate)[:, 0],
        )
        if not all(map(_clear_in(world), commands[:: max(1, round(rate / PLANNING_RATE))])):
            raise InputError(f"The motion would come too near the scene in {folder}. Try another --seed.")
    return Proposal(rate, commands, left, by_chance.mean(0))


def find_room(world: World, fastest: np.ndarray, rng: np.random.Generator) -> Room:
    """The widest box of angles about the ready posture whose corners all keep clear of the scene."""
    kinematics, first, is_clear = world.robot.kinematics, clearance.ready_joints(world), _clear_in(world)
    sliding = np.array([joint.kind == "prismatic" for joint in kinematics.joints])
    unit = np.where(sliding, kinematics.high - kinematics.low, 1.0)
    if first is not None:
        limits = np.array([first - kinematics.low, kinematics.high - first]) - LIMIT_ROOM * unit
        reach = np.minimum(WIDEST * unit, limits.clip(min=0))  # Downwards and upwards.
        sides = rng.integers(2, size=(CORNERS, len(first)))
        while (reach.sum(0) > NARROWEST * unit).all():
            corners = first + np.where(sides, reach[1], -reach[0])
            blocked = np.array([not is_clear(corner, 1.2) for corner in corners])
            if not blocked.any():
                return Room(first, first - reach[0], first + reach[1], fastest)
            # Those ends give way that the blocked corners have most in common.
            blame = (
                np.array([(sides[blocked] == side).mean(0) for side in (0, 1)]) * (reach / unit + 0.1) ** 0.2
            )
            reach[np.unravel_index(blame.argmax(), blame.shape)] *= 0.75
            reach *= 0.99
    raise InputError(f"The robot has no room to move in {world.folder}. Move it with `simbridge edit`.")


def random_legs(rng: np.random.Generator, count: int, seconds: float, joints: int) -> np.ndarray:
    """(motions, legs, joints, 2): each goal as a share of the room, and the share of the leg it takes."""
    return rng.random((count, max(2, round(seconds / LEG_SECONDS)), joints, 2))


def commands_of(legs: np.ndarray, room: Room, rate: float) -> np.ndarray:
    """(steps, motions, joints). The last leg returns to the first posture, and no goal is out of reach."""
    count, steps = legs.shape[1], round(LEG_SECONDS * rate)
    stride = room.max_speeds * steps / rate
    here, pieces = np.broadcast_to(room.home, legs[:, 0, :, 0].shape), []
    for number in range(count):
        goal, share = room.low + legs[:, number, :, 0] * (room.high - room.low), legs[:, number, :, 1]
        homeward = stride * (count - 1 - number)
        goal = np.clip(
            np.clip(goal, room.home - homeward, room.home + homeward), here - stride, here + stride
        )
        share = np.maximum(share, np.abs(goal - here) / stride).clip(min=1e-6)
        pieces.append(
            here + (goal - here) * (np.arange(1, steps + 1)[:, None, None] / steps / share).clip(max=1)
        )
        here = goal
    return np.concatenate([np.broadcast_to(room.home, here.shape)[None], *pieces])


def _bold(legs: np.ndarray) -> np.ndarray:
    """Good designs favour the extremes."""
    return np.asarray(np.clip(1.6 * legs - 0.3, 0, 1))


def _clear_in(world: World) -> Callable[..., bool]:
    arm, bodies = world.robot, clearance.obstacles(world)
    fixed = arm.base_links | {arm.links[arm.kinematics.joints[0].child]}  # These come no nearer.

    def is_clear(angles: np.ndarray, caution: float = 1.0) -> bool:
        arm.teleport(angles, arm.model.gripper.max_opening)
        margin = caution * ROOM * arm.model.reach_scale
        points = (
            point for body in bodies for point in world.client.find_closest_points(arm.body, body, margin)
        )
        return all(point.link in fixed for point in points)

    return is_clear


class _Doubts:
    """What is not known of the motors, and how much of that a motion would leave."""

    def __init__(self, rig: Rig, room: Room, known: Motors | None, rng: np.random.Generator) -> None:
        self._rig, self._room = rig, room
        postures = rng.uniform(room.low, room.high, (50, len(room.home)))
        self._sizes = typical(np.abs(rig.compute_gravity_torques(postures)).max(0))
        centre, self._deviations = 0.7 * self._sizes, self._sizes.copy()
        centre[:, LIMITS] = self._deviations[:, LIMITS] = 0  # Seeking them would strain the robot.
        for row, joint in enumerate(rig.kinematics.names if known else ()):
            assert known is not None
            for name, held in ({"delay_s": known.delay_s} | known.joints.get(joint, {})).items():
                if name in NAMES and held.uncertainty is not None:
                    column = NAMES.index(name)
                    centre[row, column] = held.value
                    self._deviations[row, column] = held.uncertainty / 2 * (column not in LIMITS)
        self._motors = centre + self._deviations * rng.uniform(-0.5, 0.5, (MOTORS, *centre.shape))
        self._motors[..., DELAY] = self._motors[:, :1, DELAY]
        self._motors = np.abs(self._motors)

    def predict_uncertainty_ratios(self, legs: np.ndarray) -> np.ndarray:
        """(motions, joints, values): deviations afterwards, as shares of the present ones."""
        commands = commands_of(legs, self._room, PLANNING_RATE)
        path = path_of(commands, commands[0], self._rig.max_speeds, PLANNING_RATE)
        stride = round(LEG_SECONDS * PLANNING_RATE) // 2
        loads = np.repeat(self._rig.compute_gravity_torques(path[::stride]), stride, axis=0)[: len(path)]
        padded = np.pad(path, ((lead_at(PLANNING_RATE), 0), (0, 0), (0, 0)), "edge")
        stretches = Stretches(
            PLANNING_RATE, padded, loads, path[0], np.zeros_like(path[0]), PLANNING_SUBSTEPS
        )
        variances = []
        for values in self._motors:
            slopes = sensitivities(stretches, values, self._deviations, 0.02) / NOISE
            slopes = np.ascontiguousarray(slopes.transpose(2, 3, 1, 0))
            information = slopes @ slopes.swapaxes(-1, -2) / (MEMORY_SECONDS * PLANNING_RATE)
            variances.append(np.einsum("mjaa->mja", np.linalg.inv(information + np.eye(len(NAMES)))))
        return np.asarray(np.sqrt(np.mean(variances, axis=0)))

    def compute_costs(self, left: np.ndarray) -> np.ndarray:
        """(motions, joints): the variances that are left, in units of the values' typical sizes."""
        return np.asarray(((left * self._deviations / self._sizes) ** 2).sum(-1))
