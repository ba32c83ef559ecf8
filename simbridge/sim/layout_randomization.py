"""Disturb where things stand in a world that has just been rebuilt."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import ConvexHull

from reconstruct.core.transforms import about_z, from_xyzw, rigid
from reconstruct.physics.bodies import COLLISION_MARGIN
from reconstruct.physics.bullet import Contact
from reconstruct.scene.manifest import SceneObject
from reconstruct.scene.supports import find_support_under
from simbridge.randomization.distractors import DENSITY, SHAPES
from simbridge.sim import clearance
from simbridge.sim.world import World

GAP = 0.002
SHARES = (1.0, 0.5, 0.25)  # Of its move, which a thing is given in turn until it touches nothing new.
RESTING = 0.004  # Rough ground is not met by what slides over it.

# A distractor keeps this far from the task's way, so that the hand still has room. In the arm's sizes.
BERTH = 0.15
STREWN = 0.2  # How far beyond that it may lie.
PLACES_TRIED = 40


def bump(world: World, but: int | None) -> None:
    """Move the fixtures, and the objects except the one with index `but`."""
    manifest = world.manifest
    things = [("fixture", *pair) for pair in zip(manifest.fixtures, world.fixtures, strict=True)]
    things += [("object", entry, world.objects[i]) for i, entry in enumerate(manifest.objects) if i != but]
    for kind, entry, body in things:
        move = world.conditions.get_vector(kind + "_{}", ("x_m", "y_m", "yaw_rad"), entry.name)
        if move.any():
            _slide(world, entry, body, move)


def strew(world: World, way: Sequence[np.ndarray]) -> None:
    """Add the distractors, on the support and around the points that the hand will pass between."""
    rng, size = world.conditions.make_rng("distractors"), world.robot.model.reach_scale
    path = np.linspace(way[0], way[-1], 12)
    for index in rng.permutation(len(SHAPES))[: int(world.conditions.get("distractors"))].tolist():
        corners = SHAPES[index]
        shape = world.client.create_convex_hull(corners)
        body = world.client.add_body(DENSITY * ConvexHull(corners).volume, shape)
        world.client.set_dynamics(body, collision_margin=COLLISION_MARGIN)
        for _ in range(PLACES_TRIED):
            away = about_z(rng.uniform(0, 2 * np.pi))[:, 0] * size * (BERTH + STREWN * rng.random() ** 2)
            place = path[rng.integers(len(path))] + away
            clear_of_way = np.linalg.norm((path - place)[:, :2], axis=1).min() >= BERTH * size
            if clear_of_way and _stand(world, body, corners, place, rng.uniform(0, 2 * np.pi)):
                world.distractors[index] = body
                break
        else:
            world.client.remove_body(body)


def _slide(world: World, entry: SceneObject, body: int, move: np.ndarray) -> None:
    client, origin = world.client, np.array(entry.scene_from_object)[:3, 3]
    first = client.get_base_pose(body)
    others = [
        other
        for other in [*clearance.obstacles(world), *(robot.body for robot in world.robots.values())]
        if other != body
    ]

    def is_in_the_way(point: Contact) -> bool:
        return bool(max(point.position[2] - origin[2], -point.distance) > RESTING)

    def depths() -> np.ndarray:
        """How far it is inside the gap around each other body."""
        contacts = (client.find_closest_points(body, other, GAP) for other in others)
        above = ([GAP - point.distance for point in each if is_in_the_way(point)] for each in contacts)
        return np.array([max(each, default=0.0) for each in above])

    before = depths()
    for share in SHARES:
        x, y, yaw = share * move
        place = origin + np.array([x, y, 0.0])
        pose = rigid(about_z(yaw), place) @ rigid(None, -origin) @ from_xyzw(*first)
        client.set_pose(body, pose)
        if (depths() <= before + 1e-4).all() and (body in world.fixtures or _supported(world, place)):
            return
    client.set_base_pose(body, first)


def _supported(world: World, place: np.ndarray) -> bool:
    return bool(clearance.static_heights(world, place[None, :2], place[2] + 0.02)[0] > place[2] - 0.01)


def _stand(world: World, body: int, corners: np.ndarray, near: np.ndarray, yaw: float) -> bool:
    """Whether it has room on the highest support under `near`."""
    supports = world.manifest.supports
    tops = [support.scene_from_support[2][3] for support in supports]
    level = max((top for top in tops if top <= near[2] + 0.01), default=tops[0])
    index = find_support_under(world.manifest, np.array([*near[:2], level]))
    pose = rigid(about_z(yaw), (*near[:2], tops[index] - corners[:, 2].min() + 2 * COLLISION_MARGIN))
    if clearance.overhangs(supports[index], pose, corners):
        return False
    world.client.set_pose(body, pose)
    others = [
        *clearance.obstacles(world),
        *world.distractors.values(),
        *(robot.body for robot in world.robots.values()),
    ]
    return not any(
        world.client.find_closest_points(body, other, 5 * GAP)
        for other in others
        if other != world.statics[index]
    )
