"""Pose the robot at the start, the grasp and the end of a lift, to show what its cameras would see.

The poses come from the expert's grasp and motion planners, without any physics, so they take under a second
and exist even where the expert would drop the object.
"""

from dataclasses import dataclass

import numpy as np

from reconstruct.core.transforms import invert
from simbridge.core.poses import make_downward_pose
from simbridge.rendering.snapshots import Snapshot
from simbridge.sim import clearance
from simbridge.sim.world import World
from simbridge.tasks.grasp_selection import GraspPlan, GraspSelector, Pick
from simbridge.tasks.pick_expert import EXPERT_LIFT_HEIGHT_M
from simbridge.tasks.picking import PickingTask
from simbridge.tasks.target import Target

MAX_TRIED_TARGETS = 4
CLOSING_STEP_M = 0.002
HOVER_HEIGHTS_M = (0.03, 0.08, 0.16)  # These scale with the arm's reach.


@dataclass(frozen=True)
class KeyMoments:
    """Snapshots of one episode by name: "start", and then "grasp" and "end", or "approach", or nothing."""

    snapshots: dict[str, Snapshot]
    target: str | None = None  # The object that is lifted or approached.


def pose_key_moments(world: World, target: int | None = None) -> KeyMoments:
    """Pose a lift of the object with index `target`, or else of the most suitable one that has a grasp.

    Without a grasp, the hand only approaches the object, or the middle of the workspace if there is none.
    """
    arm, entries = world.robot, world.manifest.objects
    joints = clearance.find_start_joints(world)
    joints = arm.kinematics.rest if joints is None else joints
    arm.teleport(joints, arm.model.gripper.start_opening)
    start = {"start": _take_snapshot(world)}
    ranked = sorted(range(len(entries)), key=lambda index: PickingTask.rank_target(entries[index]))
    targets = [Target(world, index) for index in (ranked[:MAX_TRIED_TARGETS] if target is None else [target])]
    for each in targets:
        if pick := _find_pick(world, each):
            return KeyMoments(start | _pose_lift(world, each, pick), each.name)
    places: dict[str | None, np.ndarray] = {each.name: each.center_at(each.scanned_pose) for each in targets}
    for name, place in (places or {None: world.manifest.workspace.center()}).items():
        if _hover_above(world, place, joints):
            return KeyMoments(start | {"approach": _take_snapshot(world)}, name)
    return KeyMoments(start)


def _find_pick(world: World, target: Target) -> Pick | None:
    entry, pose = target.entry, target.scanned_pose
    if entry.anchored or world.robot.model.gripper.joint is None:
        return None
    points = target.sample_surface() - entry.center_of_mass.value
    plan = GraspPlan(points, entry.mass.value, holds_from_above=True)
    selector = GraspSelector(world, target, plan, pose, is_thorough=False)
    return next(selector.find_picks(target.bottom_at(pose) + EXPERT_LIFT_HEIGHT_M, must_hold=False), None)


def _pose_lift(world: World, target: Target, pick: Pick) -> dict[str, Snapshot]:
    """Close the fingers until they touch the target, and then move it with the hand."""
    first, last = pick.lift.waypoints[0], pick.lift.end
    world.place_object(target.index, target.scanned_pose)
    for opening in np.arange(pick.opening, 0, -CLOSING_STEP_M).tolist():
        world.robot.teleport(first.angles, opening)
        if any(clearance.find_arm_contacts(world, [target.body], 0.0)):
            break
    grasp = _take_snapshot(world)
    world.robot.teleport(last.angles, opening)
    world.place_object(target.index, last.tool @ invert(first.tool) @ target.scanned_pose)
    return {"grasp": grasp, "end": _take_snapshot(world)}


def _hover_above(world: World, place: np.ndarray, joints: np.ndarray) -> bool:
    """Teleport the hand to just above whatever stands at `place`, and return whether it gets there."""
    arm, obstacles = world.robot, clearance.list_obstacles(world)
    top = max(clearance.measure_surface_height(world, place[:2], place[2] + arm.model.reach[1]), 0.0)
    yaw, opening = clearance.compute_resting_yaw(arm, place), arm.model.gripper.start_opening
    for height in HOVER_HEIGHTS_M:
        tool = make_downward_pose((place[0], place[1], top + height * arm.model.reach_scale), yaw)
        if clearance.try_tool_pose(world, tool, joints, opening, obstacles) is not None:
            return True
    return False


def _take_snapshot(world: World) -> Snapshot:
    return Snapshot.from_world(world, goal=np.zeros(3))
