"""Disturb where things stand in a world that has just been rebuilt."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import ConvexHull

from reconstruct.core.transforms import make_pose, pose_from_xyzw, rotation_about_z
from reconstruct.physics.bodies import COLLISION_MARGIN_M
from reconstruct.physics.bullet import Contact
from reconstruct.scene.manifest import SceneObject
from reconstruct.scene.supports import find_support_under
from simbridge.randomization.parameters import DISTRACTOR_DENSITY_KG_M3, DISTRACTOR_SHAPES
from simbridge.sim import clearance
from simbridge.sim.world import World

MIN_GAP_M = 0.002
OFFSET_FRACTIONS = (
    1.0,
    0.5,
    0.25,
)  # Of its move, which a thing is given in turn until it touches nothing new.
RESTING_CONTACT_M = 0.004  # Rough ground is not met by what slides over it.

# A distractor keeps this far from the task's way, so that the hand still has room. In the arm's sizes.
MIN_PATH_DISTANCE_M = 0.15
DISTRACTOR_SPREAD_M = 0.2  # How far beyond that it may lie.
MAX_PLACEMENT_ATTEMPTS = 40


def perturb_layout(world: World, but: int | None) -> None:
    """Move the fixtures, and the objects except the one with index `but`."""
    manifest = world.manifest
    things = [("fixture", *pair) for pair in zip(manifest.fixtures, world.fixtures, strict=True)]
    things += [("object", entry, world.objects[i]) for i, entry in enumerate(manifest.objects) if i != but]
    for kind, entry, body in things:
        move = world.conditions.get_vector(kind + "_{}", ("x_m", "y_m", "yaw_rad"), entry.name)
        if move.any():
            _slide_body(world, entry, body, move)


def add_distractors(world: World, way: Sequence[np.ndarray]) -> None:
    """Add the distractors, on the support and around the points that the hand will pass between."""
    rng, size = world.conditions.make_rng("distractors"), world.robot.model.reach_scale
    path = np.linspace(way[0], way[-1], 12)
    for index in rng.permutation(len(DISTRACTOR_SHAPES))[: int(world.conditions.get("distractors"))].tolist():
        corners = DISTRACTOR_SHAPES[index]
        shape = world.client.create_convex_hull(corners)
        body = world.client.add_body(DISTRACTOR_DENSITY_KG_M3 * ConvexHull(corners).volume, shape)
        world.client.set_dynamics(body, collision_margin=COLLISION_MARGIN_M)
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            away = (
                rotation_about_z(rng.uniform(0, 2 * np.pi))[:, 0]
                * size
                * (MIN_PATH_DISTANCE_M + DISTRACTOR_SPREAD_M * rng.random() ** 2)
            )
            place = path[rng.integers(len(path))] + away
            clear_of_way = np.linalg.norm((path - place)[:, :2], axis=1).min() >= MIN_PATH_DISTANCE_M * size
            if clear_of_way and _try_placing_distractor(
                world, body, corners, place, rng.uniform(0, 2 * np.pi)
            ):
                world.distractors[index] = body
                break
        else:
            world.client.remove_body(body)


def _slide_body(world: World, entry: SceneObject, body: int, move: np.ndarray) -> None:
    client, origin = world.client, np.array(entry.scene_from_object)[:3, 3]
    first = client.get_base_pose(body)
    others = [
        other
        for other in [*clearance.list_obstacles(world), *(robot.body for robot in world.robots.values())]
        if other != body
    ]

    def is_in_the_way(point: Contact) -> bool:
        return bool(max(point.position[2] - origin[2], -point.distance) > RESTING_CONTACT_M)

    def depths() -> np.ndarray:
        """How far it is inside the gap around each other body."""
        contacts = (client.find_closest_points(body, other, MIN_GAP_M) for other in others)
        above = ([MIN_GAP_M - point.distance for point in each if is_in_the_way(point)] for each in contacts)
        return np.array([max(each, default=0.0) for each in above])

    before = depths()
    for share in OFFSET_FRACTIONS:
        x, y, yaw = share * move
        place = origin + np.array([x, y, 0.0])
        pose = make_pose(rotation_about_z(yaw), place) @ make_pose(None, -origin) @ pose_from_xyzw(*first)
        client.set_pose(body, pose)
        if (depths() <= before + 1e-4).all() and (body in world.fixtures or _is_supported(world, place)):
            return
    client.set_base_pose(body, first)


def _is_supported(world: World, place: np.ndarray) -> bool:
    return bool(
        clearance.measure_static_heights(world, place[None, :2], place[2] + 0.02)[0] > place[2] - 0.01
    )


def _try_placing_distractor(
    world: World, body: int, corners: np.ndarray, near: np.ndarray, yaw: float
) -> bool:
    """Whether it has room on the highest support under `near`."""
    supports = world.manifest.supports
    tops = [support.scene_from_support[2][3] for support in supports]
    level = max((top for top in tops if top <= near[2] + 0.01), default=tops[0])
    index = find_support_under(world.manifest, np.array([*near[:2], level]))
    pose = make_pose(
        rotation_about_z(yaw), (*near[:2], tops[index] - corners[:, 2].min() + 2 * COLLISION_MARGIN_M)
    )
    if clearance.body_overhangs(supports[index], pose, corners):
        return False
    world.client.set_pose(body, pose)
    others = [
        *clearance.list_obstacles(world),
        *world.distractors.values(),
        *(robot.body for robot in world.robots.values()),
    ]
    return not any(
        world.client.find_closest_points(body, other, 5 * MIN_GAP_M)
        for other in others
        if other != world.statics[index]
    )
