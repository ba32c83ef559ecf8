"""The slides and drops that would tell the most about an object's friction and restitution on its support.

A slide at speed v ends after v² / (2 friction g), and a drop from h bounces to restitution² h. That gives the
Fisher information of each run. Runs are chosen one by one for the least expected variance afterwards, as a
mean over the values that are still possible. The simulator's own slopes would not do: in a tumble they are
steep, and tell nothing.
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

HEADING_COUNT, LANE_STEP_M, MAX_LANE_M = 16, 0.01, 0.6
RUN_UP_M = 0.05  # Metres in which the tool gets the object up to speed, for an arm of the Panda's size.
OBJECT_CLEARANCE_M = 0.01  # That the object keeps from other things.
MIN_DROP_M, MAX_DROP_M = 1.5 * MIN_FALL_M, 0.2
MIN_PUSH_SPEED_M_S = 0.05
CANDIDATE_LEVELS, PRIOR_SAMPLES = 8, 15

# What a run is expected to leave unexplained: in metres, in its first speed, and as a share of its travel.
TRACKING_NOISE_M, SPEED_NOISE_M_S, RELATIVE_TRAVEL_NOISE = 0.002, 0.03, np.array([0.05, 0.2])
# A scene's usual restitution of 0 has no range, yet nothing is known of it.
UNKNOWN_RESTITUTION_RANGE = (0.0, 0.7)
UNINFORMED_DEVIATIONS = np.array(
    [0.3, 0.2]
)  # The deviations of a friction and a restitution of which nothing is known.


@dataclass(frozen=True)
class Experiment:
    """From where the object stands in the scene. It is a slide if it has a speed, and else a drop."""

    speed: float = 0.0
    heading: float = 0.0  # In the frame of the robot's base.
    room: float = 0.0  # In which to slide, after the run-up.
    height: float = 0.0


def sample_prior(world: World, entry: SceneObject) -> np.ndarray:
    """(values, 2): frictions and restitutions of the pair, spread evenly over what is not ruled out."""
    support, ranges, ends = (
        find_object_support(world.manifest, entry),
        Ranges.from_manifest(world.manifest).by_key,
        [],
    )
    for name in ("friction", "restitution"):
        own, its = (getattr(body, name) for body in (entry, support))
        if own.source == "identified" and own.uncertainty:
            ends.append(np.maximum(its.value * (own.value + np.array([-1, 1]) * own.uncertainty), 0))
        elif name == "restitution" and "assumed" in (own.source, its.source):
            ends.append(np.array(UNKNOWN_RESTITUTION_RANGE))
        else:
            ends.append(
                np.prod([ranges[DOMAIN_PARAMETERS[name].key(body.name)][1:] for body in (entry, support)], 0)
            )
    least, most = np.transpose(ends)
    return np.linspace(least, most, PRIOR_SAMPLES).clip(min=(0.01, 0))


def list_experiments(
    world: World, entry: SceneObject, least_friction: float, speed: float
) -> list[Experiment]:
    """All that the robot can do, at `speed` of its joints' rated ones, keeping the object on its support."""
    support, near = find_object_support(world.manifest, entry), clearance.find_ready_joints(world)
    center = transform_points(np.array(entry.scene_from_object), np.array(entry.center_of_mass.value))
    index, arm = world.manifest.objects.index(entry), world.robot

    def posture_over(rise: float) -> np.ndarray | None:
        place = np.add(center, (0, 0, entry.size[2] / 2 + rise))
        tool, others = (
            make_downward_pose(place, clearance.compute_resting_yaw(arm, place)),
            clearance.list_obstacles(world, index),
        )
        return clearance.try_tool_pose(
            world, tool, arm.kinematics.rest if near is None else near, 0.0, others
        )

    if (posture := posture_over(0.0)) is None:
        raise InputError(f"The robot cannot get at {entry.name}. Move one of them with `simbridge edit`.")
    # A bouncing object is taken to stray as far as it fell.
    to_edge = -float(distance_outside_support(support, center))
    heights = np.linspace(MIN_DROP_M, min(MAX_DROP_M, to_edge), CANDIDATE_LEVELS).round(3)
    found = [
        Experiment(height=h) for h in heights.tolist() if h >= MIN_DROP_M and posture_over(h) is not None
    ]
    fastest = speed * np.array([joint.max_speed for joint in arm.kinematics.joints])
    jacobian = arm.kinematics.forward(posture)[1][: 3 if arm.kinematics.orientation_tolerance else 6]
    headings = np.linspace(-np.pi, np.pi, HEADING_COUNT, endpoint=False)
    ways = np.column_stack([np.cos(headings), np.sin(headings), np.zeros(HEADING_COUNT)])
    lanes = _measure_free_lanes(world, entry, support, ways @ arm.scene_from_base[:3, :3].T)
    for heading, way, lane, behind in zip(
        headings, ways, lanes, np.roll(lanes, HEADING_COUNT // 2), strict=True
    ):
        room = lane - scale_run_up(world)
        top = min(
            1 / np.abs(np.linalg.pinv(jacobian)[:, :3] @ way / fastest).max(),
            np.sqrt(2 * least_friction * GRAVITY_M_S2 * max(room, 0)),
        )
        if top >= MIN_PUSH_SPEED_M_S and behind >= scale_run_up(world):  # The tool needs room too.
            speeds = np.floor(100 * np.linspace(MIN_PUSH_SPEED_M_S, top, CANDIDATE_LEVELS) + 1e-9) / 100
            found += [Experiment(each, float(heading), float(room)) for each in speeds.tolist()]
    if not found:
        raise InputError(f"{entry.name} has no room to slide or to fall. Move it with `simbridge edit`.")
    return found


def scale_run_up(world: World) -> float:
    return RUN_UP_M * world.robot.model.reach_scale


def choose_experiments(offered: Sequence[Experiment], possible: np.ndarray, count: int) -> list[Experiment]:
    """The most telling come first."""
    gains, chosen = np.array([_compute_information(each, possible) for each in offered]), []
    total = np.zeros_like(possible)
    for _ in range(count):
        best = int(
            (_compute_posterior_variances(total + gains, possible) / UNINFORMED_DEVIATIONS**2)
            .sum(-1)
            .argmin()
        )
        total += gains[best]
        chosen.append(offered[best])
    return chosen


def sample_experiments(
    offered: Sequence[Experiment], count: int, rng: np.random.Generator
) -> list[Experiment]:
    """Slides and drops are equally likely, however many of each there are."""
    slides = np.array([each.speed > 0 for each in offered])
    chances = 1 / np.where(slides, slides.sum(), (~slides).sum())
    return [offered[index] for index in rng.choice(len(offered), count, p=chances / chances.sum())]


def predict_uncertainty_ratios(experiments: Sequence[Experiment], possible: np.ndarray) -> np.ndarray:
    """The expected deviations of the friction and the restitution, as shares of the present ones."""
    total = np.sum([_compute_information(each, possible) for each in experiments], axis=0)
    return np.asarray(
        np.sqrt(
            _compute_posterior_variances(total, possible) / _compute_posterior_variances(0 * total, possible)
        )
    )


def _compute_information(experiment: Experiment, possible: np.ndarray) -> np.ndarray:
    """(values, 2): the squared slopes of a slide's length and a bounce's height, over their variances."""
    friction, restitution = possible.T
    stopping = experiment.speed / (friction * GRAVITY_M_S2)
    travel = np.column_stack([experiment.speed * stopping / 2, restitution**2 * experiment.height])
    slopes = np.column_stack([travel[:, 0] / friction, 2 * restitution * experiment.height])
    variances = (
        TRACKING_NOISE_M**2
        + (RELATIVE_TRAVEL_NOISE * travel) ** 2
        + np.outer((SPEED_NOISE_M_S * stopping) ** 2, (1, 0))
    )
    return np.asarray(slopes**2 / variances)


def _compute_posterior_variances(information: np.ndarray, possible: np.ndarray) -> np.ndarray:
    return np.asarray((1 / (information + 1 / (possible.var(0) + 1e-12))).mean(-2))


def _measure_free_lanes(world: World, entry: SceneObject, support: Support, ways: np.ndarray) -> np.ndarray:
    """How far it can go along each, before it meets the edge, another thing or the robot's base."""
    index, stored = world.manifest.objects.index(entry), np.array(entry.scene_from_object)
    corners, others = (
        np.vstack(read_convex_pieces(world.folder / entry.collision)),
        clearance.list_obstacles(world, index),
    )
    base, apart = (
        world.robot.scene_from_base[:2, 3],
        world.robot.model.base_radius + np.hypot(entry.size[0], entry.size[1]) / 2,
    )

    def is_free(shift: np.ndarray) -> bool:
        pose = (
            make_pose(np.eye(3), np.add(shift, (0, 0, clearance.GROUND_TOLERANCE_M))) @ stored
        )  # The ground is rough.
        world.place_object(index, pose)
        return (
            bool(np.linalg.norm(pose[:2, 3] - base) > apart)
            and not clearance.body_overhangs(support, pose, corners)
            and clearance.is_object_clear(world, index, others, OBJECT_CLEARANCE_M)
        )

    steps = np.arange(0, MAX_LANE_M, LANE_STEP_M)
    lanes = [next((s for s in steps if not is_free((s + LANE_STEP_M) * way)), MAX_LANE_M) for way in ways]
    world.place_object(index, stored)
    return np.array(lanes)
