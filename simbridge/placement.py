"""Stand a robot and its cameras in a scene."""

import logging
from contextlib import closing
from itertools import compress, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reconstruct.core.transforms import make_pose, rotation_about_z, transform_points
from reconstruct.core.warnings import ROBOT_PLACEMENT, BuildWarning
from reconstruct.scene.manifest import Manifest, Robot, SceneObject, Source
from simbridge.core.poses import make_downward_pose, raise_pose
from simbridge.rendering.camera_placement import make_wrist_camera, place_fixed_camera
from simbridge.robots.model import DEFAULT_ROBOT, RobotModel, load_robot_model
from simbridge.sim import clearance
from simbridge.sim.world import ROBOT_NAME, World

logger = logging.getLogger(__name__)

# The bases that are tried: around the work, facing it. Lengths are for a Panda, and follow the arm's size.
BASE_BEARINGS_RAD = np.radians(np.arange(0, 360, 15))
BASE_DISTANCES_M = (0.45, 0.52, 0.6, 0.7, 0.85, 1.0, 1.25)
PREFERRED_DISTANCE_M = 0.52
MAX_PLATFORM_HEIGHT_M = 0.4  # Of a flat surface above the main support that the robot may stand on.

# The share of the foot that must rest on the main support, or on a platform, for the robot to stand there.
MIN_SUPPORTED_FRACTION = 0.5
MIN_PLATFORM_FRACTION = 0.75
DEFAULT_STAND_HEIGHT_M = 0.75  # That of a table, for a scan that shows no floor.
# An arm that faces more nearly away from a camera than this cosine stands between it and the work.
MIN_FACING_COSINE = -0.7

# How many bases with room for the arm are compared on what the arm really reaches from them.
MAX_CANDIDATE_BASES = 8

# Room around the objects for starts and goals, in the arm's reach and in the camera's view.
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


def place_robot_and_cameras(folder: Path, manifest: Manifest, newcomer: Robot | None = None) -> Manifest:
    """Return the manifest that `plan_placement` gives, and log its warnings."""
    manifest, warnings = plan_placement(folder, manifest, newcomer)
    for warning in warnings:
        logger.warning(warning.text)
    return manifest


def plan_placement(
    folder: Path, manifest: Manifest, newcomer: Robot | None = None
) -> tuple[Manifest, list[BuildWarning]]:
    """Return the manifest with a robot and cameras, and any warnings about the robot's place.

    The scene's own robot and cameras are kept, unless there is a `newcomer`. That robot replaces the scene's,
    and is given a place if its own is only assumed. The default cameras are then placed again, unless their
    pose or their colors were calibrated.
    """
    warnings: list[BuildWarning] = []
    if newcomer is None and manifest.robot is not None and manifest.cameras:
        return manifest, warnings
    robot = newcomer or manifest.robot or Robot(model=DEFAULT_ROBOT, scene_from_base=np.eye(4).tolist())
    model = load_robot_model(folder, robot)
    served = _select_work_objects(manifest, model)
    # The tool should get to these.
    spots = np.array([_get_top_center(entry) for entry in served] or [_get_workspace_center(manifest)])
    focus = (spots.min(axis=0) + spots.max(axis=0)) / 2 * (1, 1, 0.5)
    with closing(World(folder, manifest, {ROBOT_NAME: move_robot_entry(robot, PARKED_POSE)})) as world:
        cameras = manifest.cameras
        if newcomer is not None or not cameras:
            usual = {
                "fixed": place_fixed_camera(world, focus, _compute_view_radius(served, focus)),
                "wrist": make_wrist_camera(model),
            }
            cameras = [
                c if c.calibrated or c.color_map else usual.get(c.name, c) for c in cameras or usual.values()
            ]
        eyes = [np.array(camera.mount_from_camera)[:3, 3] for camera in cameras if camera.mount == "scene"]
        if robot is not manifest.robot and robot.source == "assumed":
            base, warnings = _choose_base(world, spots, focus, eyes)
            robot = move_robot_entry(robot, base, stand_height_m=measure_stand(world, base))
    return manifest.model_copy(update={"robot": robot, "cameras": cameras}), warnings


def move_robot_entry(
    robot: Robot, scene_from_base: np.ndarray, source: Source = "assumed", stand_height_m: float | None = None
) -> Robot:
    place = {"scene_from_base": scene_from_base.tolist(), "stand_height_m": stand_height_m}
    return robot.model_copy(update={**place, "source": source, "residual_m": None})


def find_unreachable_objects(world: World) -> list[str]:
    """The names of the objects that the tool cannot get above."""
    ready = clearance.find_ready_joints(world)
    return [
        entry.name
        for entry in world.manifest.objects
        if ready is None or not _can_hover_above(world, _get_top_center(entry), ready)
    ]


def _select_work_objects(manifest: Manifest, model: RobotModel) -> list[SceneObject]:
    """Objects may be spread over a room. These are the largest group that one arm could work on."""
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


def _compute_view_radius(served: list[SceneObject], focus: np.ndarray) -> float:
    ends = [np.linalg.norm(_get_top_center(entry) - focus) + max(entry.size[:2]) / 2 for entry in served]
    return float(min(MAX_VIEW_RADIUS_M, max([WORK_MARGIN_M, *ends]) + 1.5 * WORK_MARGIN_M))


def _get_top_center(entry: SceneObject) -> np.ndarray:
    return transform_points(np.array(entry.scene_from_object), np.array([0.0, 0.0, entry.size[2]]))


def _choose_base(
    world: World, spots: np.ndarray, focus: np.ndarray, eyes: list[np.ndarray]
) -> tuple[np.ndarray, list[BuildWarning]]:
    """Stand the robot on the main support if it can work from there.

    Otherwise it stands on a higher surface, or beside the support and level with it, on a stand.
    """
    model = world.robot.model
    height = 0.0 - model.foot_height  # Not -0.0, which would be stored and shown.
    bases = [
        make_pose(
            rotation_about_z(bearing), (*(focus - rotation_about_z(bearing)[:, 0] * distance)[:2], height)
        )
        for distance, bearing in product(model.reach_scale * np.array(BASE_DISTANCES_M), BASE_BEARINGS_RAD)
    ]
    sites = [site for base in bases if (site := _find_footing(world, base)) is not None]
    sites.sort(key=lambda site: -_score_candidate(model, site, spots, focus, eyes))
    most_in_range = max((_count_in_range(model, site, spots) for site in sites), default=0)
    preferred: list[BaseCandidate] = []
    others: list[BaseCandidate] = []
    for site in sites:
        can_work = _count_in_range(model, site, spots) == most_in_range
        can_be_seen = _compute_facing_cosine(site, focus, eyes) > MIN_FACING_COSINE
        (preferred if site.on_support and can_work and can_be_seen else others).append(site)
    reached, base = _try_candidates(world, preferred, spots)
    if reached < 1:
        reached, base = max(
            (reached, base), _try_candidates(world, others, spots), key=lambda tried: tried[0]
        )
    if base is None:
        return max(
            bases, key=lambda base: _score_candidate(model, BaseCandidate(base, False), spots, focus, eyes)
        ), [NO_ROOM_WARNING]
    if reached < 1:
        return base, [UNREACHABLE_OBJECTS_WARNING if world.manifest.objects else UNREACHABLE_CENTER_WARNING]
    return base, []


def _try_candidates(
    world: World, sites: list[BaseCandidate], spots: np.ndarray
) -> tuple[float, np.ndarray | None]:
    """Return the greatest share of `spots` reached from the first sites with room, and the base for it."""
    finalists: list[tuple[float, np.ndarray | None]] = []
    for site in sites:
        world.move_base(site.scene_from_base)
        ready = clearance.find_ready_joints(world)
        if ready is None:
            continue
        reached = float(np.mean([_can_hover_above(world, spot, ready) for spot in spots]))
        finalists.append((reached, site.scene_from_base))
        if reached == 1 or len(finalists) == MAX_CANDIDATE_BASES:
            break
    return max(finalists, key=lambda finalist: finalist[0], default=(-1.0, None))


def _score_candidate(
    model: RobotModel, site: BaseCandidate, spots: np.ndarray, focus: np.ndarray, eyes: list[np.ndarray]
) -> float:
    """How good a site looks before any collision test: reach first, then the view, then looks."""
    position = site.scene_from_base[:3, 3]
    reach = np.clip(
        _compute_reach_margins(model, site, spots) / (WORK_MARGIN_M * model.reach_scale), -1, 1
    ).mean()
    view = min(0.7, _compute_facing_cosine(site, focus, eyes))
    stretch = abs(np.linalg.norm((focus - position)[:2]) / model.reach_scale - PREFERRED_DISTANCE_M)
    height = (position[2] + model.foot_height) / model.reach_scale
    return float(2 * reach + 0.5 * view + 0.1 * site.on_support - stretch - 4 * height)


def _compute_reach_margins(model: RobotModel, site: BaseCandidate, spots: np.ndarray) -> np.ndarray:
    """How far each spot lies inside the ring in which the arm works. It is negative outside the ring."""
    near, far = model.reach
    distances = np.linalg.norm((spots - site.scene_from_base[:3, 3])[:, :2], axis=1)
    return np.asarray(np.minimum(distances - near, far - distances))


def _count_in_range(model: RobotModel, site: BaseCandidate, spots: np.ndarray) -> int:
    return int((_compute_reach_margins(model, site, spots) > 0).sum())


def _compute_facing_cosine(site: BaseCandidate, focus: np.ndarray, eyes: list[np.ndarray]) -> float:
    """1 if the arm faces every camera, and so is behind what it handles. -1 if it hides that from one."""
    ways = [(eye - focus)[:2] for eye in eyes]
    ahead = site.scene_from_base[:2, 0]
    return min((float(ahead @ way / max(np.linalg.norm(way), 0.1)) for way in ways), default=1.0)


def _find_footing(world: World, base: np.ndarray) -> BaseCandidate | None:
    """Put a base on what lies under it, or return None if that rises through it and is not flat."""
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
    """Return the height of a stand from the scanned ground up to a base, or None if the base needs none.

    The world's robot is moved away, since it would hide the ground.
    """
    world.move_base(PARKED_POSE)
    drops = base[2, 3] + world.robot.model.foot_height - _measure_ground(world, base)
    if (drops < clearance.GROUND_TOLERANCE_M).mean() >= MIN_SUPPORTED_FRACTION:
        return None
    drop = float(np.median(drops))
    return drop if np.isfinite(drop) else DEFAULT_STAND_HEIGHT_M


def _measure_ground(world: World, base: np.ndarray) -> np.ndarray:
    """Return the heights of fixed surfaces at points of the robot's foot, of which the middle is first.

    It casts rays, since a test of distance would pass a base inside a hollow mesh.
    """
    angles = np.radians(np.arange(0, 360, 30))
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) * world.robot.model.base_radius
    return clearance.measure_static_heights(
        world, base[:2, 3] + np.vstack([(0, 0), ring, ring / 2]), ceiling=1.0
    )


def _can_hover_above(world: World, spot: np.ndarray, ready: np.ndarray) -> bool:
    arm, bodies = world.robot, clearance.list_obstacles(world)
    ground = clearance.measure_static_heights(world, spot[None, :2], ceiling=spot[2] + 0.6)[0]
    for hover, turn in product(HOVER_HEIGHTS_M, HOVER_YAWS_RAD):
        above = (spot[0], spot[1], max(spot[2], ground) + hover * arm.model.reach_scale)
        yaw = clearance.choose_grasp_yaw(arm, spot, clearance.compute_resting_yaw(arm, spot) + turn)
        if clearance.try_tool_pose(world, make_downward_pose(above, yaw), ready, 0.0, bodies) is not None:
            return True
    return False
