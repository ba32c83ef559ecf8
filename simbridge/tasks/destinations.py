"""Where a carried object is to go: a region of its support, or another object."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from reconstruct.core.errors import InputError, unknown_name_error
from reconstruct.core.transforms import invert, make_pose, rotation_about_z, transform_points
from reconstruct.scene.manifest import SceneObject
from simbridge.core.poses import compute_heading, raise_pose
from simbridge.rendering.markers import DiskMarker, Marker
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.tasks.target import Target

DEFAULT_REGION_RADIUS_M = 0.04
REGION_DISTANCE_RANGE_M = (0.12, 0.25)  # Of a region that is drawn at random, in the arm's sizes.
GROUND_TOLERANCE_M = 0.01
REGION_YAWS_RAD = np.radians([0, 45, -45, 90, -90])

MAX_STACK_TILT_RAD = np.radians(15)
STACK_TOLERANCE_M = 0.008  # How far below the top of its host a stacked object's underside may be.
CONTACT_TOLERANCE_M, MAX_LOWERING_STEPS = 0.0005, 80
STABILITY_TEST_S, ROBOT_PARKING_HEIGHT_M = 1.5, 10.0
STABILITY_TEST_OFFSET_M = (
    0.003  # No expert is more exact, so a stack must bear being this far off its middle.
)


class Destination(ABC):
    """A destination keeps no reference to a world, so that it can be sent to a worker."""

    words: str  # Completes "put the object ...".
    # From how high the object may be let go, where the hand has no room lower.
    drops: tuple[float, ...] = (0.0,)
    depth = 0.0  # How far below the rim of a container the object comes to rest.

    def marker(self) -> Marker | None:
        return None

    def locate(self, world: World, goal: np.ndarray) -> np.ndarray:
        """Return `goal`, shifted to where the destination is now."""
        return goal

    @abstractmethod
    def ends(
        self, world: World, target: Target, rng: np.random.Generator, pose: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Poses in which the target, now at `pose`, would rest there, each with the point under it."""

    @abstractmethod
    def holds(self, world: World, target: Target, goal: np.ndarray) -> bool:
        """Whether the target is there."""

    def _moved(self, target: Target, pose: np.ndarray, turn: float, place: np.ndarray) -> np.ndarray:
        """`pose` turned about z, with the target standing on `place`."""
        return (
            make_pose(rotation_about_z(turn), place) @ make_pose(None, -target.bottom_center_at(pose)) @ pose
        )


class RegionDestination(Destination):
    """A green spot. Without a `center` each episode has its own."""

    words = "on the green spot"

    def __init__(self, center: np.ndarray | None, radius: float) -> None:
        self._center, self._radius = center, radius

    def marker(self) -> DiskMarker:
        return DiskMarker(self._radius)

    def ends(
        self, world: World, target: Target, rng: np.random.Generator, pose: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        place = first = target.center_at(pose)
        if self._center is None:
            away = rng.uniform(*REGION_DISTANCE_RANGE_M) * np.clip(world.robot.model.reach_scale, 0.5, 1)
            place = first + rotation_about_z(rng.uniform(0, 2 * np.pi))[:, 0] * away
        goal = np.array([*(place[:2] if self._center is None else self._center), target.ground])
        too_near = np.linalg.norm((goal - first)[:2]) < self._radius + GROUND_TOLERANCE_M
        if too_near or not clearance.is_within_reach(world, goal):
            return
        swing = clearance.compute_facing_yaw(world, goal) - clearance.compute_facing_yaw(world, first)
        for turn in swing + REGION_YAWS_RAD:
            if target.fits(end := self._moved(target, pose, turn, goal)):
                yield end, goal

    def holds(self, world: World, target: Target, goal: np.ndarray) -> bool:
        pose = target.pose()
        near = np.linalg.norm((target.center_at(pose) - goal)[:2]) < self._radius
        return bool(near and abs(target.bottom_at(pose) - goal[2]) < GROUND_TOLERANCE_M)


class ObjectDestination(Destination):
    """An object or a fixture that bears the target alone. If `stacked`, upright and on its very top."""

    def __init__(self, world: World, target: Target, entry: SceneObject, stacked: bool) -> None:
        self.name, self._stacked = entry.name, stacked
        self._stored_size, self._stored_up = np.array(entry.size), np.array(entry.scene_from_object[2][:3])
        self.turns = [
            turn for turn in (0.0, np.pi / 2) if self._stays(world, target, turn)
        ]  # Against the host's heading.
        world.rebuild()
        end = self._lowered(
            world,
            target,
            target.scanned_pose,
            self._aligned(world, target.scanned_pose) + min(self.turns, default=0.0),
        )
        self.depth = 0.0 if stacked or end is None else max(0.0, self._top(world) - target.bottom_at(end))
        inside = self.depth > STACK_TOLERANCE_M
        self.words = f"{'into' if inside else 'on'} {entry.name}"
        self.drops = (0.0, 0.02, 0.04, 0.07) if inside else (0.0,)
        world.rebuild()

    def ends(
        self, world: World, target: Target, rng: np.random.Generator, pose: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        host, first = self._pose(world), target.center_at(pose)
        if self._over_host(world, first):
            return
        swing = clearance.compute_facing_yaw(world, host[:3, 3]) - clearance.compute_facing_yaw(world, first)
        turns = [self._aligned(world, pose) + turn + half for turn in self.turns for half in (0, np.pi)]
        for turn in sorted(turns, key=lambda turn: -np.cos(turn - swing)):
            if (end := self._lowered(world, target, pose, turn)) is not None:
                yield end, target.bottom_center_at(end)

    def holds(self, world: World, target: Target, goal: np.ndarray) -> bool:
        host = self._body(world)
        pose = target.pose()
        if not self._over_host(world, target.center_at(pose)) or not world.are_touching(target.body, host):
            return False
        if any(world.are_touching(target.body, body) for body in world.statics if body != host):
            return False
        tilts = pose[2, :3] @ target.scanned_pose[2, :3], self._pose(world)[2, :3] @ self._stored_up
        standing = (
            min(tilts) > np.cos(MAX_STACK_TILT_RAD)
            and target.bottom_at(pose) > self._top(world) - STACK_TOLERANCE_M
        )
        return bool(standing or not self._stacked)

    def locate(self, world: World, goal: np.ndarray) -> np.ndarray:
        return np.array([*self._pose(world)[:2, 3], self._top(world) - self.depth])

    def _body(self, world: World) -> int:
        return world.bodies_by_name()[self.name]

    def _pose(self, world: World) -> np.ndarray:
        return world.scene_from_body(self._body(world))

    def _aligned(self, world: World, pose: np.ndarray) -> float:
        """The turn that gives the target the host's heading."""
        return compute_heading(self._pose(world)[:3, 0]) - compute_heading(pose[:3, 0])

    def _size(self, world: World) -> np.ndarray:
        return world.conditions.get("scale", self.name, 1.0) * self._stored_size

    def _top(self, world: World) -> float:
        return float(self._pose(world)[2, 3] + self._size(world)[2])

    def _over_host(self, world: World, point: np.ndarray) -> bool:
        return bool(
            (np.abs(transform_points(invert(self._pose(world)), point)[:2]) < self._size(world)[:2] / 2).all()
        )

    def _lowered(
        self, world: World, target: Target, pose: np.ndarray, turn: float, aside: float = 0.0
    ) -> np.ndarray | None:
        """Where the target first touches, coming down on the host's middle. None if not on the host."""
        pose = self._moved(
            target, pose, turn, np.array([*(self._pose(world)[:2, 3] + aside), self._top(world) + 0.1])
        )
        others = clearance.list_obstacles(world, target.index)
        for _ in range(MAX_LOWERING_STEPS):
            world.place_object(target.index, pose)
            near = (c for body in others for c in world.client.find_closest_points(target.body, body, 0.05))
            gap, body = min(((contact.distance, contact.other_body) for contact in near), default=(0.05, -1))
            if gap < CONTACT_TOLERANCE_M:
                return pose if body == self._body(world) and gap > -CONTACT_TOLERANCE_M else None
            pose = raise_pose(pose, CONTACT_TOLERANCE_M / 2 - gap)
        return None

    def _stays(self, world: World, target: Target, turn: float) -> bool:
        """Whether the target, once let go, remains there. Only physics can tell."""
        for aside in (STABILITY_TEST_OFFSET_M, -STABILITY_TEST_OFFSET_M) if self._stacked else (0.0,):
            world.rebuild()
            if (
                self._lowered(
                    world,
                    target,
                    target.scanned_pose,
                    self._aligned(world, target.scanned_pose) + turn,
                    aside,
                )
                is None
            ):
                return False
            world.move_base(raise_pose(world.robot.scene_from_base, ROBOT_PARKING_HEIGHT_M))
            for _ in range(world.control.count_steps(STABILITY_TEST_S)):
                world.advance(world.robot.make_targets(world.robot.joint_positions(), 0.0))
            if not self.holds(world, target, np.zeros(3)):
                return False
        return True


def parse_region(world: World, name: str | None) -> RegionDestination | None:
    """`name` is "X,Y" or "X,Y,RADIUS", in metres in the scene frame. None if it is no list of numbers."""
    if name is None:
        return RegionDestination(
            None, DEFAULT_REGION_RADIUS_M * float(np.clip(world.robot.model.reach_scale, 0.6, 1))
        )
    if not re.fullmatch(r"[-+.\de ]+(,[-+.\de ]+)+", name):
        return None
    try:
        x, y, radius = (*map(float, name.split(",")), *[DEFAULT_REGION_RADIUS_M] * (name.count(",") == 1))
    except ValueError:
        x = y = radius = 0.0
    if not 0 < radius < np.inf or not np.isfinite([x, y]).all():
        raise InputError(f"The destination {name!r} is no region. Give X,Y or X,Y,RADIUS, in metres.")
    return RegionDestination(np.array([x, y]), radius)


def list_receptacles(world: World, target: Target, name: str | None) -> list[SceneObject]:
    """The one of that name, or with None all that might bear the target, the low and wide ones first."""
    entries = world.manifest.objects + world.manifest.fixtures
    if name is None:
        others = [entry for entry in entries if entry.name != target.name]
        return sorted(others, key=lambda entry: entry.size[2] / min(entry.size[:2]))
    if name not in (names := [entry.name for entry in entries]):
        raise unknown_name_error("destination", name, names)
    if name == target.name:
        raise InputError(f"{name} is both the target and the destination. Choose another for one of them.")
    return [entries[names.index(name)]]
