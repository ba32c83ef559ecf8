"""Choose a grasp for the present state: one that holds, that the arm reaches, and that frees the target."""

import heapq
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import compress, count, islice, product
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from reconstruct.core.transforms import invert, make_pose, rotation_about_z, transform_points
from simbridge.core.poses import compute_pose_delta, make_downward_pose, raise_pose
from simbridge.sim import clearance
from simbridge.sim.motion_planning import GoalFunction, HeldObject, MotionPlanner, Path
from simbridge.sim.world import World
from simbridge.tasks.grasp_planning import Grasp, find_grasps
from simbridge.tasks.grasp_trials import simulate_grasp
from simbridge.tasks.target import MAX_LOAD_GAP_M, MIN_LOAD_NORMAL_Z, Target

# The directions from which the hand may come, as a tilt from the vertical and an azimuth.
TOP_DOWN = (0.0, 0.0)
TILTS_RAD = np.radians([25, 50, 75, 90]).tolist()
TILTED = list(product(TILTS_RAD, np.radians(np.arange(0, 360, 30)).tolist()))
TILTED_ALONG_AXES = TILTED[::3]  # These few decide whether the target can be grasped at all.
UP_RESOLUTION = 0.05  # Orientations of the target whose up vectors round to the same multiples share grasps.

# These costs add to a grasp's own. They make similar states get similar grasps, even of a round object.
TILT_COST_PER_RAD = 1.0
INWARD_COST = 1.0  # For a hand that points back at the robot's base.
TURN_COST_PER_RAD = 0.7  # For turning the wrist away from its rest angle.
SIDE_COST_PER_M = 6.0  # This cost favors one side of a rim over the other.

MAX_GRASP_ANGLE_RAD = 0.3  # An arm with fewer than six joints may miss a grasp's orientation by this much.
GRASP_CLEARANCE_M = 0.001
MAX_FINGER_OVERLAP_M = 0.002  # The fingers may overlap the target this much, and nudge it.
PREGRASP_DISTANCE_M = 0.08
PROBE_LENGTH_M, PROBE_COUNT = 0.15, 24  # Rays to the target rule out blocked directions and grasps.

MAX_QUICK_CANDIDATES, MAX_THOROUGH_CANDIDATES = 40, 600
MAX_QUICK_PATHS, MAX_THOROUGH_PATHS = 3, 6
MAX_SETUP_TRIALS = 12  # This limit applies per mass, to top-down and to tilted grasps separately.

FLIPS = (np.eye(4), make_pose(rotation_about_z(np.pi)))  # The same grasp with the fingers exchanged.


class Candidate(NamedTuple):
    grasp: Grasp
    flip: int
    level_from_object: np.ndarray  # The grasp is given in this frame, for the target at its stored size.


@dataclass(frozen=True)
class Pick:
    """A grasp in the scene, with the path along which the target is then raised."""

    grasp: Grasp
    tool: np.ndarray
    opening: float
    lift: Path


@dataclass
class GraspPlan:
    """A target's grasps, which are sampled and then simulated at `mass` kilograms when first needed.

    Every cached value depends only on its key, so episodes do not depend on those that ran before them.
    """

    points: np.ndarray  # The surface, relative to the center of mass and in the object's axes.
    mass: float
    holds_from_above: bool = False
    failure: str = ""  # Why there is no grasp, if there is none.
    _grasps: dict[tuple[float, ...], list[Grasp]] = field(default_factory=dict)
    _trials: dict[tuple[Grasp, float], bool] = field(default_factory=dict)
    _layout: bytes = b""
    _picks: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # The results in `_layout`.

    def list_candidates(
        self, world: World, target: Target, pose: np.ndarray, direction: tuple[float, float]
    ) -> list[Candidate]:
        """List the grasps from one direction, for a target that stands as it does at `pose`."""
        up, level_from_object = _find_level_frame(target, pose)
        key = (*up, *direction)
        if key not in self._grasps:
            points = self.points @ level_from_object[:3, :3].T
            self._grasps[key] = find_grasps(points, world.robot.model.gripper, *direction)
        return [Candidate(grasp, 0, level_from_object) for grasp in self._grasps[key]]

    def holds(self, world: World, target: Target, candidate: Candidate) -> bool:
        grasp, _, pose = candidate
        if (grasp, self.mass) not in self._trials:
            tool = _center_fingers(world, grasp.pose, grasp.opening)
            held = simulate_grasp(world, target.entry, self.mass, pose, tool, grasp.opening)
            self._trials[grasp, self.mass] = held
        return self._trials[grasp, self.mass]

    def try_directions(self, world: World, target: Target, directions: list[tuple[float, float]]) -> bool:
        """Try a sample of the grasps from these directions, and return whether one holds the target."""
        lists = (self.list_candidates(world, target, target.scanned_pose, each) for each in directions)
        candidates = sorted((each for found in lists for each in found), key=lambda each: each.grasp.cost)
        if not candidates:
            return False
        # The best candidates are often alike, so the trials sample the whole list with a growing stride.
        ranks = np.geomspace(1, len(candidates), MAX_SETUP_TRIALS).round().astype(int)
        return any(self.holds(world, target, candidates[rank - 1]) for rank in ranks)

    def get_cache(self, world: World) -> dict[tuple[Any, ...], Any]:
        """Return the cache for the world's present layout. A target in a container often has only one."""
        poses = [world.scene_from_body(body) for body in (*world.fixtures, *world.distractors.values())]
        parts = [*poses, world.scene_from_objects(), world.robot.scene_from_base, np.array(world.scales)]
        layout = b"".join(part.tobytes() for part in parts)
        if layout != self._layout:
            self._layout, self._picks = layout, {}
        return self._picks


class GraspSelector:
    """A search for picks of the target at `pose`. It teleports the robot and the target in `world`.

    Args:
        is_thorough: Whether to try every direction and to search long for paths. Otherwise
            grasps are tilted only if none holds from above.
    """

    def __init__(
        self, world: World, target: Target, plan: GraspPlan, pose: np.ndarray, is_thorough: bool
    ) -> None:
        self._world, self._target, self._plan, self._pose = world, target, plan, pose
        self._is_thorough = is_thorough
        world.place_object(target.index, pose)
        self._cache = plan.get_cache(world)
        self._center = target.center_at(pose)
        self._resting = make_downward_pose(
            self._center, clearance.compute_resting_yaw(world.robot, self._center)
        )
        self.brushed = find_brushed_bodies(world, target)

    def find_picks(
        self, height: float, excluded: Container[Grasp] = (), must_hold: bool = True
    ) -> Iterator[Pick]:
        """Yield the picks that raise the target's lowest point to `height`, the best first.

        Without `must_hold`, grasps are not simulated, so the target may slip from them.
        """
        paths_left = MAX_THOROUGH_PATHS if self._is_thorough else MAX_QUICK_PATHS
        for candidate, angles in self._find_reachable():
            if candidate.grasp in excluded:
                continue
            if must_hold and not self._plan.holds(self._world, self._target, candidate):
                continue
            lift_key = (candidate.grasp, candidate.flip, height, self._is_thorough)
            if lift_key not in self._cache:
                self._cache[lift_key] = self._plan_lift(candidate, angles, height)
            if self._cache[lift_key] is not None:
                yield self._cache[lift_key]
            paths_left -= 1
            if not paths_left:
                return

    def can_approach(self, joints: np.ndarray, pick: Pick) -> bool:
        """Return whether there is a path from `joints` to the pregrasp pose, and on to the grasp."""
        world, index = self._world, self._target.index
        world.place_object(index, self._pose)
        pregrasp = retract_pose(pick.tool, compute_pregrasp_distance(world))
        path = MotionPlanner(world, joints, pick.opening).plan(pregrasp, self._is_thorough)
        if path is None:
            return False
        planner = MotionPlanner(world, path.end.angles, pick.opening, ignored=index, margin=GRASP_CLEARANCE_M)
        return planner.follow([pick.tool]) is not None

    def _find_reachable(self) -> Iterator[tuple[Candidate, np.ndarray]]:
        """Yield the candidates that the hand can slide onto, the best first, with their joint positions."""
        whole_search = ("reachable", self._is_thorough)
        if whole_search in self._cache:
            yield from self._cache[whole_search]
            return
        found = []
        max_candidates = MAX_THOROUGH_CANDIDATES if self._is_thorough else MAX_QUICK_CANDIDATES
        for candidate in islice(self._rank_candidates(), max_candidates):
            key = (candidate.grasp, candidate.flip)
            if key not in self._cache:
                self._cache[key] = self._reach(candidate)
            if self._cache[key] is not None:
                found.append((candidate, self._cache[key]))
                yield found[-1]
        self._cache[whole_search] = found

    def _rank_candidates(self) -> Iterator[Candidate]:
        """Yield candidates by increasing cost. A direction is sampled only once it could have the best."""
        is_tilted = self._is_thorough or not self._plan.holds_from_above
        order = count()
        queue: list[tuple[float, int, Any]] = [(0.0, next(order), TOP_DOWN)]
        _, level_from_object = _find_level_frame(self._target, self._pose)
        scene_from_level = (self._pose @ invert(level_from_object))[:3, :3]
        for direction in TILTED if is_tilted else []:
            approach = -scene_from_level @ Rotation.from_euler("ZY", direction[::-1]).as_matrix()[:, 2]
            if self._is_in_view(approach):
                heapq.heappush(queue, (self._compute_direction_cost(approach), next(order), direction))
        while queue:
            _, _, item = heapq.heappop(queue)
            if isinstance(item, Candidate):
                yield item
                continue
            candidates = self._plan.list_candidates(self._world, self._target, self._pose, item)
            for candidate in compress(candidates, self._have_room_behind(candidates)):
                for flipped in (candidate, candidate._replace(flip=1)):
                    heapq.heappush(queue, (self._compute_cost(flipped), next(order), flipped))

    def _is_in_view(self, approach: np.ndarray) -> bool:
        """Return whether some of the target can be seen along `approach`, past the other bodies."""
        points = self._plan.points[:PROBE_COUNT] * self._target.scale
        return bool(self._cast_probes(self._center + points @ self._pose[:3, :3].T, approach).mean() > 1 / 4)

    def _have_room_behind(self, candidates: list[Candidate]) -> np.ndarray:
        """Return whether each grasp's axis and fingertips are in view. This is much faster than IK."""
        poses = np.array([self._locate(candidate) for candidate in candidates]).reshape(-1, 4, 4)
        spans = np.array([self._get_opening(each.grasp) for each in candidates])[:, None] * poses[:, :3, 1]
        probes = [
            self._cast_probes(poses[:, :3, 3] + side * spans, poses[:, :3, 2]) for side in (-0.5, 0, 0.5)
        ]
        return np.asarray(np.all(probes, axis=0))

    def _cast_probes(self, ends: np.ndarray, approaches: np.ndarray) -> np.ndarray:
        """Return whether a ray along each approach gets to each of the (N, 3) `ends` past the obstacles."""
        world, arm = self._world, self._world.robot
        # The robot and the target can hide an obstacle, so every search uses the same poses for them.
        arm.teleport(arm.kinematics.rest, 0.0)
        world.place_object(self._target.index, self._pose)
        starts = ends - PROBE_LENGTH_M * arm.model.reach_scale * approaches
        obstacles = clearance.list_obstacles(world, self._target.index)
        hits = world.client.cast_rays(starts, ends) if len(ends) else []
        return np.array([hit.body not in obstacles for hit in hits], bool)

    def _compute_direction_cost(self, approach: np.ndarray) -> float:
        outward = rotation_about_z(clearance.compute_facing_yaw(self._world, self._center))[:, 0]
        tilt = np.arccos(np.clip(-approach[2], -1, 1))
        return float(TILT_COST_PER_RAD * tilt + INWARD_COST * max(0.0, -approach @ outward))

    def _compute_cost(self, candidate: Candidate) -> float:
        pose = self._locate(candidate)
        turn = np.linalg.norm(compute_pose_delta(self._resting, pose)[3:])
        side = (pose[:3, 3] - self._center) @ self._resting[:3, 1]
        cost = candidate.grasp.cost + self._compute_direction_cost(pose[:3, 2])
        return float(cost + TURN_COST_PER_RAD * turn + SIDE_COST_PER_M * max(0.0, side))

    def _locate(self, candidate: Candidate) -> np.ndarray:
        """Return the scene pose of the point between the fingertips."""
        object_from_grasp = invert(candidate.level_from_object) @ candidate.grasp.pose @ FLIPS[candidate.flip]
        object_from_grasp[:3, 3] *= self._target.scale
        return np.asarray(self._pose @ object_from_grasp)

    def _get_opening(self, grasp: Grasp) -> float:
        return min(
            grasp.opening * max(1.0, self._target.scale), self._world.robot.model.gripper.max_grasp_opening
        )

    def _reach(self, candidate: Candidate) -> np.ndarray | None:
        """Return the joint positions at a grasp, or None unless the hand can slide onto it."""
        world, index, opening = self._world, self._target.index, self._get_opening(candidate.grasp)
        world.place_object(index, self._pose)
        tool = _center_fingers(world, self._locate(candidate), opening)
        others = [*clearance.list_obstacles(world, index), *world.distractors.values()]
        angles = clearance.try_tool_pose(world, tool, world.robot.kinematics.rest, opening, [])
        if angles is None or not clearance.is_arm_clear(world, others, GRASP_CLEARANCE_M):
            return None
        reached = world.robot.compute_tool_pose(angles)
        if np.linalg.norm(compute_pose_delta(reached, tool)[3:]) > MAX_GRASP_ANGLE_RAD:
            return None
        overlaps = clearance.find_arm_contacts(world, [world.objects[index]], 0.0)
        if any(point.distance < -MAX_FINGER_OVERLAP_M for point in overlaps):
            return None
        pregrasp = retract_pose(reached, compute_pregrasp_distance(world))
        return angles if MotionPlanner(world, angles, opening, ignored=index).follow([pregrasp]) else None

    def _plan_lift(self, candidate: Candidate, angles: np.ndarray, height: float) -> Pick | None:
        world, opening = self._world, self._get_opening(candidate.grasp)
        tool = world.robot.compute_tool_pose(angles)
        held = HeldObject(self._target.index, invert(tool) @ self._pose, self.brushed)
        planner = MotionPlanner(world, angles, opening, held)
        lift = planner.plan(make_lift_goal(self._target, held, height), self._is_thorough)
        world.place_object(self._target.index, self._pose)
        return None if lift is None else Pick(candidate.grasp, tool, opening, lift)


def make_lift_goal(target: Target, held: HeldObject, height: float) -> GoalFunction:
    """Return the goal of having the held target's lowest point at `height` or above, in any orientation."""
    return lambda tool: raise_pose(tool, max(0.0, height - target.bottom_at(tool @ held.tool_from_object)))


def find_brushed_bodies(world: World, target: Target) -> frozenset[int]:
    """Return the loose objects that the target will move: lighter ones that touch it, and any on top."""
    body = world.objects[target.index]
    return frozenset(
        other
        for other, entry in zip(world.objects, world.manifest.objects, strict=True)
        if other != body and not entry.anchored
        for contact in world.client.find_closest_points(body, other, MAX_LOAD_GAP_M)
        if entry.mass.value < target.entry.mass.value or contact.normal[2] < -MIN_LOAD_NORMAL_Z
    )


def retract_pose(tool: np.ndarray, distance: float) -> np.ndarray:
    """Move a tool pose backward along its own axis."""
    return tool @ make_pose(translation=(0, 0, -distance))


def compute_pregrasp_distance(world: World) -> float:
    return PREGRASP_DISTANCE_M * float(np.clip(world.robot.model.reach_scale, 0.65, 1))


def _center_fingers(world: World, pose: np.ndarray, opening: float) -> np.ndarray:
    """Return the tool pose that puts the middle of the gap at `pose`. One jaw may be fixed."""
    return pose @ make_pose(None, (0, -world.robot.model.gripper.middle_at(opening), 0))


def _find_level_frame(target: Target, pose: np.ndarray) -> tuple[tuple[float, ...], np.ndarray]:
    """Return a key for the target's up axis, and `level_from_object`, a z-up frame at the center of mass."""
    upright = target.level_from_object[:3, :3]
    up = np.round(upright @ pose[2, :3] / UP_RESOLUTION)
    rotation = Rotation.align_vectors([(0, 0, 1)], [up])[0].as_matrix() @ upright
    center = transform_points(make_pose(rotation), np.array(target.entry.center_of_mass.value))
    return tuple(up.tolist()), make_pose(rotation, -center)
