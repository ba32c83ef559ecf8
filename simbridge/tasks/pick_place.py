"""Pick and place, and stack: carry the target to its destination, set it down, and leave it there at rest.

A target that gets there by being shoved, dragged, thrown or dropped from a height does not count.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from reconstruct.core.transforms import invert, rigid
from reconstruct.scene.manifest import SceneObject
from simbridge.core.poses import raised
from simbridge.randomization.domain_params import Conditions
from simbridge.rendering.markers import Marker
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.tasks.destinations import Destination, Host, hosts_named, region_named
from simbridge.tasks.expert import Expert, Move, Situation
from simbridge.tasks.handling import HandlingRecord, is_at_rest, read_contacts, read_foot
from simbridge.tasks.pick_expert import PickExpert
from simbridge.tasks.picking import Picking, is_gripped
from simbridge.tasks.target import Target
from simbridge.tasks.task import Start, refusal

MIN_CARRIED_SHARE = 0.5  # Of the way from the start to where the target arrives.
MAX_NUDGE_M = 0.05  # How far the target may slide, roll or be nudged from where it was carried to.
MAX_DROP_M = 0.06  # Onto the destination, or from above a container's rim.
MAX_RELEASE_SPEED_M_S = 0.3  # Horizontal. A faster release is a throw.
OVERPASS = 0.03  # Between the object's underside and the highest thing on its way.


@dataclass(frozen=True)
class Errand(Start):
    """`goal` is the point under the target's centre when it has arrived."""

    scene_from_release: np.ndarray  # Of the tool.
    release_height: float  # Of the target's lowest point, like the next.
    cruise_height: float


class PickPlace(Picking):
    name = "pick_place"
    version = 2
    seconds = 40
    training_seconds = 14
    takes_destination = True
    room_needed = "room for the hand at both the object and its destination"
    stacked = False

    @property
    def instruction(self) -> str:
        return f"{'stack' if self.stacked else 'put'} {self.target.name} {self._destination.words}"

    def marker(self) -> Marker | None:
        return self._destination.marker()

    def check(self) -> None:
        region = None if self.stacked else region_named(self.world, self.target, self.destination)
        entries = [] if region else hosts_named(self.world, self.target, self.destination)
        super().check()
        self._destination: Destination = region or self._host(entries)

    def propose(self, rng: np.random.Generator, joints: np.ndarray, spread: float) -> Start | None:
        world, target = self.world, self.target
        pose = target.scatter(rng, spread)
        if pose is None or not (ends := list(self._destination.ends(rng, pose))):
            return None
        world.place_object(target.index, pose)
        others = clearance.obstacles(world, target.index)
        for tool, opening, down in self.picks(joints, pose):
            for end, goal in ends:
                cruise = self._highest(target.center_at(pose), goal) + OVERPASS
                for drop in self._destination.drops:
                    release = raised(end, drop) @ invert(pose) @ tool
                    if clearance.stand(world, release, down, opening, others) is None:
                        continue
                    cruise = max(cruise, goal[2] + drop)
                    way = [
                        raised(tool, cruise - target.bottom_at(pose)),
                        raised(release, cruise - goal[2] - drop),
                    ]
                    if clearance.follow(world, down, [*way, release], opening, others) is not None:
                        return Errand(joints, pose, goal, tool, opening, release, goal[2] + drop, cruise)
                    break
        return None

    def begin(self, rng: np.random.Generator, conditions: Conditions) -> Start:
        start = super().begin(rng, conditions)
        self._handling = HandlingRecord(self.world, self.target)
        self._arrival: np.ndarray | None = None  # Where the target first met the destination after a release.
        return start

    def watch(self, start: Start) -> None:
        if not self._handling.update():
            return
        if self._handling.release is None:
            self._arrival = None
        elif self._arrival is None and self._destination.holds(start.goal):
            self._arrival = read_foot(self.target)

    def achieved(self, start: Start) -> bool:
        let_go = is_at_rest(self.world, self.target) and not self.world.links_touching(self.target.index)
        return let_go and self._destination.holds(start.goal) and not self._find_violation(start)

    def shortcut(self, start: Start) -> str:
        return self._find_violation(start) if self._destination.holds(start.goal) else ""

    def progress(self, start: Start) -> float:
        """A quarter each for getting to the object, gripping it, bringing it there and letting it go."""
        start, target, pose = cast(Errand, start), self.target, self.target.pose()
        if self.achieved(start):
            return 1.0
        if self._destination.holds(start.goal) and not self._find_violation(start):
            return (3 + self.world.arm.opening() / self.world.arm.model.gripper.max_opening / 2) / 4
        if not is_gripped(self.world, target):
            return self.nearness(start) / 4
        if self._handling.carry_end is None and not read_contacts(self.world, target).held:
            return 2 / 4  # Dragging it is no progress.
        left = _way_left(target, pose, start) / _way_left(target, start.scene_from_target, start)
        return (3 - min(1.0, left)) / 4

    def expert(self, start: Start) -> Expert:
        return PlaceExpert(self.world, self.target, cast(Errand, start))

    def _find_violation(self, start: Start) -> str:
        """Say which rule the target broke on its way to the destination, where it is now. Empty if none."""
        record = self._handling
        if record.carry_end is None:
            return "the target was never picked up"
        arrival = read_foot(self.target) if self._arrival is None else self._arrival
        if record.release is not None:
            if record.release.horizontal_speed > MAX_RELEASE_SPEED_M_S:
                return "the target was thrown"
            needed_drop = cast(Errand, start).release_height - start.goal[2]
            if record.release.height - arrival[2] > MAX_DROP_M + max(self._destination.depth, needed_drop):
                return "the target was dropped from a height"
        way = np.linalg.norm((arrival - self.target.center_at(start.scene_from_target))[:2])
        nudge = np.linalg.norm((arrival - record.carry_end)[:2])
        if record.carried < MIN_CARRIED_SHARE * way or nudge > MAX_NUDGE_M:
            return "the target was pushed or dragged for much of the way"
        return ""

    def _host(self, entries: list[SceneObject]) -> Host:
        for entry in entries:
            if clearance.within_reach(self.world, np.array(entry.scene_from_object)[:3, 3]):
                host = Host(self.world, self.target, entry, self.stacked)
                if host.turns:
                    self.destination = entry.name
                    return host
        where = "upright on top of" if self.stacked else "on or in"
        which = (
            "any other object in reach"
            if self.destination is None
            else f"{self.destination}, or that is out of reach"
        )
        raise refusal(self.name, self.target, f"it does not stay {where} {which}")

    def _highest(self, first: np.ndarray, last: np.ndarray) -> float:
        """The top of all that the target passes over, its destination included."""
        world, target = self.world, self.target
        radius = float(np.linalg.norm(target.entry.size[:2])) / 2 + OVERPASS / 2
        path = np.linspace(first[:2], last[:2], 12)
        around = (path[:, None] + radius * np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])).reshape(
            -1, 2
        )
        ceiling = max(first[2], last[2]) + 0.3 * world.arm.model.size
        tops = [last[2], target.bottom_at(target.pose()), *clearance.static_heights(world, around, ceiling)]
        for body in world.objects + world.fixtures:
            low, high = np.array(world.client.getAABB(body))
            if (
                body != target.body
                and ((low[:2] - radius < path) & (path < high[:2] + radius)).all(axis=1).any()
            ):
                tops.append(high[2])
        return float(max(tops))


class Stack(PickPlace):
    name = "stack"
    stacked = True


def _way_left(target: Target, pose: np.ndarray, start: Errand) -> float:
    """Up, across and down."""
    across, height = float(np.linalg.norm((target.center_at(pose) - start.goal)[:2])), target.bottom_at(pose)
    top = np.interp(across, PlaceExpert.FUNNEL, (start.goal[2], start.cruise_height))
    return float(abs(top - height) + across + top - start.goal[2])


class PlaceExpert(PickExpert):
    """Carries the object over all that is on its way, lowers it down a funnel, lets go and rises."""

    FUNNEL = (0.004, 0.03)
    LOWERING_SPEED = 0.15
    ASTRAY = 0.05

    def __init__(self, world: World, target: Target, start: Errand) -> None:
        super().__init__(world, target, start)
        self._errand = start
        self._released_at: np.ndarray | None = None

    def decide(self, now: Situation) -> Move:
        if self._released_at is None:
            return super().decide(now)
        if now.opening < self._errand.opening - self.NARROWED:
            self._stalled += self.period
            if self._stalled < 2 * self.PATIENCE:  # Or the fingers have no room to open.
                return Move(self._released_at, self._errand.opening)
        away = raised(self._released_at, self._hover)
        if now.tool_is_at(away, self.STRAYED) and np.linalg.norm(self._to_goal(now)) > self.ASTRAY:
            self._released_at = None
        return Move(away, self._errand.opening, pace=0.5)

    def carry(self, now: Situation) -> Move:
        errand, to_goal = self._errand, self._to_goal(now)
        aside, height = float(np.linalg.norm(to_goal)), self._target.bottom_at(now.target)
        above = height - errand.release_height
        landed = above < self.DEEP_ENOUGH / 2 or self._stalled > self.PATIENCE / 2
        if landed and aside < (2 * self.FUNNEL[0] if self._stalled < self.PATIENCE else self.ASTRAY):
            self._released_at, self._holding, self._closing_at, self._stalled = now.tool, False, None, 0.0
            return Move(now.tool, errand.opening)
        wanted = float(np.interp(aside, self.FUNNEL, (errand.release_height, errand.cruise_height)))
        wanted = max(wanted, min(errand.cruise_height, height - self.LOWERING_SPEED * self.lead))
        if aside > self.FUNNEL[1] and height < errand.cruise_height - OVERPASS / 2:
            return Move(raised(now.tool, wanted - height), 0.0, pace=0.6)
        position = now.tool[:3, 3] + (*to_goal, wanted - height)
        return Move(rigid(errand.scene_from_release[:3, :3], position), 0.0, pace=0.6)

    def _to_goal(self, now: Situation) -> np.ndarray:
        return (now.goal - self._target.center_at(now.target))[:2]
