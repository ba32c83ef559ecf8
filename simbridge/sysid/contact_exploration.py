"""Choose the slides and drops that best identify an object's friction and restitution on its support.

A slide at speed v travels v² / (2 friction g), and a drop from h bounces to restitution² h. These give each
run's Fisher information. Runs are chosen greedily to minimize the posterior variance, averaged over the
prior. The simulator's derivatives are not used, because in a tumble they are steep but uninformative.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reconstruct.core.errors import InputError
from reconstruct.core.transforms import make_pose, transform_points
from reconstruct.physics.settling import GRAVITY_M_S2
from reconstruct.scene.manifest import SceneObject, Support
from reconstruct.scene.reader import read_convex_pieces
from reconstruct.scene.supports import distance_outside_support
from simbridge.core.poses import make_downward_pose
from simbridge.randomization.parameters import DOMAIN_PARAMETERS
from simbridge.randomization.ranges import Ranges, find_object_support
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.sysid.logs import MIN_FALL_M

HEADING_COUNT = 16
LANE_STEP_M = 0.01
MAX_LANE_M = 0.6
RUN_UP_M = 0.05  # The distance in which the object is pushed up to speed, for an arm of the Panda's size.
OBJECT_CLEARANCE_M = 0.01
MIN_DROP_M = 1.5 * MIN_FALL_M
MAX_DROP_M = 0.2
MIN_PUSH_SPEED_M_S = 0.05
CANDIDATE_LEVELS = 8  # The number of drop heights, and of push speeds for each heading.
PRIOR_SAMPLES = 15
TRACKING_NOISE_M = 0.002
SPEED_NOISE_M_S = 0.03
RELATIVE_TRAVEL_NOISE = np.array([0.05, 0.2])  # Noise as a share of a slide's and of a bounce's travel.
UNKNOWN_RESTITUTION_RANGE = (0.0, 0.7)  # The default restitution of 0 has no range of its own.
UNINFORMED_DEVIATIONS = np.array([0.3, 0.2])  # Standard deviations of an unknown friction and restitution.


@dataclass(frozen=True)
class Experiment:
    """One planned motion of an object: a slide if `speed` is nonzero, and otherwise a drop from `height`."""

    speed: float = 0.0
    heading: float = 0.0  # The direction of the push, in the frame of the robot's base.
    room: float = 0.0  # The free distance after the run-up, in meters.
    height: float = 0.0


def sample_prior(world: World, entry: SceneObject) -> np.ndarray:
    """Return (samples, 2) evenly spaced frictions and restitutions of an object against its support."""
    support = find_object_support(world.manifest, entry)
    ranges = Ranges.from_manifest(world.manifest).by_key
    bounds = []
    for name in ("friction", "restitution"):
        object_value, support_value = (getattr(body, name) for body in (entry, support))
        if object_value.source == "identified" and object_value.uncertainty:
            interval = object_value.value + np.array([-1, 1]) * object_value.uncertainty
            bounds.append(np.maximum(support_value.value * interval, 0))
        elif name == "restitution" and "assumed" in (object_value.source, support_value.source):
            bounds.append(np.array(UNKNOWN_RESTITUTION_RANGE))
        else:
            keys = [DOMAIN_PARAMETERS[name].key(body.name) for body in (entry, support)]
            bounds.append(np.prod([ranges[key][1:] for key in keys], 0))
    low, high = np.transpose(bounds)
    return np.linspace(low, high, PRIOR_SAMPLES).clip(min=(0.01, 0))


def list_experiments(world: World, entry: SceneObject, min_friction: float, speed: float) -> list[Experiment]:
    """List the slides and drops that stay on the support, within `speed` times the rated joint speeds."""
    support = find_object_support(world.manifest, entry)
    near = clearance.find_ready_joints(world)
    center = transform_points(np.array(entry.scene_from_object), np.array(entry.center_of_mass.value))
    index = world.manifest.objects.index(entry)
    arm = world.robot

    def solve_posture_above(rise: float) -> np.ndarray | None:
        place = np.add(center, (0, 0, entry.size[2] / 2 + rise))
        tool = make_downward_pose(place, clearance.compute_resting_yaw(arm, place))
        start = arm.kinematics.rest if near is None else near
        return clearance.try_tool_pose(world, tool, start, 0.0, clearance.list_obstacles(world, index))

    if (posture := solve_posture_above(0.0)) is None:
        raise InputError(f"The robot cannot reach {entry.name}. Move one of them with `simbridge edit`.")
    # A bouncing object is assumed to travel as far sideways as it fell.
    to_edge = -float(distance_outside_support(support, center))
    heights = np.linspace(MIN_DROP_M, min(MAX_DROP_M, to_edge), CANDIDATE_LEVELS).round(3)
    reachable = [h for h in heights.tolist() if h >= MIN_DROP_M and solve_posture_above(h) is not None]
    experiments = [Experiment(height=height) for height in reachable]
    max_speeds = speed * np.array([joint.max_speed for joint in arm.kinematics.joints])
    jacobian = arm.kinematics.forward(posture)[1][: 3 if arm.kinematics.orientation_tolerance else 6]
    headings = np.linspace(-np.pi, np.pi, HEADING_COUNT, endpoint=False)
    directions = np.column_stack([np.cos(headings), np.sin(headings), np.zeros(HEADING_COUNT)])
    lanes = _measure_free_lanes(world, entry, support, directions @ arm.scene_from_base[:3, :3].T)
    opposite_lanes = np.roll(lanes, HEADING_COUNT // 2)
    for heading, direction, lane, behind in zip(headings, directions, lanes, opposite_lanes, strict=True):
        room = lane - scale_run_up(world)
        arm_limit = 1 / np.abs(np.linalg.pinv(jacobian)[:, :3] @ direction / max_speeds).max()
        max_speed = min(arm_limit, np.sqrt(2 * min_friction * GRAVITY_M_S2 * max(room, 0)))
        if max_speed >= MIN_PUSH_SPEED_M_S and behind >= scale_run_up(world):  # The tool needs room too.
            speeds = np.floor(100 * np.linspace(MIN_PUSH_SPEED_M_S, max_speed, CANDIDATE_LEVELS) + 1e-9) / 100
            experiments += [Experiment(push, float(heading), float(room)) for push in speeds.tolist()]
    if not experiments:
        raise InputError(f"{entry.name} has no room to slide or to fall. Move it with `simbridge edit`.")
    return experiments


def scale_run_up(world: World) -> float:
    return RUN_UP_M * world.robot.model.reach_scale


def choose_experiments(candidates: Sequence[Experiment], prior: np.ndarray, count: int) -> list[Experiment]:
    """Choose `count` experiments greedily, the most informative first."""
    gains = np.array([_compute_information(candidate, prior) for candidate in candidates])
    chosen = []
    total = np.zeros_like(prior)
    for _ in range(count):
        variances = _compute_variances(total + gains, prior)
        best = int((variances / UNINFORMED_DEVIATIONS**2).sum(-1).argmin())
        total += gains[best]
        chosen.append(candidates[best])
    return chosen


def sample_experiments(options: list[Experiment], count: int, rng: np.random.Generator) -> list[Experiment]:
    """Draw a random plan for comparison, in which slides and drops are equally likely."""
    slides = np.array([option.speed > 0 for option in options])
    chances = 1 / np.where(slides, slides.sum(), (~slides).sum())
    return [options[index] for index in rng.choice(len(options), count, p=chances / chances.sum())]


def predict_uncertainty_ratios(experiments: Sequence[Experiment], prior: np.ndarray) -> np.ndarray:
    """Return the ratios of posterior to prior standard deviation, for the friction and the restitution."""
    total = np.sum([_compute_information(experiment, prior) for experiment in experiments], axis=0)
    return np.asarray(np.sqrt(_compute_variances(total, prior) / _compute_variances(0 * total, prior)))


def _compute_information(experiment: Experiment, prior: np.ndarray) -> np.ndarray:
    """Return a run's (samples, 2) Fisher information about the friction and the restitution."""
    friction, restitution = prior.T
    stopping = experiment.speed / (friction * GRAVITY_M_S2)
    travel = np.column_stack([experiment.speed * stopping / 2, restitution**2 * experiment.height])
    slopes = np.column_stack([travel[:, 0] / friction, 2 * restitution * experiment.height])
    speed_variances = np.outer((SPEED_NOISE_M_S * stopping) ** 2, (1, 0))
    variances = TRACKING_NOISE_M**2 + (RELATIVE_TRAVEL_NOISE * travel) ** 2 + speed_variances
    return np.asarray(slopes**2 / variances)


def _compute_variances(information: np.ndarray, prior: np.ndarray) -> np.ndarray:
    return np.asarray((1 / (information + 1 / (prior.var(0) + 1e-12))).mean(-2))


def _measure_free_lanes(world: World, entry: SceneObject, support: Support, axes: np.ndarray) -> np.ndarray:
    """Return how far the object can slide each way before it meets an edge, an obstacle or the robot."""
    index = world.manifest.objects.index(entry)
    stored = np.array(entry.scene_from_object)
    corners = np.vstack(read_convex_pieces(world.folder / entry.collision))
    others = clearance.list_obstacles(world, index)
    base = world.robot.scene_from_base[:2, 3]
    min_base_distance = world.robot.model.base_radius + np.hypot(entry.size[0], entry.size[1]) / 2

    def is_free(shift: np.ndarray) -> bool:
        pose = make_pose(np.eye(3), np.add(shift, (0, 0, clearance.GROUND_TOLERANCE_M))) @ stored
        world.place_object(index, pose)
        return (
            bool(np.linalg.norm(pose[:2, 3] - base) > min_base_distance)
            and not clearance.body_overhangs(support, pose, corners)
            and clearance.is_object_clear(world, index, others, OBJECT_CLEARANCE_M)
        )

    steps = np.arange(0, MAX_LANE_M, LANE_STEP_M)
    lanes = [next((s for s in steps if not is_free((s + LANE_STEP_M) * d)), MAX_LANE_M) for d in axes]
    world.place_object(index, stored)
    return np.array(lanes)
