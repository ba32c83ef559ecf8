"""Choose a base pose for the robot in a scene, and place its default cameras."""

import logging
from contextlib import closing
from functools import partial
from itertools import compress, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reconstruct.core.transforms import make_pose, rotation_about_z, transform_points
from reconstruct.core.warnings import ROBOT_PLACEMENT, BuildWarning
from reconstruct.scene.manifest import Manifest, Robot, SceneObject, Source
from simbridge.core.poses import make_downward_pose, raise_pose
from simbridge.rendering.camera_placement import make_wrist_camera
from simbridge.rendering.fixed_camera import place_fixed_camera
from simbridge.robots.model import DEFAULT_ROBOT, RobotModel, load_robot_model
from simbridge.sim import clearance
from simbridge.sim.world import ROBOT_NAME, World

logger = logging.getLogger(__name__)

# Candidate bases surround the objects and face them. These lengths scale with the arm's reach.
BASE_BEARINGS_RAD = np.radians(np.arange(0, 360, 15))
BASE_DISTANCES_M = (0.45, 0.52, 0.6, 0.7, 0.85, 1.0, 1.25)
PREFERRED_DISTANCE_M = 0.52
MAX_PLATFORM_HEIGHT_M = 0.4  # The robot may stand on a flat surface this far above the main support.

# The share of the foot that must rest on the main support, or on a platform, for the robot to stand there.
MIN_SUPPORTED_FRACTION = 0.5
MIN_PLATFORM_FRACTION = 0.75
DEFAULT_STAND_HEIGHT_M = 0.75  # A table's height, for a scan that shows no floor.
# Below this cosine between the arm's heading and the direction to a camera, the arm blocks the view.
MIN_FACING_COSINE = -0.7

# At most this many collision-free bases are compared by IK.
MAX_CANDIDATE_BASES = 8

# The arm's reach and the camera's view include this margin around the objects, for initial states and goals.
WORK_MARGIN_M = 0.1
MAX_VIEW_RADIUS_M = 0.7

# An object is within reach if the tool gets to one of these heights above it, turned by one of these angles.
HOVER_HEIGHTS_M = (0.06, 0.025)
HOVER_YAWS_RAD = np.radians([0, 90, 45, -45])

NO_ROOM_WARNING = BuildWarning(
    ROBOT_PLACEMENT,
    "No place has room for the robot, so it touches the scene. Move it with `simbridge edit`.",
)
UNREACHABLE_OBJECTS_WARNING = BuildWarning(
    ROBOT_PLACEMENT, "The robot cannot get above every object from any free place. It stands at the best one."
)
UNREACHABLE_CENTER_WARNING = BuildWarning(
    ROBOT_PLACEMENT,
    "The robot cannot get above the middle of the workspace from any free place. It stands at the best one.",
)

# While the fixed camera is chosen the robot stands here, out of every line of sight.
PARKED_POSE = make_pose(translation=(0.0, 0.0, -100.0))


class BaseCandidate(NamedTuple):
    """A place for the robot's base."""

    scene_from_base: np.ndarray
    on_support: bool  # Whether it rests on the scanned surface that the objects are on.


def place_robot_and_cameras(folder: Path, manifest: Manifest, new_robot: Robot | None = None) -> Manifest:
    """Return the manifest with the robot and cameras that `plan_placement` chooses, and log any warnings."""
    manifest, warnings = plan_placement(folder, manifest, new_robot)
    for warning in warnings:
        logger.warning(warning.text)
    return manifest


def plan_placement(
    folder: Path, manifest: Manifest, new_robot: Robot | None = None
) -> tuple[Manifest, list[BuildWarning]]:
    """Return the manifest with a robot and cameras, and any warnings about the robot's place.

    The scene's own robot and cameras are kept, unless there is a `new_robot`. A `new_robot` replaces the
    scene's, and gets a new base pose if its pose is only assumed. The default cameras are then placed again,
    unless they were calibrated or edited.
    """
    warnings: list[BuildWarning] = []
    if new_robot is None and manifest.robot is not None and manifest.cameras:
        return manifest, warnings
    robot = new_robot or manifest.robot or Robot(model=DEFAULT_ROBOT, scene_from_base=np.eye(4).tolist())
    model = load_robot_model(folder, robot)
    work_objects = _select_work_objects(manifest, model)
    points = np.array([_get_top_center(entry) for entry in work_objects] or [_get_workspace_center(manifest)])
    focus = (points.min(axis=0) + points.max(axis=0)) / 2 * (1, 1, 0.5)
    with closing(World(folder, manifest, {ROBOT_NAME: move_robot_entry(robot, PARKED_POSE)})) as world:
        cameras = manifest.cameras
        if new_robot is not None or not cameras:
            radius = _compute_view_radius(model, work_objects, focus)
            defaults = {
                "fixed": place_fixed_camera(world, focus, radius, points),
                "wrist": make_wrist_camera(model),
            }
            cameras = [
                camera
                if camera.calibrated or camera.color_map or camera.edited
                else defaults.get(camera.name, camera)
                for camera in cameras or defaults.values()
            ]
        eyes = [np.array(camera.mount_from_camera)[:3, 3] for camera in cameras if camera.mount == "scene"]
        if robot is not manifest.robot and robot.source == "assumed":
            base, warnings = _choose_base(world, points, focus, eyes)
            robot = move_robot_entry(robot, base, stand_height_m=measure_stand(world, base))
    return manifest.model_copy(update={"robot": robot, "cameras": cameras}), warnings


def move_robot_entry(
    robot: Robot, scene_from_base: np.ndarray, source: Source = "assumed", stand_height_m: float | None = None
) -> Robot:
    """Return a robot's manifest entry with a new base pose, and without its calibration residual."""
    place = {"scene_from_base": scene_from_base.tolist(), "stand_height_m": stand_height_m}
    return robot.model_copy(update={**place, "source": source, "residual_m": None})


def find_unreachable_objects(world: World) -> list[str]:
    """Return the names of the objects that the end effector cannot hover above."""
    ready = clearance.find_ready_joints(world)
    tops = {entry.name: _get_top_center(entry) for entry in world.manifest.objects}
    return [name for name, top in tops.items() if ready is None or not _can_hover_above(world, top, ready)]


def _select_work_objects(manifest: Manifest, model: RobotModel) -> list[SceneObject]:
    """Return the largest group of objects that one arm could reach, preferring those that are not heavy."""
    light = [
        entry
        for entry in manifest.objects
        if entry.mass.source == "assumed" or entry.mass.value <= 2 * model.payload
    ]
    entries = light or manifest.objects
    if not entries:
        return []
    tops = np.array([_get_top_center(entry) for entry in entries])
    near = np.linalg.norm(tops[:, None, :2] - tops[None, :, :2], axis=2) < np.ptp(model.reach)
    best = np.argmax(near.sum(axis=1) - 0.01 * np.linalg.norm(tops - _get_workspace_center(manifest), axis=1))
    return list(compress(entries, near[best]))


def _get_workspace_center(manifest: Manifest) -> np.ndarray:
    return manifest.workspace.center() * (1, 1, 0)


def _compute_view_radius(model: RobotModel, work_objects: list[SceneObject], focus: np.ndarray) -> float:
    ends = [
        np.linalg.norm(_get_top_center(entry) - focus) + max(entry.size[:2]) / 2 for entry in work_objects
    ]
    margin = WORK_MARGIN_M * (1.0 if model.fixed_camera is None else model.reach_scale)
    return float(min(MAX_VIEW_RADIUS_M, max([WORK_MARGIN_M, *ends]) + 1.5 * margin))


def _get_top_center(entry: SceneObject) -> np.ndarray:
    return transform_points(np.array(entry.scene_from_object), np.array([0.0, 0.0, entry.size[2]]))


def _choose_base(
    world: World, points: np.ndarray, focus: np.ndarray, eyes: list[np.ndarray]
) -> tuple[np.ndarray, list[BuildWarning]]:
    """Return a base pose from which the robot reaches `points`, and any warnings.

    The main support is preferred to a higher surface, or to a stand beside the support.
    """
    model = world.robot.model
    height = 0.0 - model.foot_height  # Plain negation could give -0.0, which would be stored and shown.
    bases = []
    for distance, bearing in product(model.reach_scale * np.array(BASE_DISTANCES_M), BASE_BEARINGS_RAD):
        rotation = rotation_about_z(bearing)
        bases.append(make_pose(rotation, (*(focus - rotation[:, 0] * distance)[:2], height)))
    score = partial(_score_candidate, model, points=points, focus=focus, eyes=eyes)
    footings = [_find_footing(world, base) for base in bases]
    candidates = sorted(filter(None, footings), key=lambda candidate: -score(candidate))
    most_in_range = max((_count_in_range(model, candidate, points) for candidate in candidates), default=0)
    preferred: list[BaseCandidate] = []
    others: list[BaseCandidate] = []
    for candidate in candidates:
        can_work = _count_in_range(model, candidate, points) == most_in_range
        can_be_seen = _compute_facing_cosine(candidate, focus, eyes) > MIN_FACING_COSINE
        (preferred if candidate.on_support and can_work and can_be_seen else others).append(candidate)
    reached, base = _try_candidates(world, preferred, points)
    if reached < 1:
        fallback = _try_candidates(world, others, points)
        reached, base = max((reached, base), fallback, key=lambda result: result[0])
    if base is None:
        return max(bases, key=lambda base: score(BaseCandidate(base, False))), [NO_ROOM_WARNING]
    if reached < 1:
        return base, [UNREACHABLE_OBJECTS_WARNING if world.manifest.objects else UNREACHABLE_CENTER_WARNING]
    return base, []


def _try_candidates(
    world: World, candidates: list[BaseCandidate], points: np.ndarray
) -> tuple[float, np.ndarray | None]:
    """Return the best collision-free candidate: the fraction of `points` that IK reaches, and its pose."""
    results: list[tuple[float, np.ndarray | None]] = []
    for candidate in candidates:
        world.move_base(candidate.scene_from_base)
        ready_joints = clearance.find_ready_joints(world)
        is_home_blocked = world.robot.model.home is not None and clearance.find_home_joints(world) is None
        if ready_joints is None or is_home_blocked:
            continue
        reached = float(np.mean([_can_hover_above(world, point, ready_joints) for point in points]))
        results.append((reached, candidate.scene_from_base))
        if reached == 1 or len(results) == MAX_CANDIDATE_BASES:
            break
    return max(results, key=lambda result: result[0], default=(-1.0, None))


def _score_candidate(
    model: RobotModel, base: BaseCandidate, points: np.ndarray, focus: np.ndarray, eyes: list[np.ndarray]
) -> float:
    """Score a base pose by its reach of `points` and how little it blocks the cameras. Higher is better."""
    position = base.scene_from_base[:3, 3]
    margins = _compute_reach_margins(model, base, points)
    reach = np.clip(margins / (WORK_MARGIN_M * model.reach_scale), -1, 1).mean()
    view = min(0.7, _compute_facing_cosine(base, focus, eyes))
    distance_error = abs(np.linalg.norm((focus - position)[:2]) / model.reach_scale - PREFERRED_DISTANCE_M)
    height = (position[2] + model.foot_height) / model.reach_scale
    return float(2 * reach + 0.5 * view + 0.1 * base.on_support - distance_error - 4 * height)


def _compute_reach_margins(model: RobotModel, candidate: BaseCandidate, points: np.ndarray) -> np.ndarray:
    """Return how far each point lies inside the arm's reachable annulus. It is negative outside."""
    near, far = model.reach
    distances = np.linalg.norm((points - candidate.scene_from_base[:3, 3])[:, :2], axis=1)
    return np.asarray(np.minimum(distances - near, far - distances))


def _count_in_range(model: RobotModel, candidate: BaseCandidate, points: np.ndarray) -> int:
    return int((_compute_reach_margins(model, candidate, points) > 0).sum())


def _compute_facing_cosine(candidate: BaseCandidate, focus: np.ndarray, eyes: list[np.ndarray]) -> float:
    """Return the least cosine between the base's heading and the directions from `focus` to the cameras."""
    offsets = [(eye - focus)[:2] for eye in eyes]
    ahead = candidate.scene_from_base[:2, 0]
    return min((float(ahead @ xy / max(np.linalg.norm(xy), 0.1)) for xy in offsets), default=1.0)


def _find_footing(world: World, base: np.ndarray) -> BaseCandidate | None:
    """Rest a base on the surface under it, or return None if that surface is too high or too uneven."""
    model, heights = world.robot.model, _measure_ground(world, base)
    top = heights.max()
    if top < clearance.GROUND_TOLERANCE_M:
        resting = heights > -clearance.GROUND_TOLERANCE_M
        return BaseCandidate(base, bool(resting[0] and resting.mean() >= MIN_SUPPORTED_FRACTION))
    resting = heights > top - clearance.GROUND_TOLERANCE_M / 2
    if top > MAX_PLATFORM_HEIGHT_M * model.reach_scale or resting.mean() < MIN_PLATFORM_FRACTION:
        return None
    return BaseCandidate(raise_pose(base, top), False)


def measure_stand(world: World, base: np.ndarray) -> float | None:
    """Return the height of a stand from the scanned ground up to `base`, or None if no stand is needed.

    The world's robot is moved away, since it would hide the ground.
    """
    world.move_base(PARKED_POSE)
    drops = base[2, 3] + world.robot.model.foot_height - _measure_ground(world, base)
    if (drops < clearance.GROUND_TOLERANCE_M).mean() >= MIN_SUPPORTED_FRACTION:
        return None
    drop = float(np.median(drops))
    return drop if np.isfinite(drop) else DEFAULT_STAND_HEIGHT_M


def _measure_ground(world: World, base: np.ndarray) -> np.ndarray:
    """Return the static geometry's height under a base: at its center, then on two rings around it.

    It casts rays, since a test of distance would pass a base inside a hollow mesh.
    """
    angles = np.radians(np.arange(0, 360, 30))
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) * world.robot.model.base_radius
    points = base[:2, 3] + np.vstack([(0, 0), ring, ring / 2])
    return clearance.measure_static_heights(world, points, ceiling=1.0)


def _can_hover_above(world: World, point: np.ndarray, ready: np.ndarray) -> bool:
    arm, bodies = world.robot, clearance.list_obstacles(world)
    ground = clearance.measure_static_heights(world, point[None, :2], ceiling=point[2] + 0.6)[0]
    for height, turn in product(HOVER_HEIGHTS_M, HOVER_YAWS_RAD):
        above = (point[0], point[1], max(point[2], ground) + height * arm.model.reach_scale)
        yaw = clearance.choose_grasp_yaw(arm, point, clearance.compute_resting_yaw(arm, point) + turn)
        if clearance.try_tool_pose(world, make_downward_pose(above, yaw), ready, 0.0, bodies) is not None:
            return True
    return False
