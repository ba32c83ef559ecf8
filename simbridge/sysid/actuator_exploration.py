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
from simbridge.sysid.actuator_fit import CORRELATION_TIME_S
from simbridge.sysid.actuator_model import (
    DELAY_INDEX,
    LIMIT_INDICES,
    PARAMETER_NAMES,
    MotionWindows,
    RobotTestbed,
    compute_parameter_scales,
    compute_sensitivities,
    count_lead_steps,
    limit_command_speed,
)

SEGMENT_S = 0.8
MAX_EXCURSION_RAD, MIN_TRAVEL_RAD = (
    0.7,
    0.04,
)  # Radians from the first posture, or that share of a sliding joint's range.
LIMIT_MARGIN_RAD = 0.1  # Kept from each joint's limits, likewise.
SCENE_CLEARANCE_M = 0.05  # Metres that the arm keeps from the scene, for an arm of the Panda's size.
CORNER_SAMPLES = 200
POPULATION_SIZE, GENERATIONS, PRIOR_SAMPLES = 24, 50, 3
MUTATIONS_PER_CHILD = 2.5  # In a child, on average.
MODEL_NOISE_RAD = 0.003  # Radians that the model is expected to leave unexplained.
PLANNING_RATE_HZ, PLANNING_SUBSTEPS = 20.0, 3  # Coarser than a fit, since motions are only compared.


@dataclass(frozen=True)
class JointBox:
    """Where and how fast the joints may move."""

    home: np.ndarray
    low: np.ndarray
    high: np.ndarray
    max_speeds: np.ndarray


@dataclass(frozen=True)
class ExcitationTrajectory:
    rate: float
    commands: np.ndarray  # (steps, joints), from and back to the first posture.
    # (joints, values): the expected uncertainty as a share of the present one, and that after random motions.
    uncertainty_ratios: np.ndarray
    random_uncertainty_ratios: np.ndarray


def design_excitation(
    folder: Path, manifest: Manifest, seconds: float, rate: float, speed: float, seed: int
) -> ExcitationTrajectory:
    """`speed` is a share of the joints' rated ones."""
    rng = np.random.default_rng(seed)
    with closing(RobotTestbed(folder, manifest)) as rig, closing(World(folder, manifest)) as world:
        room = find_free_joint_box(world, speed * rig.max_speeds, rng)
        doubts = _DesignObjective(rig, room, world.robot.entry.motors, rng)
        brood = sample_segments(rng, POPULATION_SIZE, seconds, len(room.home))
        by_chance = doubts.predict_uncertainty_ratios(brood)
        for _ in track(range(GENERATIONS), "Improving the motion"):
            # Joints are nearly independent, so each takes the legs of the child that served it best.
            winners = doubts.compute_costs(doubts.predict_uncertainty_ratios(brood)).argmin(0)
            best = brood[winners, :, np.arange(len(winners))].swapaxes(0, 1)
            changed = rng.random(brood.shape[:-1]) < MUTATIONS_PER_CHILD / len(best)
            changed[0] = False
            brood = np.where(
                changed[..., None],
                _push_to_extremes(sample_segments(rng, POPULATION_SIZE, seconds, len(room.home))),
                best,
            )
        left, commands = (
            doubts.predict_uncertainty_ratios(best[None])[0],
            segments_to_commands(best[None], room, rate)[:, 0],
        )
        if not all(map(_make_clearance_check(world), commands[:: max(1, round(rate / PLANNING_RATE_HZ))])):
            raise InputError(f"The motion would come too near the scene in {folder}. Try another --seed.")
    return ExcitationTrajectory(rate, commands, left, by_chance.mean(0))


def find_free_joint_box(world: World, fastest: np.ndarray, rng: np.random.Generator) -> JointBox:
    """The widest box of angles about the ready posture whose corners all keep clear of the scene."""
    kinematics, first, is_clear = (
        world.robot.kinematics,
        clearance.find_ready_joints(world),
        _make_clearance_check(world),
    )
    sliding = np.array([joint.kind == "prismatic" for joint in kinematics.joints])
    unit = np.where(sliding, kinematics.high - kinematics.low, 1.0)
    if first is not None:
        limits = np.array([first - kinematics.low, kinematics.high - first]) - LIMIT_MARGIN_RAD * unit
        reach = np.minimum(MAX_EXCURSION_RAD * unit, limits.clip(min=0))  # Downwards and upwards.
        sides = rng.integers(2, size=(CORNER_SAMPLES, len(first)))
        while (reach.sum(0) > MIN_TRAVEL_RAD * unit).all():
            corners = first + np.where(sides, reach[1], -reach[0])
            blocked = np.array([not is_clear(corner, 1.2) for corner in corners])
            if not blocked.any():
                return JointBox(first, first - reach[0], first + reach[1], fastest)
            # Those ends give way that the blocked corners have most in common.
            blame = (
                np.array([(sides[blocked] == side).mean(0) for side in (0, 1)]) * (reach / unit + 0.1) ** 0.2
            )
            reach[np.unravel_index(blame.argmax(), blame.shape)] *= 0.75
            reach *= 0.99
    raise InputError(f"The robot has no room to move in {world.folder}. Move it with `simbridge edit`.")


def sample_segments(rng: np.random.Generator, count: int, seconds: float, joints: int) -> np.ndarray:
    """(motions, legs, joints, 2): each goal as a share of the room, and the share of the leg it takes."""
    return rng.random((count, max(2, round(seconds / SEGMENT_S)), joints, 2))


def segments_to_commands(legs: np.ndarray, room: JointBox, rate: float) -> np.ndarray:
    """(steps, motions, joints). The last leg returns to the first posture, and no goal is out of reach."""
    count, steps = legs.shape[1], round(SEGMENT_S * rate)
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


def _push_to_extremes(legs: np.ndarray) -> np.ndarray:
    """Good designs favour the extremes."""
    return np.asarray(np.clip(1.6 * legs - 0.3, 0, 1))


def _make_clearance_check(world: World) -> Callable[..., bool]:
    arm, bodies = world.robot, clearance.list_obstacles(world)
    fixed = arm.base_links | {arm.links[arm.kinematics.joints[0].child]}  # These come no nearer.

    def is_clear(angles: np.ndarray, caution: float = 1.0) -> bool:
        arm.teleport(angles, arm.model.gripper.max_opening)
        margin = caution * SCENE_CLEARANCE_M * arm.model.reach_scale
        points = (
            point for body in bodies for point in world.client.find_closest_points(arm.body, body, margin)
        )
        return all(point.link in fixed for point in points)

    return is_clear


class _DesignObjective:
    """What is not known of the motors, and how much of that a motion would leave."""

    def __init__(
        self, rig: RobotTestbed, room: JointBox, known: Motors | None, rng: np.random.Generator
    ) -> None:
        self._rig, self._room = rig, room
        postures = rng.uniform(room.low, room.high, (50, len(room.home)))
        self._sizes = compute_parameter_scales(np.abs(rig.compute_gravity_torques(postures)).max(0))
        centre, self._deviations = 0.7 * self._sizes, self._sizes.copy()
        centre[:, LIMIT_INDICES] = self._deviations[:, LIMIT_INDICES] = (
            0  # Seeking them would strain the robot.
        )
        for row, joint in enumerate(rig.kinematics.names if known else ()):
            assert known is not None
            for name, held in ({"delay_s": known.delay_s} | known.joints.get(joint, {})).items():
                if name in PARAMETER_NAMES and held.uncertainty is not None:
                    column = PARAMETER_NAMES.index(name)
                    centre[row, column] = held.value
                    self._deviations[row, column] = held.uncertainty / 2 * (column not in LIMIT_INDICES)
        self._motors = centre + self._deviations * rng.uniform(-0.5, 0.5, (PRIOR_SAMPLES, *centre.shape))
        self._motors[..., DELAY_INDEX] = self._motors[:, :1, DELAY_INDEX]
        self._motors = np.abs(self._motors)

    def predict_uncertainty_ratios(self, legs: np.ndarray) -> np.ndarray:
        """(motions, joints, values): deviations afterwards, as shares of the present ones."""
        commands = segments_to_commands(legs, self._room, PLANNING_RATE_HZ)
        path = limit_command_speed(commands, commands[0], self._rig.max_speeds, PLANNING_RATE_HZ)
        stride = round(SEGMENT_S * PLANNING_RATE_HZ) // 2
        loads = np.repeat(self._rig.compute_gravity_torques(path[::stride]), stride, axis=0)[: len(path)]
        padded = np.pad(path, ((count_lead_steps(PLANNING_RATE_HZ), 0), (0, 0), (0, 0)), "edge")
        stretches = MotionWindows(
            PLANNING_RATE_HZ, padded, loads, path[0], np.zeros_like(path[0]), PLANNING_SUBSTEPS
        )
        variances = []
        for values in self._motors:
            slopes = compute_sensitivities(stretches, values, self._deviations, 0.02) / MODEL_NOISE_RAD
            slopes = np.ascontiguousarray(slopes.transpose(2, 3, 1, 0))
            information = slopes @ slopes.swapaxes(-1, -2) / (CORRELATION_TIME_S * PLANNING_RATE_HZ)
            variances.append(
                np.einsum("mjaa->mja", np.linalg.inv(information + np.eye(len(PARAMETER_NAMES))))
            )
        return np.asarray(np.sqrt(np.mean(variances, axis=0)))

    def compute_costs(self, left: np.ndarray) -> np.ndarray:
        """(motions, joints): the variances that are left, in units of the values' typical sizes."""
        return np.asarray(((left * self._deviations / self._sizes) ** 2).sum(-1))
