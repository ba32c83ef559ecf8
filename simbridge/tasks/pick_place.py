"""Pick and place, and stack: carry the target to its destination, set it down, and leave it there at rest.

A target that gets there by being shoved, dragged, thrown or dropped from a height does not count.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from reconstruct.core.transforms import invert, make_pose
from simbridge.core.poses import raise_pose
from simbridge.rendering.markers import Marker
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.tasks.destinations import Destination, ObjectDestination, list_receptacles, parse_region
from simbridge.tasks.expert import Expert, ExpertObservation, ToolCommand
from simbridge.tasks.handling import HandlingRecord, is_at_rest, read_bottom_center, read_contacts
from simbridge.tasks.picking import (
    GraspPlan,
    PickExpert,
    PickingTask,
    find_free_grasps,
    is_gripped,
    measure_approach_progress,
    plan_grasps,
)
from simbridge.tasks.target import Target
from simbridge.tasks.task import InitialState, TaskContext, TaskState, make_infeasible_error

MIN_CARRIED_SHARE = 0.5  # Of the way from the start to where the target arrives.
MAX_NUDGE_M = 0.05  # How far the target may slide, roll or be nudged from where it was carried to.
MAX_DROP_M = 0.06  # Onto the destination, or from above a container's rim.
MAX_RELEASE_SPEED_M_S = 0.3  # Horizontal. A faster release is a throw.
CARRY_CLEARANCE_M = 0.03  # Between the object's underside and the highest thing on its way.


@dataclass(frozen=True)
class PlaceInitialState(InitialState):
    """`goal` is the point under the target's centre when it has arrived."""

    scene_from_release: np.ndarray  # Of the tool.
    release_height: float  # Of the target's lowest point, like the next.
    cruise_height: float


@dataclass(frozen=True)
class PlacePlan:
    grasps: GraspPlan
    destination: Destination
    destination_name: str | None  # None for a region that is drawn anew in each episode.


class PickPlace(PickingTask):
    name = "pick_place"
    version = 2
    seconds = 40
    training_seconds = 14
    takes_destination = True
    start_requirement = "room for the hand at both the object and its destination"
    stacked = False

    def success(self, now: TaskState) -> bool:
        """The target has been carried to its destination, and rests there untouched by the robot."""
        world, target = now.context.world, now.context.require_target()
        let_go = is_at_rest(world, target) and not world.find_touching_links(target.index)
        return let_go and _has_arrived(now.context, now.goal) and not self._find_violation(now)

    def progress(self, now: TaskState) -> float:
        """Reaching the target, gripping it, carrying it and letting it go count for a quarter each."""
        world, target, start = (
            now.context.world,
            now.context.require_target(),
            cast(PlaceInitialState, now.start),
        )
        if self.success(now):
            return 1.0
        if _has_arrived(now.context, now.goal) and not self._find_violation(now):
            return (3 + world.robot.opening() / world.robot.model.gripper.max_opening / 2) / 4
        if not is_gripped(world, target):
            return measure_approach_progress(now) / 4
        if self._handling.carry_end is None and not read_contacts(world, target).held:
            return 2 / 4  # Dragging it is no progress.
        left = _measure_remaining_path(target, now.target, start) / _measure_remaining_path(
            target, start.scene_from_target, start
        )
        return (3 - min(1.0, left)) / 4

    def explain_shortcut(self, now: TaskState) -> str:
        return self._find_violation(now) if _has_arrived(now.context, now.goal) else ""

    @classmethod
    def plan_for_scene(cls, context: TaskContext, destination: str | None) -> PlacePlan:
        world, target = context.world, context.require_target()
        if not cls.stacked and (region := parse_region(world, destination)):
            return PlacePlan(plan_grasps(context), region, destination)
        entries = list_receptacles(world, target, destination)
        grasps = plan_grasps(context)
        for entry in entries:
            if clearance.is_within_reach(world, np.array(entry.scene_from_object)[:3, 3]):
                host = ObjectDestination(world, target, entry, cls.stacked)
                if host.turns:
                    return PlacePlan(grasps, host, entry.name)
        where = "upright on top of" if cls.stacked else "on or in"
        which = (
            "any other object in reach" if destination is None else f"{destination}, or that is out of reach"
        )
        raise make_infeasible_error(cls.name, target, f"it does not stay {where} {which}")

    @classmethod
    def name_destination(cls, context: TaskContext) -> str | None:
        return cast(PlacePlan, context.plan).destination_name

    @classmethod
    def format_instruction(cls, context: TaskContext) -> str:
        verb = "stack" if cls.stacked else "put"
        return f"{verb} {context.require_target().name} {context.plan.destination.words}"

    @classmethod
    def make_goal_marker(cls, context: TaskContext) -> Marker | None:
        return cast(PlacePlan, context.plan).destination.marker()

    @classmethod
    def propose_start(
        cls,
        context: TaskContext,
        rng: np.random.Generator,
        joints: np.ndarray,
        pose: np.ndarray,
        spread: float,
    ) -> InitialState | None:
        world, target, destination = context.world, context.require_target(), context.plan.destination
        ends = list(destination.ends(world, target, rng, pose))
        if not ends:
            return None
        world.place_object(target.index, pose)
        others = clearance.list_obstacles(world, target.index)
        for tool, opening, down in find_free_grasps(context, context.plan.grasps, joints, pose):
            for end, goal in ends:
                cruise = (
                    _find_obstacle_height(world, target, target.center_at(pose), goal) + CARRY_CLEARANCE_M
                )
                for drop in destination.drops:
                    release = raise_pose(end, drop) @ invert(pose) @ tool
                    if clearance.try_tool_pose(world, release, down, opening, others) is None:
                        continue
                    cruise = max(cruise, goal[2] + drop)
                    way = [
                        raise_pose(tool, cruise - target.bottom_at(pose)),
                        raise_pose(release, cruise - goal[2] - drop),
                    ]
                    if clearance.try_tool_path(world, down, [*way, release], opening, others) is not None:
                        return PlaceInitialState(
                            joints, pose, goal, tool, opening, release, goal[2] + drop, cruise
                        )
                    break
        return None

    @classmethod
    def move_start(cls, context: TaskContext, start: InitialState, pose: np.ndarray) -> InitialState:
        """Keep the goal at the destination, wherever the target starts."""
        goal = context.plan.destination.locate(context.world, start.goal)
        return replace(super().move_start(context, start, pose), goal=goal)

    def on_episode_start(self, context: TaskContext) -> None:
        self._context = context
        self._handling = HandlingRecord(context.world, context.require_target())
        self._arrival: np.ndarray | None = None  # Where the target first met the destination after a release.

    def on_physics_step(self, start: InitialState) -> None:
        if not self._handling.update():
            return
        if self._handling.release is None:
            self._arrival = None
        elif self._arrival is None and _has_arrived(self._context, start.goal):
            self._arrival = read_bottom_center(self._context.require_target())

    def make_scripted_expert(self, context: TaskContext, start: InitialState) -> Expert:
        return PlaceExpert(context.world, context.require_target(), cast(PlaceInitialState, start))

    def _find_violation(self, now: TaskState) -> str:
        """Say which rule the target broke on its way to the destination, where it is now. Empty if none."""
        record, start, target = self._handling, now.start, now.context.require_target()
        if record.carry_end is None:
            return "the target was never picked up"
        arrival = read_bottom_center(target) if self._arrival is None else self._arrival
        if record.release is not None:
            if record.release.horizontal_speed > MAX_RELEASE_SPEED_M_S:
                return "the target was thrown"
            needed_drop = cast(PlaceInitialState, start).release_height - start.goal[2]
            if record.release.height - arrival[2] > MAX_DROP_M + max(
                now.context.plan.destination.depth, needed_drop
            ):
                return "the target was dropped from a height"
        way = np.linalg.norm((arrival - target.center_at(start.scene_from_target))[:2])
        nudge = np.linalg.norm((arrival - record.carry_end)[:2])
        if record.carried < MIN_CARRIED_SHARE * way or nudge > MAX_NUDGE_M:
            return "the target was pushed or dragged for much of the way"
        return ""


class Stack(PickPlace):
    name = "stack"
    stacked = True


def _has_arrived(context: TaskContext, goal: np.ndarray) -> bool:
    return cast(PlacePlan, context.plan).destination.holds(context.world, context.require_target(), goal)


def _find_obstacle_height(world: World, target: Target, first: np.ndarray, last: np.ndarray) -> float:
    """The top of all that the target passes over, its destination included."""
    radius = float(np.linalg.norm(target.entry.size[:2])) / 2 + CARRY_CLEARANCE_M / 2
    path = np.linspace(first[:2], last[:2], 12)
    around = (path[:, None] + radius * np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])).reshape(-1, 2)
    ceiling = max(first[2], last[2]) + 0.3 * world.robot.model.reach_scale
    tops = [
        last[2],
        target.bottom_at(target.pose()),
        *clearance.measure_static_heights(world, around, ceiling),
    ]
    for body in world.objects + world.fixtures:
        low, high = np.array(world.client.get_bounds(body))
        if body != target.body and ((low[:2] - radius < path) & (path < high[:2] + radius)).all(axis=1).any():
            tops.append(high[2])
    return float(max(tops))


def _measure_remaining_path(target: Target, pose: np.ndarray, start: PlaceInitialState) -> float:
    """Up, across and down."""
    across, height = float(np.linalg.norm((target.center_at(pose) - start.goal)[:2])), target.bottom_at(pose)
    top = np.interp(across, PlaceExpert.FUNNEL, (start.goal[2], start.cruise_height))
    return float(abs(top - height) + across + top - start.goal[2])


class PlaceExpert(PickExpert):
    """Carries the object over all that is on its way, lowers it down a funnel, lets go and rises."""

    FUNNEL = (0.004, 0.03)
    LOWERING_SPEED = 0.15
    ASTRAY = 0.05

    def __init__(self, world: World, target: Target, start: PlaceInitialState) -> None:
        super().__init__(world, target, start)
        self._errand = start
        self._released_at: np.ndarray | None = None

    def decide(self, now: ExpertObservation) -> ToolCommand:
        if self._released_at is None:
            return super().decide(now)
        if now.opening < self._errand.opening - self.NARROWED:
            self._stalled += self.period
            if self._stalled < 2 * self.PATIENCE:  # Or the fingers have no room to open.
                return ToolCommand(self._released_at, self._errand.opening)
        away = raise_pose(self._released_at, self._hover)
        if now.tool_is_at(away, self.STRAYED) and np.linalg.norm(self._to_goal(now)) > self.ASTRAY:
            self._released_at = None
        return ToolCommand(away, self._errand.opening, pace=0.5)

    def carry(self, now: ExpertObservation) -> ToolCommand:
        errand, to_goal = self._errand, self._to_goal(now)
        aside, height = float(np.linalg.norm(to_goal)), self._target.bottom_at(now.target)
        above = height - errand.release_height
        landed = above < self.DEEP_ENOUGH / 2 or self._stalled > self.PATIENCE / 2
        if landed and aside < (2 * self.FUNNEL[0] if self._stalled < self.PATIENCE else self.ASTRAY):
            self._released_at, self._holding, self._closing_at, self._stalled = now.tool, False, None, 0.0
            return ToolCommand(now.tool, errand.opening)
        wanted = float(np.interp(aside, self.FUNNEL, (errand.release_height, errand.cruise_height)))
        wanted = max(wanted, min(errand.cruise_height, height - self.LOWERING_SPEED * self.lead))
        if aside > self.FUNNEL[1] and height < errand.cruise_height - CARRY_CLEARANCE_M / 2:
            return ToolCommand(raise_pose(now.tool, wanted - height), 0.0, pace=0.6)
        position = now.tool[:3, 3] + (*to_goal, wanted - height)
        return ToolCommand(make_pose(errand.scene_from_release[:3, :3], position), 0.0, pace=0.6)

    def _to_goal(self, now: ExpertObservation) -> np.ndarray:
        return (now.goal - self._target.center_at(now.target))[:2]
